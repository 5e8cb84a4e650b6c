"""Runs a saved workflow with small random models, and stand-ins for text and image encoding."""

from zlib import crc32

from shardweave.sharding.tools.harness.graph import Graph, randn
from shardweave.sharding.tools.harness.server import relative_error

from . import checkpoints, encoders, vaes
from .scene import FLUX2, WAN, rand

_SMALLER = {"width": 112, "height": 80, "length": 5, "steps": 2}
_DECODERS = ("VAEDecode", "VAEDecodeTiled", "ShardweaveVAEDecode")
_WHOLE = {"width": 96, "height": 160, "frames_number": 9, "sigmas": "1.0, 0.5, 0.0"}


def stock_name(kind):
    """That of the stock loader of which `kind` is our twin, or else `kind`."""
    if kind == "ShardweaveLoader":
        return "UNETLoader"
    return kind.removeprefix("Shardweave") if "Loader" in kind else kind


def _with_own_encoder(prompt, library):
    """For H3, LTX and SDXL, the inputs that give a small encoder and VAE. Otherwise nothing."""
    text = str(prompt)
    if "minimax_h3" in text:
        return {
            **_WHOLE,
            "unet_name": library.checkpoint("h3", "mixed"),
            "lora_name": library.lora("h3", 0),
            "clip_name": encoders.write(library, "qwen3_vl_32b"),
            "vae_name": vaes.write(library, "h3"),
        }
    if "ltx-2.3" in text:
        gemma = encoders.write(library, "gemma3_12b")
        return {
            **_WHOLE,
            "length": 9,
            "ckpt_name": checkpoints.ltx2(library),
            "text_encoder": gemma,
        }
    return {**_WHOLE, "ckpt_name": checkpoints.sdxl(library)} if "sd_xl" in text else {}


def error_of(comfy, prompt, workers):
    """Of the latent, against that of the same workflow with stock loaders."""
    stock, ours = (comfy.run(shrunk(prompt, comfy.library, n)).latent for n in (0, workers))
    return relative_error(ours, stock)


def shrunk(prompt, library, workers):
    """With no `workers`, its loaders are stock's. It ends at the latent that would be decoded
    or, where it has its own encoder and VAE, at the picture."""
    own = _with_own_encoder(prompt, library)
    files = [node["inputs"].get("unet_name", "") for node in prompt.values()]
    scene = FLUX2 if any(name.startswith("flux2") for name in files) else WAN
    model = "wan22_i2v" if any("i2v" in name for name in files) else scene.model
    stand_ins = {
        "CLIPTextEncode": [[randn(*scene.prompt), {}]],
        "LoadImage": rand(1, 80, 112, 3),
        "VAEEncode": {"samples": randn(1, 128, 3, 5)},
    }
    graph = Graph()
    made = {}

    def add(number):
        kind = prompt[number]["class_type"]
        given = prompt[number]["inputs"]
        if kind in stand_ins and not own:
            return graph.value(stand_ins[kind], seed=crc32(number.encode()))[0]
        if kind != stock_name(kind) and not workers:
            kind = stock_name(kind)
            given = {k: v for k, v in given.items() if k != "layout"}
        inputs = {}
        for name, value in given.items():
            if isinstance(value, list):
                made[value[0]] = made.get(value[0]) or add(value[0])
                value = [made[value[0]], value[1]]
            inputs[name] = value if isinstance(value, list) else smaller(name, value)
        return graph.add(kind, **inputs)[0]

    def smaller(name, value):
        if name in own:
            return own[name]
        expert = int("low_noise" in str(value))
        if name == "unet_name" and value.endswith(".gguf"):
            return library.checkpoint(model, "gguf" if workers else "gguf_decoded")
        replacements = {
            "unet_name": lambda: library.checkpoint(model, scene.form, expert),
            "lora_name": lambda: library.lora(model, expert),
            "vae_name": library.wan_vae,
            "devices": lambda: ",".join(["cpu"] * workers),
            "start_at_step": lambda: value // 2,
            "end_at_step": lambda: value // 2,
        }
        return replacements[name]() if name in replacements else _SMALLER.get(name, value)

    [decoder] = (number for number, node in prompt.items() if node["class_type"] in _DECODERS)
    if own:
        return graph.save_image([add(decoder), 0])
    number, output = prompt[decoder]["inputs"]["samples"]
    return graph.save([add(number), output])

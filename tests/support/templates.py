"""ComfyUI's official templates, as installed, with small files and sizes in place of their own."""

import json
import re
from importlib import resources

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph

from . import checkpoints, encoders, vaes

_LOADERS = (
    "CheckpointLoaderSimple",
    "CLIPLoader",
    "DualCLIPLoader",
    "TripleCLIPLoader",
    "QuadrupleCLIPLoader",
    "LTXAVTextEncoderLoader",
    "VAELoader",
    "LTXVAudioVAELoader",
)
TWINS = {
    "UNETLoader": "ShardweaveLoader",
    "VAEDecodeTiled": "ShardweaveVAEDecode",
    **{kind: f"Shardweave{kind}" for kind in _LOADERS},
}
_FOLDER = resources.files("comfyui_workflow_templates_json") / "templates"
_PICTURE_DECODERS = ("VAEDecode", "VAEDecodeTiled", "ShardweaveVAEDecode")
_SOUND_DECODERS = ("VAEDecodeAudio", "LTXVAudioVAEDecode")
_SIZES = {"width": 96, "height": 160, "length": 9, "frames_number": 9, "steps": 2}
"""These replace a link too, since templates work their sizes out."""
_VALUES = {"sigmas": "1.0, 0.5, 0.0", "max_length": 5}
_PICTURE = re.compile(r'"\w+\.png"')


def with_loaders():
    """The names of those that have a node to swap."""
    swappable = re.compile(rf'"type":\s*"({"|".join(TWINS)})"')
    files = (file for file in _FOLDER.iterdir() if file.name.endswith(".json"))
    return [file.stem for file in files if swappable.search(file.read_text(encoding="utf-8"))]


def links(workflow):
    """How many the workflow has, and each of its subgraphs."""
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return {graph["id"]: len(graph["links"]) for graph in graphs}


def read(name):
    file = _FOLDER / f"{name}.json"
    return json.loads(_PICTURE.sub('"example.png"', file.read_text(encoding="utf-8")))


def runnable(prompt, library, devices=None):
    """It saves all that the prompt decodes. Our nodes get a layout with these `devices`."""
    graph = Graph()
    made = {}
    layout = graph.layout({"devices": devices}) if devices else None

    def add(number):
        if number not in made:
            kind = prompt[number]["class_type"]
            inputs = {name: smaller(name, v) for name, v in prompt[number]["inputs"].items()}
            if kind.startswith("Shardweave"):
                inputs["layout"] = layout
            if kind.startswith("TextGenerate"):
                inputs["clip"] = graph.add("SpellingTokens", clip=inputs["clip"])
            made[number] = graph.add(kind, **inputs)[0]
        return made[number]

    def smaller(name, value):
        is_link = isinstance(value, list)
        if name in _SIZES or (name in _VALUES and not is_link):
            return (_SIZES | _VALUES)[name]
        if is_link:
            return [add(value[0]), value[1]]
        return _small_file(library, value) if str(value).endswith(".safetensors") else value

    for number, node in prompt.items():
        if node["class_type"] in _PICTURE_DECODERS:
            graph.save_image([add(number), 0])
        elif node["class_type"] in _SOUND_DECODERS:
            graph.save(graph.add("TensorsAsLatent", value=[add(number), 0]))
    return graph


def _small_file(library, name):
    """For the published file whose name starts so."""
    writers = {
        "sd_xl": lambda: checkpoints.sdxl(library),
        "ltx-2.3-22b": lambda: checkpoints.ltx2(library),
        "ltx-2.3-spatial-upscaler": lambda: _upscaler(library),
        "ltx_2.3": lambda: library.lora("ltx23", 0),
        "gemma_3": lambda: encoders.write(library, "gemma3_12b", "nvfp4"),
        "gemma-3": lambda: encoders.lora(library, "gemma3_12b"),
        "minimax_h3_video_vae": lambda: vaes.write(library, "h3"),
        "minimax_h3_audio_vae": lambda: vaes.write(library, "h3_sound"),
        "minimax_h3_fl2va": lambda: library.checkpoint("h3", "mixed"),
        "minimax_h3_fl2v_turbo": lambda: library.lora("h3", 0),
        "qwen3vl_32b": lambda: encoders.write(library, "qwen3_vl_32b", "nvfp4"),
    }
    [write] = (write for start, write in writers.items() if name.startswith(start))
    return write()


def _upscaler(library):
    def write(path):
        import comfy.ops
        from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

        sizes = {"mid_channels": 32, "num_blocks_per_stage": 1}
        network = LatentUpsampler(comfy.ops.disable_weight_init, **sizes)
        shapes = {key: tuple(value.shape) for key, value in network.state_dict().items()}
        synthetic.write_checkpoint(path, shapes, "fp32", config=json.dumps(network.config()))

    return library.once("latent_upscale_models", "ltx_upscaler", write)

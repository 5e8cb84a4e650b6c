"""Tries another pack's nodes that take and give a MODEL, against the stock loader:

    python tests/run.py tests/packs.py -s --pack=FOLDER

It runs the pack's code, so read that first, and put its requirements on PYTHONPATH. It prints the
pack's rows for docs/compatibility.md, and fails if a node gives another picture than with stock.
"""

import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

from shardweave.sharding.tools.harness.graph import randn
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support import encoders
from support.comfy import BOUND, ULYSSES, UNSPLIT, Comfy
from support.compatibility import default_inputs, takes_and_gives_a_model
from support.families import FAMILIES
from support.scene import FLUX1, WAN, rand
from support.variants import VARIANTS

SCENES = {
    "LTX2": FAMILIES["LTX-2"],
    "LTX": FAMILIES["LTX-Video"],
    "MiniMax": FAMILIES["MiniMax H3"],
    "Ideogram": FAMILIES["Ideogram 4"],
    "Krea2": FAMILIES["Krea 2"],
    "Flux": FLUX1,
    "ClownInpaint": FLUX1.but(form="bf16"),
    "Hunyuan": FAMILIES["HunyuanVideo"],
    "Hunuyan": FAMILIES["HunyuanVideo"],  # as one of KJNodes' ids has it
    "Chroma": FAMILIES["Chroma"],
    "HiDream": FAMILIES["HiDream"],
    "SD35": FAMILIES["SD3"],
    "ReSD": FAMILIES["SDXL"],
    "Aura": FAMILIES["AuraFlow"],
    "Qwen": FAMILIES["Qwen-Image"],
    "NABLA": FAMILIES["Kandinsky 5"],
    "PiD": FAMILIES["PiD"],
    "ChunkFeedForward": WAN.but(latent=(1, 16, 3, 38, 38)),
}
"""A node gets the first whose key is in its name, or else Wan."""
CHANGES = {
    "LTXVChunkFeedForward": {"latent": (1, 128, 3, 19, 19)},
    "Ideogram4OptimizationsKJ": {"latent": (1, 128, 17, 17)},
    **{name: {"cfg": 1.0} for name in ("LeapfusionHunyuanI2VPatcher", "LatentInpaintTTM")},
    **{f"ReFluxPatcher{more}": {"cfg": 1.0} for more in ("", "Advanced")},
}
"""To that scene, where the node would fail or do nothing. It has CFG and four steps otherwise."""


def krea2_encoder(wires):
    file = encoders.write(wires.library, "qwen3_vl")
    return wires.graph.add("CLIPLoader", clip_name=file, type="stable_diffusion")


_CACHING = {"rel_l1_thresh": 10.0, "start_percent": 0.3, "cache_device": "cpu"}
INPUTS = {
    "TeaCache": {"model_type": "wan2.1_i2v_720p_14B", **_CACHING},
    "PathchSageAttentionKJ": {"sage_attention": "auto"},
    "WanChunkFeedForward": {"dim_threshold": 1024},
    "LTXVChunkFeedForward": {"dim_threshold": 1024},
    "Ideogram4OptimizationsKJ": {"ffn_seq_threshold": 256, "bf16_rope": False},
    "MiniMaxChunkFeedForward": {"seq_threshold": 256},
    "NABLA_AttentionKJ": {"torch_compile": False},
    "SkipLayerGuidanceWanVideo": {"blocks": "1"},
    "LTX2AttentionTunerPatch": {"video_scale": 1.5, "triton_kernels": False},
    "LTX2_NAG": {"nag_cond_video": lambda wires: wires.negative},
    "DiTBlockLoraLoader": {"lora_name": lambda wires: wires.library.lora("wan", 0)},
    "LTX2LoraLoaderAdvanced": {"lora_name": lambda wires: wires.library.lora("ltx2", 0)},
    "ContextWindowsVisualizerKJ": {
        "frame_units": "latent",
        "context_length": 2,
        "context_overlap": 1,
        "dim": 2,
    },
    "LatentInpaintTTM": {"steps": 3, "mask": lambda wires: wires.value(rand(1, 18, 14))},
    "Krea2PromptWeight": {"text": "a (red:0.3) fox (jumps:1.4)", "clip": krea2_encoder},
    "HunyuanVideoEncodeKeyframesToCond": {"num_frames": 9},
}
"""Where they differ from the node's defaults. A function is given the `Wires`."""
MORE_USES = {
    "TeaCache": [
        (FLUX1, {"model_type": "flux", **_CACHING}),
        (FAMILIES["HunyuanVideo"], {"model_type": "hunyuan_video", **_CACHING}),
        (FAMILIES["Lumina 2"], {"model_type": "lumina_2", **_CACHING}),
        (FAMILIES["HiDream"], {"model_type": "hidream_i1_full", **_CACHING}),
    ],
    "WanVideoNAG": [(VARIANTS["Wan 2.1 I2V"], {})],
    "PathchSageAttentionKJ": [(FLUX1, {"sage_attention": "auto"})],
}

VERDICTS = ("DIFFERS", "FAILS", "Refused", "Works, with a notice", "Works on all workers")
"""The worst first."""

PREAMBLE = """\
import comfy.ldm.lightricks.model as _ltx; vars(_ltx).setdefault("precompute_freqs_cis", None)
"""
"""TeaCache imports that name, which ComfyUI has removed, for LTX-Video alone."""
ON_A_GPU = re.compile(r"""(?<=[(=]["'])cuda(?=["'][,)])|(?<=\.)cuda(?=\(\))""")
"""RES4LYF names that device in its source. The copy names the CPU in its place."""


def install(pack, folder):
    """A copy of the pack, and stand-ins for two kernels that run on no CPU."""
    copy = folder / pack.name
    shutil.copytree(pack, copy, ignore=shutil.ignore_patterns(".git"))
    for file in copy.rglob("*.py"):
        preamble = PREAMBLE if file == copy / "__init__.py" else ""
        file.write_text(preamble + ON_A_GPU.sub("cpu", file.read_text("utf-8")), "utf-8")
    (folder / "sageattention.py").write_text("from pointer_kernels import sageattn\n")
    (folder / "flash_attn.py").write_text("from pointer_kernels import flash_attn_func\n")
    return copy


def with_node(name, node, scene, given):
    def rewire(wires):
        by_type = {
            "MODEL": lambda: wires.model,
            "LATENT": lambda: wires.latent,
            "CONDITIONING": lambda: wires.value([[randn(*scene.prompt), scene.conditions]], 5),
            "MASK": lambda: wires.value(rand(1, *scene.latent[-2:])),
            "IMAGE": lambda: wires.value(rand(1, 144, 112, 3)),
            "VAE": lambda: wires.graph.add("VAELoader", vae_name=wires.library.wan_vae()),
        }
        inputs = default_inputs(node)
        sockets = {**node["input"].get("optional", {}), **node["input"].get("required", {})}
        for key, (kind, *_) in sockets.items():
            if kind == "MODEL" or key == "latent_image" or (key in inputs and str(kind) in by_type):
                inputs[key] = by_type[kind]()
        if "backend" in inputs:  # it compiles nothing on a CPU, where inductor takes minutes
            inputs["backend"] = "cudagraphs"
        inputs |= {key: value(wires) if callable(value) else value for key, value in given.items()}
        wires.model = [wires.graph.add(name, **inputs)[0], node["output"].index("MODEL")]
        return scene.rewire and scene.rewire(wires)

    return scene.but(rewire=rewire)


def verdict(comfy, name, plain, given):
    """It is None if the node does not run with the stock loader."""
    plain = plain.but(cfg=3.0, steps=4).but(**CHANGES.get(name, {}))
    if name.startswith("Re"):  # RES4LYF's patchers know only torch's own linear layers
        plain = plain.but(form="bf16")
    scene = with_node(name, comfy.nodes[name], plain, given)
    comfy.forget()
    try:
        without = comfy.stock(plain)
        stock = comfy.stock(scene)
    except JobFailed as error:
        print(f"{name} fails with stock: {str(error).strip()[:160]!r}")
        print(*error.details.get("traceback", [])[-1:], end="")
        return None
    slowdowns = []
    for layout in (ULYSSES, UNSPLIT) if plain.settings["cfg"] > 1 else [ULYSSES]:
        comfy.forget()
        try:
            error = relative_error(comfy.ours(scene, layout).latent, stock)
        except JobFailed as failure:
            print(f"{name} fails with ours: {failure}")
            return "Refused" if "Use the stock loader" in str(failure) else "FAILS"
        if not error <= BOUND:
            print(f"{name} on {plain.model} is {error:.1e} from stock, with {layout}")
            return "DIFFERS"
        notices = comfy.status()["notices"]
        of_nodes = (notice for notice in notices if notice["cause"] != notice["file"])
        slowdowns += [notice["slowdown"] for notice in of_nodes]
    print(
        f"{name} on {plain.model}: {relative_error(stock, without):.0e} from no patch", *slowdowns
    )
    return "Works, with a notice" if slowdowns else "Works on all workers"


def test_the_packs_nodes_give_stocks_latent_or_are_refused(request, library, tmp_path):
    pack = Path(request.config.getoption("--pack")).resolve()
    git = ["git", "-C", pack, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()
    library.lora("wan", 0)  # a loader's list of files must not be empty
    packs = [install(pack, tmp_path)]
    by_verdict = defaultdict(list)
    with Comfy(
        "0.30", tmp_path / "base", library, {"PYTHONPATH": str(tmp_path)}, packs=packs
    ) as comfy:
        nodes = {k: v for k, v in comfy.nodes.items() if v["python_module"].endswith(pack.name)}
        assert nodes, comfy.log()[-3000:]
        wanted = request.config.getoption("--node")
        for name in sorted(wanted or (k for k, v in nodes.items() if takes_and_gives_a_model(v))):
            scene = next((scene for key, scene in SCENES.items() if key in name), WAN)
            uses = [(scene, INPUTS.get(name, {})), *MORE_USES.get(name, ())]
            verdicts = {verdict(comfy, name, *use) for use in uses} - {None}
            worst = next((found for found in VERDICTS if found in verdicts), None)
            by_verdict[worst or "Does not run here with the stock loader either"].append(name)
    for found, names in sorted(by_verdict.items(), reverse=True):
        print(f"| {pack.name} at {commit} | {found} | {', '.join(f'`{n}`' for n in names)} |")
    assert not by_verdict.keys() & VERDICTS[:2]

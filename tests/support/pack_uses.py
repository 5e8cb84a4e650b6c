"""For each node of another pack, workflows in which it has an effect, for any loaders."""

import functools
import re

from shardweave.sharding.tools.harness.graph import randn

from . import encoders, vaes
from .comfy import ULYSSES, UNSPLIT
from .compatibility import default_inputs, takes, takes_and_gives_a_model
from .families import FAMILIES
from .scene import FLUX1, WAN, rand
from .variants import VARIANTS

SCENES = {
    "LTX2": FAMILIES["LTX-2"],
    "LTX": FAMILIES["LTX-Video"],
    "MiniMax": FAMILIES["MiniMax H3"],
    "Ideogram": FAMILIES["Ideogram 4"],
    "Krea2": FAMILIES["Krea 2"],
    "Flux": FLUX1,
    "flux": FLUX1,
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
    "VAEDecodeLoop": WAN.but(latent=(1, 16, 5, 9, 7)),
    **dict.fromkeys(
        ("easy ", "ACN_", "GLIGEN", "Cascade", "VAEStyle", "WithVAE", "Unsampling", "VAEEncodeAdv"),
        FAMILIES["SD1.5"],
    ),
}
"""A node gets the first whose key is in its name, or else Wan."""
CHANGES = {
    "LTXVChunkFeedForward": {"latent": (1, 128, 3, 19, 19)},
    "Ideogram4OptimizationsKJ": {"latent": (1, 128, 17, 17)},
    "easy styleAlignedBatchAlign": {"latent": (2, 4, 18, 14)},
    "ACN_AdvancedControlNetApply_v2": {"model": "sd15_all_blocks", "latent": (1, 4, 16, 16)},
    "GLIGENTextBoxApplyBatchCoords": {"latent": (2, 4, 18, 14)},
    **{name: {"cfg": 1.0} for name in ("LeapfusionHunyuanI2VPatcher", "LatentInpaintTTM")},
    **{f"ReFluxPatcher{more}": {"cfg": 1.0} for more in ("", "Advanced")},
}
"""To that scene, where the node would fail or do nothing. It has CFG and four steps otherwise."""
ENCODERS = {
    "Krea2": ("qwen3_vl", "stable_diffusion"),
    "HiDream": ("clip_l clip_g t5 llama", None),
    "Flux": ("clip_l t5", "flux"),
    "Truncate": ("clip_l t5", "flux"),
}
"""The files and their loader's type, chosen as the scene is. Other nodes get SDXL's."""
VAES = {"sd15": "sd", "flux1": "flux1", "ltx": "ltx"}
"""The first whose key is in the name of the scene's model, or else Wan's."""

PROMPT = "a (red:1.3) fox"


def _picture(wires):
    return wires.value(rand(1, 144, 112, 3))


def _clip_lora(wires):
    return encoders.lora(wires.library, "clip_l")


def _with_lora_tag(wires):
    return f"{PROMPT} <lora:{_clip_lora(wires).removesuffix('.safetensors')}:0.8>"


def _reference(wires):
    vae = wires.graph.add("VAELoader", vae_name=vaes.write(wires.library, "sd"))
    inputs = {"image": _picture(wires), "vae": vae, "latent_size": wires.latent}
    return wires.graph.add("ACN_ReferencePreprocessor", **inputs)


def _reference_only(wires):
    inputs = {"reference_type": "reference_attn+adain", "style_fidelity": 0.5, "ref_weight": 1.0}
    return wires.graph.add("ACN_ReferenceControlNet", **inputs)


_CACHING = {"rel_l1_thresh": 10.0, "start_percent": 0.3, "cache_device": "cpu"}
_SMALL = {"width": 80, "height": 96}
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
    "Krea2PromptWeight": {"text": "a (red:0.3) fox (jumps:1.4)"},
    "HunyuanVideoEncodeKeyframesToCond": {"num_frames": 9},
    "GLIGENTextBoxApplyBatchCoords": {
        "gligen_textbox_model": lambda wires: wires.value(None),
        "coordinates": '[{"x": 70, "y": 70}, {"x": 80, "y": 90}]',
    },
    "EncodeVideoComponents": {
        "video": lambda wires: wires.graph.add(
            "CreateVideo", images=wires.value(rand(5, 96, 80, 3)), fps=8.0
        ),
        "keep_proportion": "stretch",
        **_SMALL,
    },
    "DecodeAndSaveVideo": {"tiling": "disabled", "audio_latent": None, "audio_vae": None},
    "LTXVAddGuideMulti": {
        "num_guides": "1",
        "num_guides.image_1": _picture,
        "num_guides.frame_idx_1": 0,
        "num_guides.strength_1": 1.0,
    },
    "LTXVImgToVideoInplaceKJ": {
        "num_images": "1",
        "num_images.image_1": _picture,
        "num_images.index_1": 0,
        "num_images.strength_1": 1.0,
    },
    **dict.fromkeys(("VAEEncodeAdvanced", "PrepForUnsampling", "LatentUpscaleWithVAE"), _SMALL),
    "StableCascade_StageC_VAEEncode_Exact": {"width": 10, "height": 12},
    "VAEStyleTransferLatent": {"style_ref": lambda w: w.value({"samples": rand(*w.scene.latent)})},
    "Lora Loader Stack (rgthree)": {
        "lora_01": _clip_lora,
        "lora_02": lambda wires: wires.library.lora("wan", 0),
    },
    "Power Lora Loader (rgthree)": {
        "lora_1": lambda wires: {"on": True, "lora": _clip_lora(wires), "strength": 0.8},
        "lora_2": lambda wires: {"on": True, "lora": wires.library.lora("wan", 0), "strength": 1},
    },
    "Power Prompt (rgthree)": {"prompt": _with_lora_tag},
    "SDXL Power Prompt - Positive (rgthree)": {"prompt_l": _with_lora_tag},
    "easy fullLoader": {"lora_name": _clip_lora},
    "easy fluxLoader": {"lora_name": _clip_lora},
    "easy loraPromptApply": {"positive": _with_lora_tag},
    "easy loraStackApply": {"lora_stack": lambda w: w.value([[_clip_lora(w), 1.0, 0.8]])},
    "easy styleAlignedBatchAlign": {},
    "easy pipeIn": {"pipe": None},
    "easy pipeEdit": {"pos": None, "neg": None},
    "easy fullkSampler": {"steps": 3, "cfg": 3.0, "seed": 1, "image_output": "Hide"},
    "ACN_AdvancedControlNetApply_v2": {"control_net": _reference_only, "image": _reference},
}
"""Where they differ from the node's defaults. A function is given the `Wires`, and None leaves an
input out."""
MORE_USES = {
    "TeaCache": [
        (FLUX1, {"model_type": "flux", **_CACHING}),
        (FAMILIES["HunyuanVideo"], {"model_type": "hunyuan_video", **_CACHING}),
        (FAMILIES["Lumina 2"], {"model_type": "lumina_2", **_CACHING}),
        (FAMILIES["HiDream"], {"model_type": "hidream_i1_full", **_CACHING}),
    ],
    "WanVideoNAG": [(VARIANTS["Wan 2.1 I2V"], {})],
    "PathchSageAttentionKJ": [(FLUX1, {"sage_attention": "auto"})],
    "ModelPreviewOverrideKJ": [(WAN, {"vae": None})],
    "LTX2SamplingPreviewOverride": [(FAMILIES["LTX-2"], {"vae": None})],
}

_ONLY_WITH_INPUTS = re.compile("easy |ACN_")
"""Many of these nodes download models or run pip, so only those in `INPUTS` are queued."""


def is_wanted(node):
    return takes_and_gives_a_model(node) or _takes_another_model(node)


def may_be_queued(name):
    return name in INPUTS or not _ONLY_WITH_INPUTS.match(name)


def uses(library, name, node):
    """Yields the name of a model, a workflow for `twins`, and the layouts to try it on."""
    first = _chosen(SCENES, name, WAN)
    for scene, given in [(first, INPUTS.get(name, {})), *MORE_USES.get(name, ())]:
        scene = scene.but(cfg=3.0, steps=4).but(**CHANGES.get(name, {}))
        if name.startswith("Re"):  # RES4LYF's patchers know only torch's own linear layers
            scene = scene.but(form="bf16")
        has_two_rows = scene.settings["cfg"] > 1 and takes(node, "MODEL")
        layouts = (ULYSSES, UNSPLIT) if has_two_rows else (ULYSSES,)
        yield scene.model, functools.partial(_workflow, library, name, node, scene, given), layouts


def _chosen(table, name, default):
    return next((value for key, value in table.items() if key in name), default)


def _takes_another_model(node):
    return takes(node, "CLIP") or takes(node, "VAE")


def _workflow(library, name, node, scene, given, graph, loaders):
    is_sampled = "MODEL" in node["output"] or "control_net" in given

    def rewire(wires):
        number, _ = graph.add(name, **_inputs(wires, loaders, name, node, given))
        outputs = [(str(kind), [number, index]) for index, kind in enumerate(node["output"])]
        wires.model = next((link for kind, link in outputs if kind == "MODEL"), wires.model)
        if "control_net" in given:
            wires.positive, wires.negative = (link for _, link in outputs)
        elif _takes_another_model(node):
            _save_results(wires, outputs)
        return scene.rewire and scene.rewire(wires)

    file = library.checkpoint(scene.model, scene.form)
    model = loaders.load("UNETLoader", unet_name=file, weight_dtype=scene.weight_dtype)
    latent = scene.but(rewire=rewire).sample(graph, library, model, cached=False)
    if is_sampled:
        graph.save(latent)


def _inputs(wires, loaders, name, node, given):
    graph, library, scene = wires.graph, wires.library, wires.scene
    files, clip_type = _chosen(ENCODERS, name, ("clip_l clip_g", "sdxl"))

    def pipe():
        kinds = {"model": "MODEL", "latent": "LATENT", "vae": "VAE", "clip": "CLIP"}
        kinds |= {"pos": "CONDITIONING", "neg": "CONDITIONING"}
        return graph.add("easy pipeIn", **{key: by_type[kind]() for key, kind in kinds.items()})

    by_type = {
        "MODEL": lambda: wires.model,
        "CLIP": lambda: encoders.load(loaders, library, files.split(), clip_type),
        "VAE": lambda: loaders.load(
            "VAELoader", vae_name=vaes.write(library, _chosen(VAES, scene.model, "wan21"))
        ),
        "LATENT": lambda: wires.latent,
        "CONDITIONING": lambda: wires.value([[randn(*scene.prompt), scene.conditions]], 5),
        "MASK": lambda: wires.value(rand(1, *scene.latent[-2:])),
        "IMAGE": lambda: _picture(wires),
        "PIPE_LINE": pipe,
    }
    inputs = default_inputs(node)
    fills_all = _takes_another_model(node)
    sockets = {**node["input"].get("optional", {}), **node["input"].get("required", {})}
    for key, (kind, *_) in sockets.items():
        is_filled = fills_all or key in inputs or kind == "MODEL" or key == "latent_image"
        if is_filled and str(kind) in by_type:
            inputs[key] = by_type[kind]()
        elif fills_all and kind == "STRING" and key in inputs:
            inputs[key] = inputs[key] or PROMPT
    if "backend" in inputs:  # it compiles nothing on a CPU, where inductor takes minutes
        inputs["backend"] = "cudagraphs"
    inputs |= {key: value(wires) if callable(value) else value for key, value in given.items()}
    return {key: value for key, value in inputs.items() if given.get(key, key) is not None}


def _save_results(wires, outputs):
    """A text encoder or a VAE that the node gives is used first."""
    graph = wires.graph
    gives_only_text = all(kind == "STRING" for kind, _ in outputs)
    for kind, link in outputs:
        if kind == "CLIP":
            encoders.encode(graph, link, PROMPT)
        elif kind == "VAE":
            graph.save_image(graph.add("VAEDecode", samples=wires.latent, vae=link))
            graph.save(graph.add("VAEEncode", pixels=_picture(wires), vae=link))
        elif kind == "PIPE_LINE":
            positive = [graph.add("easy pipeOut", pipe=link)[0], 2]
            graph.save(graph.add("TensorsAsLatent", value=positive))
        elif kind in ("CONDITIONING", "LATENT", "IMAGE"):
            graph.save(graph.add("TensorsAsLatent", value=link))
        elif gives_only_text:
            graph.save(graph.add("TextAsLatent", text=link))

"""What becomes of each stock node that takes and gives a `MODEL`.

Every node that works is sampled against the stock loader. `docs/compatibility.md` holds `table()`.
"""

import json
from dataclasses import dataclass, field

from shardweave.sharding.tools.harness.graph import randn

from .families import LEARNED, PLANNED
from .scene import FLUX1, FLUX2, WAN, rand
from .variants import VARIANTS, references

GATHERS = "attention's inputs are gathered in every block"
READS_THE_SECOND = "the second model's weights are read from its file as they are merged"
COMPILES = "the workers compile their blocks"
NO_EFFECT = "has no effect on these models, as with the stock loader"

_CFG = WAN.but(cfg=3.0)


@dataclass(frozen=True)
class Use:
    """`inputs` are those that differ from the node's defaults. A function is given the `Wires`."""

    scene: object = WAN
    inputs: dict = field(default_factory=dict)
    cost: str = ""


def use(scene=WAN, cost="", **inputs):
    return Use(scene, inputs, cost)


def _lora(wires):
    return wires.library.lora(wires.scene.model, 0)


def _trained_lora(wires):
    layer = "diffusion_model.blocks.0.ffn.0"
    down = randn(1, 256)
    up = randn(1024, 1)
    return wires.value({f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up})


def _other(wires):
    return wires.graph.stock(wires.library.checkpoint(wires.scene.model, wires.scene.form, 1))


def _value(spec):
    return lambda wires: wires.value(spec)


def _model_patch(kind, **config):
    return lambda wires: wires.graph.add("RandomModelPatch", kind=kind, config=json.dumps(config))


def _vae(wires):
    return wires.graph.add("VAELoader", vae_name=wires.library.wan_vae())


_BF16 = WAN.but(form="bf16")
_LORA = {"lora_name": _lora, "clip": _value(None)}
_SKIP = {"double_layers": "1", "single_layers": "0", "start_percent": 0.0, "end_percent": 1.0}
_CACHE = {"reuse_threshold": 2.0, "start_percent": 0.0, "end_percent": 1.0}
_LONG = WAN.but(latent=(1, 16, 7, 6, 10))

WORKS = {
    "LoraLoader": use(**_LORA),
    "LoraLoaderModelOnly": use(lora_name=_lora),
    "LoraLoaderBypass": use(**_LORA),
    "LoraLoaderBypassModelOnly": use(FLUX2, lora_name=_lora),
    "LoraModelLoader": use(lora=_trained_lora, strength_model=0.02),
    "ModelSamplingSD3": use(),
    "ModelSamplingAuraFlow": use(),
    "ModelSamplingFlux": use(FLUX2),
    "ModelNoiseScale": use(noise_scale=1.5),
    "ModelComputeDtype": use(dtype="fp32"),
    "CFGOverride": use(_CFG, cfg=2.0),
    "CFGNorm": use(_CFG),
    "CFGZeroStar": use(_CFG),
    "RescaleCFG": use(_CFG),
    "RenormCFG": use(FLUX1.but(cfg=3.0)),
    "APG": use(_CFG),
    "TCFG": use(_CFG),
    "FreSca": use(_CFG, freq_cutoff=2),
    "Mahiro": use(_CFG),
    "PerpNeg": use(_CFG, empty_conditioning=_value([[randn(*WAN.prompt), {}]])),
    "LatentApplyOperationCFG": use(
        _CFG, operation=lambda w: w.graph.add("LatentOperationTonemapReinhard", multiplier=1.0)
    ),
    "VideoLinearCFGGuidance": use(FLUX1.but(cfg=3.0, latent=(2, 16, 6, 10))),
    "VideoTriangleCFGGuidance": use(FLUX1.but(cfg=3.0, latent=(2, 16, 6, 10))),
    "Epsilon Scaling": use(scaling_factor=1.2),
    "TemporalScoreRescaling": use(tsr_k=0.5),
    "DifferentialDiffusion": use(VARIANTS["FLUX.2 inpainting mask"]),
    "SkipLayerGuidanceDiT": use(FLUX1.but(cfg=3.0), **_SKIP),
    "SkipLayerGuidanceDiTSimple": use(_CFG, **_SKIP),
    "SkipLayerGuidanceSD3": use(_CFG, layers="1", start_percent=0.0, end_percent=1.0),
    "EasyCache": use(_CFG.but(steps=6), **_CACHE),
    "LazyCache": use(WAN.but(steps=6), **_CACHE),
    "ContextWindowsManual": use(_LONG, context_length=4, context_overlap=1, dim=2),
    "WanContextWindowsManual": use(_LONG, context_length=13, context_overlap=4),
    "ScaleROPE": use(scale_x=2.0, scale_t=0.5),
    "NAGuidance": use(FLUX1),
    "FluxKVCache": use(references().but(steps=3), GATHERS),
    "USOStyleReference": use(
        FLUX1,
        model_patch=_model_patch(
            "SigLIPMultiFeatProjModel", siglip_token_nums=9, siglip_token_dims=32, hidden_size=256
        ),
        clip_vision_output=_value(
            {
                "object": {
                    "all_hidden_states": randn(1, 20, 9, 32),
                    "penultimate_hidden_states": randn(1, 9, 32),
                }
            }
        ),
    ),
    "WanUni3CControlnetApply": use(
        VARIANTS["Wan 2.1 I2V"],
        model_patch=_model_patch(
            "comfy.ldm.wan.uni3c.WanUni3CControlnet",
            **dict.fromkeys(("conv_out_dim", "time_embed_dim", "out_proj_dim"), 256),
            dim=128,
            ffn_dim=128,
            num_heads=2,
            num_layers=2,
            mid_channels=8,
        ),
        vae=_vae,
        render_video=_value(rand(9, 144, 112, 3)),
    ),
    "WanInfiniteTalkToVideo": use(
        VARIANTS["Wan 2.1 I2V"].but(model="wan_i2v_640"),
        mode="single_speaker",
        model_patch=_model_patch(
            "MultiTalkModelPatch", in_dim=640, intermediate_dim=8, out_dim=16, num_layers=2
        ),
        positive=lambda wires: wires.positive,
        negative=lambda wires: wires.negative,
        vae=_vae,
        start_image=_value(rand(1, 144, 112, 3)),
        audio_encoder_output_1=_value({"encoded_audio_all_layers": [randn(1, 30, 768)] * 13}),
        width=112,
        height=144,
        length=9,
    ),
    "ModelMergeSimple": use(_BF16, READS_THE_SECOND, model2=_other, ratio=0.7),
    "ModelMergeBlocks": use(_BF16, READS_THE_SECOND, model2=_other, input=0.7),
    "ModelMergeAdd": use(_BF16, READS_THE_SECOND, model2=_other),
    "ModelMergeSubtract": use(_BF16, READS_THE_SECOND, model2=_other),
    "ModelMergeFlux1": use(
        FLUX1.but(form="bf16"), READS_THE_SECOND, model2=_other, **{"double_blocks.1.": 0.5}
    ),
    "ModelMergeWAN2_1": use(_BF16, READS_THE_SECOND, model2=_other, **{"blocks.1.": 0.5}),
    "TorchCompileModel": use(cost=COMPILES, backend="cudagraphs"),
    "UNetTemporalAttentionMultiply": use(cost=NO_EFFECT, self_structural=1.5),
    "wanBlockSwap": use(cost=NO_EFFECT),
}

IN_0_33 = {
    "ModelAttentionBackend": use(cost=NO_EFFECT),
    "LTXVSpatioTemporalGuidance": use(PLANNED["LTX-2"], blocks="1"),
    "LTXVModalityGuidance": use(PLANNED["LTX-2"]),
    "WanAnimate2Cache": use(LEARNED["Wan Animate 2"].but(steps=3), GATHERS),
}
"""These are tested only in a ComfyUI that has them."""

LEFT_TO_STOCK = {
    "MultiGPU_WorkUnits": "it copies the model to other GPUs: use `replicas` on the layout",
}
SELECTING = ["SelectModelDevice"]
"""Tested in `simulated/test_other_kinds.py`."""

ON_UNETS = """
    FreeU FreeU_V2 HyperTile PatchModelAddDownscale TomePatchModel PerturbedAttentionGuidance
    UNetCrossAttentionMultiply UNetSelfAttentionMultiply ModelSamplingDiscrete
    ModelSamplingContinuousEDM ModelSamplingContinuousV SelfAttentionGuidance
    """.split()  # noqa: SIM905
ON_QWEN = ["QwenImageDiffsynthControlnet"]
"""One of `families.PLANNED_VARIANTS`."""

UNTESTED = """
    AnimaLLLiteApply ARVideoI2V ChromaRadianceOptions HiDreamO1PatchSeamSmoothing
    HypernetworkLoader LTXVContextWindows LTXVReferenceAudio MiniMaxH3SigmaShift ModelSamplingLTXV
    ModelSamplingStableCascade SUPIRApply TripoSplatSamplingPreview ZImageFunControlnet
    ModelMergeAuraflow ModelMergeCosmos7B ModelMergeCosmos14B ModelMergeCosmosPredict2_2B
    ModelMergeCosmosPredict2_14B ModelMergeKrea2 ModelMergeLTXV ModelMergeMochiPreview
    ModelMergeQwenImage ModelMergeSD1 ModelMergeSD2 ModelMergeSDXL ModelMergeSD3_2B
    ModelMergeSD35_Large
    """.split()  # noqa: SIM905


def takes(node, wire):
    """`node` is an entry of ComfyUI's `/object_info`."""
    inputs = {**node["input"].get("required", {}), **node["input"].get("optional", {})}
    return any(kind == wire for kind, *_ in inputs.values())


def takes_and_gives_a_model(node):
    return "MODEL" in node["output"] and takes(node, "MODEL")


def default_inputs(node):
    """The required ones, with None for a link."""
    inputs = {}
    for key, (kind, *more) in node["input"].get("required", {}).items():
        options = more[0] if more else {}
        choices = kind if isinstance(kind, list) else options.get("options")
        inputs[key] = options.get("default", choices[0] if choices else None)
    return inputs


def table():
    costs = {}
    for name, entry in WORKS.items():
        costs.setdefault(entry.cost, []).append(name)
    rows = [(f"Works: {cost}" if cost else "Works", names) for cost, names in costs.items()]
    rows += [("Works on UNets", ON_UNETS), ("Works on Qwen-Image", ON_QWEN)]
    rows += [("New in 0.33, and tested there", IN_0_33)]
    rows += [(f"Left to stock, since {reason}", [name]) for name, reason in LEFT_TO_STOCK.items()]
    rows += [("The model runs on the card that it names. `cpu` leaves it to stock", SELECTING)]
    rows += [("Made for one other family, and not tested. The rules below apply", UNTESTED)]
    lines = [f"| {verdict} | {', '.join(f'`{n}`' for n in sorted(v))} |" for verdict, v in rows]
    return "\n".join(["| Verdict | Nodes |", "|---|---|", *lines])

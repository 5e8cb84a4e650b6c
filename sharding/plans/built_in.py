"""The plans for ComfyUI's own families. Any other model's blocks are found by their structure."""

from __future__ import annotations

from typing import Any

from .plan import Blocks, Plan


def _plan(family: str, classes: str, *blocks: Blocks, **more: Any) -> Plan:
    return Plan(family, tuple(f"comfy.ldm.{name}" for name in classes.split()), blocks, **more)


def _wan(family: str, classes: str, *more: Blocks) -> Plan:
    return _plan(family, classes, Blocks("blocks"), *more, embedders=("text_embedding",))


_FLUX = (Blocks("double_blocks"), Blocks("single_blocks"))
_VACE = Blocks("vace_blocks", after=lambda model: model.vace_layers_mapping)
_AUDIO = Blocks(
    "audio_injector.injector",
    splits=False,
    after=lambda model: model.audio_injector.injected_block_id,
)
_FACE = Blocks(
    "face_adapter.fuser_blocks",
    splits=False,
    after=lambda model: {5 * i: i for i in range(len(model.face_adapter.fuser_blocks))},
)

PLANS = (
    _plan("FLUX", "flux.model.Flux", *_FLUX, embedders=("txt_in",)),
    _plan("Chroma", "chroma.model.Chroma chroma_radiance.model.ChromaRadiance", *_FLUX),
    _plan("HunyuanVideo", "hunyuan_video.model.HunyuanVideo", *_FLUX),
    _wan("Wan", "wan.model.WanModel wan.model.CameraWanModel wan.model.HumoWanModel"),
    _wan("Wan VACE", "wan.model.VaceWanModel", _VACE),
    _wan("Wan S2V", "wan.model.WanModel_S2V", _AUDIO),
    _wan("Wan Animate", "wan.model_animate.AnimateWanModel", _FACE),
    _wan("Wan SCAIL", "wan.model.SCAILWanModel wan.model.SCAIL2WanModel"),
    _plan(
        "Qwen-Image",
        "qwen_image.model.QwenImageTransformer2DModel",
        Blocks("transformer_blocks"),
        heads="transformer_blocks.0.num_attention_heads",
    ),
    _plan(
        "LTX",
        "lightricks.model.LTXVModel lightricks.av_model.LTXAVModel",
        Blocks("transformer_blocks"),
        heads="num_attention_heads",
    ),
    _plan(
        "Z-Image and Lumina 2",
        "lumina.model.NextDiT lumina.model.NextDiTPixelSpace",
        Blocks("context_refiner", splits=False),
        Blocks("siglip_refiner", splits=False),
        Blocks("noise_refiner"),
        Blocks("layers"),
        heads="n_heads",
    ),
    _plan(
        "Kandinsky 5",
        "kandinsky5.model.Kandinsky5",
        Blocks("text_transformer_blocks", splits=False),
        Blocks("visual_transformer_blocks"),
        heads="visual_transformer_blocks.0.self_attention.num_heads",
    ),
    _plan("ERNIE", "ernie.model.ErnieImageModel", Blocks("layers")),
    _plan(
        "Cosmos and Anima",
        "cosmos.model.GeneralDIT cosmos.predict2.MiniTrainDIT anima.model.Anima",
        Blocks("blocks"),
    ),
)

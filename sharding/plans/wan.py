"""Wan 2.1 and 2.2, with the variants that have a class of their own."""

from dataclasses import replace

from .vocabulary import Blocks, Frames, Plan, Stage, Tokens

_BLOCKS = Blocks(
    "blocks",
    {"x": Tokens("video"), "freqs": Tokens("video"), "e": Frames("video", ndim=4)},
    returns=("video",),
    whole="context context_img_len audio",
    attention="self_attn",
    sequence="video",
)
_HEAD = Stage("head", {"x": Tokens("video"), "e": Frames("video", ndim=3)}, returns=("video",))

_VACE = replace(
    _BLOCKS,
    path="vace_blocks",
    arguments={"c": Tokens("video"), **_BLOCKS.arguments},
    returns=("video", "video"),
    after=lambda model: model.vace_layers_mapping,
)
_HUMO = replace(_BLOCKS, full_length=("audio_cross_attn_wrapper",))
_AUDIO = Blocks(
    "audio_injector.injector", after=lambda model: model.audio_injector.injected_block_id
)
_FACE = Blocks(
    "face_adapter.fuser_blocks",
    after=lambda model: {5 * i: i for i in range(len(model.face_adapter.fuser_blocks))},
)


def _plan(family: str, classes: str, *blocks: Blocks) -> Plan:
    names = tuple(f"comfy.ldm.wan.{name}" for name in classes.split())
    return Plan(family, names, blocks, _HEAD, embedders=("text_embedding",))


PLANS = (
    _plan("Wan", "model.WanModel model.CameraWanModel", _BLOCKS),
    _plan("Wan VACE", "model.VaceWanModel", _BLOCKS, _VACE),
    _plan("Wan S2V", "model.WanModel_S2V", _BLOCKS, _AUDIO),
    _plan("Wan HuMo", "model.HumoWanModel", _HUMO),
    _plan("Wan Animate", "model_animate.AnimateWanModel", _BLOCKS, _FACE),
    _plan("Wan SCAIL", "model.SCAILWanModel model.SCAIL2WanModel", _BLOCKS),
)

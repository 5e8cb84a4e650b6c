"""LTX-Video, and LTX-2, whose few audio tokens every worker computes whole."""

from dataclasses import replace
from typing import Any

from .vocabulary import Band, Blocks, Custom, Frames, Mask, Plan, Stage, Tokens


def _rope(value: Any, own: Any) -> Any:
    """Tensors and a flag. Older ComfyUI puts the heads before the tokens, in four dimensions."""
    *tensors, flag = value
    return (*(own.take(tensor, 2 if tensor.ndim == 4 else 1) for tensor in tensors), flag)


def _timestep(value: Any, own: Any) -> Any:
    """A `CompressedTimestep`, with one entry for all tokens, for each frame or for each token."""
    if value.num_frames * value.patches_per_frame == 1:
        return value
    return type(value)(own.frames(value.data), own.run(value.num_frames), per_frame=True)


def _guides(mask: Any, tokens: int) -> list[Band]:
    start = mask.guide_start
    stop = mask.guide_start + mask.tracked_count
    masks = {(0, start): mask.noisy_mask, (start, stop): mask.tracked_mask, (stop, tokens): None}
    return [Band(*queries, part) for queries, part in masks.items()]


_ROPE = Custom("video", _rope)
_TIMESTEP = Custom("video", _timestep)
_GUIDES = Mask("video", _guides)

_VIDEO = Blocks(
    "transformer_blocks",
    {
        "x": Tokens("video"),
        "pe": _ROPE,
        "timestep": Frames("video", ndim=3),
        "self_attention_mask": _GUIDES,
    },
    returns=("video",),
    whole="context attention_mask prompt_timestep",
    attention="attn1",
    sequence="video",
)
_WITH_AUDIO = replace(
    _VIDEO,
    arguments={
        "x.0": Tokens("video"),
        "v_pe": _ROPE,
        "v_cross_pe": _ROPE,
        "v_timestep": _TIMESTEP,
        "v_cross_scale_shift_timestep": _TIMESTEP,
        "v_cross_gate_timestep": _TIMESTEP,
        "self_attention_mask": _GUIDES,
    },
    returns=("video", ""),
    whole="v_context a_context attention_mask v_prompt_timestep a_prompt_timestep a_timestep "
    "a_pe a_cross_pe a_cross_scale_shift_timestep a_cross_gate_timestep",
    split_keys=("video_to_audio_attn",),
)

_FINAL = Stage("proj_out", {"input": Tokens("video")}, returns=("video",))
_HEADS = "num_attention_heads"
PLANS = (
    Plan("LTX-Video", ("comfy.ldm.lightricks.model.LTXVModel",), (_VIDEO,), _FINAL, _HEADS),
    Plan("LTX-2", ("comfy.ldm.lightricks.av_model.LTXAVModel",), (_WITH_AUDIO,), _FINAL, _HEADS),
)

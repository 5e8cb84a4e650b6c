"""Qwen-Image, with Edit and Layered."""

from typing import Any

from .vocabulary import Blocks, Mask, Plan, Positions, Stage, Tokens


def _over_all_keys(text_mask: Any, tokens: int) -> Any:
    mask = text_mask.new_zeros((len(text_mask), 1, tokens))
    mask[:, 0, : text_mask.shape[1]] = text_mask
    return mask


_BLOCKS = Blocks(
    "transformer_blocks",
    {
        "hidden_states": Tokens("img"),
        "encoder_hidden_states": Tokens("txt"),
        "encoder_hidden_states_mask": Mask("txt+img", _over_all_keys),
        "image_rotary_emb": Tokens("txt+img", dim=2),
        "timestep_zero_index": Positions("img"),
    },
    returns=("txt", "img"),
    whole="temb",
    attention="attn",
    sequence="txt+img",
)

PLANS = (
    Plan(
        "Qwen-Image",
        ("comfy.ldm.qwen_image.model.QwenImageTransformer2DModel",),
        (_BLOCKS,),
        Stage("proj_out", {"input": Tokens("img")}, returns=("img",)),
        heads="transformer_blocks.0.num_attention_heads",
    ),
)

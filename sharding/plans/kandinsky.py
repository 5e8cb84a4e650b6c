"""Kandinsky 5, for video and images."""

from .vocabulary import Blocks, Plan, Tokens

_VISUAL = Blocks(
    "visual_transformer_blocks",
    {"visual_embed": Tokens("video"), "freqs": Tokens("video")},
    returns=("video",),
    whole="text_embed time_embed",
    attention="self_attention",
    sequence="video",
)

PLANS = (
    Plan(
        "Kandinsky 5",
        ("comfy.ldm.kandinsky5.model.Kandinsky5",),
        (Blocks("text_transformer_blocks"), _VISUAL),
        heads="visual_transformer_blocks.0.self_attention.num_heads",
    ),
)

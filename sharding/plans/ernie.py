"""ERNIE-Image."""

from .vocabulary import Blocks, Plan, Stage, Tokens

_LAYERS = Blocks(
    "layers",
    {"x": Tokens("all"), "rotary_pos_emb": Tokens("all")},
    returns=("all",),
    whole="temb attention_mask",
    attention="self_attention",
    sequence="all",
)
_FINAL = Stage("final_linear", {"input": Tokens("all")}, returns=("all",))

PLANS = (Plan("ERNIE", ("comfy.ldm.ernie.model.ErnieImageModel",), (_LAYERS,), _FINAL),)

"""Anima and both generations of Cosmos, whose blocks take a grid of frames, rows and columns."""

from .vocabulary import Blocks, Frames, Plan, Tokens

_GRID = Tokens("video", grid=3)
_FRAMES = Frames("video", ndim=3)

_SECOND = Blocks(
    "blocks",
    {
        "x_B_T_H_W_D": _GRID,
        "extra_per_block_pos_emb": _GRID,
        "rope_emb_L_1_1_D": Tokens("video"),
        "emb_B_T_D": _FRAMES,
        "adaln_lora_B_T_3D": _FRAMES,
    },
    returns=("video",),
    whole="crossattn_emb",
    attention="self_attn",
    sequence="video",
)
_FIRST = Blocks(
    "blocks",
    {"x": Tokens("video", dim=0, grid=3), "rope_emb_L_1_1_D": Tokens("video", dim=0)},
    returns=("video",),
    whole="emb_B_D crossattn_emb crossattn_mask adaln_lora_B_3D",
    attention="blocks.0",
    sequence="video",
)

PLANS = (
    Plan("Anima", ("comfy.ldm.anima.model.Anima",), (_SECOND,)),
    Plan("Cosmos Predict2", ("comfy.ldm.cosmos.predict2.MiniTrainDIT",), (_SECOND,)),
    Plan("Cosmos", ("comfy.ldm.cosmos.model.GeneralDIT",), (_FIRST,)),
)

"""FLUX.2 (dev and Klein) and FLUX.1 (with Kontext and Fill), which share one class."""

from .vocabulary import Blocks, Plan, Positions, Stage, Tokens

DOUBLE = Blocks(
    "double_blocks",
    {
        "img": Tokens("img"),
        "txt": Tokens("txt"),
        "pe": Tokens("txt+img", dim=2),
        "modulation_dims_img": Positions("img"),
        "modulation_dims_txt": Positions("txt"),
    },
    returns=("img", "txt"),
    whole="vec attn_mask",
    attention="",
    sequence="txt+img",
)
SINGLE = Blocks(
    "single_blocks",
    {
        "x": Tokens("txt+img"),
        "pe": Tokens("txt+img", dim=2),
        "modulation_dims": Positions("txt+img"),
    },
    returns=("txt+img",),
    whole="vec attn_mask",
    options={"img_slice": Positions("txt+img")},
    attention="",
    sequence="txt+img",
)
FINAL = Stage(
    "final_layer", {"x": Tokens("img"), "modulation_dims": Positions("img")}, ("img",), whole="vec"
)

PLANS = (
    Plan("FLUX", ("comfy.ldm.flux.model.Flux",), (DOUBLE, SINGLE), FINAL, embedders=("txt_in",)),
)

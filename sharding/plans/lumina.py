"""Z-Image and Lumina 2. The image is refined by itself, and then joined to the text."""

from dataclasses import replace

from .vocabulary import Blocks, Plan, Positions, Stage, Tokens


def _blocks(path: str, stream: str) -> Blocks:
    tokens = Tokens(stream)
    return Blocks(
        path,
        {"x": tokens, "freqs_cis": tokens, "timestep_zero_index": Positions(stream)},
        returns=(stream,),
        whole="x_mask adaln_input",
        attention="attention",
        sequence=stream,
        repeats="n_rep",
    )


_BLOCKS = (
    Blocks("context_refiner"),
    Blocks("siglip_refiner"),
    replace(_blocks("noise_refiner", "img"), gather=True),
    _blocks("layers", "all"),
)
_FINAL = Stage(
    "final_layer", {"x": Tokens("all"), "timestep_zero_index": Positions("all")}, ("all",), "c"
)

PLANS = (
    Plan("Z-Image and Lumina 2", ("comfy.ldm.lumina.model.NextDiT",), _BLOCKS, _FINAL, "n_heads"),
    Plan(
        "Z-Image on pixels", ("comfy.ldm.lumina.model.NextDiTPixelSpace",), _BLOCKS, None, "n_heads"
    ),
)

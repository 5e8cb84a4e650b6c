"""The inputs of a stock node, for a node of ours that takes its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_api.latest import io

_KINDS = {
    "MODEL": io.Model,
    "VAE": io.Vae,
    "INT": io.Int,
    "FLOAT": io.Float,
    "CONDITIONING": io.Conditioning,
    "LATENT": io.Latent,
}


def inputs_of(node: Any, tooltips: Mapping[str, str] | None = None) -> list[io.Input]:
    """Reads them anew, so that samplers which other packs add are listed too. `tooltips` are for
    the inputs that have none."""
    inputs = []
    for name, (kind, *more) in node.INPUT_TYPES()["required"].items():
        settings = {"tooltip": (tooltips or {}).get(name), **dict(*more), "advanced": None}
        if isinstance(kind, str):
            inputs.append(_KINDS[kind].Input(name, **settings))
        else:
            inputs.append(io.Combo.Input(name, options=list(kind), **settings))
    return inputs

"""The inputs and outputs of a stock node, for a node of ours that takes its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from comfy_api.latest import io

_KINDS = {
    "MODEL": io.Model,
    "CLIP": io.Clip,
    "VAE": io.Vae,
    "INT": io.Int,
    "FLOAT": io.Float,
    "CONDITIONING": io.Conditioning,
    "LATENT": io.Latent,
}


def inputs_of(
    node: Any,
    tooltips: Mapping[str, str] | None = None,
    more_options: Mapping[str, Sequence[str]] | None = None,
) -> list[io.Input]:
    """Reads them anew, so that samplers which other packs add are listed too. `tooltips` are for
    the inputs that have none. `more_options` are added to those of a list."""
    inputs = []
    types = node.INPUT_TYPES()
    for name, (kind, *more) in {**types["required"], **types.get("optional", {})}.items():
        settings = {"tooltip": (tooltips or {}).get(name), **dict(*more)}
        if name in types["required"]:
            settings["advanced"] = None
        settings["optional"] = name not in types["required"]
        if isinstance(kind, str) and kind != "COMBO":
            inputs.append(_KINDS[kind].Input(name, **settings))
            continue
        options = settings.pop("options", kind)  # nodes of the newer kind list them there
        settings.pop("multiselect", None)
        options = list(dict.fromkeys([*options, *(more_options or {}).get(name, ())]))
        inputs.append(io.Combo.Input(name, options=options, **settings))
    return inputs


def outputs_of(node: Any) -> list[io.Output]:
    names = getattr(node, "RETURN_NAMES", None) or node.RETURN_TYPES
    pairs = zip(node.RETURN_TYPES, names, strict=True)
    return [_KINDS[kind].Output(display_name=name) for kind, name in pairs]

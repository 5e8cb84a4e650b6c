"""Deals the rows of a call's batch to replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..model.call import Call
from ..shares import evenly
from .objects import opaque_objects

_OPTIONS = "transformer_options"
_FOR_EACH_CHUNK = ("cond_or_uncond", "uuids")


def batch_of(call: Call) -> int:
    return len(_tensors(call)[0])


def divisible_rows(call: Call) -> int:
    """Into how many parts the batch can be cut: 1 if some argument does not plainly follow or
    ignore it. Stable Video Diffusion has a row for each frame, and keeps a clip's together."""
    rows = batch_of(call)
    plain = all(len(tensor) in (1, rows) for tensor in _tensors(call))
    frames = int(call.arguments.get("num_video_frames") or 1)
    return (
        rows // frames
        if plain and not rows % frames and not any(opaque_objects(_inputs(call), ""))
        else 1
    )


def deal(call: Call, parts: int) -> list[Call]:
    if parts == 1:
        return [call]
    rows, units = batch_of(call), divisible_rows(call)
    size = rows // units
    return [_take(call, range(r.start * size, r.stop * size), rows) for r in evenly(units, parts)]


def join(outputs: Sequence[Any]) -> Any:
    """Of the parts that `deal` made. A model with sound gives a list of tensors."""
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *parts: torch.cat(parts), *outputs)


def _tensors(call: Call) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(_inputs(call)) if isinstance(leaf, Tensor) and leaf.ndim]


def _take(call: Call, own: range, rows: int) -> Call:
    def take(tensor: Tensor) -> Tensor:
        return tensor[own.start : own.stop] if tensor.ndim and len(tensor) == rows else tensor

    options = dict(call.arguments.get(_OPTIONS, {}))
    for name in _FOR_EACH_CHUNK:
        if chunks := options.get(name):
            options[name] = [chunks[row * len(chunks) // rows] for row in own]
    taken = tree_map_only(Tensor, take, _inputs(call))
    return replace(call, arguments={**call.arguments, **taken, _OPTIONS: options})


def _inputs(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.arguments.items() if name != _OPTIONS}

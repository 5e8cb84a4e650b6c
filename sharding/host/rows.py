"""Deals the rows of a call's batch to replicas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.call import Call
from ..parallel.partition import share
from .objects import opaque_objects

_OPTIONS = "transformer_options"
_FOR_EACH_CHUNK = ("cond_or_uncond", "uuids")


def divisible_rows(call: Call) -> int:
    """The batch size, or 1 if some argument does not plainly follow or ignore the batch."""
    inputs = _inputs(call)
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim]
    rows = len(tensors[0])
    plain = all(len(tensor) in (1, rows) for tensor in tensors)
    return rows if plain and not any(opaque_objects(inputs, "")) else 1


def deal(call: Call, parts: int) -> list[Call]:
    if parts == 1:
        return [call]
    rows = divisible_rows(call)
    return [_take(call, share(rows, parts, part), rows) for part in range(parts)]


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

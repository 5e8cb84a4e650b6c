"""LoRAs and other patches of weights: how they travel, and when a merge of them still holds."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..errors import ShardweaveError
from ..protocol.messages import Serialized
from ..tensors.deferred import Deferred
from ..tensors.weights import take_apart
from ..weights.merge import WeightPatches
from . import serialize
from .mirror.watch import checksum
from .verdict import NeedsStock


def serialize_patches(patches: WeightPatches, device: torch.device) -> Serialized[WeightPatches]:
    try:
        with contextlib.nullcontext() if patches.is_empty else serialize.node_code_by_value():
            return serialize.dumps(patches, device)
    except ShardweaveError:
        raise
    except Exception as error:  # pickling runs the object's own code, which may raise anything
        raise NeedsStock(f"A patch of its weights cannot be sent ({error}).") from error


def mark_of_patches(patches: WeightPatches, code: object) -> object:
    """It is equal for two merges that give the same weights. A node may fill a tensor anew, so it
    goes by values. `code` stands for the functions that nodes have replaced."""
    if patches.is_empty:
        return patches.dynamic_dtype
    return mark_of([patches.fixed, patches.hooked]), patches.dynamic_dtype, code


def sketch_of_patches(patches: dict[str, list[Any]]) -> object:
    """It is cheap, and nearly always tells two sets of LoRAs apart. No merge may rely on it."""
    strengths = {key: [patch[0] for patch in some] for key, some in patches.items()}
    return strengths, mark_of(patches[min(patches)] if patches else None)


def mark_of(value: Any) -> object:
    """It is equal for equal values, for as long as both are kept."""
    if isinstance(value, serialize.VALUES):
        return value
    if isinstance(value, Deferred) and value.notes.memory is None:  # another model's weight
        return id(value.notes), id(value.notes.writes), value.shape, value.storage_offset()
    if isinstance(value, Tensor):
        parts = take_apart(value.hold() if isinstance(value, Deferred) else value)[1]
        is_plain = not hasattr(value, "__tensor_flatten__")
        return value.shape, value.dtype, [checksum(p) if is_plain else mark_of(p) for p in parts]
    if isinstance(value, dict):
        return {key: mark_of(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(mark_of, value))
    if type(value).__module__.startswith("comfy.weight_adapter"):
        return type(value), mark_of(value.weights)
    if not serialize.is_node_code(str(getattr(value, "__module__", ""))):
        return id(value)
    try:  # a node's function or adapter, with all that it holds
        with serialize.node_code_by_value():
            return hash(serialize.dumps(value, serialize.NO_DEVICE).data)
    except Exception:  # sending it will fail too, and say why
        return object()

"""Cuts a linear layer down to some of its output features, whatever the format of its weight.

Each plain tensor of the weight that has so many entries for each feature is cut, and the others
stay. That is a guess for a format that nobody has seen, so a caller must try it first.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .encoded import Encoded
from .views import as_bytes, from_bytes
from .weights import Absent, take_apart


def can_cut(layer: Any) -> bool:
    """False where something is done to the whole weight at each use, as by a LoRA on GGUF."""

    def is_as_stored(tensor: Tensor) -> bool:
        if isinstance(tensor, Encoded):
            return not (tensor.encoding.finish or tensor.encoding.interleaved_heads)
        return not isinstance(tensor, Absent)

    has_functions = layer.weight_function or layer.bias_function
    return not has_functions and all(map(is_as_stored, _parameters(layer).values()))


def format_of(layer: Any) -> Hashable:
    """Layers for which this is the same are cut in the same way."""
    forms = []
    for recipe, parts in map(take_apart, _parameters(layer).values()):
        sizes = tuple((part.shape, part.dtype) for part in parts)
        forms.append((recipe.shape, recipe.dtype, repr(recipe.context), sizes))
    return type(layer), *forms


@contextmanager
def with_features(layer: Any, features: Sequence[range]) -> Iterator[None]:
    """Inside, the layer computes only those."""
    before = _parameters(layer)
    layer._parameters.update({name: take_features(t, features) for name, t in before.items()})
    try:
        yield
    finally:
        layer._parameters.update(before)


def take_features(tensor: Tensor, features: Sequence[range]) -> Tensor:
    """A view, where the features are one run."""
    recipe, parts = take_apart(tensor)
    total = recipe.shape[0]
    count = sum(map(len, features))
    shape = (count, *recipe.shape[1:])

    def take(part: Tensor) -> Tensor:
        if not part.ndim or len(part) % total:
            return part
        by_feature = as_bytes(part).view(total, -1)
        pieces = [by_feature[run.start : run.stop] for run in features]
        data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return from_bytes(data.flatten(), part.dtype, (len(part) // total * count, *part.shape[1:]))

    def is_shape(value: Any) -> bool:
        return isinstance(value, tuple) and value == recipe.shape

    context = tree_map(lambda v: shape if is_shape(v) else v, recipe.context, is_leaf=is_shape)
    return replace(recipe, shape=shape, context=context).build(list(map(take, parts)))


def _parameters(layer: Any) -> dict[str, Tensor]:
    named = ((name, layer._parameters.get(name)) for name in ("weight", "bias"))
    return {name: tensor for name, tensor in named if tensor is not None}

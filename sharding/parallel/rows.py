"""Slices, splits and joins tensors by rows, and makes zeroed ones, working on their bytes.

That covers narrow dtypes, and `QuantizedTensor`s of any layout with their scales. Nothing is
dequantized. Results are copies or views of the input's own bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FormatError
from ..tensors.views import as_bytes, from_bytes
from ..tensors.weights import Recipe, take_apart

_TRIED_ROWS = [1 << power for power in range(10)]


class _Grain(NamedTuple):
    """A part has `own` rows for each started block of `block` rows of the tensor."""

    block: int
    own: int

    def rows(self, rows: int) -> int:
        return -(-rows // self.block) * self.own


def take(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Rows `start` up to `stop`."""
    return _take(tensor, _grains(tensor), start, stop)


def split(tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    grains = _grains(tensor)
    if sum(sizes) != len(tensor):
        raise FormatError(f"The sizes add up to {sum(sizes)}, but there are {len(tensor)} rows.")
    return [_take(tensor, grains, *span) for span in pairwise(accumulate(sizes, initial=0))]


def join(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        raise FormatError("There are no tensors to join.")
    grains = _grains(max(tensors, key=len))
    recipes, parts = zip(*map(take_apart, tensors), strict=True)
    total = sum(map(len, tensors))
    recipe, *others = (_resized(recipe, total) for recipe in recipes)
    if any(replace(other, attributes={}) != replace(recipe, attributes={}) for other in others):
        raise FormatError("Only tensors of one dtype, format and row length can be joined.")
    _check_cuts(grains, [*accumulate(map(len, tensors))], total)
    joined = []
    for grain, pieces in zip(grains, zip(*parts, strict=True), strict=True):
        first = pieces[0]
        data = [as_bytes(piece) for piece in pieces]
        if grain:
            shape = (grain.rows(total), *first.shape[1:])
            first = from_bytes(torch.cat(data), first.dtype, shape)
        elif not all(torch.equal(data[0], other) for other in data):
            raise FormatError(
                "These tensors have different scales for the whole tensor, so joining them would "
                "change their values. Dequantize them first."
            )
        joined.append(first)
    return recipe.build(joined)


def zeros_like(tensor: Tensor, rows: int | None = None) -> Tensor:
    """Zero bytes in the same format, with `rows` rows if given. A scale for the whole tensor is
    kept, so that the result can be joined to the original. (e8m0 has no zero: that is 2**-127.)"""
    recipe, parts = take_apart(tensor)
    if recipe.subclass is None and rows is None:
        return recipe.build([_zeros(tensor, tensor.shape)])
    grains = _grains(tensor)
    rows = len(tensor) if rows is None else rows
    zeroed = [
        _zeros(part, (grain.rows(rows), *part.shape[1:])) if grain else part
        for part, grain in zip(parts, grains, strict=True)
    ]
    return _resized(recipe, rows).build(zeroed)


def _take(tensor: Tensor, grains: list[_Grain | None], start: int, stop: int) -> Tensor:
    if not 0 <= start <= stop <= len(tensor):
        raise FormatError(
            f"Rows {start} to {stop} are not within the {len(tensor)} that there are."
        )
    _check_cuts(grains, [start, stop] if start < stop else [], len(tensor))
    recipe, parts = take_apart(tensor)
    cut = [
        part[grain.rows(start) :][: grain.rows(stop - start)] if grain else part
        for part, grain in zip(parts, grains, strict=True)
    ]
    return _resized(recipe, stop - start).build(cut)


def _check_cuts(grains: list[_Grain | None], cuts: list[int], end: int) -> None:
    block = max(grain.block for grain in grains if grain)
    for cut in cuts:
        if cut % block and cut != end:
            raise FormatError(
                f"This format keeps its scales in blocks of {block} rows, so it cannot be cut or "
                f"joined at row {cut}. Use a multiple of {block}."
            )


def _grains(tensor: Any) -> list[_Grain | None]:
    """How each part follows the rows, or None where it holds for all of them.

    No layout says so, and a tiled scale looks just like one for each row. So the layout quantizes
    a few small tensors, and the shapes that come out tell.
    """
    if tensor.ndim == 0:
        raise FormatError("A 0-D tensor has no rows.")
    recipe, parts = take_apart(tensor)
    if recipe.subclass is None:
        return [_Grain(1, 1)]
    if not hasattr(tensor, "requantize_from_float") or getattr(tensor.params, "transposed", False):
        raise FormatError(f"The bytes of this {type(tensor).__name__} do not lie in rows.")
    trials = [
        take_apart(tensor.requantize_from_float(parts[0].new_ones(shape, dtype=tensor.dtype)))[1]
        for shape in ((rows, *tensor.shape[1:]) for rows in _TRIED_ROWS)
    ]
    grains: list[_Grain | None] = []
    for part, (one, *more) in zip(parts, zip(*trials, strict=True), strict=True):
        same = sum(other.shape == one.shape for other in more)
        if same == len(more) or (part.numel() == 1 and len(tensor) > _TRIED_ROWS[same]):
            grains.append(None)
            continue
        grains.append(grain := _Grain(_TRIED_ROWS[same], len(one)))
        if len(part) != grain.rows(len(tensor)) or len(more[-1]) != grain.rows(_TRIED_ROWS[-1]):
            raise FormatError(f"The scales of this {type(tensor).__name__} do not lie in rows.")
    return grains


def _resized(recipe: Recipe, rows: int) -> Recipe:
    shape = (rows, *recipe.shape[1:])
    context = recipe.context
    if recipe.subclass is not None:  # comfy-kitchen takes the shape from here
        fields = {**context["non_tensor_fields"], "orig_shape": shape}
        context = {**context, "non_tensor_fields": fields}
    return replace(recipe, shape=shape, context=context)


def _zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    size = torch.Size(shape).numel() * like.element_size()
    return from_bytes(torch.zeros(size, dtype=torch.uint8, device=like.device), like.dtype, shape)

"""Views of split tensors. Each rule returns NotImplemented where the tokens must be gathered."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...parallel.sequence.partition import Partition
from ..tensor import Spec, SplitTensor, dense_strides, resized
from . import ownership

aten = torch.ops.aten

Geometry = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""


def permute(tensor: SplitTensor, dims: Sequence[int]) -> Any:
    dims = tuple(dim % tensor.ndim for dim in dims)
    local = tensor.local.permute(dims)
    return _view(tensor, aten.permute.default, (dims,), local, dims.index(tensor.axis))


def transpose(tensor: SplitTensor, one: int = 0, other: int = -1) -> Any:
    dims = list(range(tensor.ndim))
    dims[one] = other
    dims[other] = one
    return permute(tensor, dims)


def slice_(
    tensor: SplitTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    dim %= tensor.ndim
    start, end, _ = slice(start, end).indices(tensor.shape[dim])
    args = (dim, start, end, step)
    if start >= end:
        return tensor.local.new_empty(resized(tensor.shape, dim, 0))
    if dim != tensor.axis:
        local = aten.slice.Tensor(tensor.local, *args)
        return _view(tensor, aten.slice.Tensor, args, local, tensor.axis)
    if step != 1:
        return NotImplemented
    rank = tensor.source.call.group.rank
    partition = ownership.sliced(tensor.partition, start, end)
    first = tensor.partition.count_before(start, rank)
    local = tensor.local.narrow(dim, first, partition.count(rank))
    return _view(tensor, aten.slice.Tensor, args, local, dim, partition)


def select(tensor: SplitTensor, dim: int, index: int) -> Any:
    dim %= tensor.ndim
    if dim == tensor.axis:
        return NotImplemented
    axis = tensor.axis - 1 if dim < tensor.axis else tensor.axis
    return _view(tensor, aten.select.int, (dim, index), tensor.local.select(dim, index), axis)


def unbind(tensor: SplitTensor, dim: int = 0) -> Any:
    if dim % tensor.ndim == tensor.axis:
        return NotImplemented
    return [select(tensor, dim, index) for index in range(tensor.shape[dim])]


def split(tensor: SplitTensor, size: int, dim: int = 0) -> Any:
    return [slice_(tensor, dim, at, at + size) for at in range(0, tensor.shape[dim], size)]


def split_with_sizes(tensor: SplitTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != tensor.shape[dim]:
        return NotImplemented  # for torch's own error
    pairs = zip(accumulate(sizes), sizes, strict=True)
    return [slice_(tensor, dim, end - size, end) for end, size in pairs]


def expand(tensor: SplitTensor, size: Sequence[int], implicit: bool = False) -> Any:
    axis = tensor.axis + len(size) - tensor.ndim
    if size[axis] not in (-1, tensor.partition.total):
        return NotImplemented
    local = tensor.local.expand(resized(size, axis, -1))
    return _view(tensor, aten.expand.default, (tuple(size),), local, axis)


def unsqueeze(tensor: SplitTensor, dim: int) -> Any:
    dim %= tensor.ndim + 1
    axis = tensor.axis + 1 if dim <= tensor.axis else tensor.axis
    return _view(tensor, aten.unsqueeze.default, (dim,), tensor.local.unsqueeze(dim), axis)


def squeeze(tensor: SplitTensor, dims: int | Sequence[int] | None = None) -> Any:
    named = [dims] if isinstance(dims, int) else range(tensor.ndim) if dims is None else dims
    dropped = {dim % tensor.ndim for dim in named if tensor.shape[dim] == 1}
    if tensor.axis in dropped:
        return NotImplemented
    args = (tuple(dropped),)
    axis = tensor.axis - sum(dim < tensor.axis for dim in dropped)
    return _view(tensor, aten.squeeze.dims, args, aten.squeeze.dims(tensor.local, *args), axis)


def reshape(tensor: SplitTensor, shape: Sequence[int]) -> Any:
    """It is a view just where it is one of the whole tensor. See Note [One program]."""
    size = tensor.shape
    asked = (tuple(shape),)
    contiguous = _geometry(aten.view.default, size, dense_strides(size, None), tensor.dtype, asked)
    if contiguous is None:
        return NotImplemented
    shape = contiguous[0]
    inner = math.prod(size[tensor.axis + 1 :])
    found = ownership.reshaped(tensor.partition, inner, shape)
    if found is None:
        _note_frames(tensor, inner, shape)
        return NotImplemented
    if not _geometry(aten.view.default, size, tensor.stride(), tensor.dtype, asked):
        copy: Any = tensor.clone(memory_format=torch.contiguous_format)
        tensor = copy
    axis, partition = found
    local = tensor.local.view(resized(shape, axis, partition.count(tensor.source.call.group.rank)))
    return _view(tensor, aten.reshape.default, asked, local, axis, partition)


def alias(tensor: SplitTensor) -> Any:
    return _view(tensor, aten.alias.default, (), tensor.local, tensor.axis)


def _of_last_dimension(func: Any) -> Callable[..., Any]:
    def rule(tensor: SplitTensor, *args: Any) -> Any:
        if tensor.axis == tensor.ndim - 1:
            return NotImplemented
        return _view(tensor, func, args, func(tensor.local, *args), tensor.axis)

    return rule


def _note_frames(tensor: SplitTensor, inner: int, shape: tuple[int, ...]) -> None:
    """Where the tokens were to be grouped into frames, the next call splits each frame."""
    spans = (math.prod(shape[dim:]) for dim in range(len(shape)))
    frames = (span // inner for span in spans if span % inner == 0)
    total = tensor.partition.total
    if frame := next((n for n in frames if 1 < n < total and total % n == 0), 0):
        tensor.source.call.note_frame(frame)


def _view(
    tensor: SplitTensor,
    func: Any,
    args: tuple[Any, ...],
    local: Tensor,
    axis: int,
    partition: Partition | None = None,
) -> Any:
    geometry = _geometry(func, tensor.shape, tensor.stride(), tensor.dtype, args)
    if geometry is None:
        return NotImplemented
    spec = tensor.spec
    split = (axis, partition or spec.partition)
    views = (*spec.views, (func, args))
    viewed = Spec.of(
        spec.level, *geometry, local.dtype, spec.device, *split, None, spec.base or spec, views
    )
    return SplitTensor.of(tensor.source, local, viewed)


@functools.lru_cache(maxsize=16384)
def _geometry(
    func: Any, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, args: Any
) -> Geometry | None:
    """That of the same view of the whole tensor, or None if torch refuses it."""
    try:
        view = func(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), *args)
    except (RuntimeError, ValueError):
        return None
    return tuple(view.shape), view.stride()


RULES: dict[Any, Callable[..., Any]] = {
    aten.permute.default: permute,
    aten.transpose.int: transpose,
    aten.t.default: transpose,
    aten.slice.Tensor: slice_,
    aten.select.int: select,
    aten.unbind.int: unbind,
    aten.split.Tensor: split,
    aten.split_with_sizes.default: split_with_sizes,
    aten.expand.default: expand,
    aten.unsqueeze.default: unsqueeze,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), squeeze),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default, aten.reshape.default), reshape),
    **dict.fromkeys((aten.alias.default, aten.detach.default), alias),
    **{
        func: _of_last_dimension(func)
        for func in (aten.view.dtype, aten.view_as_complex.default, aten.view_as_real.default)
    },
}

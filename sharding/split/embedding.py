"""A video's patch embedding, of which each worker computes only its own tokens.

The embedding is a grid of frames, rows and columns, and a worker's tokens are no box in it. So it
is computed only once the model flattens the grid. Any other use computes all of it, as on one
device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .call import SplitCall
from .rules import operations, ownership
from .tensor import Source, Spec, SplitTensor, dense_strides, whole, wrap

aten = torch.ops.aten

Embed = Callable[[range], Tensor]
"""Gives those frames of the grid, as [batch, width, frames, rows, columns]."""

_FRAMES = 2
_TO_TAKE_APART = {aten.to, aten.flatten, aten.reshape}


def deferred(call: SplitCall, embed: Embed, shape: tuple[int, ...], like: Tensor) -> SplitTensor:
    """To every rule, it is a tensor that has been gathered. `like` has its dtype and device."""
    source = _Embedding(call, embed, shape, like)
    return SplitTensor.of(source, like, source.spec)


class _Embedding(Source):
    def __init__(self, call: SplitCall, embed: Embed, shape: tuple[int, ...], like: Tensor) -> None:
        geometry = (shape, dense_strides(shape, None), like.dtype, like.device)
        partition = call.partition_for(math.prod(shape[2:]))
        super().__init__(call, Spec.of(call.level, *geometry, _FRAMES, partition), like)
        self.whole = like
        self._embed = embed
        self._value: Tensor | None = None
        """Once it is computed: flattened, and perhaps split."""

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if (
            getattr(tensor, "source", None) is self
            and not tensor.spec.views
            and self._value is None
        ):
            if func.overloadpacket in _TO_TAKE_APART:
                return operations.by_its_parts(func, args, kwargs)
            if func is aten._to_copy.default and not kwargs.get("memory_format"):
                embed = self._embed
                like = func(self.local, **kwargs)
                if like.device == tensor.device:
                    return deferred(
                        self.call, lambda f: embed(f).to(like.dtype), self.spec.shape, like
                    )
            if func is aten.view.default and self._flattens(args[1]):
                self._value = self._own_tokens()
                return self._value.view(args[1])
        return super().compute(func, args, kwargs)

    def gather(self, cause: str) -> Tensor:
        if self._value is None:
            self._value = self._embed(range(self.spec.shape[_FRAMES])).contiguous()
        value: Tensor = whole(self._value, cause)
        return value.view(self.spec.shape)

    def _flattens(self, shape: list[int]) -> bool:
        return len(shape) == 3 and tuple(shape[:2]) == self.spec.shape[:2] and self.call.is_in_step

    def _own_tokens(self) -> SplitTensor:
        """By whole frames, so that the kernel is the likeliest to round as it does on all."""
        batch, width, frames, rows, columns = self.spec.shape
        frame = rows * columns
        partition = self.spec.partition
        rank = self.call.group.rank
        own = self.local.new_empty((batch, width, partition.count(rank)))
        ranges = partition.ranges(rank)
        first, last = (ranges[0].start // frame, -(-ranges[-1].stop // frame)) if ranges else (0, 0)
        step = frames // partition.workers + 2
        for start in range(first, last, step):
            stop = min(start + step, last)
            part = ownership.sliced(partition, start * frame, stop * frame)
            at = partition.count_before(start * frame, rank)
            tokens = part.part_of(self._embed(range(start, stop)).flatten(2), rank, dim=2)
            own[:, :, at : at + part.count(rank)] = tokens
        self.call.note_stream(partition)
        return wrap(self.call, own, 2, partition)

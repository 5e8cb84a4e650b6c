"""Makes a block's tokens a split tensor as it is entered. The rules take them from there.

The one guess made here, at which tensor and dimension the tokens are, decides only how fast a call
runs. Under a patch, the batch's rows are split among the replicas in the same way: a patch may mix
rows, as NAG does, so every replica runs the whole call on tensors with the shape of all rows.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Level, SplitCall, SplitContext
from .heads import HeadCall
from .tensor import Source, SplitTensor, cut, is_split, own_rows, tensors_in, whole

_BALANCED = 1.03
"""The most that a worker may have over its share, before another dimension of a grid is split."""


class Progress(NamedTuple):
    """How much had been noted when the latest block began or ended. What comes after the last block
    gathers the output, which is no loss."""

    gathers: int = 0
    frames: int = 0
    row_gathers: int = 0


class BlockEntry:
    def __init__(self) -> None:
        self.batch_size = 0
        self.is_inside = False
        self.is_learning = False
        """Whether the present block is the first of its kind, whose inputs may be split otherwise
        from now on."""
        self.heads_in_block: HeadCall | None = None
        """The split by heads, if the present block sends its hidden state."""
        self.longest = 0
        """The most split tokens with which the call has entered a block."""
        self.progress = Progress()
        self._context: SplitContext | None = None
        self._streams: dict[Any, list[int]] = {}
        self._widths: dict[int, set[int | None]] = {}

    def begin(self, context: SplitContext, batch_size: int, streams: dict[Any, list[int]]) -> None:
        """`streams` are the places of the tokens among each kind of block's inputs. They are
        learned from call to call, by all workers of a group alike."""
        self._context = context
        self._streams = streams
        self.batch_size = batch_size
        self.is_inside = False
        self.longest = 0
        self.progress = Progress()

    def end(self) -> None:
        self._context = None

    def run(
        self, path: str, inner: Callable[..., Any], block: torch.nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """Calls `inner(block, args, kwargs)`, with split tensors for the tokens."""
        context = self._context
        if context is None or self.is_inside:
            return inner(block, args, kwargs)
        self._move_to(context, f"in {path}")
        heads: Any = context.by_level.get(Level.HEADS)
        self.heads_in_block = heads if heads and not heads.gathers else None
        inputs = tensors_in(args, kwargs)
        kind = (type(block), len(inputs))
        places = self._streams.get(kind)
        sources: list[Source] = []
        if places and Level.ROWS not in context.by_level and _are_split(inputs, places):
            first: Any = inputs[places[0]]
            self.longest = max(self.longest, first.spec.partition.total)
        else:
            splits = self._split(context, block, inputs, places or (), sources)
            args = _swapped(args, splits)
            kwargs = {name: _swapped(value, splits) for name, value in kwargs.items()}

        self.is_inside = True
        self.is_learning = places is None
        try:
            output = inner(block, args, kwargs)
        finally:
            self.is_inside = False
            self.is_learning = False
            self.heads_in_block = None
        for source in sources:
            source.leave_original()
        if heads:
            heads.forget_hidden_state()
        if places is None:
            self._streams[kind] = self._learn(context, block, inputs, tensors_in([output], {}))
        self._move_to(context, f"after {path}")
        return output

    def _learn(
        self, context: SplitContext, block: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[int]:
        """A block returns its streams, such as the prompt's tokens beside the picture's. One that
        it writes to must be split when it enters, or that write needs a gather."""
        fitting, first = self._candidates(block, inputs)
        shapes = {output.shape for output in outputs} - {inputs[at].shape for at in first}
        others = [at for at in fitting if inputs[at].shape in shapes]
        if others and (call := context.by_level.get(Level.TOKENS)):
            lengths = {size for at in others for size in inputs[at].shape}
            noted = call.gathers[self.progress.gathers :]
            call.gathers[self.progress.gathers :] = [g for g in noted if g.tokens not in lengths]
        return [*first, *others]

    def _candidates(self, block: Any, inputs: Sequence[Tensor]) -> tuple[list[int], list[int]]:
        """The inputs that are as wide as one of the block's layers takes, and the first of those
        that has several tokens. Others are split once they meet that one."""
        if (widths := self._widths.get(id(block))) is None:
            widths = {getattr(part, "in_features", None) for part in block.modules()}
            self._widths[id(block)] = widths
        fitting = [
            at
            for at, tensor in enumerate(inputs)
            if tensor.ndim > 1 and tensor.is_floating_point() and tensor.shape[-1] in widths
        ]
        batched = [at for at in fitting if inputs[at].shape[1:-1].numel() > 1]
        return fitting, (batched or fitting)[:1]

    def _split(
        self,
        context: SplitContext,
        block: Any,
        inputs: Sequence[Tensor],
        known: Sequence[int],
        sources: list[Source],
    ) -> dict[int, SplitTensor]:
        """Gives the tensors that take the place of inputs, by their `id`, and adds to `sources` all
        that have been cut. A replica's own rows are split by tokens where they are."""
        splits: dict[int, Any] = {}
        if rows := context.by_level.get(Level.ROWS):
            by_rows = {id(t): cut_if_batch(rows, t, self.batch_size) for t in inputs}
            splits = {key: tensor for key, tensor in by_rows.items() if id(tensor) != key}
        if call := context.by_level.get(Level.TOKENS):
            fitting, first = self._candidates(block, inputs)
            own_inputs = [own_rows(splits.get(id(tensor), tensor)) for tensor in inputs]
            for stream in (inputs[at] for at in fitting if at in first or at in known):
                tensor = splits.get(id(stream), stream)
                own = own_rows(tensor)
                if is_split(own) or not own.numel() or (own is not tensor and tensor.spec.views):
                    continue
                if (split := _cut_tokens(call, whole(own, ""), own_inputs)) is None:
                    continue
                self.longest = max(self.longest, split.partition.total)
                if own is tensor:
                    splits[id(stream)] = split
                else:
                    tensor.local = split
                    tensor.source.local = split
                    sources.append(split.source)
            lengths = (tensor.partition.total for tensor in own_inputs if is_split(tensor))
            self.longest = max([self.longest, *lengths])
        for tensor in inputs:
            if id(tensor) in splits:
                splits[id(tensor)].stands_for = weakref.ref(tensor)
        sources += [split.source for split in splits.values()]
        return splits

    def _move_to(self, context: SplitContext, place: str) -> None:
        gathers = frames = row_gathers = 0
        for call in context.calls:
            call.place = place
            if call.level is Level.TOKENS and (call.gathers or call.frames):
                gathers = len(call.gathers)
                frames = len(call.frames)
            elif call.level is Level.ROWS:
                row_gathers = len(call.gathers)
        if (gathers, frames, row_gathers) != self.progress:
            self.progress = Progress(gathers, frames, row_gathers)


def cut_if_batch(rows: SplitCall, tensor: Any, batch_size: int) -> Any:
    """Splits a tensor that seems to have the rows in front. The guess decides only the speed."""
    if is_split(tensor) or not isinstance(tensor, Tensor) or tensor.ndim < 3:
        return tensor
    if not tensor.is_floating_point() or not tensor.numel() or len(tensor) % batch_size:
        return tensor
    return cut(rows, whole(tensor, ""), 0)


def _are_split(inputs: Sequence[Any], places: Sequence[int]) -> bool:
    for at in places:
        if type(inputs[at]) is not SplitTensor or inputs[at].source.whole is not None:
            return False
    return True


def _cut_tokens(call: SplitCall, tensor: Tensor, inputs: Sequence[Tensor]) -> SplitTensor | None:
    for other in filter(is_split, inputs):  # such as a modulation for each token
        leading = other.shape[: other.axis + 1]
        if tensor.shape[:-1][: len(leading)] == leading:
            return cut(call, tensor, other.axis, other.partition)
    workers = call.group.size
    axes = [a for a in range(tensor.ndim - 1) if tensor.shape[a] >= workers]
    # The first is the batch, unless a model has folded its tokens into that.
    if tensor.ndim > 2 and len(tensor) <= tensor.shape[1:-1].numel():
        axes = [axis for axis in axes if axis > 0]

    def imbalance(axis: int) -> float:
        size = tensor.shape[axis]
        return max(-(-size // workers) * workers / size, _BALANCED)

    return cut(call, tensor, min(axes, key=imbalance)) if axes else None


def _swapped(value: Any, splits: Mapping[int, SplitTensor]) -> Any:
    """No closure, whose cycle would keep the splits alive, and have them gathered at the end."""
    if type(value) not in (list, tuple):
        return splits.get(id(value), value)
    inner = [_swapped(each, splits) for each in value]
    return value if all(map(is_, inner, value)) else type(value)(inner)

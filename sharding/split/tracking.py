"""Splits the tokens of any model, by following them through ComfyUI's own code.

At a block's entry, its tokens become a split tensor. `parallel.tokens` then carries that
through whatever the model and its patches do. So the one guess made here, at which tensor and
dimension the tokens are, decides only how fast a call runs. Under a patch, rows are split so too.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..monkeypatch import overridden
from ..parallel.group import Subgroup
from ..parallel.mesh import TokenGroups
from ..parallel.paths import Paths
from ..planner.schedule import ExchangeCost, LayerSplit
from ..weights.structure import enclose_other_entries, linear_classes, quantizes_input
from .attention import AttentionCall, attend_split
from .batch import RowCall
from .call import Culprit, SplitCall
from .detours import detouring
from .embedders import Embedders
from .features import HeadProjections, shared_among_workers
from .heads import HeadCall
from .report import SplitReport, findings_of
from .rules import trials
from .scales import needs_common_scale, peak_of, with_common_scale, with_peak
from .tensor import (
    Source,
    SplitTensor,
    at_least_one,
    is_split,
    tensors_in,
    whole,
)

_BALANCED = 1.03
"""The most that a worker may have over its share, before another dimension of a grid is split."""
_FEWEST_IN_FRAME = 4
"""For each worker. Smaller frames are not split, since the shares would be too uneven."""
_FUNCTIONS = ("weight_function", "bias_function")


class _Block(NamedTuple):
    path: str
    widths: set[int | None]
    """Those that its layers take."""
    streams: list[str]
    """The arguments that a written plan knows to be tokens."""


class SharedRows(NamedTuple):
    """A batch whose rows several replicas share, all running one program."""

    group: Subgroup
    rows: int


class TokenTracker:
    def __init__(
        self,
        network: torch.nn.Module,
        blocks: Mapping[str, Any],
        projections: HeadProjections,
        embedders: Sequence[str] = (),
    ) -> None:
        """`blocks` are the modules to split, by path, with what a written plan says of each.
        `embedders` are layers before them, of which each worker computes a share."""
        self._quantizes = any(map(quantizes_input, network.modules()))
        self._linears = linear_classes(network)
        self._names = {id(module): path for path, module in network.named_modules()}
        self._call: SplitCall | None = None
        self._rows: RowCall | None = None
        self._heads: HeadCall | None = None
        self._paths = Paths()
        self._projections = projections
        self._sends_hidden_state = False
        """Whether the present block does."""
        self._exchange = ExchangeCost()
        self._entered: list[list[Source]] = []
        """For each block that is running, the inputs that were split at its entry."""
        self._returned: list[weakref.ref[Tensor]] = []
        """The latest block's outputs."""
        self._settled = (0, 0, 0)
        """How many gathers of tokens, frames and gathers of rows came before the latest split."""
        self._longest = 0
        """The most split tokens with which the call has entered a block."""
        self._rules: dict[Hashable, trials.Rules] = defaultdict(dict)
        """By the group that learned them."""
        self._frames: dict[Hashable, int] = {}
        for path, stage in blocks.items():
            self._hook(path, network.get_submodule(path), stage)
        self._embedders = Embedders(network, blocks, embedders)
        self._gathers_embedding: set[Hashable] = set()
        """The groups and sizes whose calls need all of the video before the first block."""

    def run(
        self,
        forward: Callable[[], Any],
        groups: TokenGroups,
        size: Hashable,
        shared: SharedRows | None,
        layers: LayerSplit,
        culprit: Culprit,
    ) -> tuple[Any, SplitReport]:
        """Runs one forward, whose attention must be routed to `attend`. What a call learns of the
        frames holds for later ones of the same `size`."""
        workers = groups.tokens.size
        frame = self._frames.get((workers, size), 0)
        call = self.new_call(groups, culprit, frame)
        rows = None
        if shared:
            rules = self._rules[workers, shared.group.members]
            rows = RowCall(shared.group, rules, shared.rows, culprit)
        self._call = call if workers > 1 else None
        self._rows = rows
        self._paths = groups.tokens.paths
        heads = HeadCall(call) if layers.sends_hidden_state and not rows else None
        self._heads = heads
        self._exchange = layers.exchange
        self._entered = []
        self._returned = []
        self._settled = (0, 0, 0)
        self._longest = 0
        self._embedders.call = self._call
        # Rows are split at the first block, and only then can their tokens be.
        self._embedders.splits_video = not rows and (workers, size) not in self._gathers_embedding
        calls = [*self._calls, *filter(None, [heads])]
        try:
            with self._following(self._calls):
                output = tree_map_only(SplitTensor, lambda t: whole(t, "the output"), forward())
            for each in calls:
                each.finish()
        finally:
            for each in calls:
                each.close()
            self._call = None
            self._rows = None
            self._heads = None
            self._embedders.call = None

        gathers, frames, row_gathers = self._settled
        fitting = [n for n in call.frames[:frames] if n >= _FEWEST_IN_FRAME * workers]
        if fitting and not frame:
            self._frames[workers, size] = fitting[0]
            gathers = 0  # the next call may gather nothing
        # A gather of rows takes their tokens along, with no cause of their own.
        costly = [g for g in call.gathers[:gathers] if 2 * g.tokens >= self._longest and g.cause]
        if any(not gather.place for gather in costly):
            self._gathers_embedding.add((workers, size))
            costly = [gather for gather in costly if gather.place]
        of_rows = rows.gathers[:row_gathers] if rows else []
        return output, SplitReport(
            was_split=workers > 1 and (bool(call.streams) or not call.place),  # or a cache skipped
            findings=(*findings_of("tokens", costly), *findings_of("rows", of_rows)),
            without_ring=call.without_ring,
            mixes_heads=bool(heads and heads.gathers),
        )

    def attend(self, call: AttentionCall) -> Any:
        return attend_split(call, self._calls, self._quantizes)

    def new_call(self, groups: TokenGroups, culprit: Culprit, frame: int = 0) -> SplitCall:
        """It knows what the trials of earlier calls in that group have found."""
        return SplitCall(groups, self._rules[groups.tokens.size], frame, culprit)

    @property
    def _calls(self) -> list[SplitCall]:
        """Those that are running, the outer one first."""
        return [call for call in (self._rows, self._call) if call]

    def _hook(self, path: str, block: torch.nn.Module, stage: Any) -> None:
        widths = {getattr(layer, "in_features", None) for layer in block.modules()}
        named = ["txt", "encoder_hidden_states"]

        def enter(_: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
            return self._enter(_Block(path, widths, named), args, kwargs)

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            args, kwargs = enter(block, args, kwargs)
            output = method(*args, **kwargs)
            self._leave(output)
            return output

        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(lambda _, __, output: self._leave(output))
        enclose_other_entries(block, around)

    def _enter(self, block: _Block, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not self._calls:
            return args, kwargs
        splits: dict[int, SplitTensor] = {}
        sources: list[Source] = []
        if not self._entered:
            self._settle(f"in {block.path}")
            self._sends_hidden_state = bool(self._heads and not self._heads.gathers)
            inputs = tensors_in(args, kwargs)
            if self._rows:
                cut = {id(tensor): self._rows.split_if_batch(tensor) for tensor in inputs}
                splits = {key: tensor for key, tensor in cut.items() if id(tensor) != key}
            if self._call:
                known = [*map(kwargs.get, block.streams), *(out() for out in self._returned)]
                sources = self._split_streams(_streams(inputs, block.widths, known), inputs, splits)
            for tensor in inputs:
                if id(tensor) in splits:
                    splits[id(tensor)].stands_for = weakref.ref(tensor)
        self._entered.append([*sources, *(split.source for split in splits.values())])
        return _swapped(args, splits), {name: _swapped(v, splits) for name, v in kwargs.items()}

    def _split_streams(
        self, streams: Sequence[Tensor], inputs: Sequence[Tensor], splits: dict[int, SplitTensor]
    ) -> list[Source]:
        """Adds to `splits`, which are the tensors that take the place of inputs, by their `id`.
        A replica's own rows are split where they are. Their sources are returned."""
        sources = []
        own_inputs = [_own_rows(splits.get(id(tensor), tensor)) for tensor in inputs]
        for stream in streams:
            tensor: Any = splits.get(id(stream), stream)
            own = _own_rows(tensor)
            if is_split(own) or not own.numel() or (own is not tensor and tensor.steps):
                continue
            if (split := self._split(whole(own, ""), own_inputs)) is None:
                continue
            self._longest = max(self._longest, split.partition.total)
            if own is tensor:
                splits[id(stream)] = split
            else:
                tensor.local = split
                tensor.source.local = split
                sources.append(split.source)
        self._longest = max(
            [self._longest, *(t.partition.total for t in own_inputs if is_split(t))]
        )
        return sources

    def _leave(self, output: Any) -> None:
        if not self._calls:
            return
        for source in self._entered.pop():
            source.leave_original()
        if self._heads:
            self._heads.forget_hidden_state()
        if not self._entered:
            self._returned = list(map(weakref.ref, tensors_in([output], {})))
            self._settle(self._calls[0].place.replace("in ", "after ", 1))

    def _settle(self, place: str) -> None:
        """What comes after the last block gathers the output, which is no loss."""
        for each in self._calls:
            each.place = place
        call = self._call
        self._settled = (
            len(call.gathers) if call else 0,
            len(call.frames) if call else 0,
            len(self._rows.gathers) if self._rows else 0,
        )

    def _split(self, tensor: Tensor, inputs: Sequence[Tensor]) -> SplitTensor | None:
        assert self._call
        for other in filter(is_split, inputs):  # such as a modulation for each token
            leading = other.shape[: other.axis + 1]
            if tensor.shape[:-1][: len(leading)] == leading:
                return self._call.split(tensor, other.axis, other.partition)
        workers = self._call.group.size
        axes = [a for a in range(tensor.ndim - 1) if tensor.shape[a] >= workers]
        # The first is the batch, unless a model has folded its tokens into that.
        if tensor.ndim > 2 and len(tensor) <= tensor.shape[1:-1].numel():
            axes = [axis for axis in axes if axis > 0]

        def imbalance(axis: int) -> float:
            size = tensor.shape[axis]
            return max(-(-size // workers) * workers / size, _BALANCED)

        return self._call.split(tensor, min(axes, key=imbalance)) if axes else None

    @contextmanager
    def _following(self, calls: Sequence[SplitCall]) -> Iterator[None]:
        """Takes over the code that a split tensor cannot be followed through."""
        with ExitStack() as stack:
            for kind in self._linears:
                stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                kind.forward = functools.partialmethod(_linear, self, vars(kind)["forward"])
            stack.enter_context(detouring(calls))
            yield

    def _linear(self, layer: Any, forward: Callable[..., Any], tokens: Any) -> Any:
        """A layer gets its own tokens as an ordinary tensor, whatever format it multiplies in."""
        rows = self._rows
        paths = self._paths
        if paths.are_compared and not any(call.is_alone for call in self._calls):
            paths.note(self._names.get(id(layer)), in_all_replicas=True)
        if rows and not any(call.is_alone for call in self._calls):
            tokens = rows.split_if_batch(tokens) if self._entered else tokens
            if _own_rows(tokens) is not tokens:
                if tokens.axis == tokens.ndim - 1:
                    return forward(whole(tokens, "a linear layer"))
                return self._on_own_rows(rows, layer, forward, tokens)
        call = self._call
        if call is None or call.is_alone:
            return forward(whole(tokens, "a linear layer"))
        if self._entered and not is_split(tokens) and isinstance(tokens, Tensor):
            tokens = self._split_again(call, whole(tokens, ""))
        if is_split(tokens) and tokens.source.call.splits_heads:
            tokens = whole(tokens, "a linear layer")
        if not is_split(tokens) or tokens.axis == tokens.ndim - 1:
            tokens = whole(tokens, "a linear layer")
            if self._entered:
                return shared_among_workers(call, layer, forward, tokens, self._exchange)
            return forward(tokens)
        if self._heads and self._sends_hidden_state:
            output = self._projections.project(self._heads, layer, forward, tokens)
            if output is not NotImplemented:
                return output
        with call.computing_alone():
            own = tokens.local
            if own.shape[tokens.axis] or needs_common_scale(layer, own.device) or _functions(layer):
                own = at_least_one(own, tokens.axis)
                output = with_common_scale(layer, forward, own, call.group)
            else:  # as in another worker's chunk. The weight need not be widened for it.
                output = own.new_empty((*own.shape[:-1], len(layer.weight)))
        return call.wrap(output, tokens.axis, tokens.partition)

    def _on_own_rows(
        self, rows: RowCall, layer: Any, forward: Callable[..., Any], tokens: SplitTensor
    ) -> Tensor:
        own = tokens.local
        if needs_common_scale(layer, own.device):
            if is_split(own) and own.axis < own.ndim - 1:
                peak = peak_of(own.local, own.source.call.group, rows.group)
            else:
                peak = peak_of(whole(own, "a linear layer"), rows.group)
            forward = functools.partial(with_peak, forward, peak)
        with rows.computing_alone():
            if own.shape[tokens.axis] or _functions(layer):
                output = self._linear(layer, forward, at_least_one(own, tokens.axis))
            else:
                output = own.new_empty((*own.shape[:-1], len(layer.weight)))
        return rows.wrap(output, tokens.axis, tokens.partition)

    @staticmethod
    def _split_again(call: SplitCall, tensor: Tensor) -> Tensor:
        """After a gather, the rest of a block is split again from its next layer on."""
        axis = tensor.ndim - 2
        if axis < 0 or tensor.shape[axis] != max(call.streams, default=0):
            return tensor
        return call.split(tensor, axis)


def _linear(
    layer: torch.nn.Module, tracker: TokenTracker, forward: Any, input: Any, *args: Any, **more: Any
) -> Any:
    args = whole(args, "a linear layer")
    more = {name: whole(value, "a linear layer") for name, value in more.items()}

    def on(tokens: Tensor) -> Any:
        return forward(layer, tokens, *args, **more)

    if tracker._paths.are_compared and _functions(layer):  # only a patch keeps tokens
        with _functions_in_step(layer, tracker._calls):
            return tracker._linear(layer, on, input)
    return tracker._linear(layer, on, input)


def _functions(layer: Any) -> dict[str, list[Any]]:
    """Those that patches have asked a layer to apply to its weight and its bias, at each use."""
    return {name: found for name in _FUNCTIONS if (found := getattr(layer, name, None))}


def _functions_in_step(layer: Any, calls: Sequence[SplitCall]) -> AbstractContextManager[None]:
    """All workers run such a layer once, so its functions may use tokens that a patch has kept."""
    in_step = [call for call in calls if not call.is_alone]

    def run(function: Callable[[Tensor], Tensor], weight: Tensor) -> Any:
        with ExitStack() as stack:
            for call in in_step:
                stack.enter_context(overridden(call, is_alone=False))
            return whole(function(weight), "a weight function")

    functions = _functions(layer).items()
    return overridden(layer, **{k: [functools.partial(run, f) for f in v] for k, v in functions})


def _swapped(value: Any, splits: Mapping[int, SplitTensor]) -> Any:
    """No closure, whose cycle would keep the splits alive, and have them gathered at the end."""
    if type(value) not in (list, tuple):
        return splits.get(id(value), value)
    inner = [_swapped(each, splits) for each in value]
    return value if all(map(is_, inner, value)) else type(value)(inner)


def _own_rows(tensor: Any) -> Any:
    """Those of a tensor that is split among replicas. Any other is given back."""
    return tensor.local if is_split(tensor) and tensor.source.call.splits_rows else tensor


def _streams(
    inputs: Sequence[Tensor], widths: set[int | None], known: Sequence[Any]
) -> list[Tensor]:
    """The inputs to split: the first that has several tokens, each as wide as one of the block's
    layers takes, and those that are `known` to be tokens. Others are split once they meet these,
    unless the block writes to them."""
    fitting = [t for t in inputs if t.ndim > 1 and t.is_floating_point() and t.shape[-1] in widths]
    batched = (t for t in fitting if t.ndim > 2 and t.shape[1:-1].numel() > 1)
    first = next(batched, next(iter(fitting), None))
    return [t for t in fitting if any(t is other for other in (first, *known))]

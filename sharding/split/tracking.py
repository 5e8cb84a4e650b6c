"""Splits the tokens of any model, by following them through ComfyUI's own code.

At a block's entry, its tokens become a split tensor. `parallel.tokens` then carries that
through whatever the model and its patches do. So the one guess made here, at which tensor and
dimension the tokens are, decides only how fast a call runs.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import comfy.model_management
import comfy.quant_ops
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..model.overrides import overridden
from ..model.structure import enclose_other_entries, linear_classes, quantizes_input
from ..parallel.mesh import TokenGroups
from ..parallel.tokens import attention, operations, trials
from ..parallel.tokens.call import SplitCall
from ..parallel.tokens.tensor import (
    Source,
    SplitTensor,
    at_least_one,
    is_split,
    tensors_in,
    whole,
)
from ..plans.vocabulary import Stage, Tokens
from .attention import AttentionCall
from .report import SplitReport
from .scales import with_common_scale

FEWEST_EMBEDDED = 128
"""For fewer tokens, gathering an embedder's output takes longer than computing all of it."""
_BALANCED = 1.03
"""The most that a worker may have over its share, before another dimension of a grid is split."""
_FEWEST_IN_FRAME = 4
"""For each worker. Smaller frames are not split, since the shares would be too uneven."""


class _Block(NamedTuple):
    path: str
    widths: set[int | None]
    """Those that its layers take."""
    streams: list[str]
    """The arguments that a written plan knows to be tokens."""


class TokenTracker:
    def __init__(
        self,
        network: torch.nn.Module,
        blocks: Mapping[str, Stage],
        embedders: Sequence[str] = (),
    ) -> None:
        """`blocks` are the modules to split, by path, with what a written plan says of each.
        `embedders` are layers before them, of which each worker computes a share."""
        self._quantizes = any(map(quantizes_input, network.modules()))
        self._linears = linear_classes(network)
        self._call: SplitCall | None = None
        self._entered: list[list[Source]] = []
        """For each block that is running, the inputs that were split at its entry."""
        self._returned: list[weakref.ref[Tensor]] = []
        """The latest block's outputs."""
        self._settled = (0, 0)
        """How many of the call's gathers and frames came before its latest split."""
        self._longest = 0
        """The most split tokens with which the call has entered a block."""
        self._rules: dict[int, trials.Rules] = {}
        """By the size of the group that learned them."""
        self._frames: dict[Hashable, int] = {}
        for path, stage in blocks.items():
            self._hook(path, network.get_submodule(path), stage)
        for embedder in map(network.get_submodule, embedders):
            embedder.register_forward_pre_hook(self._before_embedder)
            embedder.register_forward_hook(self._after_embedder)

    def run(
        self, forward: Callable[[], Any], groups: TokenGroups, size: Hashable
    ) -> tuple[Any, SplitReport]:
        """Runs one forward, whose attention must be routed to `attend`. What a call learns of the
        frames holds for later ones of the same `size`."""
        workers = groups.tokens.size
        frame = self._frames.get((workers, size), 0)
        call = SplitCall(groups, self._rules.setdefault(workers, {}), frame)
        self._call = call
        self._entered = []
        self._returned = []
        self._settled = (0, 0)
        self._longest = 0
        try:
            with self._following(call):
                output = tree_map_only(SplitTensor, lambda t: whole(t, "the output"), forward())
            call.finish()
        finally:
            call.close()
            self._call = None

        gathers, frames = self._settled
        fitting = [n for n in call.frames[:frames] if n >= _FEWEST_IN_FRAME * workers]
        if fitting and not frame:
            self._frames[workers, size] = fitting[0]
            return output, SplitReport(was_split=True)  # the next call may gather nothing
        costly = [g for g in call.gathers[:gathers] if 2 * g.tokens >= self._longest]
        causes = Counter(gather.cause for gather in costly)
        return output, SplitReport(
            was_split=bool(call.streams),
            gathers=len(costly),
            cause=max(causes, key=causes.__getitem__, default=""),
            place=next((g.place for g in costly if causes[g.cause] == max(causes.values())), ""),
        )

    def attend(self, call: AttentionCall) -> Any:
        assert self._call
        if not any(type(tensor) is SplitTensor for tensor in (*call.peek(), call.mask)):
            with self._call.computing_alone():
                return call.as_it_came()
        q, k, v = call.take()
        merges = self._call.groups.ring.size > 1 or not is_split(q)
        partial = call.partial(q, self._quantizes) if merges else None
        output = attention.attend(q, k, v, call.mask, call, partial, call.needs_order)
        return call.in_models_form(output)

    def _hook(self, path: str, block: torch.nn.Module, stage: Stage) -> None:
        widths = {getattr(layer, "in_features", None) for layer in block.modules()}
        named = [
            name
            for name, rule in stage.arguments.items()
            if isinstance(rule, Tokens) and rule.streams in stage.returns
        ]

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
        call = self._call
        if call is None:
            return args, kwargs
        splits: dict[int, SplitTensor] = {}
        if not self._entered:
            call.place = f"in {block.path}"
            self._settle()
            inputs = tensors_in(args, kwargs)
            known = [*map(kwargs.get, block.streams), *(output() for output in self._returned)]
            for tokens in _streams(inputs, block.widths, known):
                split = None if is_split(tokens) else self._split(whole(tokens, ""), inputs)
                if split is not None:
                    splits[id(tokens)] = split
            lengths = (t.partition.total for t in (*inputs, *splits.values()) if is_split(t))
            self._longest = max([self._longest, *lengths])
        self._entered.append([split.source for split in splits.values()])

        def swapped(value: Any) -> Any:
            if type(value) in (list, tuple) and any(id(inner) in splits for inner in value):
                return type(value)(map(swapped, value))
            return splits.get(id(value), value)

        return tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}

    def _leave(self, output: Any) -> None:
        if self._call is None:
            return
        for source in self._entered.pop():
            source.leave_original()
        if not self._entered:
            self._returned = list(map(weakref.ref, tensors_in([output], {})))
            self._settle()
            self._call.place = self._call.place.replace("in ", "after ", 1)

    def _settle(self) -> None:
        """What comes after the last block gathers the output, which is no loss."""
        assert self._call
        self._settled = (len(self._call.gathers), len(self._call.frames))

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

    def _before_embedder(self, _: Any, args: Any) -> Any:
        tokens = args[0]
        if self._call is None or type(tokens) is SplitTensor or tokens.ndim != 3:
            return None
        if tokens.shape[1] < max(FEWEST_EMBEDDED, self._call.group.size):
            return None
        return self._call.split(tokens, 1), *args[1:]

    def _after_embedder(self, _: Any, args: Any, output: Any) -> Any:
        if self._call is None or not is_split(args[0]) or args[0].source.original is None:
            return None
        args[0].source.leave_original()
        output = whole(output, "")
        self._call.streams.clear()  # or its layers would be split wherever that length comes again
        self._call.gathers.clear()
        return output

    @contextmanager
    def _following(self, call: SplitCall) -> Iterator[None]:
        """Takes over the code that a split tensor cannot be followed through."""
        with ExitStack() as stack:
            for kind in self._linears:
                stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                kind.forward = functools.partialmethod(_linear, self, vars(kind)["forward"])
            stack.enter_context(overridden(comfy.quant_ops.ck, **_direct_kernels()))
            stack.enter_context(overridden(comfy.model_management, **_agreed_memory(call)))
            yield

    def _linear(self, layer: torch.nn.Module, forward: Callable[..., Any], tokens: Any) -> Any:
        """A layer gets its own tokens as an ordinary tensor, whatever format it multiplies in."""
        call = self._call
        if call is None or call.is_alone:
            return forward(tokens)
        if self._entered and not is_split(tokens) and isinstance(tokens, Tensor):
            tokens = self._split_again(call, whole(tokens, ""))
        if not is_split(tokens) or tokens.axis == tokens.ndim - 1:
            return forward(whole(tokens, "a linear layer"))
        with call.computing_alone():
            own = at_least_one(tokens.local, tokens.axis)
            output = with_common_scale(layer, forward, own, call.group)
        return call.wrap(output, tokens.axis, tokens.partition)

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
    return tracker._linear(layer, lambda tokens: forward(layer, tokens, *args, **more), input)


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


@functools.cache
def _direct_kernels() -> Mapping[str, Callable[..., Any]]:
    """comfy-kitchen's functions that call a back end around torch's dispatcher, such as the int8
    matmul. Each is tried as one operation."""

    def by_trial(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(map(is_split, tensors_in(args, kwargs))):
            result = trials.run(function, args, kwargs)
            if result is not NotImplemented:
                return result
        return operations.on_all_tokens(function, function.__name__, args, kwargs)

    return {
        name: functools.partial(by_trial, function)
        for name, function in vars(comfy.quant_ops.ck).items()
        if "get_implementation" in getattr(getattr(function, "__code__", None), "co_names", ())
        if not name.endswith("_")  # those write to their arguments
    }


def _agreed_memory(call: SplitCall) -> dict[str, Callable[..., Any]]:
    """A model may keep a cache only where there is room. See Note [One program]."""

    def least(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = function(*args, **kwargs)
        if call.is_alone:
            return own
        parts = own if isinstance(own, tuple) else (own,)
        columns = zip(*call.group.numbers([int(part) for part in parts]), strict=True)
        agreed = tuple(type(part)(min(all_)) for part, all_ in zip(parts, columns, strict=True))
        return agreed if isinstance(own, tuple) else agreed[0]

    memory = vars(comfy.model_management)
    names = ("get_free_memory", "ensure_pin_budget")
    return {name: functools.partial(least, memory[name]) for name in names if name in memory}

"""The traced form: a whole block runs as one record, with none of the model's Python.

Dynamo makes the block's graph, and its guards catch a later step that takes another path. It sees a
split tensor as an ordinary one with the shape of all tokens. Our back end then runs the graph once
on the real split tensors, under the recorder. No compiler is needed. With a compile node, the
record's local operations go to that node's back end, and a block may also be traced in pieces.

Note [Trace checks]: Dynamo's view of a split tensor is outside torch's contract, so a block's trace
is used only once it has given what the block's Python gives. That runs the block three times, with
its transfers, so all workers must do it together. They vote at each block in the first calls of a
size, and in those that follow a call in which any of them has met an unchecked trace.
"""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..monkeypatch import dynamo, on_instance
from . import graph_nodes
from .attention import AttentionInterceptor, innermost_kernels
from .blocks import BlockEntry
from .cached import CachingContext
from .call import EVERY_LEVEL, remember
from .linear import LinearLayers
from .records.compiler import Compiler
from .records.record import Recording, Replay, describe, sharing
from .running_patch import PICKLED_CODE
from .tensor import SplitTensor, tensors_in

_FORM = attrgetter("form")
_MOST_RETRACED_RUNS = 16
"""Each job's patches are new functions, for which the pieces around them are traced again."""

dynamo.never_start_at(
    vars(SplitTensor)["__torch_dispatch__"].__func__,
    *(f for f in vars(SplitTensor).values() if isinstance(f, FunctionType)),
)


@dataclass
class _Trace:
    replay: Replay | None = None
    is_seen_once: bool = False
    """With neither, it has been refused."""


class _Stop(BaseException):
    """Leaves a block's compiled function where its graph would begin, with nothing done yet."""

    def __init__(self, graph: _Graph | None, args: Sequence[Any] = ()) -> None:
        self.graph = graph
        self.inputs = args


class _Graph:
    """What our back end gives Dynamo for one graph."""

    def __init__(
        self, tracer: Tracer, module: Any, examples: Sequence[Any], is_whole: bool
    ) -> None:
        self.forward = module.forward
        self._tracer = tracer
        self._is_whole = is_whole
        self._has_any_size = not all(isinstance(example, Tensor) for example in examples)
        is_handle = [hasattr(example, "layer") for example in examples]
        self._handles = _picker([at for at, found in enumerate(is_handle) if found])
        self._values = _picker([at for at, found in enumerate(is_handle) if not found])
        nodes = (n for n in module.graph.nodes if n.op.startswith("call"))
        names = [n.name for n in nodes if isinstance(n.meta.get("example_value"), Tensor)]
        self._checksum = zlib.crc32(repr([name.rstrip("_0123456789") for name in names]).encode())
        targets = (node.target for node in module.graph.nodes)
        self._hides_kernels = any(isinstance(t, torch._ops.HigherOrderOperator) for t in targets)

    def __call__(self, *args: Any) -> Any:
        tracer = self._tracer
        context = tracer.context
        key, tensors = self.describe(args)
        trace = context.decisions.records.get(key)
        if self._is_whole and (tracer.is_looking or not (trace and trace.replay)):
            raise _Stop(self, args)
        paths = context.calls[0].groups.tokens.paths
        if paths.are_compared:
            paths.note(self._checksum, in_all_replicas=True)
        tracer.has_begun = True
        if not self._is_whole:
            tracer.forget_hidden_state()
        if trace and trace.replay:
            context.counts["traced"] += 1
            context.alone = EVERY_LEVEL
            try:
                return trace.replay(context, *tensors, *self._handles(args))
            finally:
                context.alone = 0
        if trace is None and key and self._has_any_size:  # one that follows values may never recur
            remember(context.decisions.records, key, _Trace(is_seen_once=True))
        elif key and (trace is None or trace.is_seen_once):
            result, recording = self.record(args, keeps_inputs=False)
            tracer.forget_hidden_state()
            tracer.keep(key, recording, recording.recorder.refusal)
            return result
        # A record adds no operation to the path, so neither may this.
        with on_instance(context, is_deciding=paths.are_compared):
            return self.forward(*args)

    def describe(self, args: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Gives the key of its record for those inputs, and the tensors among them."""
        tracer = self._tracer
        key = [self, tracer.context.key, tracer.compiler, tracer.sends_heads(), innermost_kernels()]
        key += map(_FORM, self._handles(args))
        tensors: list[Any] = []
        owners: list[Any] = []
        if not describe(self._values(args), key, tensors, owners):
            return None, tensors
        return (*key, sharing(owners)), tensors

    def record(self, args: Sequence[Any], keeps_inputs: bool) -> tuple[Any, Recording]:
        tensors = self.describe(args)[1]
        handles = self._handles(args)
        recording = Recording(self._tracer.context, tensors, handles, keeps_inputs)
        for at, handle in enumerate(handles, len(tensors)):
            recording.recorder.add_input(handle.layer, f"a{at}.layer")
        if self._hides_kernels:
            recording.recorder.refuse("it has a kernel that goes round torch's dispatcher")
        return recording.run(functools.partial(self.forward, *args)), recording

    def replay(self, replay: Replay, args: Sequence[Any]) -> Any:
        context = self._tracer.context
        with on_instance(context, alone=EVERY_LEVEL):
            return replay(context, *self.describe(args)[1], *self._handles(args))


class Tracer:
    context: CachingContext

    def __init__(
        self, entry: BlockEntry, attention: AttentionInterceptor, linears: LinearLayers
    ) -> None:
        self.compiler: Compiler | None = None
        self.is_looking = False
        """Whether a graph is to stop before it runs, even if it has been checked."""
        self.has_begun = False
        self.wants_check = False
        self.breaks: dict[Any, str] = {}
        """Why Dynamo could not trace a kind of block whole."""
        self._entry = entry
        self._attention = attention
        self._linears = linears
        self._mode: Callable[..., Any] | None = None
        self._checks = False
        self._settings: dict[str, Any] | None = None
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._has_new_pieces = False
        self._retraced_runs = 0

    @contextmanager
    def tracing(self, context: CachingContext, checks: bool, is_patched: bool) -> Iterator[None]:
        """Encloses a split call whose blocks are traced. With `checks`, the workers vote."""
        dynamo.configure(never_traced=PICKLED_CODE)
        self.wants_check = False
        mode = self._in_pieces if is_patched else self._whole
        with ExitStack() as stack:
            stack.enter_context(on_instance(self, context=context, _mode=mode, _checks=checks))
            stack.enter_context(on_instance(self._attention, is_traced=True))
            stack.enter_context(on_instance(self._linears, is_traced=True))
            stack.enter_context(graph_nodes.looking_ordinary())
            graph_nodes.running.append(
                graph_nodes.Targets(self._attention.attend, self._linears.in_a_graph)
            )
            stack.callback(graph_nodes.running.pop)
            yield

    def compiling_unsplit(self) -> Any:
        """Encloses a call that is not split. torch then sees the layers, as it does for stock."""
        dynamo.configure(never_traced=PICKLED_CODE)
        return on_instance(self, _mode=self._unsplit)

    def compile_with(self, settings: dict[str, Any] | None) -> None:
        """`settings` are a compile node's, for the calls from now on."""
        if settings is not None and settings != self._settings:
            self._settings = settings
            self._compiled.pop("compiler", None)
            self._compiled["compiler"] = Compiler(settings)  # type: ignore[assignment]
        self.compiler = None if settings is None else self._compiled["compiler"]  # type: ignore[assignment]

    def run(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        """Calls that method of the block."""
        if self._mode is None or self._entry.is_learning or torch._C._is_any_autocast_enabled():
            return getattr(type(block), name)(block, *args, **kwargs)
        mode = self._mode
        self._mode = None  # a block may call another of its methods
        try:
            return mode(name, block, args, kwargs)
        finally:
            self._mode = mode

    def end_run(self) -> None:
        self._retraced_runs += self._has_new_pieces
        self._has_new_pieces = False
        if self._retraced_runs > _MOST_RETRACED_RUNS:  # torch would stop compiling, in silence
            self._retraced_runs = 0
            torch.compiler.reset()

    def sends_heads(self) -> bool:
        return self._entry.heads_in_block is not None

    def forget_hidden_state(self) -> None:
        """A record neither finds one that was sent before it, nor leaves one behind."""
        if heads := self._entry.heads_in_block:
            heads.forget_hidden_state()

    def keep(self, key: Any, recording: Recording, refusal: str) -> None:
        trace = remember(self.context.decisions.records, key, _Trace())
        if refusal:
            self.context.refusals.append(f"a block's trace: {refusal}")
        else:
            trace.replay = recording.replay(self.compiler.compiled if self.compiler else None)

    def _unsplit(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        key = ("unsplit", self.compiler)
        if key not in self._compiled:
            self._compiled[key] = torch.compile(_call_in_pieces, **self._settings or {})
        return self._compiled[key](name, block, args, kwargs)

    def _in_pieces(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        if "pieces" not in self._compiled:
            self._compiled["pieces"] = torch.compile(_call_in_pieces, backend=self._piece)
        self._linears.describe(block)
        return self._compiled["pieces"](name, block, args, kwargs)

    def _piece(self, module: Any, examples: Sequence[Any]) -> _Graph:
        self._has_new_pieces = True
        return _Graph(self, module, examples, is_whole=False)

    def _whole(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        self._linears.describe(block)
        kind = (type(block), name)
        by_python = functools.partial(getattr(type(block), name), block, *args, **kwargs)
        if self._checks:
            with on_instance(self, is_looking=True):
                found = self._attempt(kind, block, args, kwargs)
            if not isinstance(found, _Stop):  # it has no operation, and so no graph
                return found
            if self._must_check(found):
                return self._check(kind, found, by_python)
        found = self._attempt(kind, block, args, kwargs)
        if not isinstance(found, _Stop):
            return found
        if found.graph is None and self.compiler:
            return self._in_pieces(name, block, args, kwargs)
        self.wants_check |= self._is_unchecked(found)
        del found
        return by_python()

    def _attempt(self, kind: tuple[type, str], block: Any, args: Any, kwargs: Any) -> Any:
        """Gives the block's result, or a `_Stop` if nothing has run."""
        if kind in self.breaks:
            return _Stop(None)
        if kind not in self._compiled:
            backend = functools.partial(_Graph, self, is_whole=True)
            self._compiled[kind] = torch.compile(_caller(*kind), backend=backend, fullgraph=True)
        self.has_begun = False
        try:
            return self._compiled[kind](block, args, kwargs)
        except _Stop as stop:
            return stop.with_traceback(None)
        except Exception as error:
            if self.has_begun:
                raise
            self.breaks[kind] = f"{kind[0].__name__}: {str(error).strip()[:2000]}"
            return _Stop(None)

    def _is_unchecked(self, stop: _Stop) -> bool:
        key = stop.graph and stop.graph.describe(stop.inputs)[0]
        return key is not None and key not in self.context.decisions.records

    def _must_check(self, stop: _Stop) -> bool:
        has_none = stop.graph is None or stop.graph.describe(stop.inputs)[0] is None
        votes = [has_none, self._is_unchecked(stop)]
        for call in self.context.calls:
            votes = list(map(any, zip(*call.group.numbers([*map(int, votes)]), strict=True)))
        return votes[1] and not votes[0]

    def _check(self, kind: tuple[type, str], stop: _Stop, by_python: Callable[[], Any]) -> Any:
        """Records the graph, replays the record, and runs the block. See Note [Trace checks]."""
        graph = stop.graph
        assert graph
        key, tensors = graph.describe(stop.inputs)
        split = [tensor for tensor in tensors if type(tensor) is SplitTensor]
        with _undone(self.context, split):
            recording = graph.record(stop.inputs, keeps_inputs=True)[1]
        recording.recorder.undo_writes()
        refusal = recording.recorder.refusal
        with _undone(self.context, split):
            if refusal:  # the other workers' records still need this one's transfers
                with on_instance(self.context, is_deciding=True):
                    outputs = graph.forward(*stop.inputs)
            else:
                outputs = graph.replay(recording.replay(), stop.inputs)
            found = [_values_of(t) for t in (*tensors_in([outputs], {}), *split)]
            del outputs
        recording.recorder.undo_writes()

        result = by_python()
        wanted = map(_values_of, (*tensors_in([result], {}), *split))
        is_right = all(any(_are_equal(one, other) for other in found) for one in wanted)
        if refusal:  # as where a shape depends on values, which a piece would have ended before
            self.breaks[kind] = f"{kind[0].__name__}: {refusal}"
        else:
            self.keep(key, recording, "" if is_right else "its result is not the block's")
        return result


def _caller(kind: type, name: str) -> Callable[..., Any]:
    """Dynamo keeps its traces with a function's code, so each kind of block gets a copy."""
    method = "forward" if name == "_call_impl" else name

    def call(block: Any, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise RuntimeError("Dynamo is turned off.")
        return getattr(type(block), method)(block, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"{kind.__name__}_{method}_{next(_COPIES)}")
    return call


_COPIES = itertools.count()


def _call_in_pieces(name: str, block: Any, args: Any, kwargs: Any) -> Any:
    return getattr(type(block), name)(block, *args, **kwargs)


dynamo.never_start_at(_call_in_pieces, but_beneath=True)


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@contextmanager
def _undone(context: CachingContext, tensors: Sequence[Any]) -> Iterator[None]:
    """What happens inside leaves no mark on the call, and gathers none of `tensors` for good."""
    owners: list[Any] = [*context.calls]
    for tensor in tensors:
        while type(tensor) is SplitTensor:
            owners += [tensor, tensor.source]
            tensor = vars(tensor).get("local")
    states = [dict(vars(owner)) for owner in owners]
    for owner in owners:
        variables = vars(owner)
        variables.update({k: copy.copy(v) for k, v in variables.items() if type(v) in (list, dict)})
        variables.pop("original", None)  # or a gather would write to it
    try:
        yield
    finally:
        for owner, state in zip(owners, states, strict=True):
            vars(owner).clear()
            vars(owner).update(state)
        context.update_key()


def _values_of(tensor: Any) -> Tensor:
    """This worker's, in RAM: the planner has left no room on the device for a second result."""
    while type(tensor) is SplitTensor:
        tensor = tensor.local if tensor.source.whole is None else tensor.gathered("")
    copied: Tensor = tensor.to("cpu", copy=True)
    return copied


def _are_equal(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)

"""The traced form: a whole block runs as one record, with none of the model's Python.

Dynamo makes the block's graph, and its guards catch a later step that takes another path. No
compiler is needed. With a compile node, the record's local operations go to that node's back end,
and a block that cannot be traced whole, as under a patch, is traced in pieces.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch

from ..monkeypatch import dynamo, on_instance
from . import graph_nodes
from .attention import AttentionInterceptor
from .blocks import BlockEntry
from .cached import CachingContext
from .graphs import Backend, Graph, Stop
from .linear import LinearLayers
from .records.compiler import Compiler
from .running_patch import PICKLED_CODE
from .tensor import SplitTensor

_Kind = tuple[type, str]
"""A block's class, and the method by which it is run."""

_MOST_RETRACED_RUNS = 16
"""Each job's patches are new functions, for which the pieces around them are traced again."""
_LONGEST_REASON = 3000
_COPIES = itertools.count()


class Tracer:
    def __init__(
        self, entry: BlockEntry, attention: AttentionInterceptor, linears: LinearLayers
    ) -> None:
        self.backend = Backend(entry)
        self.wants_check = False
        """Whether this call has met a trace that has not been checked."""
        self.breaks: dict[_Kind, str] = {}
        """Why a kind of block cannot be traced whole."""
        self._attention = attention
        self._linears = linears
        self._mode: Callable[..., Any] | None = None
        self._votes = False
        self._compiler: Compiler | None = None
        """That of the latest compile node."""
        self._traced: dict[Any, Callable[..., Any]] = {}
        self._has_new_pieces = False
        self._retraced_runs = 0

    def compile_with(self, settings: dict[str, Any] | None) -> None:
        """`settings` are a compile node's, for the calls from now on."""
        if settings is not None and not (self._compiler and self._compiler.settings == settings):
            self._compiler = Compiler(settings)
            self._traced.pop("unsplit", None)
        self.backend.compiler = None if settings is None else self._compiler

    @contextmanager
    def tracing(self, context: CachingContext, votes: bool, is_patched: bool) -> Iterator[None]:
        """Encloses a split call whose blocks are traced. For `votes`, see Note [Trace checks]."""
        dynamo.configure(never_traced=PICKLED_CODE)
        self.wants_check = False
        mode = self._in_pieces if is_patched else self._whole
        with ExitStack() as stack:
            stack.enter_context(on_instance(self, _mode=mode, _votes=votes))
            stack.enter_context(on_instance(self.backend, context=context))
            stack.enter_context(on_instance(self._attention, is_traced=True))
            stack.enter_context(on_instance(self._linears, is_traced=True))
            stack.enter_context(
                graph_nodes.serving(self._attention.attend, self._linears.in_a_graph)
            )
            yield

    def compiling_unsplit(self) -> AbstractContextManager[None]:
        """Encloses a call that is not split. torch then sees the layers, as it does for stock."""
        dynamo.configure(never_traced=PICKLED_CODE)
        return on_instance(self, _mode=self._unsplit)

    def run(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        """Calls that method of the block. A record would not know of autocast."""
        mode = self._mode
        if mode is None or self.backend.entry.is_learning or torch._C._is_any_autocast_enabled():
            return call_method(name, block, args, kwargs)
        return mode(name, block, args, kwargs)

    def end_run(self) -> None:
        self._retraced_runs += self._has_new_pieces
        self._has_new_pieces = False
        if self._retraced_runs > _MOST_RETRACED_RUNS:  # torch would stop tracing, in silence
            self._retraced_runs = 0
            torch.compiler.reset()

    def _unsplit(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        if "unsplit" not in self._traced:
            assert self._compiler
            self._traced["unsplit"] = torch.compile(call_method, **self._compiler.settings)
        return self._traced["unsplit"](name, block, args, kwargs)

    def _in_pieces(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        if "pieces" not in self._traced:
            self._traced["pieces"] = torch.compile(call_method, backend=self._piece)
        self._linears.describe(block)
        return self._traced["pieces"](name, block, args, kwargs)

    def _piece(self, module: Any, examples: Sequence[Any]) -> Graph:
        self._has_new_pieces = True
        return Graph(self.backend, module, examples, is_whole=False)

    def _whole(self, name: str, block: Any, args: Any, kwargs: Any) -> Any:
        self._linears.describe(block)
        kind = (type(block), name)
        if self._votes:
            with on_instance(self.backend, is_looking=True):
                found = self._attempt(kind, block, args, kwargs)
            if type(found) is not Stop:  # it has no operation, and so no graph
                return found
            if self._must_check(found) and found.graph:
                by_python = functools.partial(call_method, name, block, args, kwargs)
                result, refusal = found.graph.check(found.inputs, by_python)
                if refusal:  # as where a shape depends on values. A piece would have ended there.
                    self.breaks[kind] = refusal
                return result
        found = self._attempt(kind, block, args, kwargs)
        if type(found) is not Stop:
            return found
        if found.graph:
            self.wants_check |= found.graph.is_unchecked(found.inputs)
        elif self.backend.compiler:
            return self._in_pieces(name, block, args, kwargs)
        return call_method(name, block, args, kwargs)

    def _attempt(self, kind: _Kind, block: Any, args: Any, kwargs: Any) -> Any:
        """Gives the block's result, or a `Stop` if nothing has run."""
        if kind in self.breaks:
            return Stop(None)
        if kind not in self._traced:
            backend = functools.partial(Graph, self.backend, is_whole=True)
            self._traced[kind] = torch.compile(_caller(*kind), backend=backend, fullgraph=True)
        self.backend.has_begun = False
        try:
            return self._traced[kind](block, args, kwargs)
        except Stop as stop:
            return stop.with_traceback(None)
        except Exception as error:
            if self.backend.has_begun:
                raise
            self.breaks[kind] = str(error).strip()[:_LONGEST_REASON]
            return Stop(None)

    def _must_check(self, stop: Stop) -> bool:
        """Whether all workers have a graph, and any has yet to check its own."""
        graph = stop.graph
        has_none = not (graph and graph.can_record(stop.inputs))
        votes = [int(has_none), int(graph is not None and graph.is_unchecked(stop.inputs))]
        for call in self.backend.context.calls:
            votes = list(map(max, zip(*call.group.numbers(votes), strict=True)))
        return votes == [0, 1]


def call_method(name: str, block: Any, args: Any, kwargs: Any) -> Any:
    """By the block's class, as that is now: a patch may change it."""
    return getattr(type(block), name)(block, *args, **kwargs)


def _caller(kind: type, name: str) -> Callable[..., Any]:
    """Dynamo keeps its traces with a function's code, so each kind of block gets a copy."""
    method = "forward" if name == "_call_impl" else name

    def call(block: Any, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise RuntimeError("Dynamo is turned off.")
        return getattr(type(block), method)(block, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"{kind.__name__}_{method}_{next(_COPIES)}")
    return call


dynamo.never_start_at(call_method, but_beneath=True)
dynamo.never_start_at(
    vars(SplitTensor)["__torch_dispatch__"].__func__,
    *(method for method in vars(SplitTensor).values() if isinstance(method, FunctionType)),
)

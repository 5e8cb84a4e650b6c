"""Runs one forward of a model with its tokens split, and under a patch its rows too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ..parallel.group import Subgroup
from ..parallel.mesh import TokenGroups
from ..planner.schedule import LayerSplit
from ..weights.structure import quantizes_input
from .attention_calls import AttentionInterceptor
from .blocks import BlockEntry
from .cached import CachingContext
from .call import Decisions, Level, SplitCall, remember, rows_call
from .embedders import Embedders
from .findings import Form, SplitReport, findings_of
from .heads import HeadCall
from .linear import LinearLayers
from .outside_dispatcher import following_splits
from .running_patch import no_patch, running_patch
from .tensor import SplitTensor, whole
from .tracing import Tracer
from .xfuser import XfuserKernel

_FEWEST_IN_FRAME = 4
"""For each worker. Smaller frames are not split, since the shares would be too uneven."""
_CHECKING_CALLS = 2
"""The calls of a prompt and of a negative prompt may take turns. See Note [Trace checks]."""


class SharedRows(NamedTuple):
    """A batch whose rows several replicas share, all running one program."""

    group: Subgroup
    rows: int


@dataclass(frozen=True)
class Forward:
    run: Callable[[], Any]
    size: Hashable
    """The shapes of its inputs."""
    patches: Hashable = None
    """Names the patches that run on the workers, if there are any."""
    layers: LayerSplit = field(default_factory=LayerSplit)
    traces: bool = False
    compile: dict[str, Any] | None = None
    """A compile node's arguments for `torch.compile`."""
    replaced_code: Hashable = ()
    """Names the functions of ComfyUI and torch that are not stock's in this call."""
    xfuser: XfuserKernel | None = None
    shared_rows: SharedRows | None = None


@dataclass
class _Size:
    """What the calls of one size have shown."""

    frame: int = 0
    needs_whole_video: bool = False
    """Whether the model gathers its patch embedding before the first block."""
    checks_left: dict[bool, int] = field(default_factory=dict)
    """By whether the blocks are compiled."""


@dataclass
class _Memory:
    """What one group of workers keeps from call to call. All of them keep the same."""

    decisions: Decisions = field(default_factory=Decisions)
    sizes: dict[Hashable, _Size] = field(default_factory=dict)
    streams: dict[Hashable, list[int]] = field(default_factory=dict)
    mixing_heads: set[Hashable] = field(default_factory=set)
    """The patches with which a call has had to gather heads."""


class Splitter:
    def __init__(
        self,
        network: torch.nn.Module,
        blocks: Collection[str],
        shapes: Mapping[str, Sequence[int]],
        embedders: Sequence[str] = (),
    ) -> None:
        """`blocks` are the paths of those to split, and `shapes` those of their weights."""
        self.blocks = blocks
        self.entry = BlockEntry()
        self.linears = LinearLayers(network, self.entry, shapes)
        self._attention = AttentionInterceptor(any(map(quantizes_input, network.modules())))
        self.tracer = Tracer(self.entry, self._attention, self.linears)
        self._embedders = Embedders(network, blocks, embedders)
        self._memories: dict[Hashable, _Memory] = defaultdict(_Memory)

    def unpickling(self) -> AbstractContextManager[object]:
        """Encloses the arrival of patches, which may hold ComfyUI's attention functions."""
        return self._attention.in_place()

    def forget_groups(self) -> None:
        """Its records hold transfers, which are prepared for one lane."""
        self._memories.clear()

    def run(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        self.tracer.begin(forward.compile, forward.replaced_code)
        with ExitStack() as stack:
            if forward.patches:
                stack.enter_context(groups.tokens.paths.compared())
            if groups.tokens.size > 1 or forward.shared_rows:
                return self._split(forward, groups)
            if forward.xfuser:
                stack.enter_context(self._attention.routing(None, forward.xfuser))
            if forward.compile is not None:
                stack.enter_context(self.tracer.compiling_unsplit())
            return forward.run(), SplitReport()

    def _split(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        shared = forward.shared_rows
        memory = self._memories[groups.tokens.size, shared and shared.group.members]
        size = memory.sizes.get(forward.size) or remember(memory.sizes, forward.size, _Size())
        context = self._new_context(forward, groups, memory, size)
        compiles = forward.compile is not None
        traces = compiles or (forward.traces and not forward.patches)
        checks_left = size.checks_left.get(compiles, _CHECKING_CALLS)

        with ExitStack() as stack:
            stack.enter_context(self._forgetting_after_an_error(memory))
            stack.callback(context.close)
            self.entry.begin(context, shared.rows if shared else 0, memory.streams)
            stack.callback(self.entry.end)
            # Rows are split at the first block, and only then can their tokens be.
            splits_video = not (shared or size.needs_whole_video)
            tokens = context.by_level.get(Level.TOKENS)
            stack.enter_context(self._embedders.splitting(tokens, splits_video))
            stack.enter_context(self._attention.routing(context, forward.xfuser))
            stack.enter_context(self.linears.routing(context, forward.layers.exchange))
            stack.enter_context(following_splits(context, self.linears))
            if traces:
                is_patched = bool(forward.patches)
                stack.enter_context(self.tracer.tracing(context, checks_left > 0, is_patched))
            output = tree_map_only(SplitTensor, lambda t: whole(t, "the output"), forward.run())
            wants_check = context.finish(traces and self.tracer.wants_check)
        if traces:
            size.checks_left[compiles] = _CHECKING_CALLS if wants_check else checks_left - 1
        return output, self._report(forward, context, memory, size)

    @contextmanager
    def _forgetting_after_an_error(self, memory: _Memory) -> Iterator[None]:
        """Wrong inputs or a lack of memory fail trials, records and traces, which later calls would
        then do without. The group's workers all fail at one point, or none of them stays."""
        breaks = dict(self.tracer.breaks)
        try:
            yield
        except Exception:
            if self.entry.longest or self.entry.batch_size:  # or nothing has been split yet
                vars(memory).update(vars(_Memory()))
                self.tracer.breaks = breaks
            raise

    def _new_context(
        self, forward: Forward, groups: TokenGroups, memory: _Memory, size: _Size
    ) -> CachingContext:
        forwards = [*map(id, self.linears.stock_functions().values())]
        settings = (forward.layers.exchange, id(forward.xfuser), forwards)
        shared = forward.shared_rows
        find_patch = running_patch if forward.patches else no_patch
        context = CachingContext(memory.decisions, find_patch, (*settings, shared and shared.rows))
        if shared:
            rows_call(context, shared.group)
        if groups.tokens.size > 1:
            tokens = SplitCall(context, groups, Level.TOKENS, size.frame)
            may_split_heads = not shared and forward.patches not in memory.mixing_heads
            if forward.layers.sends_hidden_state and may_split_heads:
                HeadCall(tokens)
        return context

    def _report(
        self, forward: Forward, context: CachingContext, memory: _Memory, size: _Size
    ) -> SplitReport:
        rows, tokens, heads = map(context.by_level.get, (Level.ROWS, Level.TOKENS, Level.HEADS))
        progress = self.entry.progress
        costly = []
        if tokens:
            fewest = _FEWEST_IN_FRAME * tokens.group.size
            frames = [n for n in tokens.frames[: progress.frames] if n >= fewest]
            if frames and not size.frame:
                size.frame = frames[0]  # so the next call may gather nothing
            else:
                # A gather of rows takes their tokens along, with no cause of their own.
                gathers = (g for g in tokens.gathers[: progress.gathers] if g.cause)
                costly = [gather for gather in gathers if 2 * gather.tokens >= self.entry.longest]
            size.needs_whole_video |= any(not gather.place for gather in costly)
        if heads and heads.gathers:
            memory.mixing_heads.add(forward.patches)
        of_rows = rows.gathers[: progress.row_gathers] if rows else []
        in_blocks = [gather for gather in costly if gather.place]
        compiler = self.tracer.backend.compiler
        counts = context.counts
        counts["compiled"] = compiler.take_count() if compiler else 0
        return SplitReport(
            was_split=bool(tokens and (tokens.streams or not tokens.place)),  # or a cache skipped
            form=Form.of(counts),
            counts=counts,
            refusals=(*context.refusals, *(compiler.take_failures() if compiler else ())),
            breaks=tuple(self.tracer.breaks.values()),
            findings=(*findings_of("tokens", in_blocks), *findings_of("rows", of_rows)),
            without_ring=tokens.without_ring if tokens else None,
            mixes_heads=forward.layers.sends_hidden_state
            and forward.patches in memory.mixing_heads,
        )

"""Runs a forward with its tokens split: by a learned plan, or for compiled blocks a written one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..errors import PlanError
from ..parallel.mesh import TokenGroups
from ..parallel.tokens.call import nobody
from ..planner.schedule import LayerSplit
from ..weights.skeleton import Skeleton
from .attention import AttentionCall, AttentionInterceptor, call_directly
from .constraints import PatchConstraints
from .culprit import running_patch
from .features import HeadProjections
from .report import SplitReport, findings_of
from .scales import share_scales
from .tracking import SharedRows, TokenTracker
from .written.hooks import TokenSplitter
from .written.overrides import Overrides
from .xfuser import XfuserKernel

_FP32_BOUND = 1e-4


@dataclass(frozen=True)
class Forward:
    run: Callable[[bool], Any]
    """Runs it on fresh arguments, with its blocks compiled or not."""
    has_left_traces: Callable[[], bool]
    """Whether a patch has changed its state in a run so far, so that none may follow."""
    size: Hashable
    """The shapes of its inputs."""
    constraints: PatchConstraints
    layers: LayerSplit
    asks_to_compile: bool
    trusts_plan: bool
    xfuser: XfuserKernel | None
    shared_rows: SharedRows | None


class Splitter:
    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        network = skeleton.network
        plan = skeleton.plan
        self._dtype = skeleton.dtypes.compute
        self._attention = AttentionInterceptor()
        blocks = {p: kind for p, kind in skeleton.blocks.items() if kind.arguments or not plan}
        projections = HeadProjections(network, skeleton.block_shapes())
        self._tracker = TokenTracker(network, blocks, projections, plan.embedders if plan else ())
        self._mixing_heads: set[Hashable] = set()
        """The groups and patches with which a call has had to gather heads."""
        self._written = TokenSplitter(network, plan) if plan else None
        if self._written:
            share_scales(network, device, self._written.sharing_tokens)
        self._tried: set[Hashable] = set()
        """The kinds of call on which the written plan has passed its trial."""
        self._failures: dict[int, str] = {}
        """Why it has failed one, by the size of the group that saw it."""

    def run(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        with groups.tokens.paths.compared() if forward.constraints.on_workers else nullcontext():
            return self._run(forward, groups)

    def unpickling(self) -> AbstractContextManager[None]:
        """Encloses the arrival of patches, which may hold ComfyUI's attention functions."""
        return self._attention.routing(None)

    def _run(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        if groups.tokens.size == 1 and not forward.shared_rows:
            if not forward.xfuser:
                return forward.run(forward.asks_to_compile), SplitReport()
            with self._attention.routing(AttentionCall.as_it_came, forward.xfuser):
                return forward.run(forward.asks_to_compile), SplitReport()
        if not forward.asks_to_compile:
            return self._learned(forward, groups)

        if obstacle := self._obstacle(forward, groups):
            output, report = self._learned(forward, groups)
            return output, replace(report, uncompiled=obstacle)
        return self._compiled(forward, groups)

    def _obstacle(self, forward: Forward, groups: TokenGroups) -> str:
        if self._written is None:
            return "the model has no written plan"
        if not forward.trusts_plan:
            return "the written plan does not fit this ComfyUI"
        if patch := forward.constraints.sees_tokens:
            return f"{patch} is handed the tokens"
        return self._failures.get(groups.tokens.size, "")

    def _compiled(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        """A trial proves one path through the blocks. torch compiles anew for another, which is
        then tried too. That takes running the call again, which a patch's state may forbid."""

        def can_repeat() -> bool:
            is_patched = bool(forward.constraints.on_workers)
            return not (is_patched and groups.tokens.any(forward.has_left_traces()))

        kind = (groups.tokens.size, forward.size, astuple(forward.constraints))
        has_new_path = False
        if kind in self._tried:
            graphs = _compiled_graphs()
            result = self._by_plan(forward, groups, compiles=True)
            has_new_path = groups.tokens.any(_compiled_graphs() > graphs)
            if not has_new_path:
                return result
            self._tried.remove(kind)

        try:
            if has_new_path and not can_repeat():
                raise PlanError(
                    "a block takes a new path, which a patch's state keeps from a trial"
                )
            output, report = self._learned(forward, groups)
            if not can_repeat():
                patch = forward.constraints.on_workers
                return output, replace(report, uncompiled=f"{patch} keeps state from call to call")
            if failure := self._try_plan(forward, groups, output, report):
                self._failures[groups.tokens.size] = failure
                return output, replace(report, uncompiled=failure)
            if not any(leaf.isnan().any() for leaf in tree_leaves(output)):
                self._tried.add(kind)
        finally:
            if has_new_path and kind not in self._tried:
                torch.compiler.reset()  # or that path would not count as new when it comes again
        return self._by_plan(forward, groups, compiles=True)

    def _try_plan(
        self, forward: Forward, groups: TokenGroups, wanted: Any, report: SplitReport
    ) -> str:
        """Holds the written plan to the learned one's call. Returns why it fails, if it does."""
        failure = "the written plan does not fit this ComfyUI"
        for finding in report.findings:
            if finding.place.startswith("in ") and not finding.patch:
                return f"{failure} ({finding})"
        try:
            output, _ = self._by_plan(forward, groups, compiles=False)
        except PlanError as error:
            return f"{failure} ({error})"
        found, expected = (
            torch.cat([leaf.float().flatten() for leaf in tree_leaves(tensors)])
            for tensors in (output, wanted)
        )
        bound = max(_FP32_BOUND, torch.finfo(self._dtype).eps)
        # NaN that the learned plan gives too comes from the input, and says nothing of the plan.
        known = ~expected.isnan()
        differs = not (found - expected)[known].norm() <= bound * expected[known].norm()
        return f"{failure} (its result differs)" if groups.tokens.any(differs) else ""

    def _learned(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        culprit = running_patch if forward.constraints.on_workers else nobody
        kind = (groups.tokens.size, astuple(forward.constraints))
        layers = forward.layers
        if kind in self._mixing_heads:
            layers = layers._replace(sends_hidden_state=False)
        with self._attention.routing(self._tracker.attend, forward.xfuser, call_directly):
            output, report = self._tracker.run(
                forward=lambda: forward.run(False),
                groups=groups,
                size=forward.size,
                shared=forward.shared_rows,
                layers=layers,
                culprit=culprit,
            )
        if report.mixes_heads:
            self._mixing_heads.add(kind)
        return output, replace(report, mixes_heads=report.mixes_heads or layers != forward.layers)

    def _by_plan(
        self, forward: Forward, groups: TokenGroups, compiles: bool
    ) -> tuple[Any, SplitReport]:
        assert self._written
        tokens = self._tracker.new_call(groups, running_patch)
        overrides = Overrides(self._written.router, tokens)
        try:
            with (
                self._attention.routing(overrides.route, forward.xfuser, overrides.lift),
                self._written.splitting(groups) as split,
            ):
                output = forward.run(compiles)
            if forward.constraints.on_workers:
                tokens.finish()
        finally:
            tokens.close()
        return output, SplitReport(
            was_split=split.was_split,
            is_written=True,
            findings=tuple(findings_of("tokens", [g for g in tokens.gathers if g.patch])),
            without_ring=tokens.without_ring,
        )


def _compiled_graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])

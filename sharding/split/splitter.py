"""Runs a forward with its tokens split: by a learned plan, or for compiled blocks a written one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from ..parallel.mesh import TokenGroups
from ..planner.schedule import LayerSplit
from ..weights.skeleton import Skeleton
from .attention import AttentionCall, AttentionInterceptor
from .call import nobody
from .constraints import PatchConstraints
from .culprit import running_patch
from .features import HeadProjections
from .report import SplitReport
from .tracking import SharedRows, TokenTracker
from .xfuser import XfuserKernel


@dataclass(frozen=True)
class Forward:
    run: Callable[[bool], Any]
    """Runs it on fresh arguments, with its blocks compiled or not."""
    size: Hashable
    """The shapes of its inputs."""
    constraints: PatchConstraints
    layers: LayerSplit
    asks_to_compile: bool
    xfuser: XfuserKernel | None
    shared_rows: SharedRows | None


class Splitter:
    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        network = skeleton.network
        plan = skeleton.plan
        self._attention = AttentionInterceptor()
        blocks = {p: kind for p, kind in skeleton.blocks.items() if kind.splits}
        projections = HeadProjections(network, skeleton.block_shapes())
        self._tracker = TokenTracker(network, blocks, projections, plan.embedders if plan else ())
        self._mixing_heads: set[Hashable] = set()
        """The groups and patches with which a call has had to gather heads."""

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
        return self._learned(forward, groups)

    def _learned(self, forward: Forward, groups: TokenGroups) -> tuple[Any, SplitReport]:
        culprit = running_patch if forward.constraints.on_workers else nobody
        kind = (groups.tokens.size, astuple(forward.constraints))
        layers = forward.layers
        if kind in self._mixing_heads:
            layers = layers._replace(sends_hidden_state=False)
        with self._attention.routing(self._tracker.attend, forward.xfuser):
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

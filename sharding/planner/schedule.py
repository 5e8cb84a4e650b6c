"""Which workers compute which part of a workload."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..layout import Degrees
from ..layout.shares import Shares
from .inputs import Workload
from .placement import Placement


@dataclass(frozen=True)
class Schedule:
    degrees: Degrees
    parts: tuple[int, ...]
    """For each call, the number of replicas that share its rows."""
    busy_replicas: tuple[int, ...]
    """The index of the replica that takes each part. The other replicas are idle."""
    shares: Shares
    """Each worker's share of its replica's tokens."""

    def members(self, replica: int) -> range:
        """The ranks of a replica's workers."""
        return range(replica * self.degrees.tokens, (replica + 1) * self.degrees.tokens)

    def most_rows(self, work: Workload) -> int:
        """The rows of the busiest replica."""
        pairs = zip(work.rows, self.parts, strict=True)
        return max(math.ceil(rows / parts) for rows, parts in pairs)

    @property
    def busy_workers(self) -> int:
        return len(self.busy_replicas) * self.degrees.tokens

    def lone_worker(self, placement: Placement) -> int | None:
        """The one worker that computes, if it needs nothing from the others."""
        worker = self.busy_replicas[0]
        if self.busy_workers == 1 and placement.holds_all(worker, len(self.shares)):
            return worker
        return None

    def has_lone_worker(self, placement: Placement) -> bool:
        return self.lone_worker(placement) is not None

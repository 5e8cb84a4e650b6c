"""What the host and the workers need to know of any kind of model's schedule and decision."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from .placement import Placement


@dataclass(frozen=True)
class BaseSchedule(ABC):
    """Divides the workers into replicas. A replica's workers are neighbours that compute one
    result together, and so they also stop together for a cancel."""

    busy_replicas: tuple[int, ...] = field(default=(0,), kw_only=True)
    """The replicas that have work, in the order of the parts that they take."""

    @property
    @abstractmethod
    def replicas(self) -> int:
        """How many replicas there are, busy or idle."""

    @property
    @abstractmethod
    def replica_size(self) -> int:
        """How many workers each replica has."""

    @property
    def busy_workers(self) -> int:
        return len(self.busy_replicas) * self.replica_size

    def members(self, replica: int) -> range:
        """The ranks of a replica's workers."""
        size = self.replica_size
        return range(replica * size, (replica + 1) * size)

    def lone_worker(self, placement: Placement) -> int | None:
        """The one worker that computes, if it needs nothing from the others."""
        worker = self.busy_replicas[0]
        if self.busy_workers == 1 and placement.holds_all(worker, self.replicas):
            return worker
        return None

    def has_lone_worker(self, placement: Placement) -> bool:
        return self.lone_worker(placement) is not None


@dataclass(frozen=True)
class BaseDecision:
    """Which workers compute a call, and where the weights rest."""

    schedule: BaseSchedule
    placement: Placement
    shortfall: tuple[float, ...]
    """The bytes that each worker still lacks."""

    @property
    def lacking(self) -> float:
        """The most bytes that any worker lacks. The decision fits if this is 0."""
        return max(self.shortfall)

    @property
    def lone_worker(self) -> int | None:
        return self.schedule.lone_worker(self.placement)

"""A VAE's schedule: all workers share one picture, or each computes tiles of its own."""

from __future__ import annotations

from dataclasses import dataclass

from ...planner.decision import BaseDecision, BaseSchedule
from ...planner.inputs import Workload
from ...planner.placement import Placement
from ...planner.search import Problem
from .messages import Way


@dataclass(frozen=True)
class VAESchedule(BaseSchedule):
    way: Way
    workers: int

    @property
    def replicas(self) -> int:
        return self.workers // self.replica_size

    @property
    def replica_size(self) -> int:
        return 1 if self.way is Way.APART else self.workers


@dataclass(frozen=True, kw_only=True)
class VAEWorkload(Workload):
    """`piece_bytes` is what each busy worker needs for its activations."""

    way: Way
    has_one_piece: bool = False
    """Whether there is only one piece to compute apart, which the first worker takes."""


def choose_for_vae(problem: Problem) -> BaseDecision:
    """Every worker holds all of the weights, so only the room is left to work out."""
    work = problem.work
    if not isinstance(work, VAEWorkload):  # a node has asked for its weights before any call
        work = VAEWorkload(way=Way.STRIPS)
    workers = problem.layout.workers
    busy = workers if work.way is Way.APART and not work.has_one_piece else 1
    schedule = VAESchedule(work.way, workers, busy_replicas=tuple(range(busy)))
    peaks = [work.piece_bytes if w < schedule.busy_workers else 0 for w in range(workers)]
    placement = Placement((), problem.sizes.outside, shard=1)
    return BaseDecision(schedule, placement, placement.shortfall(problem.room.beside(peaks)))

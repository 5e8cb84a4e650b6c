"""A text encoder's schedule is a pipeline: each block is whole on one worker, and neighbouring
blocks share a worker."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ...planner.decision import BaseDecision, BaseSchedule
from ...planner.inputs import ModelSizes, Room
from ...planner.placement import BlockPlacement, Placement
from ...planner.search import Problem


@dataclass(frozen=True)
class PipelineSchedule(BaseSchedule):
    """All workers compute one result, each as one stage."""

    stages: int

    @property
    def replicas(self) -> int:
        return 1

    @property
    def replica_size(self) -> int:
        return self.stages


@dataclass(frozen=True)
class PipelinePlacement(Placement):
    """An offloaded block rests in its holder's RAM, and is copied in for each use."""

    holders: tuple[int, ...] = ()
    """The worker of each block."""

    def ram_bytes(self, worker: int, workers: int) -> int:
        return self.size_of(self._held_by(worker) & self.offloaded) + self._evicted_bytes(worker)

    def sampling_bytes(self, worker: int = 0, lone_worker: int | None = None) -> int:
        streamed = (self.blocks[index] for index in self._held_by(worker) & self.offloaded)
        return self.resting_bytes(worker) + max(streamed, default=0)

    def by_block(self, workers: int) -> list[BlockPlacement]:
        return [
            BlockPlacement(holder=holder, offloaded=index in self.offloaded)
            for index, holder in enumerate(self.holders)
        ]

    def evicting(self, sizes: Sequence[float]) -> PipelinePlacement | None:
        """Offloads that much more on each worker, or all that it has. None if that is nothing."""
        offloaded = set(self.offloaded)
        for worker, size in enumerate(sizes):
            for index in sorted(self._held_by(worker) - self.offloaded):
                if size > 0:
                    offloaded.add(index)
                    size -= self.blocks[index]
        if offloaded == self.offloaded:
            return None
        return replace(self, offloaded=frozenset(offloaded))

    def _held_bytes(self, worker: int) -> int:
        return self.outside + self.size_of(self._held_by(worker) - self.offloaded)

    def _held_by(self, worker: int) -> frozenset[int]:
        return frozenset(index for index, holder in enumerate(self.holders) if holder == worker)


def choose_pipeline(problem: Problem) -> BaseDecision:
    """Every worker needs room for the activations, since each one runs some of the blocks."""
    workers = problem.layout.workers
    rooms = problem.room.beside([problem.work.piece_bytes] * workers)
    placement = _place(problem.sizes, rooms, problem.room, problem.layout.offload, problem.present)
    return BaseDecision(PipelineSchedule(stages=workers), placement, placement.shortfall(rooms))


def _place(
    sizes: ModelSizes, rooms: Sequence[float], room: Room, offload: str, present: Placement | None
) -> PipelinePlacement:
    """Offloads as few blocks as `rooms` need. A block that is loaded keeps its worker, since RAM
    is nearer than another worker's device."""
    placement = PipelinePlacement(sizes.blocks, sizes.outside, shard=1)
    if isinstance(present, PipelinePlacement):
        placement = replace(placement, holders=present.holders)
    else:
        placement = replace(placement, holders=_holders(sizes.blocks, [1] * len(rooms)))
        spare = [max(each - sizes.outside, 0) for each in rooms]
        if placement.lacking(rooms) and any(spare):
            placement = replace(placement, holders=_holders(sizes.blocks, spare))
    if offload == "cpu":
        return replace(placement, offloaded=frozenset(range(len(sizes.blocks))))
    while offload == "auto" and (smaller := placement.evicting(placement.shortfall(rooms))):
        if smaller.size_of(smaller.offloaded) > room.ram:
            break
        placement = smaller
    return placement


def _holders(blocks: Sequence[int], shares: Sequence[float]) -> tuple[int, ...]:
    """Each block goes to the worker in whose share of the bytes its middle lies."""
    edges = [sum(blocks) * before / sum(shares) for before in accumulate(shares)]
    middles = (end - size / 2 for end, size in zip(accumulate(blocks), blocks, strict=True))
    return tuple(bisect.bisect(edges[:-1], middle) for middle in middles)

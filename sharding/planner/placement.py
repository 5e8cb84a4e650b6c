"""Where each block rests: whole on every device, sharded, or in RAM. And the memory that takes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..layout import Layout
from ..layout.shares import Shares, group_shares

_ALIKE = 0.9
"""Cards whose room is within this ratio get equal shares, which gather fastest."""
_STEPS = 64


@dataclass(frozen=True)
class BlockPlacement:
    """How many workers share one block, in what parts, and whether those rest in RAM."""

    shard: int = 1
    shares: Shares = ()
    offloaded: bool = False
    evicted: frozenset[int] = frozenset()
    """The workers whose shard rests in RAM, though the block is not offloaded."""
    holder: int | None = None
    """In a pipeline, the only worker that has the block."""


@dataclass(frozen=True)
class Placement:
    """Where all blocks of one model rest. `blocks` has their bytes before sharding, and sets hold
    indices into it. Blocks that are neither `whole` nor `offloaded` are sharded."""

    blocks: tuple[int, ...]
    outside: int
    shard: int
    offloaded: frozenset[int] = frozenset()
    whole: frozenset[int] = frozenset()
    shares: Shares = ()
    own_copies: bool = False
    """Whether each worker streams offloaded blocks from a copy of its own, and needs no link.
    Otherwise the workers share one copy in RAM, and gather it."""
    evicted: tuple[frozenset[int], ...] = ()
    """For each worker, the blocks of which it has moved its part to RAM, while the model is idle.
    A forward needs them back, since all workers must fetch the same blocks."""
    all_evicted: bool = False
    """Whether the idle model has left the devices, with what lies outside its blocks too."""

    @classmethod
    def on_one(cls, blocks: tuple[int, ...], outside: int, worker: int, workers: int) -> Placement:
        """A placement in which that worker holds every block, on its device or in RAM."""
        shares = tuple(int(other == worker) for other in range(workers))
        return cls(blocks, outside, workers, shares=shares)

    @functools.cached_property
    def sharded(self) -> list[int]:
        if self.shard == 1:
            return []
        others = self.offloaded | self.whole
        return [index for index in range(len(self.blocks)) if index not in others]

    def size_of(self, blocks: Sequence[int] | frozenset[int]) -> int:
        return sum(self.blocks[index] for index in blocks)

    def fraction(self, worker: int) -> float:
        """The worker's part of each sharded block."""
        group = group_shares(self.shares, worker, self.shard)
        return group[worker % self.shard] / sum(group)

    def offloaded_fraction(self, worker: int, workers: int) -> float:
        """The worker's part of each offloaded block. All workers share it, whatever `shard` is."""
        if self.own_copies:
            return 1
        return self.fraction(worker) if self._is_on_one else 1 / workers

    def resting_bytes(self, worker: int = 0) -> int:
        """The bytes on the worker's device between calls."""
        return self._held_bytes(worker) - self._evicted_bytes(worker)

    def ram_bytes(self, worker: int, workers: int) -> int:
        offloaded = self.size_of(self.offloaded) * self.offloaded_fraction(worker, workers)
        return int(offloaded) + self._evicted_bytes(worker)

    def sampling_bytes(self, worker: int = 0, lone_worker: int | None = None) -> int:
        """The resting bytes, and two buffers for the blocks that are gathered or streamed in."""
        fetched: list[int] = []
        if lone_worker is None:
            fetched += self.sharded
        if lone_worker in (None, worker):
            fetched += self.offloaded
        buffer = max((self.blocks[index] for index in fetched), default=0)
        return self.resting_bytes(worker) + 2 * buffer

    def holds_all(self, worker: int, workers: int) -> bool:
        """Whether the worker needs no other's bytes."""
        if self.sharded and self.fraction(worker) < 1:
            return False
        return not self.offloaded or self.offloaded_fraction(worker, workers) == 1

    def suits(self, layout: Layout) -> bool:
        """Whether it keeps to the layout's `shard` and `offload`. It may come from another."""
        is_sharded_so = self.shard == layout.shard and not (self.whole or self._is_on_one)
        offloaded = {"off": 0, "cpu": len(self.blocks)}.get(layout.offload, len(self.offloaded))
        return (is_sharded_so or not layout.shard) and offloaded == len(self.offloaded)

    def by_block(self, workers: int) -> list[BlockPlacement]:
        in_ram = BlockPlacement(
            shard=1 if self.own_copies else workers,
            shares=self.shares if self._is_on_one else (),
            offloaded=True,
        )
        places = dict.fromkeys(self.sharded, BlockPlacement(self.shard, self.shares))
        places.update(dict.fromkeys(self.offloaded, in_ram))
        return [
            replace(
                places.get(index, BlockPlacement()),
                evicted=frozenset(w for w, blocks in enumerate(self.evicted) if index in blocks),
            )
            for index in range(len(self.blocks))
        ]

    def with_whole(self, count: int) -> Placement:
        return replace(self, whole=frozenset(self._order()[len(self.blocks) - count :]))

    def with_offloaded(self, count: int) -> Placement:
        return replace(self, whole=frozenset(), offloaded=frozenset(self._order()[:count]))

    def evicting(self, sizes: Sequence[float]) -> Placement | None:
        """Moves that much more of each worker's own bytes to RAM. None if one has too few."""
        evicted = []
        for worker, size in enumerate(sizes):
            blocks = set(self.evicted[worker] if self.evicted else ())
            for index in self._order():
                if size > 0 and index not in blocks and (own := self._own_bytes(index, worker)):
                    blocks.add(index)
                    size -= own
            if size > 0:
                return None
            evicted.append(frozenset(blocks))
        return replace(self, evicted=tuple(evicted))

    def sharding(self, sizes: Sequence[float]) -> Placement | None:
        """Shards as few whole blocks as free that much on each worker. None if all free less."""
        for candidate in map(self.with_whole, reversed(range(len(self.whole)))):
            freed = (self.resting_bytes(w) - candidate.resting_bytes(w) for w in range(len(sizes)))
            if all(size <= some for size, some in zip(sizes, freed, strict=True)):
                return candidate
        return None

    def shortfall(
        self, rooms: Sequence[float], lone_worker: int | None = None
    ) -> tuple[float, ...]:
        """The bytes that each worker lacks."""
        needs = (self.sampling_bytes(worker, lone_worker) for worker in range(len(rooms)))
        return tuple(max(need - room, 0) for need, room in zip(needs, rooms, strict=True))

    def lacking(self, rooms: Sequence[float], lone_worker: int | None = None) -> float:
        """The most bytes that any worker lacks. The placement fits if this is 0."""
        return max(self.shortfall(rooms, lone_worker))

    def balanced(self, rooms: Sequence[float]) -> Placement:
        """Gives equal shares if those fit, and else shares that follow the room."""
        equal = replace(self, shares=())
        if not equal.lacking(rooms) or min(rooms) >= _ALIKE * max(rooms) or not self.sharded:
            return equal
        fixed = equal.sampling_bytes() - self.size_of(self.sharded) // self.shard
        spare = [max(room - fixed, 0) for room in rooms]
        shares: list[int] = []
        for first in range(0, len(rooms), self.shard):
            group = spare[first : first + self.shard]
            most = max(group)
            shares += [int(_STEPS * room / most) if most else 1 for room in group]
        return replace(self, shares=tuple(shares))

    def most_whole(self, rooms: Sequence[float]) -> Placement:
        """Keeps as many blocks whole as there is room for."""
        everything = self.with_whole(len(self.blocks))
        if not everything.lacking(rooms):  # it needs no buffers, so it may fit where fewer do not
            return everything
        fitting = bisect.bisect(
            range(1, len(self.blocks)),
            False,
            key=lambda count: self.with_whole(count).balanced(rooms).lacking(rooms) > 0,
        )
        return self.with_whole(fitting).balanced(rooms)

    def least_offloaded(
        self, rooms: Sequence[float], offload: str, lone_worker: int | None = None
    ) -> Placement:
        """Offloads the fewest blocks with which it fits, as far as the `offload` mode allows."""
        count = len(self.blocks)
        for offloaded in {"off": [0], "cpu": [count], "auto": range(count + 1)}[offload]:
            candidate = self.with_offloaded(offloaded)
            if lone_worker is None:
                candidate = candidate.balanced(rooms)
            if not candidate.lacking(rooms, lone_worker):
                break
        return candidate

    @property
    def _is_on_one(self) -> bool:
        return sum(map(bool, self.shares)) == 1

    def _held_bytes(self, worker: int) -> int:
        """The bytes on the worker's device if nothing is evicted."""
        sharded = self.size_of(self.sharded)
        whole = sum(self.blocks) - sharded - self.size_of(self.offloaded)
        return self.outside + whole + int(sharded * self.fraction(worker))

    def _own_bytes(self, index: int, worker: int) -> int:
        """The bytes of one block on the worker's device."""
        if index in self.offloaded:
            return 0
        return int(self.blocks[index] * (self.fraction(worker) if index in self.sharded else 1))

    def _evicted_bytes(self, worker: int) -> int:
        if self.all_evicted:
            return self._held_bytes(worker)
        blocks = self.evicted[worker] if self.evicted else ()
        return sum(self._own_bytes(index, worker) for index in blocks)

    def _order(self) -> list[int]:
        return _bit_reversed(len(self.blocks))


@functools.cache
def _bit_reversed(count: int) -> list[int]:
    """The order in which blocks are sharded, and in which they go to RAM. It spreads them evenly,
    so that the other blocks' compute hides their transfer. Taking one more never moves the rest."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])

"""Where each block rests: whole on every device, sharded, or in RAM. And the memory that takes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .shares import Shares, of_group

_ALIKE = 0.9
"""Cards whose room is within this ratio get equal shares, which gather fastest."""
_STEPS = 64


@dataclass(frozen=True)
class Home:
    """Of one block: how many workers share it, in what parts, and whether those rest in RAM."""

    shard: int = 1
    shares: Shares = ()
    offloaded: bool = False
    evicted: frozenset[int] = frozenset()
    """Workers whose part rests in RAM all the same."""


@dataclass(frozen=True)
class Placement:
    """Sizes are of whole blocks. Those that are neither `whole` nor `offloaded` are sharded."""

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

    @classmethod
    def on_one(cls, blocks: tuple[int, ...], outside: int, worker: int, workers: int) -> Placement:
        """That worker holds every block, on its device or in RAM, and the others none."""
        shares = tuple(int(other == worker) for other in range(workers))
        return cls(blocks, outside, workers, shares=shares)

    @functools.cached_property
    def sharded(self) -> list[int]:
        away = self.offloaded | self.whole
        return [i for i in range(len(self.blocks)) if i not in away] if self.shard > 1 else []

    def size_of(self, blocks: Sequence[int] | frozenset[int]) -> int:
        return sum(self.blocks[index] for index in blocks)

    def fraction(self, worker: int) -> float:
        """Of each sharded block."""
        group = of_group(self.shares, worker, self.shard)
        return group[worker % self.shard] / sum(group)

    def offloaded_fraction(self, worker: int, workers: int) -> float:
        """Of each offloaded block. All workers share it whatever `shard` is, as they do the RAM."""
        if self.own_copies:
            return 1
        return self.fraction(worker) if self._is_on_one else 1 / workers

    def resting_bytes(self, worker: int = 0) -> int:
        """On the worker's device."""
        sharded = self.size_of(self.sharded)
        whole = sum(self.blocks) - sharded - self.size_of(self.offloaded)
        held = self.outside + whole + int(sharded * self.fraction(worker))
        return held - self._evicted_bytes(worker)

    def ram_bytes(self, worker: int, workers: int) -> int:
        offloaded = self.size_of(self.offloaded) * self.offloaded_fraction(worker, workers)
        return int(offloaded) + self._evicted_bytes(worker)

    def sampling_bytes(self, worker: int = 0, alone: int | None = None) -> int:
        """With two buffers for the blocks that are gathered or streamed in. `alone` is the worker
        that computes by itself, if there is one."""
        moving = {None: (*self.sharded, *self.offloaded), worker: self.offloaded}.get(alone, ())
        return self.resting_bytes(worker) + 2 * max((self.blocks[i] for i in moving), default=0)

    def holds_all(self, worker: int, workers: int) -> bool:
        """Whether the worker needs no other's bytes."""
        if self.sharded and self.fraction(worker) < 1:
            return False
        return not self.offloaded or self.offloaded_fraction(worker, workers) == 1

    def homes(self, workers: int) -> list[Home]:
        in_ram = Home(
            shard=1 if self.own_copies else workers,
            shares=self.shares if self._is_on_one else (),
            offloaded=True,
        )
        homes = dict.fromkeys(self.sharded, Home(self.shard, self.shares))
        homes.update(dict.fromkeys(self.offloaded, in_ram))
        return [
            replace(
                homes.get(index, Home()),
                evicted=frozenset(w for w, blocks in enumerate(self.evicted) if index in blocks),
            )
            for index in range(len(self.blocks))
        ]

    def with_whole(self, count: int) -> Placement:
        return replace(self, whole=frozenset(self._order()[len(self.blocks) - count :]))

    def with_offloaded(self, count: int) -> Placement:
        return replace(self, whole=frozenset(), offloaded=frozenset(self._order()[:count]))

    def evicting(self, sizes: Sequence[float]) -> Placement | None:
        """With that much more of each worker's own bytes in RAM, or None if one has too few."""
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
        """With as few whole blocks sharded as free that much on each worker, or None."""
        for rung in map(self.with_whole, reversed(range(len(self.whole)))):
            freed = (self.resting_bytes(w) - rung.resting_bytes(w) for w in range(len(sizes)))
            if all(size <= some for size, some in zip(sizes, freed, strict=True)):
                return rung
        return None

    def lacking(self, rooms: Sequence[float], alone: int | None = None) -> float:
        """On the worker where most is lacking. It fits if this is 0."""
        return max(0, *(self.sampling_bytes(w, alone) - room for w, room in enumerate(rooms)))

    def balanced(self, rooms: Sequence[float]) -> Placement:
        """With equal shares if those fit, and else with shares that follow the room."""
        equal = replace(self, shares=())
        if not equal.lacking(rooms) or min(rooms) >= _ALIKE * max(rooms) or not self.sharded:
            return equal
        fixed = equal.sampling_bytes() - self.size_of(self.sharded) // self.shard
        spare = [max(room - fixed, 0) for room in rooms]
        shares: list[int] = []
        for first in range(0, len(rooms), self.shard):
            most = max(group := spare[first : first + self.shard])
            shares += [int(_STEPS * room / most) if most else 1 for room in group]
        return replace(self, shares=tuple(shares))

    def most_whole(self, rooms: Sequence[float]) -> Placement:
        """With as many blocks whole as there is room for."""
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
        self, rooms: Sequence[float], offload: str, alone: int | None = None
    ) -> Placement:
        """The first that fits of those which the `offload` mode allows, or else the smallest."""
        count = len(self.blocks)
        for offloaded in {"off": [0], "cpu": [count], "auto": range(count + 1)}[offload]:
            rung = self.with_offloaded(offloaded)
            rung = rung.balanced(rooms) if alone is None else rung
            if not rung.lacking(rooms, alone):
                break
        return rung

    @property
    def _is_on_one(self) -> bool:
        return sum(map(bool, self.shares)) == 1

    def _own_bytes(self, index: int, worker: int) -> int:
        """Of one block, on the worker's device."""
        if index in self.offloaded:
            return 0
        return int(self.blocks[index] * (self.fraction(worker) if index in self.sharded else 1))

    def _evicted_bytes(self, worker: int) -> int:
        blocks = self.evicted[worker] if self.evicted else ()
        return sum(self._own_bytes(index, worker) for index in blocks)

    def _order(self) -> list[int]:
        return _bit_reversed(len(self.blocks))


@functools.cache
def _bit_reversed(count: int) -> list[int]:
    """The order in which blocks stop being whole, and in which they go to RAM. It spreads them
    evenly, so that the others' compute hides their transfer, and one more moves no other."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])

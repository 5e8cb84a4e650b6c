"""Where each block rests: whole on every device, sharded, or in RAM. And the memory that takes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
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


@dataclass(frozen=True)
class Placement:
    """Sizes are of whole blocks. Those that are neither `whole` nor `offloaded` are sharded."""

    blocks: tuple[int, ...]
    outside: int
    shard: int
    offloaded: frozenset[int] = frozenset()
    whole: frozenset[int] = frozenset()
    shares: Shares = ()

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

    def resting_bytes(self, worker: int = 0) -> int:
        sharded = self.size_of(self.sharded)
        whole = sum(self.blocks) - sharded - self.size_of(self.offloaded)
        return self.outside + whole + int(sharded * self.fraction(worker))

    def sampling_bytes(self, worker: int = 0) -> int:
        """With two buffers for the blocks that are gathered or streamed in."""
        moving = (self.blocks[index] for index in (*self.sharded, *self.offloaded))
        return self.resting_bytes(worker) + 2 * max(moving, default=0)

    def holds_all(self, worker: int) -> bool:
        return not self.offloaded and (not self.sharded or self.fraction(worker) == 1)

    def homes(self, workers: int) -> list[Home]:
        """All workers share an offloaded block, whatever `shard` is: they share the RAM too."""
        homes = dict.fromkeys(self.sharded, Home(self.shard, self.shares))
        homes.update(dict.fromkeys(self.offloaded, Home(workers, (), offloaded=True)))
        return [homes.get(index, Home()) for index in range(len(self.blocks))]

    def with_whole(self, count: int) -> Placement:
        return replace(self, whole=frozenset(self._order()[len(self.blocks) - count :]))

    def with_offloaded(self, count: int) -> Placement:
        return replace(self, whole=frozenset(), offloaded=frozenset(self._order()[:count]))

    def ladder(self, offload: str) -> Iterator[Placement]:
        """This placement and ever smaller ones: whole blocks are sharded, and then go to RAM."""
        yield from map(self.with_whole, range(len(self.whole), 0, -1))
        last = len(self.offloaded) if offload == "off" else len(self.blocks)
        yield from map(self.with_offloaded, range(len(self.offloaded), last + 1))

    def lacking(self, rooms: Sequence[float]) -> float:
        """On the worker where most is lacking. It fits if this is 0."""
        return max(0, *(self.sampling_bytes(worker) - room for worker, room in enumerate(rooms)))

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

    def least_offloaded(self, rooms: Sequence[float], offload: str) -> Placement:
        """The first that fits of those which the `offload` mode allows, or else the smallest."""
        count = len(self.blocks)
        for offloaded in {"off": [0], "cpu": [count], "auto": range(count + 1)}[offload]:
            if not (rung := self.with_offloaded(offloaded).balanced(rooms)).lacking(rooms):
                break
        return rung

    def _order(self) -> list[int]:
        return _bit_reversed(len(self.blocks))


@functools.cache
def _bit_reversed(count: int) -> list[int]:
    """The order in which blocks stop being whole, and in which they go to RAM. It spreads them
    evenly, so that the others' compute hides their transfer, and one more moves no other."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])

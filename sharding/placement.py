"""Which blocks rest on the devices and which in RAM, and the memory that this takes. Pure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Placement:
    """Sizes are of whole blocks. The properties are for one worker's device."""

    blocks: tuple[int, ...]
    outside: int
    shard: int
    offloaded: frozenset[int] = frozenset()

    @property
    def resting_bytes(self) -> int:
        kept = (size for index, size in enumerate(self.blocks) if index not in self.offloaded)
        return self.outside + sum(kept) // self.shard

    @property
    def sampling_bytes(self) -> int:
        """With two buffers for the blocks that are gathered or streamed in."""
        moving = self.blocks if self.shard > 1 else [self.blocks[i] for i in self.offloaded]
        return self.resting_bytes + 2 * max(moving, default=0)

    def ladder(self, offload: str) -> Iterator[Placement]:
        """The placements that an `offload` mode allows, each with one more block in RAM.

        Blocks go in bit-reversed order. That spreads them evenly, so that the others' compute
        hides their transfer, and a change of rung moves no block that it need not.
        """
        order = sorted(range(len(self.blocks)), key=lambda index: f"{index:032b}"[::-1])
        counts = {"off": [0], "cpu": [len(order)], "auto": range(len(order) + 1)}[offload]
        return (replace(self, offloaded=frozenset(order[:count])) for count in counts)

    def within(self, room: float, offload: str) -> Placement:
        """The first rung that fits in `room`, or else the smallest."""
        return min(self.ladder(offload), key=lambda rung: max(rung.sampling_bytes, room))

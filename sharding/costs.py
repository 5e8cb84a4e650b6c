"""Predicts how long a round of model calls takes. It is meant to rank layouts, not to time them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from .layout import Degrees
from .placement import Home, Placement
from .shares import Shares, deal, heads_and_crews

_HOST_RAM_SPEED = 25e9
"""Bytes a second that a desktop's RAM gives to all devices together: half of dual-channel DDR4."""
_FILE_SPEED = 2e9
"""Bytes a second from a model file that was read before, merging included."""
_MERGE_OPERATIONS = 5000
"""Merging a LoRA into one byte of a weight takes about as long as this many in a matmul."""
_UNSPLIT_TOKENS = 128
"""Reading and widening a block's weights costs each worker about as much as this many tokens."""
_MERGING = 0.05
"""What Ring's merging, and its shorter kernels, add to attention."""
_CONTENTION = 0.05
"""The part of a hidden transfer that still takes time from the compute beside it."""
_STAGE_BYTES, _MOST_STAGES = 1 << 20, 4


@dataclass(frozen=True)
class Link:
    speed: float
    """Bytes a second into each worker, while all of them trade."""
    latency: float = 30e-6


@dataclass(frozen=True)
class Machine:
    speeds: tuple[float, ...]
    """Each worker's matrix multiplication, in operations a second."""
    links: Mapping[int, Link]
    """Within groups of that many neighbouring workers, for each size above 1 that divides them."""
    together: int
    """How many neighbouring workers are sure to be on one host."""
    ram_speed: float = 12e9
    """Bytes a second from RAM to a device."""


@dataclass(frozen=True)
class Sizes:
    blocks: tuple[int, ...]
    outside: int
    parameters: int
    """Of the blocks."""
    width: int
    heads: int
    item: int = 2
    """Bytes for each activation that is sent."""
    compute_item: int = 2
    """Bytes for each activation that is computed with."""
    largest_layer: int = 0
    """The elements of the model's largest weight, which is widened or merged as one piece."""
    ring_merges: bool = False
    """Whether Ring merges attention over parts of the keys, or else gathers them, head by head."""


def width_of(shapes: Iterable[Sequence[int]]) -> int:
    """From the shapes of the blocks' weights: most matrices lead to the width or away from it."""
    sides = Counter(min(shape) for shape in shapes if len(shape) == 2)
    return max(sides, key=lambda side: sides[side] * side, default=1)


class TokenSplit(Enum):
    """What a call's model and patches allow for its tokens."""

    ANY = "any"
    ULYSSES = "ulysses"  # the attention kernel must see the whole sequence
    NONE = "none"


@dataclass(frozen=True)
class Work:
    """Calls that run side by side."""

    rows: tuple[int, ...]
    """Into how many parts each one's batch can be cut."""
    tokens: int
    batch: int = 1
    """The rows in each such part."""
    split: TokenSplit = TokenSplit.ANY
    row_bytes: float = 0
    """The activations of one part."""
    merges_patches: bool = False
    """Whether some weight takes its LoRAs at each use, as an encoded one does."""
    has_whole_blocks: bool = False
    """Whether a patch has some block run on all tokens, even where the others are split."""


@dataclass(frozen=True)
class Round:
    degrees: Degrees
    parts: tuple[int, ...]
    """For each call, the number of replicas that share its rows."""
    seats: tuple[int, ...]
    """The replica that takes each part. The others are idle."""
    shares: Shares
    """Each worker's, of its replica's tokens."""

    def members(self, seat: int) -> range:
        return range(seat * self.degrees.tokens, (seat + 1) * self.degrees.tokens)

    def rows(self, work: Work) -> int:
        """Of the busiest replica."""
        return max(math.ceil(n / parts) for n, parts in zip(work.rows, self.parts, strict=True))

    @property
    def busy(self) -> int:
        """How many workers compute."""
        return len(self.seats) * self.degrees.tokens

    def alone(self, placement: Placement) -> int | None:
        """The one worker that computes, if it needs nothing of the others."""
        worker = self.seats[0]
        return worker if self.busy == 1 and placement.holds_all(worker, len(self.shares)) else None

    def is_alone(self, placement: Placement) -> bool:
        return self.alone(placement) is not None


def stages(heads: int, head_bytes: float) -> int:
    """In how many groups Ulysses sends a worker's heads, so that one travels while it attends to
    another. Small messages go at once."""
    return max(1, min(heads, _MOST_STAGES, int(heads * head_bytes // _STAGE_BYTES)))


def gathering_seconds(machine: Machine, placement: Placement, alone: int | None = None) -> float:
    """For the weights that one forward gathers or streams in. A worker `alone` only streams."""
    workers = len(machine.speeds)
    offloaded = placement.size_of(placement.offloaded)
    in_ram = [placement.offloaded_fraction(worker, workers) for worker in range(workers)]
    seconds = offloaded * max(in_ram) / machine.ram_speed
    if alone is not None:
        return seconds
    seconds = max(seconds, offloaded * sum(in_ram[: machine.together]) / _HOST_RAM_SPEED)
    if placement.sharded:
        link = machine.links[placement.shard]
        fractions = [placement.fraction(worker) for worker in range(workers)]
        seconds += _gather(link, placement.size_of(placement.sharded), fractions, placement.shard)
        seconds += len(placement.sharded) * link.latency
    if min(in_ram) < 1:
        seconds += _gather(machine.links[workers], offloaded, in_ram, workers)
    return seconds


def merging_together_pays(machine: Machine, workers: int) -> bool:
    """Whether a weight that another worker has merged arrives sooner than one can merge it."""
    merging = _MERGE_OPERATIONS / min(machine.speeds) + 1 / machine.ram_speed
    return workers > 1 and 1 / machine.links[workers].speed < merging


def reading_again_pays(machine: Machine, before: Home, after: Home) -> bool:
    """Whether a block gets to its new home sooner from the file than over the link."""
    stays = (before.shard, before.shares) == (after.shard, after.shares)
    return before.shard > 1 and not stays and machine.links[before.shard].speed < _FILE_SPEED


def _gather(link: Link, size: int, fractions: Sequence[float], workers: int) -> float:
    """The worker with the least receives most, and the one with the most sends most."""
    return size * max(1 - min(fractions), max(fractions) * (workers - 1)) / link.speed


def seconds(machine: Machine, sizes: Sizes, work: Work, plan: Round, placement: Placement) -> float:
    gathering = gathering_seconds(machine, placement, plan.alone(placement))
    replicas = (_replica(machine, sizes, work, plan, seat) for seat in plan.seats)
    # Gathers hide behind the rest, but share the link with attention.
    slowest = max(max(busy, trading + gathering) for busy, trading in replicas)
    return slowest + _CONTENTION * gathering


def _replica(
    machine: Machine, sizes: Sizes, work: Work, plan: Round, seat: int
) -> tuple[float, float]:
    """Its slowest worker's time, and for how long that one's link is busy with attention."""
    _, ring, ulysses = plan.degrees
    blocks, rows = len(sizes.blocks), plan.rows(work) * work.batch
    shares = tuple(plan.shares[worker] for worker in plan.members(seat))
    by_position, by_crew = heads_and_crews(shares, ulysses)
    heads = [len(some) for some in deal(sizes.heads, by_position)]
    tensor = rows * work.tokens * sizes.width * sizes.item
    hidden = 1 - 1 / stages(min(heads), tensor / ring / sizes.heads)
    times = []
    for index, worker in enumerate(plan.members(seat)):
        own, crew = shares[index] / sum(shares), by_crew[index // ulysses] / sum(shares)
        own_heads, speed = heads[index % ulysses] / sizes.heads, machine.speeds[worker]
        busy = 2 * sizes.parameters * (rows * work.tokens * own + _UNSPLIT_TOKENS) / speed
        attending = 4 * blocks * rows * work.tokens**2 * sizes.width * crew * own_heads / speed
        busy, trading = busy + attending, 0.0
        if ulysses > 1:
            link = machine.links[ulysses]
            trading = 4 * blocks * tensor * own * (1 - own_heads) / link.speed
            busy += trading - hidden * min(trading, attending) + 2 * blocks * link.latency
        if ring > 1:
            link = machine.links[ring * ulysses]
            passing = 2 * blocks * tensor * (1 - crew) * own_heads / link.speed
            if sizes.ring_merges:
                busy += passing - min(passing, attending * (1 - crew)) + _MERGING * attending
            else:
                busy += passing - hidden * min(passing, attending)
            busy, trading = busy + (ring - 1) * blocks * link.latency, trading + passing
        times.append((busy + _CONTENTION * trading, trading))
    return max(times)

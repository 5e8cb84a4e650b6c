"""Chooses the degrees and the placement for a round of model calls. Pure: it asks no machine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from . import activations, costs
from .costs import Machine, Round, Sizes, TokenSplit, Work
from .layout import Degrees, Layout, divisors
from .placement import Placement

_TIE = 1.03
"""Predictions this close are a tie, which goes to the plainer layout."""
_WORTH_MOVING = 1.05
_SPARE = 0.9
"""Whole blocks fill only this much of the room: the activations are an estimate."""
_SHARE_STEPS = 16


@dataclass(frozen=True)
class Room:
    free: tuple[float, ...]
    """On each worker, for this model's weights."""
    reserve: float = 0
    """What has been set aside beyond that, and serves for activations."""

    def beside(self, peaks: Sequence[float]) -> tuple[float, ...]:
        """What is left for the weights, where activations take `peaks`."""
        pairs = zip(self.free, peaks, strict=True)
        return tuple(free - max(peak - self.reserve, 0) for free, peak in pairs)


@dataclass(frozen=True)
class Decision:
    round: Round
    placement: Placement
    seconds: float
    lacking: float
    """The bytes by which it does not fit, even so."""
    speed_up: float = 1.0
    """Predicted, over the fastest device alone, were the model to fit on it."""


def plan(
    machine: Machine,
    sizes: Sizes,
    layout: Layout,
    work: Work,
    room: Room,
    present: Placement | None = None,
    settled: bool = False,
) -> Decision:
    """Weights stay in the `present` placement unless moving them pays. Once `settled`, as in the
    middle of a sampling run, they stay wherever that fits."""
    options = []
    found: dict[tuple[float, ...], Placement] = {}
    for candidate in _rounds(machine, layout, work):
        rooms = room.beside(activations.peak_bytes(sizes, work, candidate))
        placement = found[rooms] = found.get(rooms) or _placement(machine, sizes, layout, rooms)
        if present and _may_stay(machine, present, placement, rooms, settled):
            placement = present
        lacking = placement.lacking(rooms)
        if alone := _all_on_one(sizes, layout, candidate, rooms, placement):
            placement, lacking = alone, 0
        seconds = costs.seconds(machine, sizes, work, candidate, placement)
        options.append(Decision(candidate, placement, seconds, lacking))

    def obstacles(option: Decision) -> tuple[float, bool]:
        return option.lacking, settled and option.placement != present

    options = [o for o in options if obstacles(o) == min(map(obstacles, options))]
    alone_seconds = [o.seconds for o in options if o.round.is_alone(o.placement)]
    limit = min([_TIE * min(option.seconds for option in options), *alone_seconds])
    tied = (option for option in options if option.seconds <= limit)
    best = min(tied, key=lambda option: _awkwardness(option.round, sizes, work))
    return replace(best, speed_up=_one_device(machine, sizes, work) / best.seconds)


def most_replicas(layout: Layout) -> int:
    """How many calls can run side by side."""
    return max(choice.replicas for choice in layout.choices())


def _rounds(machine: Machine, layout: Layout, work: Work) -> Iterator[Round]:
    calls = len(work.rows)
    choices = [choice for choice in layout.choices() if choice.replicas >= calls]
    if work.split is TokenSplit.NONE:
        choices = [Degrees(layout.workers, 1, 1)]
    elif work.split is TokenSplit.ULYSSES:
        choices = list(dict.fromkeys(Degrees(c.replicas, 1, c.tokens) for c in choices))
    else:  # Ulysses stays on one host where it can, since Ring copes better with a far link
        choices = [c for c in choices if machine.together % c.ulysses == 0] or choices
    fastest = max(machine.speeds)
    shares = tuple(max(1, round(_SHARE_STEPS * speed / fastest)) for speed in machine.speeds)
    for degrees in choices:
        size = degrees.tokens
        seats = sorted(range(degrees.replicas), key=lambda s: -sum(shares[s * size :][:size]))
        parts = tuple(min(rows, degrees.replicas // calls) for rows in work.rows)
        if sum(parts) > 1 or size > 1:
            yield Round(degrees, parts, tuple(seats[: sum(parts)]), shares)
        if size == calls == 1:
            # Any one device, for it may be the one with room. Given replicas take their rows.
            for seat in seats if sum(parts) == 1 or not layout.replicas else ():
                yield Round(degrees, (1,), (seat,), shares)


def _placement(machine: Machine, sizes: Sizes, layout: Layout, rooms: Sequence[float]) -> Placement:
    smallest = Placement(sizes.blocks, sizes.outside, layout.shard_size)
    if not layout.shard and layout.offload != "cpu":
        spare = [_SPARE * room for room in rooms]
        if not (whole := smallest.with_whole(len(sizes.blocks))).lacking(spare):
            return whole
        fitting = []
        for shard in divisors(layout.workers)[1:]:
            option = replace(smallest, shard=shard).most_whole(spare)
            option = option.balanced(rooms) if option.lacking(rooms) else option
            fitting += [option] * (not option.lacking(rooms))
        if fitting:  # the traffic is about the same in any group, so small ones win a tie
            return min(
                fitting,
                key=lambda p: costs.gathering_seconds(machine, p) * _TIE ** math.log2(p.shard),
            )
    return smallest.least_offloaded(rooms, layout.offload)


def _may_stay(
    machine: Machine, present: Placement, best: Placement, rooms: Sequence[float], settled: bool
) -> bool:
    if present.lacking(rooms) > best.lacking(rooms):
        return False
    now, then = (costs.gathering_seconds(machine, placement) for placement in (present, best))
    return settled or (now <= _WORTH_MOVING * then and present.offloaded <= best.offloaded)


def _all_on_one(
    sizes: Sizes, layout: Layout, plan: Round, rooms: Sequence[float], other: Placement
) -> Placement | None:
    """Where one worker computes and the model fits on it, nothing need be gathered."""
    free = not layout.shard and layout.offload != "cpu"
    if not free or len(plan.seats) * plan.degrees.tokens > 1 or plan.is_alone(other):
        return None
    shares = tuple(int(worker == plan.seats[0]) for worker in range(layout.workers))
    fits = sum(sizes.blocks) + sizes.outside <= rooms[plan.seats[0]]
    return Placement(sizes.blocks, sizes.outside, layout.workers, shares=shares) if fits else None


def _awkwardness(plan: Round, sizes: Sizes, work: Work) -> tuple[int, ...]:
    """Rows are plainer than tokens where they divide, and Ulysses than Ring where the heads do."""
    replicas, ring, ulysses = plan.degrees
    uneven = any(rows % parts for rows, parts in zip(work.rows, plan.parts, strict=True))
    return replicas - len(plan.seats), uneven, -replicas, sizes.heads % ulysses > 0, ring


def _one_device(machine: Machine, sizes: Sizes, work: Work) -> float:
    one = Machine((max(machine.speeds),), {}, 1)
    whole = Placement(sizes.blocks, sizes.outside, 1)
    alone = Round(Degrees(1, 1, 1), (1,), (0,), (1,))
    return sum(costs.seconds(one, sizes, replace(work, rows=(n,)), alone, whole) for n in work.rows)

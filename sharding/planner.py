"""Chooses the degrees and the placement for a round of model calls. Pure: it asks no machine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from . import activations, costs
from .costs import Link, Machine, Round, Sizes, TokenSplit, Work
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
    ram: float = math.inf
    """For the blocks that all workers together offload."""

    def beside(self, peaks: Sequence[float]) -> tuple[float, ...]:
        """What is left for the weights, where activations take `peaks`."""
        pairs = zip(self.free, peaks, strict=True)
        return tuple(free - max(peak - self.reserve, 0) for free, peak in pairs)


class Unused(Enum):
    """Why a decision leaves workers without work."""

    INDIVISIBLE = "indivisible"
    MEMORY = "memory"
    LINK = "link"
    NO_GAIN = "no gain"


@dataclass(frozen=True)
class Decision:
    round: Round
    placement: Placement
    seconds: float
    lacking: float
    """The bytes by which it does not fit, even so."""
    speed_up: float = 1.0
    """Predicted, over the best device alone, which streams from RAM what does not fit on it."""
    unused: Unused | None = None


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

    def obstacles(option: Decision) -> tuple[float, bool, bool]:
        in_ram = sum(option.placement.ram_bytes(w, layout.workers) for w in range(layout.workers))
        return option.lacking, in_ram > room.ram, settled and option.placement != present

    def decide(candidate: Round, placement: Placement, rooms: Sequence[float]) -> Decision:
        seconds = costs.seconds(machine, sizes, work, candidate, placement)
        lacking = placement.lacking(rooms, candidate.alone(placement))
        return Decision(candidate, placement, seconds, lacking)

    shared_placement = functools.cache(functools.partial(_shared_placement, machine, sizes, layout))
    options = []
    for candidate in _rounds(machine, layout, work):
        rooms = room.beside(activations.peak_bytes(sizes, work, candidate))
        placements = _placements(shared_placement(rooms), layout, candidate, rooms)
        fresh = [decide(candidate, placement, rooms) for placement in placements]
        option = _fastest(fresh, lambda option: obstacles(option)[:2])[0]
        if present and _may_stay(
            machine, kept := decide(candidate, present, rooms), option, settled
        ):
            option = kept
        options.append(option)

    best = min(_fastest(options, obstacles), key=lambda o: _awkwardness(o.round, sizes, work))
    if present and best.round.busy == 1 and not best.round.is_alone(present):
        # All weights would go to another card, for the little that it has more room.
        staying = (o for o in options if o.round.busy == 1 and o.round.is_alone(present))
        close = (o for o in staying if o.seconds <= _WORTH_MOVING * best.seconds)
        best = next((o for o in close if obstacles(o) == obstacles(best)), best)
    wider = [option for option in options if option.round.busy > best.round.busy]
    unused = None
    if wider:
        feasible = [option for option in wider if obstacles(option)[:2] <= obstacles(best)[:2]]
        unused = _why_unused(machine, sizes, work, best, feasible)
    elif best.round.busy < layout.workers:
        unused = Unused.INDIVISIBLE
    speed_up = _one_device(machine, sizes, work, room) / best.seconds
    return replace(best, speed_up=speed_up, unused=unused)


def fits(machine: Machine, sizes: Sizes, layout: Layout, work: Work, room: Room) -> bool:
    """Whether some round has room for its activations, with the fewest weights on the devices."""
    smallest = Placement(sizes.blocks, sizes.outside, layout.shard_size)
    if layout.offload != "off" and sum(sizes.blocks) <= room.ram:
        smallest = smallest.with_offloaded(len(sizes.blocks))
    peaks = (activations.peak_bytes(sizes, work, plan) for plan in _rounds(machine, layout, work))
    return any(not smallest.balanced(rooms).lacking(rooms) for rooms in map(room.beside, peaks))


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


def _fastest(options: list[Decision], obstacles: Callable[[Decision], Any]) -> list[Decision]:
    """Those that tie, in their order. None of them is slower than a worker alone."""
    fewest = min(map(obstacles, options))
    options = [option for option in options if obstacles(option) == fewest]
    alone = [option.seconds for option in options if option.round.is_alone(option.placement)]
    limit = min([_TIE * min(option.seconds for option in options), *alone])
    return [option for option in options if option.seconds <= limit]


def _placements(
    shared: Placement, layout: Layout, plan: Round, rooms: Sequence[float]
) -> Iterator[Placement]:
    """First the `shared` one, which takes the least RAM, and then one that spares the link."""
    yield shared
    if plan.is_alone(shared) and not shared.offloaded:
        return
    if plan.busy == 1 and not layout.shard:
        worker = plan.seats[0]
        on_one = Placement.on_one(shared.blocks, shared.outside, worker, layout.workers)
        yield on_one.least_offloaded(rooms, layout.offload, alone=worker)
    elif plan.busy > 1 and (shared.offloaded or (shared.sharded and not layout.shard)):
        streaming = Placement(shared.blocks, shared.outside, layout.shard or 1, own_copies=True)
        yield streaming.least_offloaded(rooms, layout.offload)


def _shared_placement(
    machine: Machine, sizes: Sizes, layout: Layout, rooms: Sequence[float]
) -> Placement:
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


def _may_stay(machine: Machine, present: Decision, best: Decision, settled: bool) -> bool:
    if present.lacking > best.lacking:
        return False
    now, then = (
        costs.gathering_seconds(machine, option.placement, option.round.alone(option.placement))
        for option in (present, best)
    )
    no_more_in_ram = present.placement.offloaded <= best.placement.offloaded
    return settled or (now <= _WORTH_MOVING * then and no_more_in_ram)


def _why_unused(
    machine: Machine, sizes: Sizes, work: Work, best: Decision, wider: Sequence[Decision]
) -> Unused:
    """`wider` are the options that fit as well, and keep more workers busy."""
    if not wider:
        return Unused.MEMORY
    ideal = replace(machine, links=dict.fromkeys(machine.links, Link(math.inf, 0)))
    seconds = min(costs.seconds(ideal, sizes, work, o.round, o.placement) for o in wider)
    return Unused.LINK if seconds * _TIE < best.seconds else Unused.NO_GAIN


def _awkwardness(plan: Round, sizes: Sizes, work: Work) -> tuple[int, ...]:
    """Rows are plainer than tokens where they divide, and Ulysses than Ring where the heads do."""
    replicas, ring, ulysses = plan.degrees
    uneven = any(rows % parts for rows, parts in zip(work.rows, plan.parts, strict=True))
    return replicas - len(plan.seats), uneven, -replicas, sizes.heads % ulysses > 0, ring


def _one_device(machine: Machine, sizes: Sizes, work: Work, room: Room) -> float:
    alone = Round(Degrees(1, 1, 1), (1,), (0,), (1,))
    calls = [replace(work, rows=(rows,)) for rows in work.rows]
    peak = max(activations.peak_bytes(sizes, call, alone)[0] for call in calls)
    rooms = room.beside([peak] * len(room.free))
    times = []
    for speed, left in set(zip(machine.speeds, rooms, strict=True)):
        one = replace(machine, speeds=(speed,), links={}, together=1)
        placement = Placement(sizes.blocks, sizes.outside, 1).least_offloaded([left], "auto")
        times.append(sum(costs.seconds(one, sizes, call, alone, placement) for call in calls))
    return min(times)

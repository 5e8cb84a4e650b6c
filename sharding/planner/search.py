"""Chooses a schedule and a placement for a workload, by predicting the time of each candidate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from ..layout import Degrees, Layout, divisors
from . import activations, costs, python_time
from .decision import BaseDecision
from .inputs import Link, Machine, ModelSizes, PythonCost, Room, TokenSplit, Workload
from .placement import Placement
from .schedule import LayerSplit, Schedule

TIE = 1.03
"""Predictions this close are a tie, which goes to the plainer layout."""
_WORTH_MOVING = 1.05
"""Weights that are loaded move only if that gains at least this factor."""
_SPARE = 0.9
"""Whole blocks fill only this much of the room: the activations are an estimate."""
_SHARE_STEPS = 16
"""The fastest card's share of the tokens. The others get whole numbers in proportion."""

_Obstacles = tuple[float, ...]
"""The faults of a candidate that outweigh its speed, with the worst first. Less is better."""


class Unused(Enum):
    """Why a decision leaves workers without work."""

    INDIVISIBLE = "indivisible"
    MEMORY = "memory"
    LINK = "link"
    PYTHON = "python"
    NO_GAIN = "no gain"


@dataclass(frozen=True)
class Decision(BaseDecision):
    schedule: Schedule
    seconds: float
    """The predicted time of the call."""
    speed_up: float = 1.0
    """How much faster it is than the best device alone, which streams what does not fit."""
    unused: Unused | None = None
    python_seconds: float = 0
    """The part of `seconds` for which a worker's Python is busy."""
    reason: str = ""
    """The choice and its cause, in one line for the log."""

    @property
    def waits_for_python(self) -> bool:
        """Whether the GPUs could compute the step sooner than Python launches it."""
        return 0 < self.seconds <= self.python_seconds


@dataclass(frozen=True)
class Problem:
    """The arguments of `choose`, for a component that has a planner of its own."""

    machine: Machine
    sizes: ModelSizes
    layout: Layout
    work: Workload
    room: Room
    present: Placement | None
    settled: bool


def choose(
    machine: Machine,
    sizes: ModelSizes,
    layout: Layout,
    work: Workload,
    room: Room,
    present: Placement | None = None,
    settled: bool = False,
) -> Decision:
    """Weights stay in the `present` placement unless moving them pays. Once `settled`, as in the
    middle of a sampling run, they stay wherever that fits."""

    def lack_of_memory(option: Decision) -> _Obstacles:
        in_ram = sum(option.placement.ram_bytes(w, layout.workers) for w in range(layout.workers))
        return option.lacking, in_ram > room.ram

    def obstacles(option: Decision) -> _Obstacles:
        return *lack_of_memory(option), settled and option.placement != present

    def predict(schedule: Schedule, placement: Placement, rooms: Sequence[float]) -> Decision:
        schedule, seconds = _sparing_python(machine, sizes, work, schedule, placement)
        return Decision(
            schedule=schedule,
            placement=placement,
            seconds=seconds,
            shortfall=placement.shortfall(rooms, schedule.lone_worker(placement)),
            python_seconds=python_time.seconds(machine, sizes, work, schedule, placement),
        )

    shared_placement = functools.cache(functools.partial(_shared_placement, machine, sizes, layout))
    options = []
    for schedule in _with_layer_splits(machine, sizes, layout, work):
        rooms = room.beside(activations.peak_bytes(sizes, work, schedule))
        leaving = zip(rooms, room.beside([room.others_peak] * len(rooms)), strict=True)
        spare = tuple(_SPARE * (min(pair) - room.wanted) for pair in leaving)
        placements = _placements(shared_placement(rooms, spare), layout, schedule, rooms)
        fresh = [predict(schedule, placement, rooms) for placement in placements]
        option = _fastest(fresh, lack_of_memory)[0]
        if present:
            staying = predict(schedule, present, rooms)
            if _may_stay(machine, staying, option, settled):
                option = staying
        options.append(option)

    best = min(_fastest(options, obstacles), key=lambda o: _tie_breaker(o, sizes, work))
    if present and best.schedule.busy_workers == 1 and not best.schedule.has_lone_worker(present):
        # Do not move all weights to another card only because that has a little more room.
        in_place = (o for o in options if o.schedule.has_lone_worker(present))
        close = (o for o in in_place if o.seconds <= _WORTH_MOVING * best.seconds)
        best = next((o for o in close if obstacles(o) == obstacles(best)), best)

    wider = [o for o in options if o.schedule.busy_workers > best.schedule.busy_workers]
    unused = None
    if wider:
        feasible = [option for option in wider if lack_of_memory(option) <= lack_of_memory(best)]
        unused = _why_unused(machine, sizes, work, best, feasible)
    elif best.schedule.busy_workers < layout.workers:
        unused = Unused.INDIVISIBLE
    speed_up = _one_device_seconds(machine, sizes, work, room) / best.seconds
    return replace(best, speed_up=speed_up, unused=unused)


def fits(machine: Machine, sizes: ModelSizes, layout: Layout, work: Workload, room: Room) -> bool:
    """Whether some schedule has room for its activations, with the fewest weights beside them."""
    smallest = Placement(sizes.blocks, sizes.outside, layout.shard_size)
    if layout.offload != "off" and sum(sizes.blocks) <= room.ram:
        smallest = smallest.with_offloaded(len(sizes.blocks))
    for schedule in _schedules(machine, layout, work):
        rooms = room.beside(activations.peak_bytes(sizes, work, schedule))
        if not smallest.balanced(rooms).lacking(rooms):
            return True
    return False


def side_by_side_pays(
    machine: Machine, sizes: ModelSizes, layout: Layout, work: Workload, room: Room
) -> bool:
    """Whether the calls of `work` end sooner at once than in turn, and fit no worse."""
    at_once = choose(machine, sizes, layout, work, room)
    in_turn = [
        choose(machine, sizes, layout, replace(work, pieces=(n,)), room) for n in work.pieces
    ]
    lacking = max(decision.lacking for decision in in_turn)
    seconds = sum(decision.seconds for decision in in_turn)
    return (at_once.lacking, at_once.seconds) <= (lacking, TIE * seconds)


def most_replicas(layout: Layout) -> int:
    """How many calls can run side by side."""
    return max(choice.replicas for choice in layout.choices())


def _schedules(machine: Machine, layout: Layout, work: Workload) -> Iterator[Schedule]:
    calls = len(work.pieces)
    fastest = max(machine.speeds)
    shares = tuple(max(1, round(_SHARE_STEPS * speed / fastest)) for speed in machine.speeds)
    for degrees in _allowed_degrees(machine, layout, work):
        size = degrees.tokens
        fastest_first = sorted(
            range(degrees.replicas), key=lambda replica: -sum(shares[replica * size :][:size])
        )
        parts = tuple(min(pieces, degrees.replicas // calls) for pieces in work.pieces)
        if sum(parts) > 1 or size > 1:
            busy = tuple(fastest_first[: sum(parts)])
            yield Schedule(degrees, parts=parts, busy_replicas=busy, shares=shares)
        # Try each device alone too, since only one may have room. But where the user has set
        # `replicas`, a batch is always shared among them.
        if size == calls == 1 and (sum(parts) == 1 or not layout.replicas):
            for replica in fastest_first:
                yield Schedule(degrees, parts=(1,), busy_replicas=(replica,), shares=shares)


def _with_layer_splits(
    machine: Machine, sizes: ModelSizes, layout: Layout, work: Workload
) -> Iterator[Schedule]:
    """Where the hidden state is fewer bytes than Q, K and V, a schedule comes once with each."""
    for schedule in _schedules(machine, layout, work):
        degrees = schedule.degrees
        exchange = costs.exchange_cost(machine, degrees.tokens)
        splits = [LayerSplit(exchange=exchange)]
        hidden_bytes = sizes.width * sizes.compute_itemsize * degrees.ulysses
        is_fewer = hidden_bytes < 3 * sizes.attention_width * sizes.wire_itemsize
        is_ulysses = degrees.ring == 1 < degrees.ulysses
        if is_fewer and is_ulysses and sizes.projections.blocks and not work.splits_batch:
            splits.append(LayerSplit(sends_hidden_state=True, exchange=exchange))
        for layers in splits:
            yield replace(schedule, layers=layers, fp8_wire=layout.wire == "fp8")


def _sparing_python(
    machine: Machine, sizes: ModelSizes, work: Workload, schedule: Schedule, placement: Placement
) -> tuple[Schedule, float]:
    """Has the schedule trace its blocks, or send all heads at once, where that pays. Returns its
    predicted time too."""

    def timed(option: Schedule) -> tuple[Schedule, float]:
        seconds = costs.seconds(machine, sizes, work, option, placement)
        if option.degrees.ring == 1 < option.degrees.ulysses:
            at_once = replace(option, sends_in_chunks=False)
            sooner = costs.seconds(machine, sizes, work, at_once, placement)
            if sooner * TIE < seconds:
                return at_once, sooner
        return option, seconds

    cached, cached_seconds = timed(schedule)
    if work.may_trace and schedule.degrees.tokens > 1:
        traced, traced_seconds = timed(replace(schedule, traces=True))
        if python_time.tracing_pays(cached_seconds, traced_seconds):
            return traced, traced_seconds
    return cached, cached_seconds


def _allowed_degrees(machine: Machine, layout: Layout, work: Workload) -> list[Degrees]:
    if work.split is TokenSplit.NONE:
        return [Degrees(replicas=layout.workers, ring=1, ulysses=1)]
    choices = [choice for choice in layout.choices() if choice.replicas >= len(work.pieces)]
    # Ulysses stays on one host where it can, since Ring copes better with a far link.
    return [c for c in choices if machine.workers_per_host % c.ulysses == 0] or choices


def _fastest(
    options: list[Decision], obstacles: Callable[[Decision], _Obstacles]
) -> list[Decision]:
    """The options that tie, in their order. None of them is slower than a lone worker."""
    fewest = min(map(obstacles, options))
    options = [option for option in options if obstacles(option) == fewest]
    alone = [option.seconds for option in options if option.lone_worker is not None]
    limit = min([TIE * min(option.seconds for option in options), *alone])
    return [option for option in options if option.seconds <= limit]


def _placements(
    shared: Placement, layout: Layout, schedule: Schedule, rooms: Sequence[float]
) -> Iterator[Placement]:
    """Yields the `shared` placement, which takes the least RAM, then one that spares the link."""
    yield shared
    if schedule.has_lone_worker(shared) and not shared.offloaded:
        return
    if schedule.busy_workers == 1:
        if not layout.shard:
            worker = schedule.busy_replicas[0]
            on_one = Placement.on_one(shared.blocks, shared.outside, worker, layout.workers)
            yield on_one.least_offloaded(rooms, layout.offload, lone_worker=worker)
    elif shared.offloaded or (shared.sharded and not layout.shard):
        streaming = Placement(shared.blocks, shared.outside, layout.shard or 1, own_copies=True)
        yield streaming.least_offloaded(rooms, layout.offload)


def _shared_placement(
    machine: Machine,
    sizes: ModelSizes,
    layout: Layout,
    rooms: Sequence[float],
    spare: Sequence[float],
) -> Placement:
    """Places one copy of the weights across the workers. Blocks stay whole on every worker only as
    far as they fit in the `spare` part of the rooms."""
    smallest = Placement(sizes.blocks, sizes.outside, layout.shard_size)
    if not layout.shard and layout.offload != "cpu":
        unsharded = smallest.with_whole(len(sizes.blocks))
        if not unsharded.lacking(spare):
            return unsharded
        fitting = []
        for shard in divisors(layout.workers)[1:]:
            option = replace(smallest, shard=shard).most_whole(spare)
            if option.lacking(rooms):
                option = option.balanced(rooms)
            if not option.lacking(rooms):
                fitting.append(option)
        if fitting:  # the traffic is about the same in any group, so small ones win a tie
            return min(
                fitting,
                key=lambda p: costs.gathering_seconds(machine, p) * TIE ** math.log2(p.shard),
            )
    return smallest.least_offloaded(rooms, layout.offload)


def _may_stay(machine: Machine, present: Decision, best: Decision, settled: bool) -> bool:
    if present.lacking > best.lacking:
        return False
    if settled:
        return True
    now = costs.gathering_seconds(machine, present.placement, present.lone_worker)
    after_moving = costs.gathering_seconds(machine, best.placement, best.lone_worker)
    no_more_in_ram = present.placement.offloaded <= best.placement.offloaded
    return now <= _WORTH_MOVING * after_moving and no_more_in_ram


def _why_unused(
    machine: Machine, sizes: ModelSizes, work: Workload, best: Decision, wider: Sequence[Decision]
) -> Unused:
    """Finds out what would have to be free for one of the `wider` options to win. Those fit as
    well as the `best` does, and keep more workers busy."""
    if not wider:
        return Unused.MEMORY

    def fastest(ideal: Machine, options: Sequence[Decision]) -> float:
        return min(costs.seconds(ideal, sizes, work, o.schedule, o.placement) for o in options)

    free_python = replace(machine, python=PythonCost())
    without_python = fastest(free_python, [best])
    if machine != free_python and fastest(free_python, wider) * TIE < without_python:
        return Unused.PYTHON
    free_links = dict.fromkeys(machine.links, Link(speed=math.inf, latency=0))
    if fastest(replace(free_python, links=free_links), wider) * TIE < without_python:
        return Unused.LINK
    return Unused.NO_GAIN


def _tie_breaker(option: Decision, sizes: ModelSizes, work: Workload) -> tuple[int, ...]:
    """The least wins. A wider split is of no use where the GPUs wait for Python. Otherwise replicas
    beat a token split if the batch divides evenly, and Ulysses beats Ring if the heads do."""
    schedule = option.schedule
    degrees = schedule.degrees
    waiting = degrees.tokens - 1 if option.waits_for_python else 0
    idle_replicas = degrees.replicas - len(schedule.busy_replicas)
    uneven_rows = any(n % parts for n, parts in zip(work.pieces, schedule.parts, strict=True))
    uneven_heads = sizes.heads % degrees.ulysses > 0
    by_heads = schedule.layers.sends_hidden_state
    return (
        waiting,
        idle_replicas,
        uneven_rows,
        -degrees.replicas,
        uneven_heads,
        degrees.ring,
        by_heads,
    )


def _one_device_seconds(machine: Machine, sizes: ModelSizes, work: Workload, room: Room) -> float:
    alone = Schedule(Degrees(1, 1, 1), parts=(1,), busy_replicas=(0,), shares=(1,))
    calls = [replace(work, pieces=(n,)) for n in work.pieces]
    peak = max(activations.peak_bytes(sizes, call, alone)[0] for call in calls)
    rooms = room.beside([peak] * len(room.free))
    times = []
    for speed, left in set(zip(machine.speeds, rooms, strict=True)):
        one = replace(machine, speeds=(speed,), links={}, workers_per_host=1)
        placement = Placement(sizes.blocks, sizes.outside, shard=1).least_offloaded([left], "auto")
        times.append(sum(costs.seconds(one, sizes, call, alone, placement) for call in calls))
    return min(times)

"""Divides the workers among samplers that run side by side, and says how many should."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ..layout import Degrees, Layout
from . import costs
from .inputs import Machine, ModelSizes, Room, Workload, joined
from .search import TIE, Decision, choose

_HOLD_UP = 1.1
"""The first sampler's step may take this much longer than on one card, as for a longer prompt."""


@dataclass(frozen=True)
class Team:
    """Workers that need no others. They take one request at a time, at their own pace.

    With whole weights, each sampler has a team to itself. Workers that gather a block together
    are in one team, so its samplers go in step and share each gather.
    """

    ranks: tuple[int, ...]
    seats: dict[int, tuple[int, ...]]
    """The replicas of each of its samplers, by that sampler's place among all."""

    def narrow(self, decision: Decision, pieces: Sequence[int]) -> Decision:
        """The team's part of the `decision`, where its samplers' calls have so many pieces."""
        busy = [own[:count] for own, count in zip(self.seats.values(), pieces, strict=True)]
        parts = tuple(map(len, busy))
        return replace(
            decision, schedule=replace(decision.schedule, parts=parts, busy_replicas=sum(busy, ()))
        )


def teams_of(decision: Decision) -> list[Team]:
    """The first has the first sampler, on the fastest replica."""
    schedule = decision.schedule
    placement = decision.placement
    workers = schedule.replicas * schedule.replica_size
    gathering = placement.shard if placement.sharded else 1
    if placement.offloaded and not placement.own_copies:
        gathering = workers
    size = math.lcm(schedule.replica_size, gathering)
    replicas = iter(schedule.busy_replicas)
    teams = list[Team]()
    for seat, parts in enumerate(schedule.parts):
        own = tuple(next(replicas) for _ in range(parts))
        groups = {schedule.members(replica)[0] // size for replica in own}
        ranks = {rank for rank in range(workers) if rank // size in groups}
        seats = {seat: own}
        for other in [team for team in teams if ranks.intersection(team.ranks)]:
            teams.remove(other)
            ranks.update(other.ranks)
            seats.update(other.seats)
        teams.append(Team(tuple(sorted(ranks)), dict(sorted(seats.items()))))
    return sorted(teams, key=lambda team: min(team.seats))


def share_weights(teams: Sequence[Team], merged: Sequence[Hashable]) -> bool:
    """Whether each team's samplers have the same LoRAs, for which `merged` stands."""
    return all(len({merged[seat] for seat in team.seats}) == 1 for team in teams)


def how_many(
    machine: Machine,
    sizes: ModelSizes,
    layout: Layout,
    works: Sequence[Workload],
    merged: Sequence[Hashable],
    room: Room,
) -> int:
    """How many of these samplers, from the first on, get most done side by side. They must fit no
    worse than the first alone, which must be no slower than on one card."""
    decide = functools.cache(functools.partial(choose, machine, sizes, layout, room=room))
    alone = decide(works[0])
    fastest = machine.speeds.index(max(machine.speeds))
    on_one = replace(
        alone.schedule, degrees=Degrees(layout.workers, 1, 1), parts=(1,), busy_replicas=(fastest,)
    )
    longest = _HOLD_UP * max(
        alone.seconds * max(alone.speed_up, 1),
        costs.seconds(machine, sizes, works[0], on_one, alone.placement),
    )
    gains = {1: 1 / TIE}
    """The seconds of work in turn that each number of samplers gets done in a second."""
    for count in range(2, len(works) + 1):
        decision = decide(joined(works[:count]))
        teams = teams_of(decision)
        times = []
        for team in teams:
            work = joined([works[seat] for seat in team.seats])
            schedule = team.narrow(decision, work.pieces).schedule
            times.append(costs.seconds(machine, sizes, work, schedule, decision.placement))
        if decision.lacking <= alone.lacking and times[0] <= longest:
            pairs = zip(teams, times, strict=True)
            gain = sum(decide(works[s]).seconds / time for team, time in pairs for s in team.seats)
            gains[count] = gain if share_weights(teams, merged) else 0
    return max(gains, key=gains.__getitem__)

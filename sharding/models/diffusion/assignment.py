"""Forms the process groups in which a worker computes its part of a diffusion model's call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ...parallel.group import Subgroup
from ...parallel.mesh import Mesh, TokenGroups
from ...planner.schedule import Schedule
from ...protocol.messages import ComponentCall
from ...worker.component import Assignment


@dataclass(frozen=True)
class SplitAssignment(Assignment):
    groups: TokenGroups
    """The replica's workers, as Ulysses and Ring group them."""
    rows: Subgroup | None
    """This worker and its peers in other replicas, where they share the batch of one call."""


def assign_split(call: ComponentCall[Any], mesh: Mesh) -> SplitAssignment:
    schedule = call.schedule
    assert isinstance(schedule, Schedule)
    degrees = schedule.degrees
    busy = schedule.busy_replicas
    groups = mesh.token_groups(degrees, schedule.shares, schedule.fp8_wire)
    return SplitAssignment(
        replica=mesh.rank // degrees.tokens,
        group=groups.tokens,
        groups=replace(groups, sends_in_chunks=schedule.sends_in_chunks),
        rows=mesh.row_group(degrees, busy) if call.is_one_program and len(busy) > 1 else None,
    )

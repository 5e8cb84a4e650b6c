"""The model calls of one step on their way: joined, divided among the workers, and answered."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...changes.sweep import Entries
from ...cluster.tickets import Ticket
from ...host.status import RunStatus
from ...planner.schedule import Schedule
from ...planner.search import Decision
from ...protocol.messages import CallResult
from ...split.attention_arguments import OPTIONS
from ...split.constraints import PatchConstraints
from .messages import ForwardOutputs, ModelCall, PendingCall
from .state import RunState
from .workload import split_rows

Results = Mapping[int, CallResult[ForwardOutputs]]


@dataclass(frozen=True)
class Scheduled:
    """One or several calls, as the planner has divided them among the workers."""

    decision: Decision
    constraints: PatchConstraints
    parts: list[ModelCall]
    """A call for each busy replica, or one that they all run."""
    counts: Sequence[int]
    """Into how many of the parts each of the calls has been divided."""


@dataclass(frozen=True)
class Sent:
    """Calls that some of the workers are computing."""

    ticket: Ticket[CallResult[ForwardOutputs]]
    step: Scheduled
    state: RunState
    nbytes: int
    began: float


def divided(pending: Sequence[PendingCall], decision: Decision) -> Scheduled:
    calls = [each.call for each in pending]
    constraints = joint_constraints(pending)
    counts = (1,) if is_one_program(calls, constraints) else decision.schedule.parts
    pairs = zip(calls, counts, strict=True)
    parts = [part for call, count in pairs for part in split_rows(call, count)]
    return Scheduled(decision, constraints, parts, counts)


def add_costs(status: RunStatus, results: Results, seconds: float, sent_bytes: int) -> None:
    received_bytes = sum(result.outputs.nbytes for result in results.values())
    status.add([result.cost for result in results.values()], seconds, sent_bytes + received_bytes)


def first_worker(schedule: Schedule) -> int:
    return schedule.members(min(schedule.busy_replicas))[0]


def joint_constraints(pending: Sequence[PendingCall]) -> PatchConstraints:
    """Joins the calls' constraints, since a prompt may have patches of its own."""
    each = [vars(one.constraints).values() for one in pending]
    return PatchConstraints(*map(max, zip(*each, strict=True)))


def replaced_code(pending: Sequence[PendingCall]) -> Entries:
    """The code that any of the calls has found replaced."""
    first = pending[0].replaced
    if all(one.replaced is first for one in pending):
        return first
    return {place: entry for one in pending for place, entry in one.replaced.items()}


def senders(results: Results, schedule: Schedule) -> list[ForwardOutputs]:
    """The replies that have a prediction, in the order of the parts."""
    firsts = [results[schedule.members(replica)[0]].outputs for replica in schedule.busy_replicas]
    return [reply for reply in firsts if reply.prediction]


def sizes_of(call: ModelCall) -> Hashable:
    """All of a call that its workload depends on."""
    sizes: list[Hashable] = [call.compile is None]
    for name, value in call.arguments.items():
        if type(value) is Tensor:
            sizes += [name, value.shape]
        elif value is None or type(value) is int:
            sizes += [name, value]
        elif name != OPTIONS:
            sizes += [
                name,
                *((type(v), isinstance(v, Tensor) and v.shape) for v in tree_leaves(value)),
            ]
    return tuple(sizes)


def is_one_program(calls: Sequence[ModelCall], constraints: PatchConstraints) -> bool:
    """Under a patch, all replicas run the one call, and its rows are split as it runs."""
    return bool(constraints.needs_all_rows) and len(calls) == 1

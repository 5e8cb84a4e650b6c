"""Predicts how long a worker's Python takes to launch a step.

That time does not shrink when the tokens are split: every worker launches every operation, and the
exchanges too. So it is the floor of a step. The costs here are counted in the operations of an
unsplit model, and the workers measure what one of those takes.
"""

from __future__ import annotations

from .inputs import Machine, ModelSizes, Workload
from .placement import Placement
from .schedule import Schedule

_BLOCK_OPERATIONS = 20
"""The operations of a block's attention, modulation and residuals."""
_MATRIX_OPERATIONS = 5.5
"""Those that come with each of its matrices: the product, and the norms and views around it."""

CACHED_FACTOR = 3.0
"""What an operation on split tensors costs, where its local form is looked up in a cache.
This and the next follow the benchmark's counts of calls. The two after them are estimates."""
TRACED_FACTOR = 1.3
"""What it costs inside a traced block."""
EXCHANGE_OPERATIONS = 8
"""What it costs to launch one exchange or gather, and to wait for it."""
PEER_OPERATIONS = 4
"""What each other worker adds to that."""

LEAST_TRACING_SECONDS = 0.01
"""Tracing must save this much in each step, since it takes one to three seconds itself."""
LEAST_TRACING_SHARE = 0.03
"""It must also save this share of the step, or nobody would notice."""


def operations(sizes: ModelSizes) -> float:
    """How many operations the blocks launch in one unsplit step."""
    return _BLOCK_OPERATIONS * len(sizes.blocks) + _MATRIX_OPERATIONS * sizes.matrices


def seconds(
    machine: Machine, sizes: ModelSizes, work: Workload, schedule: Schedule, placement: Placement
) -> float:
    """The time that Python takes for one call, on a busy worker."""
    total = operations(sizes) * _factor(work, schedule)
    total += len(sizes.blocks) * _attention_exchanges(sizes, work, schedule)
    if schedule.has_lone_worker(placement):
        total += len(placement.offloaded) * _exchange(1)
    else:
        sharing_ram = 1 if placement.own_copies else len(machine.speeds)
        total += len(placement.offloaded) * _exchange(sharing_ram)
        total += len(placement.sharded) * _exchange(placement.shard)
    return total * machine.python.operation_seconds


def tracing_pays(cached_step: float, traced_step: float) -> bool:
    """Takes the predicted seconds of a whole step in each form."""
    least = max(LEAST_TRACING_SECONDS, LEAST_TRACING_SHARE * cached_step)
    return cached_step - traced_step >= least


def _factor(work: Workload, schedule: Schedule) -> float:
    splits_rows = work.splits_batch and max(schedule.parts) > 1
    if schedule.degrees.tokens == 1 and not splits_rows:
        return 1
    return TRACED_FACTOR if schedule.traces or work.is_compiled else CACHED_FACTOR


def _attention_exchanges(sizes: ModelSizes, work: Workload, schedule: Schedule) -> float:
    """In one block, each chunk of heads goes there and back by Ulysses, and once round Ring."""
    degrees = schedule.degrees
    per_chunk = 0.0
    if degrees.ulysses > 1:
        per_chunk += 2 * _exchange(degrees.ulysses)
    if degrees.ring > 1:
        passing_round = (degrees.ring - 1) * _exchange(2)
        per_chunk += passing_round if sizes.ring_merges else _exchange(degrees.ring)
    return per_chunk * schedule.head_chunks(sizes, work, sizes.heads // degrees.ulysses)


def _exchange(workers: int) -> float:
    return EXCHANGE_OPERATIONS + PEER_OPERATIONS * (workers - 1)

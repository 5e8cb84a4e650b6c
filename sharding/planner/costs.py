"""Predicts how long a schedule takes. docs/performance.md holds it against published figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..layout.shares import divide_heads, head_shares, ulysses_group_shares
from . import python_time
from .inputs import Link, Machine, ModelSizes, Workload
from .placement import BlockPlacement, Placement
from .schedule import WIDENING_TOKENS, ExchangeCost, Schedule

_HOST_RAM_SPEED = 25e9
"""Bytes a second that a desktop's RAM gives to all devices together: half of dual-channel DDR4."""
_FILE_SPEED = 2e9
"""Bytes a second from a model file that was read before, merging included."""
_MERGE_OPERATIONS = 5000
"""Merging a LoRA into one byte of a weight takes about as long as this many in a matmul."""
_RING_MERGING = 0.05
"""What Ring's merging, and its shorter kernels, add to attention."""
_CONTENTION = 0.05
"""The part of a hidden transfer that still takes time from the compute beside it."""
_SHARING_MARGIN = 2
"""Sharing a layer must save so many times what its exchange takes, since that is not hidden."""


def seconds(
    machine: Machine, sizes: ModelSizes, work: Workload, schedule: Schedule, placement: Placement
) -> float:
    """The time of one call. A GPU cannot end it sooner than Python can launch it."""
    gathering = gathering_seconds(machine, placement, schedule.lone_worker(placement))
    times = (_slowest(machine, sizes, work, schedule, r) for r in schedule.busy_replicas)
    # Gathers hide behind the rest, but share the link with attention.
    slowest = max(max(time.total, time.on_link + gathering) for time in times)
    device = slowest + _CONTENTION * gathering
    python = python_time.seconds(machine, sizes, work, schedule, placement)
    return max(device, python) if machine.python.runs_ahead else device + python


def gathering_seconds(
    machine: Machine, placement: Placement, lone_worker: int | None = None
) -> float:
    """The time for the weights that one call gathers or streams in. A lone worker only streams."""
    workers = len(machine.speeds)
    offloaded = placement.size_of(placement.offloaded)
    in_ram = [placement.offloaded_fraction(worker, workers) for worker in range(workers)]
    total = offloaded * max(in_ram) / machine.ram_speed
    if lone_worker is not None:
        return total
    total = max(total, offloaded * sum(in_ram[: machine.workers_per_host]) / _HOST_RAM_SPEED)
    if placement.sharded:
        link = machine.links[placement.shard]
        fractions = [placement.fraction(worker) for worker in range(workers)]
        total += _all_gather(link, placement.size_of(placement.sharded), fractions, placement.shard)
        total += len(placement.sharded) * link.latency
    if min(in_ram) < 1:
        total += _all_gather(machine.links[workers], offloaded, in_ram, workers)
    return total


def merging_together_pays(machine: Machine, workers: int) -> bool:
    """Whether a weight that another worker has merged arrives sooner than one can merge it."""
    merging = _MERGE_OPERATIONS / min(machine.speeds) + 1 / machine.ram_speed
    return workers > 1 and 1 / machine.links[workers].speed < merging


def exchange_cost(machine: Machine, workers: int) -> ExchangeCost:
    if workers == 1:
        return ExchangeCost()
    link = machine.links[workers]
    speed = _SHARING_MARGIN * max(machine.speeds)
    return ExchangeCost(each=link.latency * speed, per_byte=speed / link.speed)


def is_slower_than_file(link: Link) -> bool:
    return link.speed < _FILE_SPEED


def reading_again_pays(machine: Machine, before: BlockPlacement, after: BlockPlacement) -> bool:
    """Whether a block gets to its new place sooner from the file than over the link."""
    keeps_shards = before.shard == after.shard and before.shares == after.shares
    return (
        before.shard > 1 and not keeps_shards and is_slower_than_file(machine.links[before.shard])
    )


def _all_gather(link: Link, size: int, fractions: Sequence[float], workers: int) -> float:
    """The worker with the least receives most, and the one with the most sends most."""
    return size * max(1 - min(fractions), max(fractions) * (workers - 1)) / link.speed


class _WorkerTime(NamedTuple):
    total: float
    on_link: float
    """For how long attention keeps the worker's link busy."""


def _slowest(
    machine: Machine, sizes: ModelSizes, work: Workload, schedule: Schedule, replica: int
) -> _WorkerTime:
    """The time of the replica's slowest worker."""
    ring = schedule.degrees.ring
    ulysses = schedule.degrees.ulysses
    blocks = len(sizes.blocks)
    rows = schedule.most_pieces(work) * work.piece_rows
    shares = tuple(schedule.shares[worker] for worker in schedule.members(replica))
    by_group = ulysses_group_shares(shares, ulysses)
    heads = [len(some) for some in divide_heads(sizes.heads, head_shares(shares, ulysses))]
    width = sizes.attention_width or sizes.width
    sequence_bytes = schedule.sequence_bytes(sizes, work)
    chunks = schedule.head_chunks(sizes, work, min(heads))
    overlap = 1 - 1 / chunks
    attention_operations = 4 * blocks * rows * work.tokens**2 * width
    operations_per_token = 2 * (sizes.parameters - sizes.aside_parameters)

    times = []
    for index, worker in enumerate(schedule.members(replica)):
        speed = machine.speeds[worker]
        own_tokens = shares[index] / sum(shares)
        group_tokens = by_group[index // ulysses] / sum(shares)
        own_heads = heads[index % ulysses] / sizes.heads
        attending = attention_operations * group_tokens * own_heads / speed
        total = operations_per_token * (rows * work.tokens * own_tokens + WIDENING_TOKENS) / speed
        total += attending
        on_link = 0.0
        if ulysses > 1:
            link = machine.links[ulysses]
            all_to_all = 4 * blocks * sequence_bytes * own_tokens * (1 - own_heads) / link.speed
            if schedule.layers.sends_hidden_state:
                by_heads = sizes.projections.blocks / blocks
                all_to_all *= 1 - 3 / 4 * by_heads
                state_bytes = rows * work.tokens * sizes.width * sizes.compute_itemsize
                gather = by_heads * blocks * state_bytes * (1 - own_tokens) / link.speed
                leading = 2 * sizes.projections.leading_parameters * own_heads / speed
                total += max(gather - leading * rows * work.tokens * own_tokens, 0)
                on_link += gather
            total += all_to_all - overlap * min(all_to_all, attending) + 2 * blocks * link.latency
            on_link += all_to_all
        if ring > 1:
            link = machine.links[ring * ulysses]
            passing = 2 * blocks * sequence_bytes * (1 - group_tokens) * own_heads / link.speed
            if sizes.ring_merges:
                hidden = min(passing, attending * (1 - group_tokens))
                total += passing - hidden + _RING_MERGING * attending
            else:
                total += passing - overlap * min(passing, attending)
            total += (ring - 1) * blocks * link.latency
            on_link += passing
        times.append(_WorkerTime(total=total + _CONTENTION * on_link, on_link=on_link))
    return max(times)

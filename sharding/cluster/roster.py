"""What the pool knows of its workers, as the panel, the planner and an error give it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from ..planner.inputs import Link, Machine
from ..protocol.messages import DeviceProfile
from ..protocol.request import Fault, Reply
from .failures import limit_reached
from .transport.base import UNKNOWN_DEATH, Transport

_RUN_AGAIN = "Run the job again. Shardweave starts afresh by itself, and loads the models again."
STOPPED = f"Shardweave has stopped on the GPUs. {_RUN_AGAIN}"


@dataclass
class WorkerStatus:
    rank: int
    pid: int
    device: str
    host: str = ""
    """The machine's address on a cluster, and otherwise empty."""
    name: str = ""
    total_bytes: int = 0
    weight_bytes: int = 0
    offloaded_bytes: int = 0
    pinned_bytes: int = 0
    free_bytes: int = 0
    state: str = "running"
    """It may also be "starting" or "dead"."""


def machine_of(profiles: Sequence[DeviceProfile], hosts: Sequence[str]) -> Machine:
    """Devices of one name count as equally fast, so that noise does not move the shares."""
    speeds = (median(p.speed for p in profiles if p.name == own.name) for own in profiles)
    links = {
        size: Link(
            speed=min(profile.links[size].speed for profile in profiles),
            latency=max(profile.links[size].latency for profile in profiles),
            backend=first.backend,
        )
        for size, first in profiles[0].links.items()
    }
    return Machine(
        speeds=tuple(speeds),
        links=links,
        workers_per_host=math.gcd(*Counter(hosts).values()),
        ram_speed=min(profile.ram_speed for profile in profiles),
        python=max((p.python for p in profiles), key=lambda cost: cost.operation_seconds),
    )


def explain(workers: Sequence[WorkerStatus], rank: int, reply: Reply, transport: Transport) -> str:
    """The user's message for that worker's fault. There are no `workers` early in a start."""
    who = f"A process of Shardweave's (worker {rank})"
    worker = workers[rank] if workers else None
    if worker:
        where = "the CPU" if worker.device == "cpu" else f"the GPU {worker.device}"
        where += f" on {worker.host}" if worker.host else ""
        who = f"Shardweave's process on {where} (worker {rank}, pid {worker.pid})"
    if reply.fault is Fault.DIED:
        what = transport.explain_death(worker.pid) if worker else UNKNOWN_DEATH
    elif reply.fault is Fault.SILENT:
        what = f"is frozen or cut off: {reply.details}"
    else:
        what = f"failed: {reply.details.strip().splitlines()[-1]}"
    what, _, last_words = what.partition("\n")
    cause = transport.full_disk() or limit_reached(last_words + reply.details)
    lead = f"{who} {what}\n{cause or ('' if reply.stop else _RUN_AGAIN)}".rstrip()
    return "\n\n".join(filter(None, (lead, last_words, reply.details)))

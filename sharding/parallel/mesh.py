"""Forms the groups that a layout needs out of all the workers.

Note [One order]: weight gathers, Ulysses and Ring overlap, each on a communicator of its own.
NCCL can deadlock unless every worker launches them in the same order, and also if a communicator
connects while another has a kernel waiting. So all workers form each group together while
nothing is in flight, connect it at once, and launch from a single thread in the model's order.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import SetupError
from ..layout import Degrees
from ..protocol import Meeting
from ..shares import Shares, of_group
from . import link_check
from .group import Group
from .stopwatch import Stopwatch

BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}
"""ROCm builds of torch call their GPUs `cuda`, and RCCL `nccl`."""

_TIMEOUT = timedelta(hours=24)
"""A worker may wait in a collective for all of another's slow step. The default of NCCL's
watchdog, 10 minutes, would end it."""

JOIN_SECONDS = 120.0
"""From the moment that a worker is ready, for all the others to be."""


@dataclass(frozen=True)
class TokenGroups:
    """The workers that share one replica's tokens, and the two ways in which they exchange."""

    tokens: Group
    ring: Group
    ulysses: Group
    shares: Shares
    fp8: bool = False
    """Whether Ulysses and Ring round what they send."""


class Mesh:
    """Every worker must call the same methods in the same order. See Note [One order]."""

    def __init__(
        self, meeting: Meeting, rank: int, workers: int, device: torch.device, staged: bool = False
    ) -> None:
        """With `staged`, or where torch lacks the device's own back end, as on Windows, traffic
        goes through the CPU over gloo."""
        backend = BACKENDS[device.type]
        self.staged = staged or not (dist.is_available() and dist.is_backend_available(backend))
        if workers > 1:
            if not dist.is_available():
                raise SetupError(
                    f"torch {torch.__version__} was built without torch.distributed, so {workers} "
                    "workers cannot reach each other. Install a build that has it, or name one "
                    "device in the layout."
                )
            backend, store = "gloo" if self.staged else backend, _meet(meeting, rank, workers)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=workers, timeout=_TIMEOUT
            )
        self.rank, self.workers, self.device = rank, workers, device
        self.exchanging, self.gathering = Stopwatch(device), Stopwatch(device)
        self._groups: dict[tuple[str, int, int], Group] = {}

    def shard_group(self, size: int) -> Group:
        return self._group("shard", size, 1)

    def token_groups(self, degrees: Degrees, shares: Shares = (), fp8: bool = False) -> TokenGroups:
        return TokenGroups(
            self._group("tokens", degrees.tokens, 1),
            self._group("ring", degrees.ring, degrees.ulysses),
            self._group("ulysses", degrees.ulysses, 1),
            of_group(shares, self.rank, degrees.tokens),
            fp8,
        )

    def sent(self, *purposes: str) -> int:
        """By this worker, since it started."""
        return sum(group.sent for key, group in self._groups.items() if key[0] in purposes)

    def _group(self, purpose: str, size: int, stride: int) -> Group:
        """This worker's group, when all are dealt into groups of `size` ranks, `stride` apart."""
        key = (purpose, size, stride)
        if key not in self._groups:
            handle = self._form(size, stride) if size > 1 else None
            timed = self.gathering if purpose == "shard" else self.exchanging
            self._groups[key] = _connected(Group(handle, self.device, self.staged, timed))
        return self._groups[key]

    def _form(self, size: int, stride: int) -> dist.ProcessGroup:
        span = size * stride
        members = [
            list(range(first, first + span, stride))
            for base in range(0, self.workers, span)
            for first in range(base, base + stride)
        ]
        handle, _ = dist.new_subgroups_by_enumeration(members, timeout=_TIMEOUT)
        assert isinstance(handle, dist.ProcessGroup)
        return handle


def _connected(group: Group) -> Group:
    """NCCL connects each path when it is first used. See Note [One order]."""
    if faults := link_check.find_faults(group, link_check.bytes_at_start(group.size)):
        raise SetupError(link_check.explain(faults, group))
    return group


def _meet(meeting: Meeting, rank: int, workers: int) -> Any:
    """Returns the store once all workers have come. torch would wait without naming any."""
    stores: Any = dist
    if meeting.file:
        store = stores.FileStore(meeting.file, workers)
    else:
        store = stores.TCPStore(
            *(meeting.host, meeting.port, workers, rank == 0, timedelta(seconds=JOIN_SECONDS)),
            wait_for_workers=False,
            master_listen_fd=meeting.listener,
        )
    store.set(f"here-{rank}", "1")
    deadline = time.monotonic() + JOIN_SECONDS
    while missing := [other for other in range(workers) if not store.check([f"here-{other}"])]:
        if time.monotonic() > deadline:
            raise SetupError(
                f"Worker {', '.join(map(str, missing))} did not join the others within "
                f"{JOIN_SECONDS:g} s. Check its device with `shardweave doctor`."
            )
        time.sleep(0.02)
    return store

"""Forms the groups that a layout needs out of all the workers.

Note [Collective order]: FSDP's all-gathers, Ulysses and Ring overlap, each on its own communicator.
NCCL can deadlock unless every worker launches them in the same order, and also if a communicator
connects while another has a kernel waiting. So all workers form each group together while
nothing is in flight, connect it at once, and launch from a single thread in the model's order.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import SetupError
from ..layout import Degrees
from ..layout.shares import Shares, group_shares
from ..protocol.messages import Rendezvous
from . import descriptions, link_check
from .group import BACKENDS, Group, Subgroup
from .paths import Paths, join_paths
from .shared import joining
from .stopwatch import Stopwatch

_TIMEOUT = timedelta(hours=24)
"""A worker may wait in a collective for all of another's slow step. The default of NCCL's
watchdog, 10 minutes, would end it."""

JOIN_SECONDS = 120.0
"""How long a worker that is ready waits for all the others."""


@dataclass(frozen=True)
class TokenGroups:
    """The workers that share one replica's tokens, and the two ways in which they exchange."""

    tokens: Group
    ring: Group
    ulysses: Group
    shares: Shares
    fp8: bool = False
    """Whether Ulysses and Ring round what they send."""
    sends_in_chunks: bool = True
    """Without this all heads travel at once, which costs Python least."""

    def without_ring(self) -> TokenGroups:
        """The same workers as one Ulysses group, in which a kernel sees the whole sequence."""
        if self.ring.size == 1:
            return self
        return replace(self, ring=Group(None, self.tokens.device), ulysses=self.tokens)


class Mesh:
    """Every worker must call the same methods in the same order. See Note [Collective order]."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank: int,
        workers: int,
        device: torch.device,
        staged: bool = False,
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
            self._store = _join_store(rendezvous, rank, workers)  # its file goes when it does
            dist.init_process_group(
                backend="gloo" if self.staged else backend,
                store=self._store,
                rank=rank,
                world_size=workers,
                timeout=_TIMEOUT,
            )
            descriptions.use_secret(rendezvous.secret)
        self._store_file = rendezvous.file
        self.is_on_one_machine = bool(rendezvous.file)
        self.paths = Paths()
        if workers > 1:
            self.paths = join_paths(self._store, rank, workers, self.is_on_one_machine)
        self.may_pin = False
        """Whether shared memory may be pinned."""
        self._shared_spans: Collection[int] = ()
        self.rank = rank
        self.workers = workers
        self.device = device
        self.exchange_time = Stopwatch(device)
        self.weights_time = Stopwatch(device)
        self._groups: dict[tuple[str, int, int], Group] = {}

    def shard_group(self, size: int) -> Group:
        """FSDP's group. With fewer than all workers, this is HSDP."""
        return self._group("shard", size, stride=1)

    def replica_group(self, size: int) -> Group:
        """The neighbouring workers that compute one result with this one."""
        return self._group("tokens", size, stride=1)

    def token_groups(self, degrees: Degrees, shares: Shares = (), fp8: bool = False) -> TokenGroups:
        return TokenGroups(
            tokens=self.replica_group(degrees.tokens),
            ring=self._group("ring", degrees.ring, stride=degrees.ulysses),
            ulysses=self._group("ulysses", degrees.ulysses, stride=1),
            shares=group_shares(shares, self.rank, degrees.tokens),
            fp8=fp8,
        )

    def row_group(self, degrees: Degrees, replicas: Sequence[int]) -> Subgroup | None:
        """The workers in this one's place in each of those replicas, if it is in one."""
        across = self._group("rows", degrees.replicas, stride=degrees.tokens)
        return Subgroup(across, sorted(replicas)) if across.rank in replicas else None

    def try_shared_memory(self) -> Group | None:
        """A second group of all workers, on that back end. None where they cannot have it."""
        if self.workers == 1 or not self.is_on_one_machine:
            return None
        everyone = self.shard_group(self.workers)
        twin = Group(everyone.handle, self.device, self.staged)
        twin.use_shared_memory(joining.join(everyone, self.may_pin))
        self._groups["trial", self.workers, 1] = twin  # for good, even if it is never used
        return _connected(twin) if twin.shared else None

    def use_shared_memory(self, twin: Group, spans: Collection[int]) -> None:
        """For the groups that are formed from now on within so many neighbouring workers."""
        self._shared_spans = spans
        if self.workers in spans:
            self.shard_group(self.workers).use_shared_memory(twin.shared)

    def sent(self, *purposes: str) -> int:
        """The bytes that this worker has sent in groups of these purposes, since it started."""
        return sum(group.sent for key, group in self._groups.items() if key[0] in purposes)

    def _group(self, purpose: str, size: int, stride: int) -> Group:
        """This worker's group, with all divided into groups of `size` ranks, `stride` apart."""
        key = (purpose, size, stride)
        if key not in self._groups:
            handle = self._form(size, stride) if size > 1 else None
            timed = self.weights_time if purpose == "shard" else self.exchange_time
            group = Group(handle, self.device, self.staged, timed)
            group.paths = self.paths
            if purpose != "shard":  # those gathers follow from the blocks, which are compared
                first = self.rank - group.rank * stride
                group.announce = functools.partial(self._announce, purpose, first, stride)
            if handle and size * stride in self._shared_spans:
                # By way of all workers, or NCCL would take memory for a group that it never serves.
                members = dist.get_process_group_ranks(handle)
                everyone = self.shard_group(self.workers)
                group.use_shared_memory(joining.join(Subgroup(everyone, members), self.may_pin))
            self._groups[key] = _connected(group)
        return self._groups[key]

    def _announce(self, purpose: str, first: int, stride: int, steps: Mapping[int, object]) -> None:
        """See Note [Path checksums]."""
        if purpose == "rows":
            self.paths.compare_with_all(purpose)
        self.paths.compare({first + peer * stride: (purpose, step) for peer, step in steps.items()})

    def _form(self, size: int, stride: int) -> dist.ProcessGroup:
        if self._store_file and not os.path.exists(self._store_file):  # torch would wait for it
            raise SetupError(
                "The workers' temporary folder was removed during the job, as by a cleaner. "
                "Run the job again."
            )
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
    """NCCL connects each path when it is first used. See Note [Collective order]."""
    if corruptions := link_check.find_corruption(group, link_check.bytes_at_start(group.size)):
        raise SetupError(link_check.explain(corruptions, group))
    return group


def _join_store(rendezvous: Rendezvous, rank: int, workers: int) -> Any:
    """Returns the store once all workers have come. torch would wait without naming any."""
    stores: Any = dist
    if rendezvous.file:
        store = stores.FileStore(rendezvous.file, workers)
    else:
        store = stores.TCPStore(
            host_name=rendezvous.host,
            port=rendezvous.port,
            world_size=workers,
            is_master=rank == 0,
            timeout=timedelta(seconds=JOIN_SECONDS),
            wait_for_workers=False,
            master_listen_fd=rendezvous.listener,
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

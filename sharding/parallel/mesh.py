"""Forms the groups that a layout needs out of all the workers.

Note [Collective order]: FSDP's all-gathers overlap with the exchanges of Ulysses and Ring, so a
back end has two *lanes* among all workers, one for weights and one for tokens. Every group is some
of the workers on a lane. So nothing connects or takes memory after the pool's start, where a
failure has a time limit and a fallback. A lane matches transfers by their order, and NCCL's two
can deadlock unless all workers launch on them in one order. So every worker launches from a single
thread, in the model's order.
"""

from __future__ import annotations

import copy
import functools
import itertools
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..errors import SetupError
from ..layout import Degrees, divisors
from ..layout.seats import span
from ..layout.shares import Shares, group_shares
from ..protocol.messages import Rendezvous
from . import descriptions, link_check, paths, torch_backend
from .group import BACKENDS, Group, Subgroup
from .shared import joining, streams
from .stopwatch import Stopwatch

_PROOF_BYTES = 1 << 12


class Lanes(NamedTuple):
    weights: Group
    tokens: Group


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
        """With `staged`, or where torch lacks the device's own back end, as on Windows, torch's
        back end is gloo, and its traffic goes through the CPU."""
        self.rank = rank
        self.workers = workers
        self.members: Sequence[int] = range(workers)
        """For each of its ranks, that worker's in the pool. They differ only in a `view`."""
        self.device = device
        self.staged = staged or not torch_backend.is_built(BACKENDS[device.type])
        self.torch_backend = "gloo" if self.staged else BACKENDS[device.type]
        self.is_on_one_machine = bool(rendezvous.file)
        self.torch_spans: Collection[int] = () if self.is_on_one_machine else divisors(workers)
        """A group takes torch's back end if it lies within so many neighbouring workers."""
        self.may_pin = False
        """Whether shared memory may be pinned."""
        self.exchange_time = Stopwatch(device)
        self.weights_time = Stopwatch(device)
        self._rendezvous = rendezvous
        self._groups: dict[tuple[str, int, int], Group] = {}
        self._senders: list[tuple[str, Group]] = []
        """For each of those, its purpose and the group that counts its bytes."""
        self._whole: Mesh | None = None
        """The mesh of which this is a view."""
        self._views: dict[tuple[int, ...], Mesh] = {}
        self._sockets: Mapping[int, socket.socket] = {}
        self.paths = paths.Paths()
        if workers == 1:
            return
        descriptions.use_secret(rendezvous.secret)
        if self.is_on_one_machine:
            self._meeting = joining.Meeting(rendezvous, rank, workers)
            self._sockets = self._meeting.connect_pairs()
            self.paths = paths.in_memory(self._meeting.share, rank, workers)
        else:
            self.paths = paths.in_store(self._store, rank)

    @functools.cached_property
    def shared_lanes(self) -> Lanes:
        """They connect when they are first asked for. Only one machine's workers have them."""
        lanes = []
        for _ in Lanes._fields:
            shared = joining.join(self._meeting, self.device, self.may_pin)
            lane = Group(None, self.device, shared=shared, rank=self.rank, size=self.workers)
            if shared.streams:  # each GPU has tried its own, but not yet with another's
                corruptions = link_check.find_corruption(lane, link_check.bytes_at_start(lane.size))
                if any(self._meeting.everyones(bool(corruptions))):
                    streams.say_unused("bytes arrived changed")
                    shared.use_threads()
            lanes.append(lane)
        return Lanes(*map(_checked, lanes))

    @functools.cached_property
    def torch_lanes(self) -> Lanes:
        """Asking for these starts torch's back end, which may raise, hang or end the process."""
        handles = torch_backend.start(self.torch_backend, self._store, self.rank, self.workers)
        return Lanes(*(_checked(Group(handle, self.device, self.staged)) for handle in handles))

    def stop_torch(self) -> None:
        """Call it only while no group is on torch's back end."""
        del self.torch_lanes
        torch_backend.stop()

    def view(self, members: Sequence[int]) -> Mesh:
        """The mesh of only those workers, in that order, for a model that runs on no others. Its
        groups use the same lanes, so the others need not know. The links must be chosen by now."""
        members = tuple(members)
        if members == tuple(self.members):
            return self
        if members not in self._views:
            view = self._views[members] = copy.copy(self)
            view.rank = members.index(self.rank)
            view.workers = len(members)
            view.members = members
            view._whole = self
            view._groups = {}
        return self._views[members]

    def close(self) -> None:
        """Frees the lanes, for a worker that is to join other workers. All must call it."""
        if "torch_lanes" in vars(self):
            self.stop_torch()
        for lane in vars(self).pop("shared_lanes", ()):
            lane.shared.close()
        for connection in self._sockets.values():
            connection.close()
        # The first mesh is among the objects that the garbage collector has been told to pass over.
        self._groups.clear()
        self._senders.clear()
        self._views.clear()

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

    def prove_in_step(self, ranks: Sequence[int]) -> None:
        """Raises or hangs unless every lane among those workers is clear, and so are their sockets.
        All of them must call this. See Note [Errors in step]."""
        connected = (vars(self).get(name, ()) for name in ("shared_lanes", "torch_lanes"))
        for lane in itertools.chain(*connected):
            among = copy.copy(lane)
            among.sockets = self._sockets
            group = Subgroup(among, ranks)
            says_ranks = group.numbers([~self.rank]) == [[~rank] for rank in ranks]
            if not says_ranks or link_check.find_corruption(group, _PROOF_BYTES):
                raise RuntimeError("The workers are out of step.")

    def sent(self, *purposes: str) -> int:
        """The bytes that this worker has sent in groups of these purposes, since it started."""
        return sum(group.sent for purpose, group in self._senders if purpose in purposes)

    @functools.cached_property
    def _store(self) -> Any:
        return torch_backend.join_store(self._rendezvous, self.rank, self.workers)

    def _group(self, purpose: str, size: int, stride: int) -> Group:
        """This worker's group, with all divided into groups of `size` ranks, `stride` apart."""
        key = (purpose, size, stride)
        if key not in self._groups:
            first = self.rank // (size * stride) * size * stride
            neighbours = self.members[first : first + size * stride]
            group = (self._whole or self)._form(purpose, size, neighbours)
            self._senders.append((purpose, group))
            if size < group.size or (size > 1 and self._whole):
                group = Subgroup(group, neighbours[self.rank % stride :: stride])
            self._groups[key] = group
        return self._groups[key]

    def _form(self, purpose: str, size: int, neighbours: Sequence[int]) -> Group:
        """A new group of all workers, on the lane that suits those, unless this worker is alone."""
        timed = self.weights_time if purpose == "shard" else self.exchange_time
        lane = Group(None, self.device)
        if size > 1:
            is_on_torch = span(neighbours, self.workers) in self.torch_spans
            lanes = self.torch_lanes if is_on_torch else self.shared_lanes
            lane = lanes.weights if purpose == "shard" else lanes.tokens
        group = Group(
            lane.handle, self.device, lane.staged, timed, lane.shared, lane.rank, lane.size
        )
        group.paths = self.paths
        group.sockets = self._sockets
        if size > 1 and purpose != "shard":  # gathers follow from the blocks, which are compared
            group.announce = functools.partial(self._announce, purpose)
        return group

    def _announce(self, purpose: str, steps: Mapping[int, object]) -> None:
        """See Note [Path checksums]."""
        if purpose == "rows":
            self.paths.compare_with_all(purpose)
        self.paths.compare({peer: (purpose, step) for peer, step in steps.items()})


def _checked(lane: Group) -> Group:
    """This also has NCCL connect each pair of workers, which it does at their first transfer."""
    if corruptions := link_check.find_corruption(lane, link_check.bytes_at_start(lane.size)):
        raise SetupError(link_check.explain(corruptions, lane))
    return lane

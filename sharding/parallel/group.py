"""A group of workers and the collectives among them. Back ends see nothing but bytes.

Note [Intel's exchange]: on Arc cards, XCCL's `batch_isend_irecv` and `all_to_all_single` are both
reported to deliver zeros or garbage (intel/torch-xpu-ops#3022 and #3021), while a lone `isend` or
`irecv` works. But oneCCL's receive blocks its caller until the peer has reached the matching send
(meta-pytorch/torchcomms#2885), and a pair's lone transfers share one queue. So on Intel, all
workers post lone transfers in one agreed order, which ends even if every call blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors.views import as_bytes
from .paths import Paths
from .shared.backend import SharedMemory

_TAG = 1
"""Keeps an exchange on gloo apart from a caller's own sends, which have the tag 0."""

Announce = Callable[[Mapping[int, object]], None]
"""It takes a description of a transfer for each peer, which that peer must give of it too."""


def _do_nothing() -> None:
    pass


@dataclass
class Pending:
    """A transfer in flight. On a GPU, `wait` orders the current stream and does not block."""

    works: Sequence[Any] = ()
    buffers: Sequence[Tensor] = field(default=(), repr=False)  # alive until the transfer ends
    then: Callable[[], Any] = _do_nothing
    timed: AbstractContextManager[Any] = field(default_factory=nullcontext)

    def wait(self) -> None:
        with self.timed:
            for work in self.works:
                work.wait()
            self.then()
        self.works = ()
        self.buffers = ()
        self.then = _do_nothing
        self.timed = nullcontext()


class Group:
    """Tensors that receive must be contiguous. `sent` counts the bytes sent to other workers."""

    def __init__(
        self,
        handle: dist.ProcessGroup | None,
        device: torch.device,
        staged: bool = False,
        timed: AbstractContextManager[Any] | None = None,
    ) -> None:
        """A `handle` of None makes a group of this worker alone. `staged` traffic goes through
        buffers in RAM, for a back end that cannot reach the device. `timed` encloses each wait."""
        self.handle = handle
        self.device = device
        self.staged = staged
        self.shared: SharedMemory | None = None
        """Once it is set, it carries all traffic in place of torch's back end."""
        self._post = POSTING["cpu" if staged else device.type]
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.timed = timed or nullcontext()
        self.sent = 0
        self.paths = Paths()
        self.announce: Announce | None = None
        """Is told of each transfer while `paths` are compared. See Note [Stated paths]."""

    @property
    def backend(self) -> str:
        """In words for the user."""
        if self.shared:
            return "shared memory"
        return "gloo, staged through RAM" if self.staged else BACKENDS[self.device.type]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Pending:
        """Sends to some workers and receives from some, by rank. Both sides know the sizes."""
        # By tensor, so that one which goes to several workers leaves the device only once.
        distinct = {id(tensor): tensor for tensor in outgoing.values() if tensor.numel()}
        ready = {key: self._outbound(as_bytes(tensor)) for key, tensor in distinct.items()}
        sends = {rank: ready[id(tensor)] for rank, tensor in outgoing.items() if tensor.numel()}
        places = {rank: as_bytes(tensor) for rank, tensor in incoming.items() if tensor.numel()}
        receives = {rank: self._inbound(place) for rank, place in places.items()}
        self.sent += sum(map(len, sends.values()))
        if self.paths.are_compared:
            self._announce(sends, receives)

        def fill_places() -> None:
            for rank, place in places.items():
                if receives[rank] is not place:
                    place.copy_(receives[rank])

        with self.timed:
            if self.shared:
                works = [self.shared.post(sends, receives)]
            else:
                works = self._post(self, sends, receives) if sends or receives else []
        return Pending(works, [*sends.values(), *places.values()], fill_places, self.timed)

    def all_gather(self, gathered: Tensor, own: Tensor, sizes: Sequence[int] = ()) -> Pending:
        """`sizes` are each worker's bytes, where they differ. `own` may be in its place already."""
        gathered = as_bytes(gathered)
        own = as_bytes(own)
        sizes = list(sizes) or [len(own)] * self.size
        native = self.handle is not None and gathered.device.type != "cpu" and not self.staged
        if native and not self.shared and len(set(sizes)) == 1:
            self.sent += len(own) * (self.size - 1)
            if self.paths.are_compared and self.announce:
                self.announce(dict.fromkeys(self.others, ("all-gather", len(own))))
            # torch 2.14 deprecates the old name in favour of one that 2.12 lacks.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            work = gather(gathered, own, group=self.handle, async_op=True)
            return Pending([work], [gathered, own], timed=self.timed)
        # gloo's own gather copies everything twice more, and no back end's takes uneven sizes.
        places = gathered.split(sizes)
        pending = self.exchange(
            dict.fromkeys(self.others, own), {rank: places[rank] for rank in self.others}
        )
        if places[self.rank].data_ptr() != own.data_ptr():
            places[self.rank].copy_(own)
        return pending

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        """Fills every worker's `tensor` with that of `source`."""
        place = as_bytes(tensor)
        sending = self.rank == source
        if self.shared:
            outgoing = dict.fromkeys(self.others if sending else (), place)
            return self.exchange(outgoing, {} if sending else {source: place})
        data = self._outbound(place) if sending else self._inbound(place)
        if sending:
            self.sent += len(data) * (self.size - 1)

        def fill_places() -> None:
            if not sending and data is not place:
                place.copy_(data)

        if self.paths.are_compared and self.announce:
            self.announce(dict.fromkeys(self.others, ("broadcast", len(data), source)))
        work = dist.broadcast(data, group=self.handle, group_src=source, async_op=True)
        return Pending([work], [data, place], fill_places, self.timed)

    def any(self, flag: bool) -> bool:
        """Whether any worker's flag is set. Blocks until all have answered."""
        if self.size == 1:
            return flag
        flags = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        self.all_gather(flags, flags.new_full([1], flag)).wait()
        return bool(flags.any())

    def numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Every worker's integers, of which all give equally many. Blocks until they have."""
        table = torch.empty(self.size, len(own), dtype=torch.int64, device=self.device)
        self.all_gather(table, torch.tensor(own, device=self.device)).wait()
        return table.cpu().tolist()

    def _announce(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        def sizes(peer: int) -> list[int]:
            ways = (sends, receives) if self.rank < peer else (receives, sends)
            return [len(way.get(peer, ())) for way in ways]

        if self.announce:
            self.announce({peer: sizes(peer) for peer in {*sends, *receives}})

    def _outbound(self, data: Tensor) -> Tensor:
        return data.to("cpu", copy=True) if self.staged and not self.shared else data

    def _inbound(self, place: Tensor) -> Tensor:
        return torch.empty_like(place, device="cpu") if self.staged and not self.shared else place


class Subgroup(Group):
    """Some of a group's workers. They only send to each other, which the rest need not know of."""

    def __init__(self, parent: Group, members: Sequence[int]) -> None:
        super().__init__(None, parent.device, parent.staged, parent.timed)
        self._parent = parent
        self.paths = parent.paths
        self.members = tuple(members)
        self.rank = members.index(parent.rank)
        self.size = len(members)
        self.others = [rank for rank in range(self.size) if rank != self.rank]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Pending:
        return self._parent.exchange(
            {self.members[rank]: tensor for rank, tensor in outgoing.items()},
            {self.members[rank]: tensor for rank, tensor in incoming.items()},
        )


def post_as_batch(
    group: Group, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> list[Any]:
    """All transfers run at once. NCCL deadlocks when every worker posts a lone send first."""
    operations = [
        dist.P2POp(operation, data, group=group.handle, tag=_TAG, group_peer=rank)
        for operation, table in ((dist.irecv, receives), (dist.isend, sends))
        for rank, data in table.items()
    ]
    return dist.batch_isend_irecv(operations)


def post_in_pairs(
    group: Group, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
) -> list[Any]:
    """Posts lone transfers, of which the lower rank's goes first. See Note [Intel's exchange]."""
    works = []
    # Both workers of a pair give it the same place, and pairs of one place share no worker.
    for peer in sorted({*sends, *receives}, key=lambda peer: peer ^ group.rank):
        for sender in sorted((group.rank, peer)):
            if sender == group.rank and peer in sends:
                works.append(dist.isend(sends[peer], group=group.handle, tag=_TAG, group_dst=peer))
            elif sender == peer and peer in receives:
                data = receives[peer]
                works.append(dist.irecv(data, group=group.handle, tag=_TAG, group_src=peer))
    return works


BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}
"""torch's. ROCm builds call their GPUs `cuda`, and RCCL `nccl`."""

POSTING = {"cpu": post_as_batch, "cuda": post_as_batch, "xpu": post_in_pairs}
"""How an exchange is handed to the back end, by the kind of device that holds its bytes."""

"""A group of workers and the collectives among them. Back ends see nothing but bytes.

Note [Intel's exchange]: on Arc cards, XCCL's `batch_isend_irecv` and `all_to_all_single` are both
reported to deliver zeros or garbage (intel/torch-xpu-ops#3022 and #3021), while a lone `isend` or
`irecv` works. But oneCCL's receive blocks its caller until the peer has reached the matching send
(meta-pytorch/torchcomms#2885), and a pair's lone transfers share one queue. So on Intel, all
workers post lone transfers in one agreed order, which ends even if every call blocks.

Note [Buffers in flight]: torch marks a tensor that NCCL or XCCL sends or receives with
`recordStream`, so that its memory is not reused until Python has seen the transfer end. Python runs
far ahead of the GPU, so each block would take new buffers. The allocator passes over a storage that
is not its own, so the back end gets an alias. A `Pending` holds the tensors until the compute
stream has waited, and from then on that stream may reuse them.
"""

from __future__ import annotations

import functools
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..protocol.loopback import receive
from ..tensors.views import as_bytes
from .paths import Paths
from .shared.backend import SharedMemory

_TAG = 1
"""Keeps an exchange on gloo apart from a caller's own sends, which have the tag 0."""

Announce = Callable[[Mapping[int, object]], None]
"""It takes a description of a transfer for each peer, which that peer must give of it too."""

_Sizes = tuple[tuple[int, int], ...]
"""Pairs of a rank and a number of bytes."""

_KEPT_EXCHANGES = 256
_PIECE_BYTES = 4096
_UNTIMED = nullcontext()
_NBYTES = attrgetter("nbytes")


class Pending:
    """A transfer in flight. On a GPU, `wait` orders the current stream and does not block."""

    def __init__(
        self,
        works: Sequence[Any] = (),
        buffers: object = (),
        then: Callable[[], Any] | None = None,
        timed: AbstractContextManager[Any] = _UNTIMED,
    ) -> None:
        """`wait` waits for each of `works` and calls `then`, inside `timed`. Until that is over,
        `buffers` are kept alive."""
        self._works = works
        self._buffers = buffers
        self._then = then
        self._timed = timed

    def wait(self) -> None:
        if self._works or self._then:
            with self._timed:
                for work in self._works:
                    work.wait()
                if self._then:
                    self._then()
        self._works = ()
        self._buffers = ()
        self._then = None


class _OnStreams(Pending):
    """Nothing else guards its buffers, so it waits even if it is dropped. See Note [Buffers in
    flight]."""

    __del__ = Pending.wait


class PreparedExchange:
    """An exchange of fixed sizes, which may be started any number of times. It holds no tensor."""

    def __init__(self, group: Group, sends: Mapping[int, int], receives: Mapping[int, int]) -> None:
        self._group = group
        self._sends = sends
        self._receives = receives
        self._sizes = (tuple(sends.values()), tuple(receives.values()))
        self._sent_bytes = sum(sends.values())
        # Both workers of a pair must describe it alike, so the lower rank's message comes first.
        self._description = {
            peer: [way.get(peer, 0) for way in (sends, receives)[:: 1 if group.rank < peer else -1]]
            for peer in {*sends, *receives}
        }
        self._shared = group.shared
        self._may_repeat = len(sends) > 1 and len(set(sends.values())) == 1
        """Whether one tensor could go to all. It then leaves the device only once."""
        if self._shared:
            self._route = self._shared.route(sends, receives, is_one_message=False)
            if self._may_repeat:
                self._route_of_one = self._shared.route(sends, receives, is_one_message=True)

    def start(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> Pending:
        """Takes flat, contiguous bytes, in the order in which their sizes were given."""
        group = self._group
        sizes = (tuple(map(_NBYTES, sends)), tuple(map(_NBYTES, receives)))
        if sizes != self._sizes:
            raise ValueError(f"An exchange was prepared for {self._sizes} bytes, but got {sizes}.")
        group.sent += self._sent_bytes
        if group.announce:
            group.paths.transfers += 1
            if group.paths.are_compared:
                group.announce(self._description)
        shared = self._shared
        if not shared:
            return self._start_on_torch(sends, receives) if self._description else Pending()
        is_one_message = self._may_repeat and len(set(map(id, sends))) == 1
        route = self._route_of_one if is_one_message else self._route
        if shared.streams:
            ends = shared.enqueue(route, sends, receives)
            return _OnStreams(ends, (*sends, *receives), None, group.timed)
        if shared.is_inline(route):
            with group.timed:
                shared.move(route, sends, receives)
            return Pending()
        # As tuples, since the caller may use its lists again while the threads read them.
        tensors = (tuple(sends), tuple(receives))
        return Pending([shared.post(route, *tensors)], tensors, None, group.timed)

    def _start_on_torch(self, sends: Sequence[Tensor], places: Sequence[Tensor]) -> Pending:
        group = self._group
        receives = places = tuple(places)
        if group.staged:
            distinct = {id(data): data for data in sends}
            in_ram = {key: data.to("cpu", copy=True) for key, data in distinct.items()}
            sends = [in_ram[id(data)] for data in sends]
            receives = tuple(torch.empty_like(place, device="cpu") for place in places)
        is_on_streams = not group.staged and group.device.type != "cpu"
        if is_on_streams:
            sends = [*map(_alias, sends)]
            receives = tuple(map(_alias, places))
        outgoing = dict(zip(self._sends, sends, strict=True))
        incoming = dict(zip(self._receives, receives, strict=True))
        with group.timed:  # some back ends block here
            works = group.post(group, outgoing, incoming)
        fill = functools.partial(_copy_each, places, receives) if group.staged else None
        kind = _OnStreams if is_on_streams else Pending
        return kind(works, (outgoing, incoming), fill, group.timed)


class Group:
    """Tensors that receive must be contiguous. `sent` counts the bytes sent to other workers."""

    def __init__(
        self,
        handle: dist.ProcessGroup | None,
        device: torch.device,
        staged: bool = False,
        timed: AbstractContextManager[Any] | None = None,
        shared: SharedMemory | None = None,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        """Traffic takes either torch's `handle`, which knows the rank and the size, or `shared`.
        `staged` traffic goes through buffers in RAM, for a back end that cannot reach the device.
        `timed` encloses each wait."""
        self.handle = handle
        self.device = device
        self.staged = staged
        self.shared = shared
        self.post = POSTING["cpu" if staged else device.type]
        self.rank = rank if handle is None else handle.rank()
        self.size = size if handle is None else handle.size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.timed = timed or _UNTIMED
        self.sockets: Mapping[int, socket.socket] = {}
        """To each other member, on one machine. They carry `numbers`, which need no device."""
        self.sent = 0
        self.paths = Paths()
        self.announce: Announce | None = None
        """Is told of each transfer while `paths` are compared. See Note [Path checksums]."""
        self._prepared = functools.lru_cache(_KEPT_EXCHANGES)(self._prepare)

    @property
    def backend(self) -> str:
        """In words for the user."""
        if self.shared:
            return SHARED_MEMORY
        return "gloo, staged through RAM" if self.staged else BACKENDS[self.device.type]

    def prepare(self, sends: Mapping[int, int], receives: Mapping[int, int]) -> PreparedExchange:
        """Takes the bytes that go to each rank and come from each, all above 0. No other worker
        takes part in preparing."""
        return self._prepared(tuple(sends.items()), tuple(receives.items()))

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Pending:
        """Sends to some workers and receives from some, by rank. Both sides know the sizes."""
        send_sizes, sends = _flattened(outgoing)
        receive_sizes, receives = _flattened(incoming)
        return self._prepared(send_sizes, receive_sizes).start(sends, receives)

    def all_gather(self, gathered: Tensor, own: Tensor, sizes: Sequence[int] = ()) -> Pending:
        """`sizes` are each worker's bytes, where they differ. `own` may be in its place already."""
        return self.prepare_gather(gathered, own, sizes)()

    def prepare_gather(
        self, gathered: Tensor, own: Tensor, sizes: Sequence[int] = ()
    ) -> Callable[[], Pending]:
        """Returns a function that starts this all-gather, on the same memory each time."""
        gathered = as_bytes(gathered)
        own = as_bytes(own)
        sizes = sizes or [own.nbytes] * self.size
        native = self.handle is not None and gathered.device.type != "cpu" and not self.staged
        if native and len(set(sizes)) == 1:
            return functools.partial(self._gather_natively, gathered, own)
        # gloo's own gather copies everything twice more, and no back end's takes uneven sizes.
        places = gathered.split_with_sizes(sizes)
        send_sizes, sends = _flattened(dict.fromkeys(self.others, own))
        receive_sizes, receives = _flattened({rank: places[rank] for rank in self.others})
        exchange = self._prepared(send_sizes, receive_sizes)
        own_place = places[self.rank]
        is_in_place = own_place.data_ptr() == own.data_ptr()

        def start() -> Pending:
            pending = exchange.start(sends, receives)
            if not is_in_place:
                own_place.copy_(own)
            return pending

        return start

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        """Fills every worker's `tensor` with that of `source`."""
        place = as_bytes(tensor)
        sending = self.rank == source
        if self.handle is None:
            outgoing = dict.fromkeys(self.others if sending else (), place)
            return self.exchange(outgoing, {} if sending else {source: place})
        data = place
        fill = None
        if sending:
            self.sent += place.nbytes * (self.size - 1)
            data = place.to("cpu", copy=True) if self.staged else place
        elif self.staged:
            data = torch.empty_like(place, device="cpu")
            fill = functools.partial(place.copy_, data)
        self._note_transfer(("broadcast", place.nbytes, source))
        work = dist.broadcast(data, group=self.handle, group_src=source, async_op=True)
        return Pending([work], (data, place), fill, self.timed)

    def any(self, flag: bool) -> bool:
        """Whether any worker's flag is set. Blocks until all have answered."""
        return [1] in self.numbers([1 if flag else 0])

    def numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Every worker's integers, of which all give equally many. Blocks until they have."""
        if self.size == 1:
            return [list(own)]
        return self._numbers_among(range(self.size), own)

    def _numbers_among(self, ranks: Sequence[int], own: Sequence[int]) -> list[list[int]]:
        others = [rank for rank in ranks if rank != self.rank]
        if not self.sockets:
            table = torch.tensor([own] * len(ranks), dtype=torch.int64, device=self.device)
            rows = dict(zip(ranks, table, strict=True))
            self.exchange(dict.fromkeys(others, rows.pop(self.rank)), rows).wait()
            return table.cpu().tolist()
        if self.paths.are_compared and self.announce:
            self.announce(dict.fromkeys(others, ("numbers", len(own))))
        form = struct.Struct(f"<{len(own)}q")
        by_rank = {self.rank: form.pack(*own)} | dict.fromkeys(others, b"")
        # A socket's buffer holds a piece, so no two workers can both be stuck in sending.
        for start in range(0, form.size, _PIECE_BYTES):
            piece = by_rank[self.rank][start : start + _PIECE_BYTES]
            for rank in others:
                self.sockets[rank].sendall(piece)
            for rank in others:
                by_rank[rank] += receive(self.sockets[rank], len(piece))
        return [list(form.unpack(by_rank[rank])) for rank in ranks]

    def _prepare(self, sends: _Sizes, receives: _Sizes) -> PreparedExchange:
        return PreparedExchange(self, dict(sends), dict(receives))

    def _note_transfer(self, description: object) -> None:
        if self.announce:
            self.paths.transfers += 1
            if self.paths.are_compared:
                self.announce(dict.fromkeys(self.others, description))

    def _gather_natively(self, gathered: Tensor, own: Tensor) -> Pending:
        self.sent += own.nbytes * (self.size - 1)
        self._note_transfer(("all-gather", own.nbytes))
        # torch 2.14 deprecates the old name in favour of one that 2.12 lacks.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(gathered, own, group=self.handle, async_op=True)
        return Pending([work], (gathered, own), None, self.timed)


class Subgroup(Group):
    """Some of a group's workers. They only send to each other, which the rest need not know of.
    The parent counts what is sent."""

    def __init__(self, parent: Group, members: Sequence[int]) -> None:
        place = (members.index(parent.rank), len(members))
        super().__init__(None, parent.device, parent.staged, parent.timed, parent.shared, *place)
        self._parent = parent
        self.members = tuple(members)
        self.paths = parent.paths

    def _prepare(self, sends: _Sizes, receives: _Sizes) -> PreparedExchange:
        return self._parent.prepare(
            {self.members[rank]: size for rank, size in sends},
            {self.members[rank]: size for rank, size in receives},
        )

    def _numbers_among(self, ranks: Sequence[int], own: Sequence[int]) -> list[list[int]]:
        return self._parent._numbers_among([self.members[rank] for rank in ranks], own)


def _flattened(tensors: Mapping[int, Tensor]) -> tuple[_Sizes, tuple[Tensor, ...]]:
    """The sizes by rank and the bytes of those tensors that are not empty. A tensor that several
    ranks have stays one tensor."""
    flat: dict[int, Tensor] = {}
    sizes: _Sizes = ()
    messages: tuple[Tensor, ...] = ()
    for rank, tensor in tensors.items():
        if tensor.nbytes:
            key = id(tensor)
            if key not in flat:
                flat[key] = as_bytes(tensor)
            sizes += ((rank, tensor.nbytes),)
            messages += (flat[key],)
    return sizes, messages


def _alias(data: Tensor) -> Tensor:
    """The same bytes, kept alive by a storage of their own. See Note [Buffers in flight]. That one
    starts where theirs does, since the `cudaMallocAsync` allocator looks up its address."""
    start = data.storage_offset()
    return data.new_empty(0).set_(data.untyped_storage()[:])[start : start + len(data)]


def _copy_each(places: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for place, source in zip(places, sources, strict=True):
        place.copy_(source)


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


SHARED_MEMORY = "shared memory"
BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}
"""torch's. ROCm builds call their GPUs `cuda`, and RCCL `nccl`."""

POSTING = {"cpu": post_as_batch, "cuda": post_as_batch, "xpu": post_in_pairs}
"""How an exchange is handed to the back end, by the kind of device that holds its bytes."""

"""`torch.distributed` for simulated workers: NCCL, XCCL and gloo, as far as order goes.

Note [Matching]: each operation tells every peer that it involves what it is, with the start of its
data. The peer's next operation on that channel must be its counterpart. For NCCL and XCCL, two
workers have one channel for all their groups, since communicators that are launched in different
orders can deadlock. gloo has threads, so its groups and directions are independent.

Note [NCCL's stream]: from torch's ProcessGroupNCCL and ProcessGroupXCCL. A collective without
`async_op` runs on the current stream. Any other transfer runs on its communicator's stream, which
first waits for the current one, and `wait` makes the current one wait for it. A collective holds
its tensors until `wait`. A send or a receive marks its tensor with `record_stream` instead. Outside
a batch, each pair of workers has a communicator of its own.
"""

import ctypes
import queue
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from .faults import CollectiveMismatch, MissingKernel, MixedDevices
from .kernels import carried_bytes, is_fp8

_PATIENCE = 240
"""Seconds. Only a circle of waits takes that long to show."""
_KINDS = {"nccl": "cuda", "xccl": "xpu", "gloo": "cpu"}


@dataclass(frozen=True)
class ProcessGroup:
    number: int
    workers: tuple[int, ...]
    backend: str
    worker: int

    def rank(self):
        return self.workers.index(self.worker)

    def size(self):
        return len(self.workers)


@dataclass
class P2POp:
    op: object
    tensor: Tensor
    group: ProcessGroup = None
    tag: int = 0
    group_peer: int = None


class _Half(NamedTuple):
    """What one worker does with another in one operation. Sizes are in bytes."""

    name: str
    group: int
    sent: tuple[int, ...]
    received: tuple[int, ...]

    def counterpart(self):
        return self._replace(sent=self.received, received=self.sent)

    def __str__(self):
        return f"{self.name} in group {self.group}, sending {self.sent}, getting {self.received}"


@dataclass(eq=False)
class Work:
    network: "Network"
    end: object = None
    on_host: bool = False
    held: list = field(default_factory=list)
    expected: list = field(default_factory=list)
    """For each peer: the key of its message, this worker's half, and where the data go."""

    def wait(self):
        self.network.settle(self)
        if self.on_host:
            self.end.synchronize()
        else:
            self.network.gpu.stream.wait_event(self.end)
        self.held = []
        return True


class Network:
    """`mailboxes` has a queue for each worker."""

    def __init__(self, gpu, worker, mailboxes, backends):
        self.gpu = gpu
        self.log = Counter()
        """How often each operation ran, by back end and name."""
        self.sent = 0
        """Bytes, in the present call."""
        self._worker = worker
        self._mailboxes = mailboxes
        self._backends = backends
        self._groups = []
        self._streams = {}
        self._posted = Counter()
        self._arrived = {}
        self._unsettled = []
        self._finished = set()
        """The peers that have ended the present call."""

    def install(self):
        for name in dir(dist):
            if not name.startswith("_") and hasattr(Network, name):
                setattr(dist, name, getattr(self, name))
        dist.ProcessGroup = ProcessGroup
        dist.P2POp = P2POp

    def end_call(self, ranks):
        """Between two calls of the pool, nothing may be left over."""
        peers = set(ranks) - {self._worker}
        for peer in peers:
            self._mailboxes[peer].put(((self._worker,), None, None))
        while self._unsettled:
            self.settle(self._unsettled[0])
        while self._finished != peers:
            self._receive()
        self._finished = set()
        for (peer, *_), (half, _) in self._arrived.items():
            raise CollectiveMismatch(f"worker {peer} issued {half}, but this worker did not")

    def settle(self, work):
        """Checks the peers' halves, and lands their data."""
        for key, half, places in work.expected:
            while key not in self._arrived:
                if key[0] in self._finished:
                    raise CollectiveMismatch(f"worker {key[0]} never joined {half}")
                self._receive()
            theirs, pieces = self._arrived.pop(key)
            if theirs != half.counterpart():
                raise CollectiveMismatch(f"this worker issued {half}; worker {key[0]}, {theirs}")
            for (address, _), piece in zip(places, pieces, strict=True):
                ctypes.memmove(address, piece, len(piece))
        work.expected = []
        if work in self._unsettled:
            self._unsettled.remove(work)

    # torch's interface

    def is_backend_available(self, backend):
        return backend in self._backends

    def init_process_group(self, backend, rank, world_size, **_):
        assert (rank, world_size) == (self._worker, len(self._mailboxes))
        self._groups.append(ProcessGroup(0, tuple(range(world_size)), backend, rank))
        dist.group = SimpleNamespace(WORLD=self._groups[0])

    def new_group(self, ranks, backend=None, **_):
        world = self._groups[0]
        halves = dict.fromkeys(self._others(world), ([], []))
        self.settle(self._post(f"new_group{tuple(ranks)}", world, "groups", halves))
        backend = backend or world.backend
        self._groups.append(ProcessGroup(len(self._groups), tuple(ranks), backend, self._worker))
        return self._groups[-1]

    def get_backend(self, group=None):
        return self._or_world(group).backend

    def get_backend_config(self, group=None):
        return f"{_KINDS[self.get_backend(group)]}:{self.get_backend(group)}"

    def get_rank(self, group=None):
        return self._or_world(group).rank()

    def get_world_size(self, group=None):
        return self._or_world(group).size()

    def all_gather_single(self, whole, own, group=None, async_op=False):
        group = self._or_world(group)
        assert whole.numel() == own.numel() * group.size() and whole.is_contiguous()
        places = whole.view(group.size(), -1)
        halves = {rank: ([own], [places[rank]]) for rank in self._others(group)}
        work = self._collective("all_gather", group, halves, [own], [whole], async_op)
        ctypes.memmove(places[group.rank()].data_ptr(), own.data_ptr(), carried_bytes(own))
        return work

    all_gather_into_tensor = all_gather_single

    def broadcast(self, tensor, group=None, async_op=False, group_src=None):
        group = self._or_world(group)
        sends = [tensor] if group.rank() == group_src else []
        halves = {r: (sends, [tensor] if r == group_src else []) for r in self._others(group)}
        writes = [] if sends else [tensor]
        return self._collective(f"broadcast({group_src})", group, halves, sends, writes, async_op)

    def all_to_all_single(
        self, output, input, output_sizes=None, input_sizes=None, group=None, async_op=False
    ):
        group = self._or_world(group)
        self._check_batching("all_to_all_single", group)
        places = output.split(output_sizes or len(output) // group.size())
        pieces = input.split(input_sizes or len(input) // group.size())
        halves = {rank: ([pieces[rank]], [places[rank]]) for rank in self._others(group)}
        work = self._collective("all_to_all", group, halves, [input], [output], async_op)
        own = pieces[group.rank()]
        ctypes.memmove(places[group.rank()].data_ptr(), own.data_ptr(), carried_bytes(own))
        return work

    def isend(self, tensor, group=None, tag=0, group_dst=None):
        return self._lone(self._or_world(group), group_dst, tag, [tensor], [])

    def irecv(self, tensor, group=None, tag=0, group_src=None):
        return self._lone(self._or_world(group), group_src, tag, [], [tensor])

    def send(self, *args, **kwargs):
        self.isend(*args, **kwargs).wait()

    def recv(self, *args, **kwargs):
        self.irecv(*args, **kwargs).wait()

    def batch_isend_irecv(self, operations):
        group = self._or_world(operations[0].group)
        if group.backend == "gloo":
            return [each.op(each.tensor, group, each.tag, each.group_peer) for each in operations]
        self._check_batching("batch_isend_irecv", group)
        halves = {}
        for each in operations:
            sends, receives = halves.setdefault(each.group_peer, ([], []))
            (sends if each.op == self.isend else receives).append(each.tensor)
        return [self._transfers("batch_isend_irecv", group, "all", None, halves)]

    # The rest follows Note [NCCL's stream].

    def _lone(self, group, peer, tag, sends, receives):
        communicator = tuple(sorted((group.rank(), peer)))
        if group.backend == "gloo":
            communicator = (tag, group.rank(), peer) if sends else (tag, peer, group.rank())
        halves = {peer: (sends, receives)}
        return self._transfers("send and receive", group, communicator, communicator, halves)

    def _transfers(self, name, group, communicator, channel, halves):
        reads = [tensor for sends, _ in halves.values() for tensor in sends]
        writes = [tensor for _, receives in halves.values() for tensor in receives]
        stream = self._stream(group, communicator)
        work = self._launch(name, group, channel, stream, halves, reads, writes)
        for tensor in reads + writes:
            if tensor.is_cpu:
                work.held.append(tensor)
            else:
                tensor.record_stream(stream)
        return work

    def _collective(self, name, group, halves, reads, writes, async_op):
        on_own_stream = async_op or group.backend == "gloo"
        stream = self._stream(group, "all") if on_own_stream else self.gpu.stream
        work = self._launch(name, group, None, stream, halves, reads, writes)
        work.held = reads + writes
        if not async_op:
            work.wait()
        return work if async_op else None

    def _launch(self, name, group, channel, stream, halves, reads, writes):
        self.log[group.backend, name.partition("(")[0]] += 1
        on_host = group.backend == "gloo"
        for tensor in reads + writes:
            self._check_tensor(name, group, tensor)
        if not on_host:
            stream.wait_stream(self.gpu.stream)
        stream.launch(is_work=not on_host)
        for tensors, writing in ((reads, False), (writes, True)):
            for tensor in tensors:
                self.gpu.use(stream, tensor, writing, name)
        work = self._post(name, group, (group.number, channel) if on_host else None, halves)
        work.end = stream.record_event()
        work.on_host = on_host
        return work

    def _post(self, name, group, channel, halves):
        """`halves` has what goes to each rank, and what comes from it. See Note [Matching]."""
        work = Work(self)
        for rank, (sends, receives) in halves.items():
            peer = group.workers[rank]
            self._posted[peer, channel] += 1
            turn = self._posted[peer, channel]
            sizes = (tuple(tensor.nbytes for tensor in side) for side in (sends, receives))
            half = _Half(name, group.number, *sizes)
            self.sent += sum(half.sent)
            pieces = [ctypes.string_at(t.data_ptr(), carried_bytes(t)) for t in sends]
            self._mailboxes[peer].put(((self._worker, channel, turn), half, pieces))
            places = [(t.data_ptr(), _pages_of(t)) for t in receives]
            work.expected.append(((peer, channel, turn), half, places))
        self._unsettled.append(work)
        return work

    def _stream(self, group, communicator):
        key = (group.number, communicator)
        if key not in self._streams:
            if group.backend == "nccl" and self._unsettled:
                raise CollectiveMismatch(f"group {group.number} connects while a transfer waits")
            name = f"{group.backend}'s stream {communicator} of group {group.number}"
            self._streams[key] = self.gpu.new_stream(name)
            if group.backend == "gloo":  # a thread, which no wait for the device waits for
                self.gpu.streams.pop()
        return self._streams[key]

    def _check_tensor(self, name, group, tensor):
        if tensor.device.type != _KINDS[group.backend]:
            raise MixedDevices(f"{group.backend}'s {name} gets a tensor on {tensor.device}")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if is_fp8(tensor.dtype) and not (self.gpu.card.fp8_collectives and not tensor.is_cpu):
            raise MissingKernel(f"{group.backend} has no FP8 {name} on the {self.gpu.card.name}")

    def _check_batching(self, name, group):
        if group.backend != "gloo" and not self.gpu.card.batched_transfers:
            raise MissingKernel(f"{name} gives zeros on the {self.gpu.card.name}")

    def _receive(self):
        try:
            key, half, pieces = self._mailboxes[self._worker].get(timeout=_PATIENCE)
        except queue.Empty:
            raise CollectiveMismatch("the workers wait for each other in a circle") from None
        if half is None:
            self._finished.add(key[0])
        else:
            self._arrived[key] = (half, pieces)

    def _or_world(self, group):
        return group or self._groups[0]

    def _others(self, group):
        return [rank for rank in range(group.size()) if rank != group.rank()]


def _pages_of(tensor):
    """Keeps an address valid without keeping the simulated allocation."""
    return tensor if tensor.is_cpu else tensor.untyped_storage().buffer.pages

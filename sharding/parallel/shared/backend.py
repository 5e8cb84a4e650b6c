"""Carries a group's messages through shared RAM, chunk by chunk.

Each worker has an *outbox*, a ring of slots that all members map. One thread copies chunks from the
device into it, and another copies the others' chunks to the device. So both directions of PCIe are
busy at once, beside the compute. A chunk that goes to every member leaves the device only once.
Sockets carry the word that a slot is full or free, which also orders the memory.

Note [Chunk order]: both threads block, and a full outbox stops its sender. So all workers send and
receive in one order: by exchange, then by chunk, then by the distance from sender to receiver. A
sender then waits only for an earlier chunk to be taken, and the earliest of all can always move.

Note [Copies on the side]: a thread first waits for the kernels that came before the exchange, which
may still write what is sent or read what is overwritten. Its copies block, on a stream of its own.
So once a transfer has ended, no stream needs to wait for it.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...protocol.loopback import receive

Key = TypeVar("Key")

SLOTS = 4
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 8 << 20, "xpu": 8 << 20}
"""By the kind of device. A CPU's slots stay in its cache. A GPU's copy must outlast the Python."""

_SMALL_BYTES = 1 << 16
_FULL = struct.Struct("<BQ")
"""The slot, and the size of the message of which it holds a chunk."""
_FREE = b"\0"


class Peer(NamedTuple):
    outbox: Sequence[Tensor]
    sending: socket.socket
    """For the slots of this worker's outbox."""
    receiving: socket.socket
    """For the slots of the peer's."""


class Transfer(NamedTuple):
    futures: Sequence[Future[None]]

    def wait(self) -> None:
        for future in self.futures:
            future.result()


class SharedMemory:
    def __init__(
        self, rank: int, outbox: Sequence[Tensor], peers: Mapping[int, Peer], device: torch.device
    ) -> None:
        self._rank = rank
        self._size = len(peers) + 1
        self._outbox = outbox
        self._peers = peers
        self._device = device
        self._slots = itertools.cycle(range(len(outbox)))
        self._readers: list[Sequence[int]] = [() for _ in outbox]
        """For each slot, the peers that have yet to report it free."""
        self._sender = _Copier(device)
        self._receiver = _Copier(device)
        self._first_error: BaseException | None = None

    def post(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Takes flat bytes on the device, by rank. A small exchange may end before this returns."""
        ready = _after_present_kernels(self._device)
        sides = ((self._sender, self._send, sends), (self._receiver, self._receive, receives))
        is_inline = self._is_idle and self._is_small(sends, receives)
        futures = []
        for copier, move, messages in sides:
            if messages and is_inline:
                self._run(copier, ready, move, dict(messages))
            elif messages:
                copier.latest = copier.thread.submit(self._run, copier, ready, move, dict(messages))
                futures.append(copier.latest)
        return Transfer(futures)

    @property
    def _is_idle(self) -> bool:
        return all(not each.latest or each.latest.done() for each in (self._sender, self._receiver))

    def _is_small(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> bool:
        """Whether the caller's own thread is the quicker, and can send all before it receives."""
        most = min(_SMALL_BYTES, len(self._outbox[0]))
        fits = _is_one_message(sends) or len(sends) <= len(self._outbox)
        return fits and all(len(data) <= most for data in (*sends.values(), *receives.values()))

    def _run(
        self,
        copier: _Copier,
        ready: Any,
        move: Callable[[Mapping[int, Tensor]], None],
        messages: dict[int, Tensor],
    ) -> None:
        """See Note [Copies on the side]."""
        try:
            with torch.inference_mode(), copier.after(ready):
                move(messages)
            messages.clear()  # the executor keeps its arguments for a moment after the wait ends
        except BaseException as error:
            if isinstance(error, OSError):
                error = ConnectionError(f"The shared memory's socket was closed by peer: {error}")
            self._first_error = self._first_error or error
            self._hang_up()  # or the other thread, and the peers, would wait for this one
            raise self._first_error from None

    def _send(self, messages: Mapping[int, Tensor]) -> None:
        ranks = sorted(messages, key=lambda rank: (rank - self._rank) % self._size)
        by_readers: dict[tuple[int, ...], Tensor] = {(rank,): messages[rank] for rank in ranks}
        if _is_one_message(messages):
            by_readers = {tuple(ranks): messages[ranks[0]]}
        for readers, chunk, total in self._chunks(by_readers):
            slot = next(self._slots)
            for rank in self._readers[slot]:
                receive(self._peers[rank].sending, len(_FREE))
            self._outbox[slot][: len(chunk)].copy_(chunk)
            self._readers[slot] = readers
            for rank in readers:
                self._peers[rank].sending.sendall(_FULL.pack(slot, total))

    def _receive(self, places: Mapping[int, Tensor]) -> None:
        ranks = sorted(places, key=lambda rank: (self._rank - rank) % self._size)
        for rank, chunk, total in self._chunks({rank: places[rank] for rank in ranks}):
            peer = self._peers[rank]
            slot, sent = _FULL.unpack(receive(peer.receiving, _FULL.size))
            if sent != total:
                raise RuntimeError(
                    f"The workers are out of step: member {rank} of a group sent {sent:,} bytes, "
                    f"where {total:,} were expected."
                )
            chunk.copy_(peer.outbox[slot][: len(chunk)])
            with contextlib.suppress(ConnectionError):  # it may have ended after its last send
                peer.receiving.sendall(_FREE)

    def _chunks(self, messages: Mapping[Key, Tensor]) -> Iterator[tuple[Key, Tensor, int]]:
        """Each with its message's key and size. See Note [Chunk order]."""
        step = len(self._outbox[0])
        sizes = {key: len(message) for key, message in messages.items()}
        for start in range(0, max(sizes.values()), step):
            for key, size in sizes.items():
                if start < size:
                    yield key, messages[key][start : start + step], size

    def _hang_up(self) -> None:
        for peer in self._peers.values():
            for connection in (peer.sending, peer.receiving):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Copier:
    """A thread with its latest work, and on a GPU its stream."""

    def __init__(self, device: torch.device) -> None:
        self.thread = ThreadPoolExecutor(1, "shardweave-copier")
        self.latest: Future[None] | None = None
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else self._module.Stream(device)

    @contextlib.contextmanager
    def after(self, ready: Any) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._module.set_device(self._device)  # a new thread would make a context on the first GPU
        ready.synchronize()
        with self._module.stream(self._stream):
            yield


def _is_one_message(sends: Mapping[int, Tensor]) -> bool:
    """Then one slot serves all of its readers."""
    return len(set(map(id, sends.values()))) == 1


def _after_present_kernels(device: torch.device) -> Any:
    """An event on the current stream. With `blocking`, a thread sleeps on it and does not spin."""
    if device.type == "cpu":
        return None
    event: Any = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.xpu.Event()
    event.record()
    return event

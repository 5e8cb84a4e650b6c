"""Carries a group's messages through shared RAM, chunk by chunk.

Each worker has an *outbox*, a ring of slots that all members map. One stream copies chunks from the
device into it, and another copies the others' chunks to the device. So both directions of PCIe are
busy at once, beside the compute. A chunk that goes to every member leaves the device only once.
Sockets carry the word that a slot is full or free.

On NVIDIA the caller only queues the copies, and that word says that a copy has been queued: see
`streams.py`. Elsewhere, or if any member fails that file's check, two threads make the copies.

Note [Chunk order]: a worker blocks until a word has come, and a full outbox stops its sender. So
all workers send and receive in one order: by exchange, then by chunk, then by the distance from
sender to receiver. A sender then waits only for an earlier chunk to be taken, and the earliest of
all can always move. One thread that does both may send early, by less than the ring's length.

Note [Copies on the side]: a thread first waits for the kernels that came before the exchange, which
may still write what is sent or read what is overwritten. Its copies block, on a stream of its own.
So once a transfer has ended, no stream needs to wait for it. A small exchange skips the threads.
The caller makes the same blocking copies on its current stream, where they follow those kernels.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...protocol.loopback import receive
from .outbox import SLOTS, Outbox
from .streams import CopyStreams, side_stream

_LEAD = SLOTS // 2
"""By how many chunks a worker that queues its copies sends early."""
_SMALL_BYTES = 1 << 16
_FULL = struct.Struct("<BQ")
"""A chunk's header: its slot, and the size of the message that it belongs to."""
_FREE = b"\0"


class Peer(NamedTuple):
    outbox: Outbox
    sending: socket.socket
    """For the slots of this worker's outbox."""
    receiving: socket.socket
    """For the slots of the peer's."""


class _Chunk(NamedTuple):
    message: int
    """Its message's index among those that are sent, or among those that are received."""
    span: slice | None
    """Its bytes within that message, or None for all of them."""
    ranks: Sequence[int]
    """Who reads it, or who has written it."""
    headers: Sequence[bytes]
    views: Sequence[Tensor]
    """For each slot that it may pass through, the header and the bytes that it would fill."""


class Route(NamedTuple):
    """The chunks of an exchange, which depend only on its sizes."""

    sends: Sequence[_Chunk]
    receives: Sequence[_Chunk]
    is_small: bool
    """Whether the caller's own thread is the quicker, and can send all before it receives."""
    steps: Sequence[tuple[bool, _Chunk]]
    """All chunks in the order for one thread, each with whether it is sent."""


class Transfer:
    """An exchange that the copying threads have. Each reports its error, or None."""

    def __init__(self) -> None:
        self.reports: SimpleQueue[BaseException | None] = SimpleQueue()
        self.threads = 0

    def wait(self) -> None:
        while self.threads:
            error = self.reports.get()
            if error is not None:
                self.reports.put(error)  # so that a second wait fails too
                raise error
            self.threads -= 1


class SharedMemory:
    def __init__(
        self,
        rank: int,
        outbox: Outbox,
        peers: Mapping[int, Peer],
        device: torch.device,
        streams: CopyStreams | None,
    ) -> None:
        """Either all members have `streams`, or none has."""
        self._rank = rank
        self._size = len(peers) + 1
        self._outbox = outbox.slots
        self._outboxes = [outbox, *(peer.outbox for peer in peers.values())]
        self._peers = peers
        self._device = device
        self._next_slot = 0
        self._readers: list[Sequence[int]] = [()] * SLOTS
        """For each slot, the peers that have yet to report it free."""
        self._first_error: BaseException | None = None
        self.streams = streams
        """With them, use `enqueue`. Without, `move` or `post`."""
        if not streams:
            self.use_threads()

    def use_threads(self) -> None:
        """All members must do this together, with no exchange in flight."""
        self.streams = None
        self._sender = _Copier(self._send, self._fail, self._device)
        self._receiver = _Copier(self._receive, self._fail, self._device)

    def close(self) -> None:
        """Call it with no exchange in flight."""
        if not self.streams:
            self._sender.queue.put(None)
            self._receiver.queue.put(None)
        for outbox in self._outboxes:
            outbox.close()
        for peer in self._peers.values():
            peer.sending.close()
            peer.receiving.close()

    def route(
        self, sends: Mapping[int, int], receives: Mapping[int, int], is_one_message: bool
    ) -> Route:
        """Takes sizes by rank. With `is_one_message`, one slot serves all who are sent to."""
        readers = sorted(sends, key=lambda rank: (rank - self._rank) % self._size)
        writers = sorted(receives, key=lambda rank: (self._rank - rank) % self._size)
        audiences = [readers] if is_one_message else [[rank] for rank in readers]
        outgoing = [self._chunks(sends, ranks, self._outbox) for ranks in audiences]
        incoming = [self._chunks(receives, [r], self._peers[r].outbox.slots) for r in writers]
        largest = max((*sends.values(), *receives.values()), default=0)
        is_small = largest <= min(_SMALL_BYTES, len(self._outbox[0])) and len(outgoing) <= SLOTS
        ways = (_interleaved(outgoing), _interleaved(incoming))
        return Route(*ways, is_small, self._steps(*ways) if self.streams else ())

    def enqueue(
        self, route: Route, sends: Sequence[Tensor], receives: Sequence[Tensor]
    ) -> list[Any]:
        """Queues an exchange's copies, and gives the events that end it. It waits for the peers'
        Python to come as far, and for no device."""
        assert self.streams
        try:
            # The tensors may have been made in inference mode.
            with torch.inference_mode(), self.streams.after_present_kernels():
                for is_sent, chunk in route.steps:
                    if is_sent:
                        self._send([chunk], sends)
                    else:
                        self._receive([chunk], receives)
        except BaseException as error:
            raise self._fail(error) from None
        return self.streams.ends()

    def is_inline(self, route: Route) -> bool:
        """Whether `move` may run now. It must not overtake an exchange that the threads have."""
        sender = self._sender
        receiver = self._receiver
        is_idle = sender.given == sender.done and receiver.given == receiver.done
        return route.is_small and is_idle

    def move(self, route: Route, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        """Makes a small exchange on the caller's thread."""
        if not torch.is_inference_mode_enabled():  # the tensors may have been made in it
            with torch.inference_mode():
                return self.move(route, sends, receives)
        try:
            self._send(route.sends, sends)
            self._receive(route.receives, receives)
        except BaseException as error:
            raise self._fail(error) from None

    def post(self, route: Route, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> Transfer:
        """Hands an exchange to the copying threads. See Note [Copies on the side]."""
        ready = _after_present_kernels(self._device)
        transfer = Transfer()
        for copier, chunks, messages in (
            (self._sender, route.sends, sends),
            (self._receiver, route.receives, receives),
        ):
            if chunks:
                copier.given += 1
                transfer.threads += 1
                copier.queue.put((ready, chunks, messages, transfer))
        return transfer

    def _steps(
        self, sends: Sequence[_Chunk], receives: Sequence[_Chunk]
    ) -> list[tuple[bool, _Chunk]]:
        """See Note [Chunk order]."""

        def turn(chunk: _Chunk, direction: int) -> tuple[int, int]:
            distance = direction * (chunk.ranks[0] - self._rank) % self._size
            return chunk.span.start if chunk.span else 0, distance

        early = [(0, 0)] * _LEAD + [turn(chunk, 1) for chunk in sends]
        steps = [(at, True, chunk) for at, chunk in zip(early, sends, strict=False)]
        steps += [(turn(chunk, -1), False, chunk) for chunk in receives]
        return [step[1:] for step in sorted(steps, key=lambda step: step[0])]

    def _chunks(
        self, sizes: Mapping[int, int], ranks: Sequence[int], slots: Sequence[Tensor]
    ) -> list[_Chunk]:
        """Cuts up the message that goes to `ranks`, or comes from there."""
        index = list(sizes).index(ranks[0])
        size = sizes[ranks[0]]
        step = len(slots[0])
        headers = [_FULL.pack(slot, size) for slot in range(len(slots))]
        return [
            _Chunk(
                message=index,
                span=slice(start, start + step) if size > step else None,
                ranks=ranks,
                headers=headers,
                views=slots if start + step <= size else [slot[: size - start] for slot in slots],
            )
            for start in range(0, size, step)
        ]

    def _send(self, chunks: Sequence[_Chunk], messages: Sequence[Tensor]) -> None:
        for index, span, readers, headers, views in chunks:
            slot = self._next_slot
            self._next_slot = (slot + 1) % SLOTS
            for rank in self._readers[slot]:
                if not self._peers[rank].sending.recv(1):
                    raise ConnectionResetError("It has not freed a slot.")
            data = messages[index][span] if span else messages[index]
            if self.streams:
                self.streams.fill(slot, views[slot], data, self._readers[slot], readers)
            else:
                views[slot].copy_(data)
            self._readers[slot] = readers
            for rank in readers:
                self._peers[rank].sending.sendall(headers[slot])

    def _receive(self, chunks: Sequence[_Chunk], places: Sequence[Tensor]) -> None:
        for index, span, [rank], headers, views in chunks:
            connection = self._peers[rank].receiving
            header = connection.recv(_FULL.size)
            if header not in headers:
                header += receive(connection, _FULL.size - len(header))  # TCP may cut it in two
                if header not in headers:
                    _out_of_step(rank, header, headers[0])
            slot = header[0]
            place = places[index][span] if span else places[index]
            if self.streams:
                self.streams.take(rank, slot, place, views[slot])
            else:
                place.copy_(views[slot])
            try:
                connection.sendall(_FREE)
            except ConnectionError:
                continue  # the peer may have ended after its last send

    def _fail(self, error: BaseException) -> BaseException:
        """Hangs up, or the other thread and the peers would wait for good. Returns the first error,
        of which any later one is only a result."""
        if isinstance(error, OSError):
            error = ConnectionError(f"The shared memory's socket was closed by peer: {error}")
        self._first_error = self._first_error or error
        for peer in self._peers.values():
            for connection in (peer.sending, peer.receiving):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        return self._first_error


class _Copier:
    """A thread that copies in one direction, on a stream of its own where the device is a GPU."""

    def __init__(
        self,
        copy: Callable[[Sequence[_Chunk], Sequence[Tensor]], None],
        fail: Callable[[BaseException], BaseException],
        device: torch.device,
    ) -> None:
        self.queue: SimpleQueue[tuple[Any, Sequence[_Chunk], Sequence[Tensor], Transfer] | None]
        self.queue = SimpleQueue()
        self.given = 0
        self.done = 0
        """Only the caller's thread counts `given`, and only this one `done`."""
        self._copy = copy
        self._fail = fail
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else side_stream(device)
        threading.Thread(target=self._serve, name="shardweave-copier", daemon=True).start()

    @torch.inference_mode()
    def _serve(self) -> None:
        with contextlib.ExitStack() as on_own_stream:
            while work := self.queue.get():
                ready, chunks, messages, transfer = work
                report = None
                try:
                    if self._stream is not None:
                        if not self.done:
                            # Without this, a new thread would make a context on the first GPU.
                            self._module.set_device(self._device)
                            on_own_stream.enter_context(self._module.stream(self._stream))
                        ready.synchronize()
                    self._copy(chunks, messages)
                except BaseException as error:
                    report = self._fail(error)
                del work, messages  # the caller expects their memory back as soon as it has waited
                self.done += 1
                transfer.reports.put(report)


def _interleaved(messages: Sequence[Sequence[_Chunk]]) -> list[_Chunk]:
    """Each message's first chunk, then each one's second, and so on. See Note [Chunk order]."""
    return [chunk for turn in itertools.zip_longest(*messages) for chunk in turn if chunk]


def _out_of_step(rank: int, header: bytes, expected: bytes) -> NoReturn:
    raise RuntimeError(
        f"The workers are out of step: member {rank} of a group sent {_FULL.unpack(header)[1]:,} "
        f"bytes, where {_FULL.unpack(expected)[1]:,} were expected."
    )


def _after_present_kernels(device: torch.device) -> Any:
    """An event on the current stream. With `blocking`, a thread sleeps on it and does not spin."""
    if device.type == "cpu":
        return None
    event: Any = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.xpu.Event()
    event.record()
    return event

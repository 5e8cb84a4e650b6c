"""Joins the workers of one machine by sockets and shared memory, with no `torch.distributed`."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import socket
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...errors import SetupError
from ...protocol import loopback, segment
from ...protocol.messages import Rendezvous
from .. import descriptions
from .backend import Peer, SharedMemory
from .outbox import Outbox, outbox_bytes
from .streams import checked_streams

T = TypeVar("T")

JOIN_SECONDS = 120.0
"""How long a worker that is ready waits for all the others."""


def never_came(ranks: Sequence[int]) -> SetupError:
    return SetupError(
        f"Worker {', '.join(map(str, ranks))} did not join the others within "
        f"{JOIN_SECONDS:g} s. Check its device with `shardweave doctor`."
    )


class Meeting:
    """A socket from each worker to the first, for what they must tell each other before they can
    share memory. All workers must call the same methods in the same order."""

    def __init__(self, rendezvous: Rendezvous, rank: int, workers: int) -> None:
        self.rank = rank
        self.workers = workers
        self._folder = Path(rendezvous.file).parent
        # The secret itself is never sent, so a program that took over a port could sign nothing.
        greeting = hashlib.sha256(rendezvous.secret).digest()
        # The name differs at each start, or a worker could read the ports of an earlier one.
        ports = Path(f"{rendezvous.file}-{hashlib.sha256(greeting).hexdigest()[:16]}")
        sockets = [_call(ports, greeting, rank)] if rank else _receive(ports, greeting, workers)
        self._connections = [Connection(each.detach()) for each in sockets]

    def everyones(self, value: T) -> list[T]:
        """Each worker's value, by rank."""
        if self.rank:
            self._send(value)
            table: list[T] = self._read(self._connections[0])
            return table
        table = [value, *map(self._read, self._connections)]
        self._send(table)
        return table

    def connect_pairs(self) -> dict[int, socket.socket]:
        """A new socket to each other worker."""
        listeners = {rank: loopback.Listener() for rank in range(self.rank + 1, self.workers)}
        addresses = self.everyones({rank: each.address for rank, each in listeners.items()})
        lower = {rank: loopback.connect(addresses[rank][self.rank]) for rank in range(self.rank)}
        return lower | {rank: listener.accept() for rank, listener in listeners.items()}

    def share(self, size: int) -> list[mmap.mmap]:
        """Memory of that size from each worker, by rank, which all of them have mapped."""
        if memories := self._share_ram(size):
            return memories
        # Slower, since the system writes these to its disk, and a driver may not pin them.
        with segment.in_file(size, self._folder) as name:
            memories = [segment.attach(each, size) for each in self.everyones(name)]
            self.everyones(None)  # no file may go before all have mapped it
        return memories

    def _share_ram(self, size: int) -> list[mmap.mmap]:
        """Gives none where any worker cannot, as on macOS or in a sandbox that hides /proc."""
        memories: dict[int, mmap.mmap] = {}
        name = ""
        with contextlib.suppress(OSError):
            memories[self.rank], name = segment.create(size)
        names = self.everyones(name)
        with contextlib.suppress(OSError):
            for rank in range(self.workers):
                if all(names) and rank != self.rank:
                    memories[rank] = segment.attach(names[rank], size)
        have_all = all(self.everyones(len(memories) == self.workers))
        return [memories[rank] for rank in range(self.workers)] if have_all else []

    def _send(self, value: object) -> None:
        for connection in self._connections:
            connection.send_bytes(descriptions.dumps(value))

    def _read(self, connection: Connection) -> Any:
        try:
            return descriptions.loads(connection.recv_bytes())
        except EOFError:
            raise ConnectionResetError("The workers' socket was closed by peer.") from None


def _receive(ports: Path, greeting: bytes, workers: int) -> list[socket.socket]:
    listeners = {rank: loopback.Listener(greeting) for rank in range(1, workers)}
    ports.write_text("".join(f"{each.address.port} " for each in listeners.values()) + "\n")
    deadline = time.monotonic() + JOIN_SECONDS
    sockets = {}
    for rank, listener in listeners.items():
        with contextlib.suppress(TimeoutError):
            sockets[rank] = listener.accept(max(deadline - time.monotonic(), 0.1))
    if missing := [rank for rank in listeners if rank not in sockets]:
        raise never_came(missing)
    ports.unlink()
    return list(sockets.values())


def _call(ports: Path, greeting: bytes, rank: int) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    while not (ports.exists() and (text := ports.read_text()).endswith("\n")):
        if time.monotonic() > deadline:
            raise never_came([0])
        time.sleep(0.02)
    return loopback.connect(loopback.Address(int(text.split()[rank - 1]), greeting))


def join(meeting: Meeting, device: torch.device, may_pin: bool) -> SharedMemory:
    """Keep the result until its `close`: the driver must not see pinned pages unmapped."""
    rank = meeting.rank
    memories = meeting.share(outbox_bytes(device))
    outboxes = [Outbox(memory, device, may_pin) for memory in memories]
    ways = (meeting.connect_pairs(), meeting.connect_pairs())
    peers = {r: Peer(outboxes[r], ways[r < rank][r], ways[r > rank][r]) for r in ways[0]}
    streams = checked_streams(rank, outboxes, device)
    have_all = all(meeting.everyones(streams is not None))
    return SharedMemory(rank, outboxes[rank], peers, device, streams if have_all else None)

"""The transport with a Unix socket from ComfyUI's process to each worker of the embedded pool.

Through the broker, every tensor would cross two process boundaries, and every step would wait for
Ray twice. So requests and replies take a socket in the pool's private folder, and the broker is
asked to supervise a request only once that takes long or goes wrong.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Callable, Sequence

from ...protocol.messages import Launch, Rendezvous, Site, TimeLimits
from ...protocol.request import Fault, Frames, Reply, read, write
from .. import processes
from .brokered import EmbeddedTransport

_UNSUPERVISED_SECONDS = 0.2


class DirectTransport(EmbeddedTransport):
    def __init__(self) -> None:
        super().__init__()
        self._sockets: _Sockets | None = None
        """They are connected once the workers have said where they run."""

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        attached = super().attach(sites, devices, launch)
        self._sockets = _Sockets(self._socket_paths(len(sites)))
        return attached

    def deliver(
        self, request: Frames, limits: TimeLimits, cancelled: Callable[[], bool]
    ) -> dict[int, Reply]:
        sockets = self._sockets
        if sockets is None:
            return super().deliver(request, limits, cancelled)
        self._earlier_memory_kills = processes.memory_kills()
        number = next(self._numbers)
        sockets.send(number, request, limits.silence)
        replies = sockets.collect(_UNSUPERVISED_SECONDS)
        faults = {reply.fault for reply in replies.values() if reply.fault}
        has_finished = len(replies) == len(self._processes) and not faults
        if has_finished or faults & {Fault.DIED, Fault.SILENT}:
            return replies

        supervised = self._broker.supervise(number, None, limits, cancelled)
        if any(reply.fault for reply in supervised.values()):
            return supervised
        replies = sockets.collect(limits.silence)
        frozen = Reply(fault=Fault.SILENT, details="it finished, but sent no reply")
        return {**replies, **{rank: frozen for rank in supervised if rank not in replies}}

    def _socket_paths(self, workers: int) -> list[str]:
        return [str(self._folder / f"socket-{rank}") for rank in range(workers)]

    def _end_workers(self) -> None:
        super()._end_workers()
        sockets = self._sockets
        self._sockets = None
        if sockets:
            sockets.close()


class _Sockets:
    def __init__(self, paths: Sequence[str]) -> None:
        self._sockets = [socket.socket(socket.AF_UNIX) for _ in paths]
        for connection, path in zip(self._sockets, paths, strict=True):
            connection.connect(path)
        self._pipes = [connection.makefile("rwb") for connection in self._sockets]
        self._replies: dict[int, Reply] = {}

    def send(self, number: int, request: Frames, silence: float) -> None:
        self._replies = {}
        for rank, connection in enumerate(self._sockets):
            connection.settimeout(silence)
            try:
                write(self._pipes[rank], (number, request))
            except OSError as error:
                self._replies[rank] = _broken(error)
                return

    def collect(self, seconds: float) -> dict[int, Reply]:
        """Returns the replies so far, once all have come, one is a fault, or the time is up."""
        deadline = time.monotonic() + seconds
        while not any(reply.fault for reply in self._replies.values()):
            rank = self._next_readable(max(deadline - time.monotonic(), 0))
            if rank is None:
                break
            try:
                self._replies[rank] = read(self._pipes[rank])
            except (OSError, EOFError) as error:
                self._replies[rank] = _broken(error)
        return self._replies

    def close(self) -> None:
        for pipe, connection in zip(self._pipes, self._sockets, strict=True):
            with connection, contextlib.suppress(OSError):  # a request that was never taken
                pipe.close()

    def _next_readable(self, seconds: float) -> int | None:
        """The rank of a worker whose reply has begun to arrive."""
        waiting = {
            connection.fileno(): rank
            for rank, connection in enumerate(self._sockets)
            if rank not in self._replies
        }
        if not waiting:
            return None
        poll = select.poll()  # `select` itself fails in a process with over 1,024 open files
        for descriptor in waiting:
            poll.register(descriptor, select.POLLIN)
        return min((waiting[ready] for ready, _ in poll.poll(1000 * seconds)), default=None)


def _broken(error: Exception) -> Reply:
    if isinstance(error, TimeoutError):
        return Reply(fault=Fault.SILENT, details="it stopped in the middle of a message")
    return Reply(fault=Fault.DIED, details="Its socket to ComfyUI is closed.")

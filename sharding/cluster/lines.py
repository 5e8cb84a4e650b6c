"""Direct lines from ComfyUI's process to the workers of the embedded pool.

Through the broker, every tensor would cross two process boundaries, and every step would wait for
Ray twice. So requests and replies take a Unix socket in the pool's private folder, and the broker
is asked to watch over a call only once that takes long or goes wrong.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Sequence

from . import frames
from .actor import Fault, Reply

AVAILABLE = hasattr(socket, "AF_UNIX")


class Lines:
    def __init__(self, paths: Sequence[str]) -> None:
        self._sockets = [socket.socket(socket.AF_UNIX) for _ in paths]
        for line, path in zip(self._sockets, paths, strict=True):
            line.connect(path)
        self._pipes = [line.makefile("rwb") for line in self._sockets]
        self._replies: dict[int, Reply] = {}

    def send(self, call: int, request: bytes, silence: float) -> None:
        self._replies = {}
        for rank, line in enumerate(self._sockets):
            line.settimeout(silence)
            try:
                frames.write(self._pipes[rank], (call, request))
            except OSError as error:
                self._replies[rank] = _broken(error)
                return

    def collect(self, seconds: float) -> dict[int, Reply]:
        """The replies so far, once all have come, one is a fault, or the time is up."""
        deadline = time.monotonic() + seconds
        while not any(reply.fault for reply in self._replies.values()):
            waiting = [line for rank, line in enumerate(self._sockets) if rank not in self._replies]
            left = max(deadline - time.monotonic(), 0)
            if not (ready := waiting and _readable(waiting, left)):
                break
            rank = self._sockets.index(ready[0])
            try:
                self._replies[rank] = frames.read(self._pipes[rank])
            except (OSError, EOFError) as error:
                self._replies[rank] = _broken(error)
        return self._replies

    def close(self) -> None:
        for pipe, line in zip(self._pipes, self._sockets, strict=True):
            with line, contextlib.suppress(OSError):  # a request that was never taken
                pipe.close()


def _readable(lines: list[socket.socket], seconds: float) -> list[socket.socket]:
    poll = select.poll()  # `select` itself fails in a process with over 1,024 open files
    for line in lines:
        poll.register(line, select.POLLIN)
    ready = dict(poll.poll(1000 * seconds))
    return [line for line in lines if line.fileno() in ready]


def _broken(error: Exception) -> Reply:
    if isinstance(error, TimeoutError):
        return Reply(fault=Fault.SILENT, details="it stopped in the middle of a message")
    return Reply(fault=Fault.DIED, details="Its line to ComfyUI is closed.")

"""The embedded pool's transport, with a socket from ComfyUI's process to each worker.

Through the broker, every tensor would cross two process boundaries, and every step would wait for
Ray twice. So requests and replies take the sockets, and the broker is asked to supervise a request
only once that takes long or goes wrong.
"""

from __future__ import annotations

import contextlib
import selectors
import time
from collections.abc import Sequence

import psutil

from ...protocol import loopback
from ...protocol.messages import Launch, Onlooker, Rendezvous, Site, TimeLimits
from ...protocol.request import Fault, Frames, Reply, read, write
from .. import processes, shared_pipe, temporary
from ..privacy import RAY_FOLDER
from .brokered import BrokeredTransport

_UNSUPERVISED_SECONDS = 0.2


class DirectTransport(BrokeredTransport):
    """Workers on this machine, on a private Ray that the broker starts."""

    def __init__(self) -> None:
        super().__init__(address="")
        self._processes: list[psutil.Process] = []
        self._sockets: _Sockets | None = None
        """They are connected once the workers have said where they run."""
        self._store = self._broker.folder / "store"
        self._ray_folder = self._broker.folder / RAY_FOLDER
        self._earlier_memory_kills = 0

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        self._broker.note_processes()
        self._processes = [psutil.Process(site.pid) for site in sites]
        self._sockets = _Sockets(sites)
        self._store.write_bytes(b"")
        return devices, Rendezvous(file=str(self._store))

    def deliver(self, request: Frames, limits: TimeLimits, onlooker: Onlooker) -> dict[int, Reply]:
        sockets = self._sockets
        if sockets is None:
            return super().deliver(request, limits, onlooker)
        self._earlier_memory_kills = processes.memory_kills()
        number = next(self._numbers)
        sockets.send(number, request, limits.silence)
        replies = sockets.collect(_UNSUPERVISED_SECONDS)
        faults = {reply.fault for reply in replies.values() if reply.fault}
        has_finished = len(replies) == len(self._processes) and not faults
        if has_finished or faults & {Fault.DIED, Fault.SILENT}:
            return replies

        supervised = self._broker.supervise(number, None, limits, onlooker)
        if any(reply.fault for reply in supervised.values()):
            return supervised
        replies = sockets.collect(limits.silence)
        frozen = Reply(fault=Fault.SILENT, details="it finished, but sent no reply")
        return {**replies, **{rank: frozen for rank in supervised if rank not in replies}}

    def stop(self) -> None:
        super().stop()
        self._end_workers()

    def close(self) -> None:
        super().close()
        self._end_workers()

    def workers_are_alive(self) -> bool:
        return not self.is_broken() and self._store.exists() and not self.dead_ranks()

    def dead_ranks(self) -> list[int]:
        return [
            rank for rank, worker in enumerate(self._processes) if not processes.running(worker)
        ]

    def explain_death(self, pid: int) -> str:
        cause = processes.cause_of_death(pid, self._ray_folder, self._earlier_memory_kills)
        return f"died: {cause}"

    def full_disk(self) -> str:
        return temporary.full_disk(self._broker.folder.parent)

    def _end_workers(self) -> None:
        ending = self._processes
        sockets = self._sockets
        self._processes = []
        self._sockets = None
        processes.end(ending)
        if sockets:
            sockets.close()
        for process in ending:  # or a server that runs for months would gather them
            with contextlib.suppress(OSError):
                for log in processes.logs_of(process.pid, self._ray_folder):
                    log.unlink()


class _Sockets:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._sockets = [loopback.connect(site.address) for site in sites if site.address]
        pairs = zip(self._sockets, sites, strict=True)
        self._pipes = [shared_pipe.accept(connection, site.ring) for connection, site in pairs]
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
        if len(self._replies) == len(self._sockets):
            return None
        with selectors.DefaultSelector() as selector:
            for rank, connection in enumerate(self._sockets):
                if rank not in self._replies:
                    selector.register(connection, selectors.EVENT_READ, rank)
            return min((key.data for key, _ in selector.select(seconds)), default=None)


def _broken(error: Exception) -> Reply:
    if isinstance(error, TimeoutError):
        return Reply(fault=Fault.SILENT, details="it stopped in the middle of a message")
    return Reply(fault=Fault.DIED, details="Its socket to ComfyUI is closed.")

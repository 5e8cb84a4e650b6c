"""The transport for workers on this machine. Ray starts and ends them, and takes no other part.

ComfyUI's process has two sockets to each worker. One carries requests and replies. The other
carries pings and cancels, which must get through while a request is being read or computed.
"""

from __future__ import annotations

import contextlib
import itertools
import selectors
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ...layout.seats import regrouped
from ...protocol import loopback
from ...protocol.api import BrokerApi, ControlApi, Heartbeat
from ...protocol.messages import Callbacks, Endpoint, Launch, Rendezvous, Site, TimeLimits
from ...protocol.request import Fault, Frames, Reply, Request, read, write_frames
from .. import processes, shared_pipe, temporary
from ..client import BrokerClient
from ..privacy import RAY_FOLDER
from ..supervisor import Channel, Supervisor
from .base import Transport


class DirectTransport(Transport):
    def __init__(self) -> None:
        self._broker = BrokerClient(address="")
        self._processes: list[psutil.Process] = []
        self._sockets: Sockets | None = None
        self._stores = (self._broker.folder / f"store-{n}" for n in itertools.count())
        """A worker that is kept may still hold an earlier one, and writes to it as it lets go."""
        self._store = next(self._stores)
        self._ray_folder = self._broker.folder / RAY_FOLDER
        self._earlier_memory_kills = 0

    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        self._earlier_memory_kills = processes.memory_kills()
        self._broker.start_workers(devices, variables)
        self._sockets = Sockets(self._broker.require_running)
        self._connect([None] * len(devices))

    def can_regroup(self) -> bool:
        """A frozen Ray takes the request for a further worker, and never starts it."""
        return bool(self._broker.ask_or_close(Request(BrokerApi.daemons_answer)))

    def regroup(self, former: Sequence[int | None]) -> None:
        self._end([each for rank, each in enumerate(self._processes) if rank not in former])
        self._broker.regroup(former)
        self._connect(former)

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        self._store = next(self._stores)
        self._store.write_bytes(b"")
        return devices, Rendezvous(file=str(self._store))

    def deliver(
        self, request: Frames, ranks: Sequence[int], limits: TimeLimits, callbacks: Callbacks
    ) -> dict[int, Reply]:
        sockets = self._sockets
        return sockets.deliver(request, ranks, limits, callbacks) if sockets else {}

    def stop(self) -> None:
        self._broker.stop_workers()
        self._end_workers()

    def close(self) -> None:
        self._broker.close()
        self._end_workers()

    def disown(self) -> None:
        self._broker.disown()

    def is_broken(self) -> bool:
        return self._broker.is_broken()

    def workers_are_alive(self) -> bool:
        self._earlier_memory_kills = processes.memory_kills()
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

    def _connect(self, former: Sequence[int | None]) -> None:
        sockets = self._sockets
        endpoints = self._broker.endpoints()
        new = (psutil.Process(endpoint.pid) for endpoint in endpoints)
        self._processes = regrouped(self._processes, former, new)
        if sockets:
            sockets.regroup(former, endpoints)

    def _end_workers(self) -> None:
        ending = self._processes
        sockets = self._sockets
        self._processes = []
        self._sockets = None
        self._end(ending)
        if sockets:
            sockets.close()

    def _end(self, ending: list[psutil.Process]) -> None:
        processes.end(ending)
        for process in ending:  # or a server that runs for months would gather them
            with contextlib.suppress(OSError):
                for log in processes.logs_of(process.pid, self._ray_folder):
                    log.unlink()


class _Line:
    """The two sockets to one worker."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.socket = loopback.connect(endpoint.requests)
        self.pipe = shared_pipe.accept(self.socket, endpoint.ring)
        self.control = Connection(loopback.connect(endpoint.control).detach())

    def close(self) -> None:
        with self.socket, self.control, contextlib.suppress(OSError):  # a request was never taken
            self.pipe.close()


class Sockets:
    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called during a long request, and may raise to end the wait."""
        self.check = check
        self.lines: list[_Line] = []
        self._numbers = itertools.count()
        self._selectors: dict[tuple[int, ...], selectors.BaseSelector] = {}
        """By the ranks that they watch."""

    def regroup(self, former: Sequence[int | None], new: Sequence[Endpoint]) -> None:
        """See `Transport.regroup`."""
        self._close_all_but(former)
        self._selectors = {}
        self.lines = regrouped(self.lines, former, map(_Line, new))

    def deliver(
        self, request: Frames, ranks: Sequence[int], limits: TimeLimits, callbacks: Callbacks
    ) -> dict[int, Reply]:
        number = next(self._numbers)
        numbered = Frames([b"%d" % number, *request])
        try:
            for rank in ranks:
                self.lines[rank].socket.settimeout(limits.silence)
                write_frames(self.lines[rank].pipe, numbered)
            selector = self._selector(tuple(ranks))
        except (OSError, ValueError) as error:
            return {rank: _broken(error)}
        return Supervisor(_Channel(self, ranks, number, selector), limits, callbacks).replies()

    def close(self) -> None:
        self._close_all_but(())

    def _close_all_but(self, kept: Sequence[int | None]) -> None:
        for selector in list(self._selectors.values()):
            selector.close()
        for rank, line in enumerate(self.lines):
            if rank not in kept:
                line.close()

    def _selector(self, ranks: tuple[int, ...]) -> selectors.BaseSelector:
        if ranks not in self._selectors:
            selector = self._selectors[ranks] = selectors.DefaultSelector()
            for rank in ranks:
                selector.register(self.lines[rank].socket, selectors.EVENT_READ, (rank, False))
                selector.register(self.lines[rank].control, selectors.EVENT_READ, (rank, True))
        return self._selectors[ranks]


class _Channel(Channel):
    def __init__(
        self, sockets: Sockets, ranks: Sequence[int], number: int, selector: selectors.BaseSelector
    ) -> None:
        self.ranks = ranks
        self.number = number
        self._sockets = sockets
        self._selector = selector

    def control(self, rank: int, request: Request[ControlApi, Any]) -> None:
        with contextlib.suppress(OSError):  # `receive` finds that the worker has died
            self._sockets.lines[rank].control.send((self.number, request))

    def receive(self, seconds: float) -> list[tuple[int, Any]]:
        try:
            ready = self._selector.select(seconds)
        except (OSError, ValueError) as error:  # another thread has closed the transport
            return [(rank, _broken(error)) for rank in self.ranks]
        messages = []
        for key, _ in ready:
            rank, is_control = key.data
            try:
                if is_control:
                    number, answer = self._sockets.lines[rank].control.recv()
                    if number == self.number:  # an earlier request may have ended before it came
                        messages.append((rank, answer))
                else:
                    messages.append((rank, read(self._sockets.lines[rank].pipe)))
            except (OSError, EOFError, ValueError) as error:
                messages.append((rank, _broken(error)))
        return messages

    def still_waiting(self, latest: Heartbeat) -> None:
        self._sockets.check()


def _broken(error: Exception) -> Reply:
    if isinstance(error, TimeoutError):
        return Reply(fault=Fault.SILENT, details="it stopped in the middle of a message")
    return Reply(fault=Fault.DIED, details="Its socket to ComfyUI is closed.")

"""Transports on which every request goes through the broker and Ray: a cluster, and Windows."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Mapping, Sequence

import psutil

from ...errors import WorkerError
from ...protocol.api import BrokerApi
from ...protocol.messages import Launch, Rendezvous, Site, TimeLimits
from ...protocol.request import Frames, Reply, Request, Result
from .. import processes
from ..client import BrokerClient
from ..privacy import RAY_FOLDER
from ..sites import check_alike
from ..variables import for_workers
from .base import Transport

_ANSWER_SECONDS = 10


class _BrokeredTransport(Transport):
    def __init__(self, address: str) -> None:
        self._broker = BrokerClient(address)
        self._numbers = itertools.count()

    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        on_cluster = bool(self._broker.address)
        inherited = for_workers(os.environ, on_cpu=devices[0] == "cpu", on_cluster=on_cluster)
        environment = {**inherited, **variables}
        paths = self._socket_paths(len(devices))
        self._broker.ask(Request(BrokerApi.start, devices, environment, paths))
        self._broker.note_processes()

    def deliver(
        self, request: Frames, limits: TimeLimits, cancelled: Callable[[], bool]
    ) -> dict[int, Reply]:
        return self._broker.supervise(next(self._numbers), request, limits, cancelled)

    def stop(self) -> None:
        if not self.is_broken():
            self._ask_or_close(Request(BrokerApi.stop))

    def close(self) -> None:
        self._broker.close()

    def disown(self) -> None:
        self._broker.disown()

    def is_broken(self) -> bool:
        return bool(self._broker.ended_process()) or self._broker.has_lost_files()

    def _ask_or_close(self, request: Request[BrokerApi, Result]) -> Result | None:
        """A Ray that is frozen is ended, and the pool starts another."""
        try:
            return self._broker.ask(request, _ANSWER_SECONDS)
        except WorkerError:
            self.close()
            return None

    def _socket_paths(self, workers: int) -> list[str]:
        """Where the workers are to listen, besides taking requests from Ray."""
        return []


class ClusterTransport(_BrokeredTransport):
    """Workers on an existing Ray cluster."""

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        check_alike(sites, launch.comfyui)
        kind = devices[0].partition(":")[0]
        reserved = tuple(kind if kind == "cpu" else f"{kind}:{site.gpu}" for site in sites)
        return reserved, Rendezvous(host=sites[0].host, port=sites[0].port)

    def workers_are_alive(self) -> bool:
        return not self.is_broken() and bool(self._ask_or_close(Request(BrokerApi.actors_answer)))

    def gpu_count(self) -> int:
        return self._broker.ask(Request(BrokerApi.gpu_count))


class EmbeddedTransport(_BrokeredTransport):
    """Workers on this machine, on a private Ray that the broker starts."""

    def __init__(self) -> None:
        super().__init__(address="")
        self._processes: list[psutil.Process] = []
        self._earlier_memory_kills = 0
        self._folder = self._broker.folder / "workers"
        """The present workers' sockets and store."""
        self._store = self._folder / "store"

    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        self._folder.mkdir(exist_ok=True)
        self._store.touch()
        super().spawn(devices, variables)

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        self._broker.note_processes()
        self._processes = [psutil.Process(site.pid) for site in sites]
        return devices, Rendezvous(file=str(self._store))

    def deliver(
        self, request: Frames, limits: TimeLimits, cancelled: Callable[[], bool]
    ) -> dict[int, Reply]:
        self._earlier_memory_kills = processes.memory_kills()
        return super().deliver(request, limits, cancelled)

    def stop(self) -> None:
        super().stop()
        self._end_workers()

    def close(self) -> None:
        super().close()
        self._end_workers()

    def workers_are_alive(self) -> bool:
        is_intact = not self.is_broken() and self._store.exists()
        return is_intact and all(map(processes.running, self._processes))

    def dead_pids(self) -> list[int]:
        return [process.pid for process in self._processes if not processes.running(process)]

    def explain_death(self, pid: int) -> str:
        ray_folder = self._broker.folder / RAY_FOLDER
        return f"died: {processes.cause_of_death(pid, ray_folder, self._earlier_memory_kills)}"

    def _end_workers(self) -> None:
        """Their files go too, or a server that runs for months would gather them."""
        ending = self._processes
        self._processes = []
        processes.end(ending)
        shutil.rmtree(self._folder, ignore_errors=True)
        for process in ending:
            for log in processes.logs_of(process.pid, self._broker.folder / RAY_FOLDER):
                with contextlib.suppress(OSError):
                    log.unlink()

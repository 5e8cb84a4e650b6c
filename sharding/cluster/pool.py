"""The pool as ComfyUI's process sees it: one set of workers, started on first use and reused."""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import os
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import psutil

from ..costs import Machine
from ..errors import ShardweaveError, WorkerError, WorkerMemoryError, WorkerStuckError
from ..protocol import Launch, Meeting
from . import lines, processes, sites, variables
from .actor import Fault, Reply
from .link import BrokerLink
from .privacy import RAY_FOLDER
from .status import CallStatus, RunStatus, WorkerStatus

log = logging.getLogger("shardweave")

_SPAWN_SECONDS, _BOOT_SECONDS, _SHAKE_SECONDS = 120, 600, 60
_UNWATCHED_SECONDS = 0.2
_STOPPED = "Shardweave's workers have stopped. The next job starts new ones."
_NCCL_FALLBACKS = (variables.NO_PEER_ACCESS, variables.NO_SHARED_MEMORY)
"""Each turns off one of NCCL's transports, the fastest first. Sockets are what is left."""


class WorkerLinkError(WorkerError):
    """The devices refuse to copy to each other, or what arrives is not what was sent."""


_ERRORS = {
    Fault.OUT_OF_MEMORY: WorkerMemoryError,
    Fault.BAD_LINK: WorkerLinkError,
    Fault.STUCK: WorkerStuckError,
}


class Pool:
    def __init__(self) -> None:
        self.workers: list[WorkerStatus] = []
        self.last_call: CallStatus | None = None
        self.last_run: RunStatus | None = None
        self.models: dict[int, dict[str, Any]] = {}
        """What the status route says of each model that the workers hold."""
        self.generation = 0
        """Grows whenever the workers stop, and with them all that they held."""
        self.machine = Machine((), {}, 0)
        """As measured when the workers started."""
        self.silence = 30.0
        """Seconds without an answer to a ping, after which a worker counts as frozen."""
        self.lock = threading.RLock()
        self._link: BrokerLink | None = None
        self._lines: lines.Lines | None = None
        self._calls = itertools.count()
        self._devices: tuple[str, ...] = ()
        self._processes: list[psutil.Process] = []
        self._starting: Future[None] | None = None
        self._fallbacks: dict[tuple[str, ...], dict[str, str]] = {}
        """For each set of devices, the NCCL settings with which its workers last connected."""

    def status(self) -> dict[str, Any]:
        """Safe from any thread at any time: it takes no lock and asks no worker."""
        call, run = self.last_call, self.last_run
        return {
            "workers": [*map(asdict, self.workers)],
            "last_call": call and asdict(call),
            "last_run": run and asdict(run),
            "models": list(self.models.copy().values()),
        }

    @property
    def devices(self) -> tuple[str, ...]:
        """Those that the running workers were asked for."""
        return self._devices

    def ensure(
        self, devices: tuple[str, ...], launch: Launch, interrupt: Callable[[], object] = bool
    ) -> None:
        """Makes sure that there is one live worker for each of these devices, and no other.

        `interrupt` may raise. The workers then go on starting, for the next job.
        """
        self._await_start(interrupt)
        healthy = (
            self._link and not self._link.broken and all(map(processes.running, self._processes))
        )
        if healthy and devices == self._devices:
            return
        self._starting = starting = Future[None]()

        def start() -> None:
            try:
                with self.lock:
                    starting.set_result(self._start(devices, launch))  # type: ignore[func-returns-value]
            except BaseException as error:
                starting.set_exception(error)

        threading.Thread(target=start, daemon=True).start()
        self._await_start(interrupt)
        starting.result()

    def cluster_gpus(self) -> int:
        with self.lock:
            self._connect()
            return int(self._ask("gpus"))

    def call(
        self,
        method: str,
        *arguments: object,
        cancelled: Callable[[], bool] = bool,
        silence: float | None = None,
        limit: float = math.inf,
    ) -> list[Any]:
        """Runs a method of `rank.worker.Worker` on every worker. Returns the values by rank, which
        mean nothing once `cancelled`."""
        with self.lock:
            request = pickle.dumps((method, arguments), protocol=pickle.HIGHEST_PROTOCOL)
            kills = processes.memory_kills()
            replies = self._replies(request, silence or self.silence, limit, cancelled)
            if not replies:
                raise WorkerError(_STOPPED)
            for rank, reply in replies.items():
                if reply.fault:
                    error = _ERRORS.get(reply.fault, WorkerError)(self._explain(rank, reply, kills))
                    self.stop()  # its groups are out of step now, and could give wrong numbers
                    raise error
        for warning in dict.fromkeys(w for reply in replies.values() for w in reply.warnings):
            log.warning("Shardweave worker: %s", warning)
        return [pickle.loads(replies[rank].value) for rank in sorted(replies)]

    def stop(self) -> None:
        """Ends the workers, and returns once their memory is free. Ray stays for the next ones."""
        with self.lock:
            if self._link and not self._link.broken:
                self._ask("stop")
            self._forget_workers()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
        self._forget_workers()

    def _replies(
        self, request: bytes, silence: float, limit: float, cancelled: Callable[[], bool]
    ) -> dict[int, Reply]:
        call, direct = next(self._calls), self._lines

        def watch(sending: bytes | None) -> dict[int, Reply]:
            return dict(self._ask("call", call, sending, silence, limit, cancelled=cancelled))

        if direct is None:
            return watch(request)
        with self._closing_on_error():
            direct.send(call, request, silence)
            replies = direct.collect(_UNWATCHED_SECONDS)
            faults = {reply.fault for reply in replies.values() if reply.fault}
            finished = len(replies) == len(self.workers) and not faults
            if finished or faults & {Fault.DIED, Fault.SILENT}:
                return replies
            watched = watch(None)
            if any(reply.fault for reply in watched.values()):
                return watched
            frozen = Reply(fault=Fault.SILENT, details="it finished, but sent no reply")
            replies = direct.collect(silence)
            return {**replies, **{rank: frozen for rank in watched if rank not in replies}}

    def _await_start(self, interrupt: Callable[[], object]) -> None:
        while self._starting and wait([self._starting], timeout=0.05).not_done:
            interrupt()
        self._starting = None

    def _connect(self) -> BrokerLink:
        if self._link and self._link.broken:
            self.close()
        self._link = self._link or BrokerLink()
        return self._link

    def _start(self, devices: tuple[str, ...], launch: Launch) -> None:
        began = time.perf_counter()
        fallbacks = self._fallbacks.get(devices, {})
        while True:
            self._launch(devices, launch, fallbacks)
            try:
                self._shake()
                break
            except (WorkerStuckError, WorkerLinkError) as error:
                fallbacks = _next_fallback(devices, fallbacks, error)
        self._fallbacks[devices] = fallbacks
        self._devices, took = devices, time.perf_counter() - began
        log.info("Shardweave started workers on %s in %.1f s.", ", ".join(devices), took)

    def _launch(self, devices: tuple[str, ...], launch: Launch, more: dict[str, str]) -> None:
        self.stop()
        link = self._connect()
        environment = variables.for_workers(
            os.environ, on_cpu=devices[0] == "cpu", on_cluster=bool(link.address)
        )
        self._ask("start", devices, {**environment, **more})
        link.note_processes()
        found = self.call("describe", launch.comfyui, silence=_SPAWN_SECONDS)
        link.note_processes()
        meeting = Meeting(file=str(link.folder / f"store-{uuid.uuid4().hex}"))
        if link.address:
            kind, meeting = devices[0].partition(":")[0], Meeting("", found[0].host, found[0].port)
            devices = tuple(kind if kind == "cpu" else f"{kind}:{site.gpu}" for site in found)
            try:
                sites.check_alike(found, launch.comfyui)
            except ShardweaveError:
                self.stop()
                raise
        else:
            self._processes = [psutil.Process(site.pid) for site in found]
        self.workers = [WorkerStatus(r, s.pid, devices[r], s.host) for r, s in enumerate(found)]
        if lines.AVAILABLE and not link.address:
            paths = [str(link.folder / f"{self.generation}-{site.pid}") for site in found]
            self.call("listen", paths)
            self._lines = lines.Lines(paths)
        self.call("boot", devices, meeting, launch, limit=_BOOT_SECONDS)

    def _shake(self) -> None:
        """With broken peer access, a first collective hangs while the pings are still answered."""
        surveys = self.call("survey", limit=_SHAKE_SECONDS)
        for worker, found in zip(self.workers, surveys, strict=True):
            worker.name, worker.total_bytes = found.name, found.total_bytes
            worker.free_bytes = found.free_bytes
        self.machine = sites.machine_of(surveys, [worker.host for worker in self.workers])

    def _explain(self, rank: int, reply: Reply, earlier_memory_kills: int) -> str:
        who, what = f"Worker {rank}", f"failed: {reply.details.strip().splitlines()[-1]}"
        if worker := next(iter(self.workers[rank:]), None):
            who += f" ({worker.device}{worker.host and ' on '}{worker.host}, pid {worker.pid})"
        if reply.fault is Fault.DIED:
            what = "died, or its machine is cut off"
            if worker and self._link and not worker.host:
                cause = processes.cause_of_death(
                    worker.pid, self._link.folder / RAY_FOLDER, earlier_memory_kills
                )
                what = f"died: {cause}"
        if reply.fault is Fault.SILENT:
            what = f"is frozen or cut off: {reply.details}"
        return f"{who} {what}\nThe next job starts new workers.\n\n{reply.details}"

    def _ask(self, command: str, *arguments: object, cancelled: Callable[[], bool] = bool) -> Any:
        if self._link is None:
            raise WorkerError(_STOPPED)
        with self._closing_on_error():
            return self._link.ask(command, *arguments, cancelled=cancelled)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # a reply may still come, and would be taken for the next request's
            raise

    def _forget_workers(self) -> None:
        ending, self._processes, self.workers, self._devices = self._processes, [], [], ()
        self.generation, self.models = self.generation + 1, {}
        processes.end(ending)
        direct, self._lines = self._lines, None
        if direct:
            direct.close()


def _next_fallback(
    devices: tuple[str, ...], tried: dict[str, str], error: WorkerError
) -> dict[str, str]:
    """The settings for another start, once the first exchange has failed. Raises if none helps."""
    turned_on = {name for name, value in {**os.environ, **tried}.items() if value not in ("", "0")}
    untried = [name for name in _NCCL_FALLBACKS if name not in turned_on]
    staged = sys.platform == "win32" or variables.STAGE_THROUGH_CPU in turned_on
    if len(devices) == 1 or devices[0] == "cpu" or staged:
        raise error
    on_intel = devices[0].startswith("xpu")
    if on_intel or not untried:
        route = "oneCCL" if on_intel else f"NCCL, even with {_spelled(_NCCL_FALLBACKS)}"
        raise type(error)(
            f"The GPUs cannot exchange data through {route}. Set {variables.STAGE_THROUGH_CPU}=1, "
            f"or turn off ACS and the IOMMU in the firmware.\n\n{error}"
        ) from None
    settings = {**tried, untried[0]: "1"}
    log.warning(
        "Shardweave: the GPUs %s when they copy to each other, so the workers start again with %s. "
        "Set that yourself to save the wait.",
        "hang" if isinstance(error, WorkerStuckError) else "fail or corrupt data",
        _spelled(settings),
    )
    return settings


def _spelled(names: Iterable[str]) -> str:
    return " ".join(f"{name}=1" for name in names)


POOL = Pool()
atexit.register(POOL.close)

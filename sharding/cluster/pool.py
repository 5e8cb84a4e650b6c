"""The pool as ComfyUI's process sees it: one set of workers, started on first use and reused."""

from __future__ import annotations

import atexit
import logging
import os
import pickle
import threading
import time
import uuid
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from ..errors import WorkerError, WorkerMemoryError
from ..protocol import Launch
from .actor import Reply
from .link import BrokerLink
from .privacy import HOME_VARIABLES

log = logging.getLogger("shardweave")

_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


@dataclass
class WorkerStatus:
    rank: int
    pid: int
    device: str
    weight_bytes: int = 0
    offloaded_bytes: int = 0
    free_bytes: int = 0


@dataclass(frozen=True)
class CallStatus:
    ulysses: int
    ring: int
    replicas: int
    attention_bytes: int
    gathered_bytes: int


class Pool:
    def __init__(self) -> None:
        self.workers: list[WorkerStatus] = []
        self.last_call: CallStatus | None = None
        self.generation = 0
        """Grows whenever the workers stop, and with them all that they held."""
        self.lock = threading.RLock()
        self._link: BrokerLink | None = None
        self._processes: list[psutil.Process] = []

    def status(self) -> dict[str, Any]:
        """Safe from any thread at any time: it takes no lock and asks no worker."""
        last = self.last_call
        return {"workers": [*map(asdict, self.workers)], "last_call": last and asdict(last)}

    def ensure(self, devices: tuple[str, ...], launch: Launch) -> None:
        """Makes sure that there is one live worker on each of these devices, and no other."""
        with self.lock:
            if self._link and not self._link.alive:
                self.close()
            same = devices == tuple(worker.device for worker in self.workers)
            if same and all(map(_running, self._processes)):
                return
            self.stop()
            began = time.perf_counter()
            self._link = self._link or BrokerLink()
            restored = {name: os.environ.get(name) for name in (*HOME_VARIABLES, "OMP_NUM_THREADS")}
            if devices[0] == "cpu":
                # Page faults on fresh activations take a fifth of a CPU worker's time without it.
                restored[_HUGE_PAGES] = os.environ.get(_HUGE_PAGES, "1")
            self._ask("start", len(devices), restored)
            store = str(self._link.folder / f"store-{uuid.uuid4().hex}")
            pids = self._call(devices, "boot", (devices, store, launch))
            self._processes = [psutil.Process(pid) for pid in pids]
            self.workers = [WorkerStatus(r, pid, devices[r]) for r, pid in enumerate(pids)]
            took = time.perf_counter() - began
            log.info("Shardweave started workers on %s in %.1f s.", ", ".join(devices), took)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Runs a method of `rank.worker.Worker` on every worker. Returns the values by rank."""
        with self.lock:
            return self._call(tuple(worker.device for worker in self.workers), method, arguments)

    def stop(self) -> None:
        """Ends the workers, and returns once their memory is free. Ray stays for the next ones."""
        with self.lock:
            if self._link and self._link.alive:
                self._ask("stop")
            self._forget_workers()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
        self._forget_workers()

    def _call(self, devices: tuple[str, ...], method: str, arguments: object) -> list[Any]:
        request = pickle.dumps((method, arguments), protocol=pickle.HIGHEST_PROTOCOL)
        replies: dict[int, Reply] = self._ask("call", request)
        for rank, reply in replies.items():
            if reply.failure:
                # Its groups are now out of step, and using them again can give wrong numbers.
                self.stop()
                cause = reply.failure.strip().splitlines()[-1]
                raise (WorkerMemoryError if reply.out_of_memory else WorkerError)(
                    f"Worker {rank} ({devices[rank]}) failed: {cause}\n"
                    f"The next job starts new workers.\n\n{reply.failure}"
                )
        for warning in dict.fromkeys(w for reply in replies.values() for w in reply.warnings):
            log.warning("Shardweave worker: %s", warning)
        return [pickle.loads(replies[rank].value) for rank in range(len(devices))]

    def _ask(self, command: str, *arguments: object) -> Any:
        assert self._link
        try:
            return self._link.ask(command, *arguments)
        except BaseException:
            self.close()  # a reply may still come, and would be taken for the next request's
            raise

    def _forget_workers(self) -> None:
        processes, self._processes, self.workers = self._processes, [], []
        self.generation += 1
        deadline = time.monotonic() + 30
        for process in processes:
            try:
                process.kill()  # psutil checks that the pid is still the process that we recorded
            except psutil.NoSuchProcess:
                continue
        while any(map(_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


POOL = Pool()
atexit.register(POOL.close)

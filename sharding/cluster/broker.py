"""The broker: a child of ComfyUI's process, and the only Ray driver.

Ray ends its driver when one of its daemons dies, and replaces signal handlers, so ComfyUI cannot
be the driver. The broker is tied to it by a pipe, and ends all that it started at end of file.
That covers every way in which ComfyUI can go, a kill and a restart by `execv` included.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

import ray

from ..errors import ShardweaveError
from ..layout.seats import regrouped
from ..monkeypatch.ray_daemons import adapt_ray
from ..protocol.api import CANCEL, GREETING, BrokerApi, Deaths
from ..protocol.messages import Callbacks, Endpoint, TimeLimits
from ..protocol.request import Frames, Reply, Request, read, write
from ..settings import cluster_address
from . import failures, housekeeping, joined, privacy, processes
from .actor import LocalActor
from .supervisor import Supervisor

_OBJECT_STORE_BYTES = 80 << 20
"""Nearly the least that Ray allows. On one machine no request passes through it."""
_WATCH_SECONDS = 1.0
_SWEEP = """
import os, shutil, sys, time
for _ in range(100):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""

_Numbered = tuple[int, Request[BrokerApi, Any]]


class Broker(BrokerApi):
    def __init__(self, folder: str, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._folder = folder
        self._claim = housekeeping.claim(Path(folder))
        self._replies = replies
        self._writing = threading.Lock()
        self._requests: queue.SimpleQueue[_Numbered] = queue.SimpleQueue()
        self._cancelled: set[int] = set()
        self._leaving = threading.Lock()
        self._actors: list[Any] = []
        self._new: list[Any] = []
        """The actors that the latest `start` or `regroup` has made."""
        self._make: Callable[..., Any]
        self._reservation: Any = None
        self._watch: joined.DeathWatch | None = None
        """On a cluster, whose processes ComfyUI cannot see."""
        threading.Thread(target=self._listen, args=[requests], daemon=True).start()
        trim = functools.partial(housekeeping.keep_trimming_logs, Path(folder))
        threading.Thread(target=trim, daemon=True).start()

    def serve(self) -> NoReturn:
        with self._leaving_on_error():
            housekeeping.sweep(Path(self._folder).parent)
            self._connect()
            while True:
                number, request = self._next_request()
                if number:
                    threading.Thread(target=self._answer, args=[number, request]).start()
                else:
                    self._answer(number, request)

    def gpu_count(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def start(self, devices: tuple[str, ...], environment: Mapping[str, str | None]) -> None:
        kind: Any = LocalActor
        options: list[dict[str, Any]] = [{} for _ in devices]
        threads = {}
        if cluster_address():
            kind = joined.ClusterActor
            self._reservation, options = joined.reserve(devices)
            threads = {"concurrency_groups": {joined.CONTROL: 1}}
        remote = ray.remote(num_cpus=0, **threads)(kind)  # type: ignore[call-overload]
        self._make = lambda rank, **more: remote.options(**more).remote(rank, environment)
        self._actors = self._new = [self._make(rank, **own) for rank, own in enumerate(options)]
        if cluster_address():
            self._watch = joined.DeathWatch(self._actors)

    def regroup(self, former: Sequence[int | None]) -> None:
        for rank, actor in enumerate(self._actors):
            if rank not in former:
                ray.kill(actor)
        self._new = [self._make(rank) for rank, old in enumerate(former) if old is None]
        self._actors = regrouped(self._actors, former, iter(self._new))

    def endpoints(self) -> list[Endpoint]:
        endpoints = [actor.listen.remote() for actor in self._new]
        for actor in self._new:
            actor.rest.remote()
        return ray.get(endpoints)

    def actors_answer(self) -> bool:
        return joined.all_answer(self._actors)

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
        self._actors = self._new = []
        self._reservation = None
        self._watch = None
        self._tell(0, Deaths(()))
        self.daemons_answer()

    def daemons_answer(self) -> bool:
        ray.nodes()  # type: ignore[no-untyped-call]  # by way of the GCS
        ray.put(None)  # by way of the raylet
        return True

    def deliver(
        self, number: int, request: Frames, ranks: Sequence[int], limits: TimeLimits
    ) -> dict[int, Reply]:
        everyone = self._actors  # another thread may stop them at any time
        if not everyone:
            return {}
        actors = {rank: everyone[rank] for rank in ranks}
        channel = joined.RayChannel(actors, number, request, functools.partial(self._tell, number))
        return Supervisor(channel, limits, Callbacks(lambda: number in self._cancelled)).replies()

    def _answer(self, number: int, request: Request[BrokerApi, Any]) -> None:
        with self._leaving_on_error():
            try:
                self._tell(number, request.run(self))
            except ShardweaveError as error:
                self._tell(number, error)
        self._cancelled.discard(number)

    def _tell(self, number: int, message: object) -> None:
        with self._writing:
            write(self._replies, (number, message))

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            traceback.print_exc()
            with contextlib.suppress(OSError):  # the disk may be full
                os.write(2, failures.logs(Path(self._folder)).encode())  # before they are removed
            self._leave()

    def _next_request(self) -> _Numbered:
        while self._watch:
            try:
                return self._requests.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                self._tell(0, Deaths(self._watch.dead_ranks()))
        return self._requests.get()

    def _connect(self) -> None:
        if address := cluster_address():
            joined.join(address, self._folder)
            return
        privacy.check()
        adapt_ray(processes.python_flags())
        ray.init(
            address="local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=os.path.join(self._folder, privacy.RAY_FOLDER),
        )

    def _listen(self, requests: IO[bytes]) -> None:
        try:
            while True:
                number, message = read(requests)
                if message == CANCEL:
                    self._cancelled.add(number)
                else:
                    self._requests.put((number, message))
        except (EOFError, OSError):
            self._leave()

    def _leave(self) -> NoReturn:
        """Exits without Ray's own shutdown, which hangs once a daemon is gone. An existing cluster
        frees the actors and their devices when their driver exits."""
        self._leaving.acquire()  # any thread may come here, and the first one exits
        while frozen := processes.freeze_descendants():
            processes.end(frozen)
        os.chdir(os.path.dirname(self._folder))
        shutil.rmtree(self._folder, ignore_errors=True)
        if os.path.exists(self._folder):  # Windows keeps the logs that Ray has open in this process
            subprocess.Popen([sys.executable, "-I", "-c", _SWEEP, self._folder])
        os._exit(0)


def main(folder: str) -> None:
    # The pipes move to private descriptors, which Ray's processes neither inherit nor print to.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    Broker(folder, requests, replies).serve()

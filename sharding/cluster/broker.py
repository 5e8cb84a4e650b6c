"""The broker: a child of ComfyUI's process, and the only Ray driver.

Ray ends its driver when one of its daemons dies, and replaces signal handlers, so ComfyUI cannot
be the driver. The broker is tied to it by a pipe, and ends all that it started at end of file.
That covers every way in which ComfyUI can go, a kill and a restart by `execv` included.
"""

from __future__ import annotations

import os
import queue
import shutil
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any, NoReturn

import ray

from ..errors import ShardweaveError
from . import frames, joined, privacy, processes
from .actor import Actor, Reply
from .sites import cluster_address
from .supervisor import CONTROL, Supervisor

_OBJECT_STORE_BYTES = 1 << 30
_SWEEP = """
import os, shutil, sys, time
for _ in range(100):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


class Broker:
    def __init__(self, folder: str, requests: IO[bytes]) -> None:
        self._folder = folder
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._cancel = threading.Event()
        self._leaving = threading.Lock()
        self._actors: list[Any] = []
        self._reservation: Any = None
        threading.Thread(target=self._listen, args=[requests], daemon=True).start()

    def serve(self, replies: IO[bytes]) -> NoReturn:
        try:
            self._connect()
            while True:
                command, *arguments = self._inbox.get()
                try:
                    frames.write(replies, getattr(self, command)(*arguments))
                except ShardweaveError as error:
                    frames.write(replies, error)
        except BaseException:
            traceback.print_exc()
        self._leave()

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def start(self, devices: tuple[str, ...], environment: dict[str, str | None]) -> None:
        kind: Any = Actor
        options: list[dict[str, Any]] = [{} for _ in devices]
        if cluster_address():
            kind, (self._reservation, options) = joined.ClusterActor, joined.reserve(devices)
        remote = ray.remote(num_cpus=0, concurrency_groups={CONTROL: 1})(kind)  # type: ignore[call-overload]
        self._actors = [remote.options(**o).remote(r, environment) for r, o in enumerate(options)]

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._reservation:
            ray.util.remove_placement_group(self._reservation)
        self._actors, self._reservation = [], None

    def call(
        self, call: int, request: bytes | None, silence: float, limit: float
    ) -> dict[int, Reply]:
        supervisor = Supervisor(self._actors, call, request)
        return supervisor.replies(silence, limit, self._cancel)

    def _connect(self) -> None:
        if address := cluster_address():
            joined.join(address, self._folder)
            return
        privacy.check()
        ray.init(
            address="local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_object_store_bytes(),
            _temp_dir=os.path.join(self._folder, privacy.RAY_FOLDER),
        )

    def _listen(self, requests: IO[bytes]) -> None:
        try:
            while True:
                if (message := frames.read(requests)) == frames.CANCEL:
                    self._cancel.set()
                else:
                    self._cancel.clear()
                    self._inbox.put(message)
        except (EOFError, OSError):
            self._leave()

    def _leave(self) -> NoReturn:
        """Without Ray's own shutdown, which hangs once a daemon is gone. An existing cluster frees
        the actors and their devices when their driver exits."""
        self._leaving.acquire()  # both threads may come here, and the first one exits
        while frozen := processes.freeze_descendants():
            processes.end(frozen)
        os.chdir(os.path.dirname(self._folder))
        shutil.rmtree(self._folder, ignore_errors=True)
        if os.path.exists(self._folder):  # Windows keeps the logs that Ray has open in this process
            subprocess.Popen([sys.executable, "-I", "-c", _SWEEP, self._folder])
        os._exit(0)


def main(folder: str) -> None:
    # The pipes move to private descriptors, which Ray's processes neither inherit nor print to.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    Broker(folder, requests).serve(replies)


def _object_store_bytes() -> int:
    """Small, since NCCL needs shared memory too. Larger messages spill to the folder."""
    if not Path("/dev/shm").is_dir():
        return _OBJECT_STORE_BYTES
    return min(_OBJECT_STORE_BYTES, max(shutil.disk_usage("/dev/shm").free // 4, 80 << 20))

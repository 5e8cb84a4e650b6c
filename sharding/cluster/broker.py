"""The broker: a child of ComfyUI's process, and the only Ray driver.

Ray ends its driver when one of its daemons dies, and replaces signal handlers, so ComfyUI cannot
be the driver. The broker is tied to it by a pipe, and shuts Ray down at end of file. That covers
every way in which ComfyUI can go, a kill and a restart by `execv` included.
"""

from __future__ import annotations

import os
import queue
import shutil
import threading
from pathlib import Path
from typing import IO, Any

import ray

from . import frames, privacy
from .actor import Actor, Reply

_OBJECT_STORE_BYTES = 1 << 30
_POLL_SECONDS = 0.1


class Broker:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._replies = replies
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._orphaned = threading.Event()
        self._actors: list[Any] = []
        threading.Thread(target=self._listen, args=[requests], daemon=True).start()

    def serve(self) -> None:
        while (message := self._inbox.get()) is not None:
            command, *arguments = message
            frames.write(self._replies, getattr(self, command)(*arguments))

    def start(self, count: int, restored: dict[str, str | None]) -> None:
        remote = ray.remote(num_cpus=0)(Actor)
        self._actors = [remote.remote(rank, restored) for rank in range(count)]

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []

    def call(self, request: bytes) -> dict[int, Reply]:
        """Every worker's reply by rank, or the first failure alone: the others may be waiting
        for that worker in a collective."""
        shared: Any = ray.put(request) if len(request) > 1 << 16 else request
        waiting = {actor.handle.remote(shared): rank for rank, actor in enumerate(self._actors)}
        replies = {}
        while waiting and not self._orphaned.is_set():
            for done in ray.wait(list(waiting), timeout=_POLL_SECONDS)[0]:
                rank = waiting.pop(done)
                try:
                    replies[rank] = ray.get(done)
                except ray.exceptions.RayError as error:
                    replies[rank] = Reply(failure=str(error))
                if replies[rank].failure:
                    return {rank: replies[rank]}
        return replies

    def _listen(self, requests: IO[bytes]) -> None:
        try:
            while True:
                self._inbox.put(frames.read(requests))
        except (EOFError, OSError):
            self._orphaned.set()
            self._inbox.put(None)


def main(folder: str) -> None:
    # The pipes move to private descriptors, which Ray's processes neither inherit nor print to.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    broker = Broker(requests, replies)
    try:
        privacy.check()
        ray.init(
            address="local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_object_store_bytes(),
            _temp_dir=folder,
        )
        broker.serve()
    except BrokenPipeError:
        pass  # ComfyUI went in the middle of a call
    finally:
        broker.stop()
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


def _object_store_bytes() -> int:
    """Small, since NCCL needs shared memory too. Larger messages spill to the folder."""
    if not Path("/dev/shm").is_dir():
        return _OBJECT_STORE_BYTES
    return min(_OBJECT_STORE_BYTES, max(shutil.disk_usage("/dev/shm").free // 4, 80 << 20))

"""Brings files into the system's disk cache, while the job waits for something else than the disk.

The disk is the slow part of a load. Its cache serves all processes of a machine, and the system
takes that RAM back as soon as anything asks for it. So reading ahead can evict no model, and it
need not know the LoRAs or the picture's size, which decide what a card will hold.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import psutil

from ..protocol.messages import FilesAhead

_PIECE_BYTES = 1 << 23
"""A hard disk reads this much in a twentieth of a second, and no pause has to wait longer."""
_SHARE_OF_RAM = 0.75
"""Of the available RAM. With much more, a file's end would push its start out of the cache."""


class Reader:
    """Its thread lives, and a file is open, only while there is something that it may read."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self._lock = threading.Lock()
        self._wanted = FilesAhead()
        self._reached: dict[str, int] = {}
        """How far each file has been read in the present job."""
        self._waits = 0
        self._pauses = 0
        self._has_thread = False
        self._has_finished = True

    @contextlib.contextmanager
    def reading(self, wanted: FilesAhead) -> Iterator[None]:
        """Encloses a wait in which the disk is idle. It goes on where the last one has ended."""
        with self._lock:
            if wanted != self._wanted:
                if wanted.job != self._wanted.job:
                    self._reached = {}
                self._wanted = wanted
                self._has_finished = not wanted.paths
            self._waits += 1
            self._resume()
        try:
            yield
        finally:
            with self._lock:
                self._waits -= 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Encloses a load, which then has the disk to itself, whoever else waits."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._resume()

    def _may_read(self) -> bool:
        return bool(self._waits) and not (self._pauses or self._has_finished)

    def _resume(self) -> None:
        if self._may_read() and not self._has_thread:
            with contextlib.suppress(RuntimeError):  # the system may refuse another thread
                threading.Thread(target=self._run, name="shardweave-ahead", daemon=True).start()
                self._has_thread = True

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._may_read():
                    self._has_thread = False
                    return
                wanted = self._wanted
                reached = self._reached
            has_finished = self._read(wanted, reached)
            with self._lock:
                self._has_finished |= has_finished and wanted == self._wanted

    def _read(self, wanted: FilesAhead, reached: dict[str, int]) -> bool:
        """Returns False if it has had to stop early. A file's errors are left to its real load."""
        piece = bytearray(_PIECE_BYTES)
        room = int(_SHARE_OF_RAM * psutil.virtual_memory().available)
        for path in wanted.paths:
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                end = min(os.fstat(file.fileno()).st_size, room)
                room -= end
                file.seek(reached.setdefault(path, 0))
                while reached[path] < end:
                    if not self._may_read() or wanted != self._wanted:
                        return False
                    if not (count := file.readinto(piece)):
                        break
                    reached[path] += count
                    self.bytes_read += count
        return True

"""A socket between ComfyUI's process and a worker, whose large frames go through shared RAM.

The two ends take turns, and each read has the size of the write that it meets. So both know which
frames are large, and one ring of slots serves both ways. The socket then carries only a byte
when a slot is full or free, and so its time limit and its end still stop every wait.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import socket

from ..protocol import segment

_SLOTS = 4
_SLOT_BYTES = 1 << 20
_SMALL_BYTES = 1 << 16
_SIGNAL = b"\1"
_DECLINED = b"\0"


class SharedPipe:
    def __init__(self, connection: socket.socket, ring: mmap.mmap | None) -> None:
        """With no `ring`, all frames take the socket."""
        self._connection = connection
        self._file = connection.makefile("rwb")
        self._ring = ring

    def write(self, data: bytes, /) -> None:
        if self._ring is None or len(data) <= _SMALL_BYTES:
            self._file.write(data)
            return
        starts = range(0, len(data), _SLOT_BYTES)
        for number, start in enumerate(starts):
            if number >= _SLOTS:
                self._await_free_slot()
            chunk = memoryview(data)[start : start + _SLOT_BYTES]
            self._ring[_slot(number, len(chunk))] = chunk
            self._signal()
        for _ in starts[-_SLOTS:]:
            self._await_free_slot()

    def read(self, size: int, /) -> bytes:
        if self._ring is None or size <= _SMALL_BYTES:
            return self._file.read(size)
        data = io.BytesIO(bytes(size))  # it never moves, and hands over its bytes with no copy
        with memoryview(self._ring) as ring:
            for number, start in enumerate(range(0, size, _SLOT_BYTES)):
                _require(self._file.read(len(_SIGNAL)))
                data.write(ring[_slot(number, min(_SLOT_BYTES, size - start))])
                self._signal()
        return data.getvalue()

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._ring = None
        self._file.close()

    def _signal(self) -> None:
        self._file.write(_SIGNAL)
        self._file.flush()

    def _await_free_slot(self) -> None:
        # The file would read ahead into the answer, which `select` could then not see.
        _require(self._connection.recv(len(_SIGNAL)))


class Offer:
    """The worker's end. It makes the ring, so that the ring ends with the worker."""

    def __init__(self) -> None:
        self._ring: mmap.mmap | None = None
        self.name = ""
        """Empty on a system that has no such memory."""
        with contextlib.suppress(OSError):
            self._ring, self.name = segment.create(_SLOTS * _SLOT_BYTES)

    def pipe(self, connection: socket.socket) -> SharedPipe:
        is_accepted = connection.recv(len(_SIGNAL)) == _SIGNAL
        return SharedPipe(connection, self._ring if is_accepted else None)


def accept(connection: socket.socket, name: str) -> SharedPipe:
    """ComfyUI's end of a worker's `Offer`."""
    ring = None
    if name:
        with contextlib.suppress(OSError):
            ring = segment.attach(name, _SLOTS * _SLOT_BYTES)
    connection.sendall(_DECLINED if ring is None else _SIGNAL)
    return SharedPipe(connection, ring)


def _require(signal: bytes) -> None:
    if not signal:
        raise ConnectionResetError("The connection was closed by peer.")


def _slot(number: int, size: int) -> slice:
    start = number % _SLOTS * _SLOT_BYTES
    return slice(start, start + size)

"""Keeps a worker's RAM close to what it uses. Only glibc needs this, and only it has the calls."""

from __future__ import annotations

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_tensors_apart() -> None:
    """Gives each large tensor a mapping of its own. By default those up to 32 MiB come from the
    heap, where the holes between them added a seventh of the model to a CPU worker's peak."""
    _call("mallopt", _M_MMAP_THRESHOLD, 8 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


def trim() -> None:
    """Gives freed memory back to the system."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)

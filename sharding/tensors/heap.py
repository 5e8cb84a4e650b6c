"""Keeps a worker's RAM close to what it uses. Only glibc needs this, and only it has the calls."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Usage(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def keep_tensors_apart() -> None:
    """Gives each large tensor a mapping of its own. By default those up to 32 MiB come from the
    heap, where the holes between them added a seventh of the model to a CPU worker's peak."""
    _call("mallopt", _M_MMAP_THRESHOLD, 8 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


@contextlib.contextmanager
def reusing(device: torch.device) -> Iterator[None]:
    """Suspends `keep_tensors_apart` on a CPU worker. Faults on fresh mappings take a seventh of
    the time of a VAE's tiles."""
    if device.type != "cpu":
        yield
        return
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    try:
        yield
    finally:
        keep_tensors_apart()


def trim() -> None:
    """Gives freed memory back to the system."""
    _call("malloc_trim", 0)


def allocated() -> int | None:
    """The bytes in use. The system's count adds the holes between them, by 25 MiB more or less
    from run to run, and would hide a leak."""
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None), "mallinfo2"):
        return None
    library.mallinfo2.restype = _Usage
    usage = library.mallinfo2()
    return int(usage.uordblks + usage.hblkhd)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)

"""RAM that several processes map. It is in no file system, so the size of /dev/shm does not limit
it, and it ends with the last of those processes, however they end."""

from __future__ import annotations

import mmap
import os
import secrets
import sys


def create(size: int) -> tuple[mmap.mmap, str]:
    """Gives the name for `attach` too. Raises OSError on a system that has no such memory."""
    if sys.platform == "win32":
        name = f"shardweave-{secrets.token_hex(16)}"
    elif hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("shardweave")
        os.ftruncate(descriptor, size)
        name = f"/proc/{os.getpid()}/fd/{descriptor}"
    else:
        raise OSError(f"{sys.platform} has no memfd_create")
    return attach(name, size), name


def attach(name: str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name)
    with open(name, "r+b") as file:
        return mmap.mmap(file.fileno(), size)

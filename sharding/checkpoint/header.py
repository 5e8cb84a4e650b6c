"""What a model file's header says, whatever its container, and how a bad file is refused."""

from __future__ import annotations

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ..errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format itself, which we apply to GGUF too."""
MAX_ENTRIES = 100_000
"""Tensors, and GGUF's fields. Each takes far more memory than it has bytes in the header."""
MAX_VALUES = 2_000_000
"""All that JSON's lists and objects hold, or the texts and lists in GGUF's lists."""
MAX_DIMENSIONS = 64

_MOST_ELEMENTS = 1 << 48


@dataclass(frozen=True)
class Entry:
    dtype: str
    """torch's name without the `torch.`, or GGUF's for one of its block formats. A dtype that is
    newer than this code keeps the name that the file gives it."""
    shape: tuple[int, ...]
    start: int
    """The offset from the start of the file."""
    nbytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    path: str
    container: str
    tensors: dict[str, Entry]
    metadata: dict[str, Any]

    def __post_init__(self) -> None:
        for name, entry in self.tensors.items():
            if entry.elements > _MOST_ELEMENTS:
                refuse(self.path, f"has a damaged header ({name!r:.80} has an absurd shape)")
        end = max((entry.start + entry.nbytes for entry in self.tensors.values()), default=0)
        if end > (size := os.path.getsize(self.path)):
            refuse(self.path, f"is cut off: it has {size:,} of {end:,} bytes")


def stamp(file: str | int) -> tuple[int, int, int]:
    """Changes when the file is rewritten or, where it is given by its path, replaced."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino


def digest(path: str) -> str:
    """The size, and a hash of 256 pieces from all over the file: reading it all takes minutes."""
    if not os.path.isfile(path):
        return "missing"
    size = os.path.getsize(path)
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        for piece in range(256):
            file.seek(size * piece // 256)
            hashed.update(file.read(1 << 16))
    return f"{size:,} bytes, {hashed.hexdigest()[:12]}"


def refuse(path: str, cause: str, remedy: str = "Download it again.") -> NoReturn:
    raise CheckpointError(f"{Path(path).name} {cause}. {remedy}")


def check_limit(path: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        cause = f"claims a header of {count:,} {unit}, over the limit of {limit:,}"
        refuse(path, cause, "It is damaged, or not a model file. Download it again.")


def check_header_end(path: str, end: int, size: int) -> None:
    check_limit(path, end, MAX_HEADER_BYTES, "bytes")
    if end > size:
        refuse(path, "is cut off inside its header")

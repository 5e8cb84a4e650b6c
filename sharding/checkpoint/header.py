"""Reads and checks the header of a safetensors file, with the standard library alone."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ..errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format itself."""

_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "BOOL": ("bool", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Entry:
    dtype: str
    """torch's name, without the `torch.`"""
    shape: tuple[int, ...]
    start: int
    """From the start of the file."""
    nbytes: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Entry]
    metadata: dict[str, str]


def stamp(path: str) -> tuple[int, int, int]:
    """Changes when the file is rewritten or replaced."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ino


def refuse(path: str, cause: str, remedy: str = "Download it again.") -> NoReturn:
    raise CheckpointError(f"{Path(path).name} {cause}. {remedy}")


def read_header(path: str) -> Header:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if size < 8 or length > MAX_HEADER_BYTES:
            refuse(path, "is not a safetensors file")
        if 8 + length > size:
            refuse(path, "is cut off inside its header")
        text = file.read(length)
    try:
        table = json.loads(text)
        metadata = dict(table.pop("__metadata__", None) or {})
        tensors = {name: _entry(name, fields, 8 + length) for name, fields in table.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        refuse(path, f"has a damaged header ({error})")
    end = max((entry.start + entry.nbytes for entry in tensors.values()), default=0)
    if end > size:
        refuse(path, f"is cut off: it has {size:,} of {end:,} bytes")
    return Header(tensors, metadata)


def _entry(name: str, fields: dict[str, Any], base: int) -> Entry:
    if fields["dtype"] not in _DTYPES:
        raise ValueError(f"{name} has the unknown dtype {fields['dtype']}")
    dtype, width = _DTYPES[fields["dtype"]]
    shape, (start, stop) = tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
        raise ValueError(f"{name} has a shape or offset that is not a whole number")
    if stop - start != math.prod(shape) * width:
        raise ValueError(f"the size of {name} does not match its shape")
    return Entry(dtype, shape, base + start, stop - start)

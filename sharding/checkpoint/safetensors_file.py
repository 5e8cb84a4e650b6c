"""Reads the header of a safetensors file. That package gives no offsets, and needs torch."""

from __future__ import annotations

import math
import os
import re
from typing import Any

from . import bounded_json
from .header import MAX_DIMENSIONS, Entry, Header, check_header_end, refuse

_DTYPES = {
    "F64": ("float64", 64),
    "F32": ("float32", 32),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("float6_e2m3", 6),
    "F6_E3M2": ("float6_e3m2", 6),
    "F4": ("float4_e2m1fn_x2", 4),
    "C64": ("complex64", 64),
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


def read(path: str) -> Header:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        check_header_end(path, 8 + length, os.path.getsize(path))
        text = file.read(length)
    try:
        table = bounded_json.parse(path, text)
        metadata = table.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict):
            raise ValueError("its metadata is no table")
        tensors = {name: _entry(name, fields, 8 + length) for name, fields in table.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        refuse(path, f"has a damaged header ({error!s:.200})")
    return Header(path, "safetensors", tensors, metadata)


def _entry(name: str, fields: dict[str, Any], base: int) -> Entry:
    shape = tuple(fields["shape"])
    (start, stop) = fields["data_offsets"]
    are_sizes = all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, stop))
    if len(shape) > MAX_DIMENSIONS or not are_sizes or stop < start:
        raise ValueError(f"{name!r} has a shape or offset that cannot be")
    dtype = fields["dtype"]
    if dtype in _DTYPES:
        dtype, bits = _DTYPES[dtype]
        if (stop - start) * 8 != math.prod(shape) * bits:
            raise ValueError(f"the size of {name!r} does not match its shape")
    elif not re.fullmatch(r"[A-Z][A-Z0-9_]{0,30}", dtype):
        raise ValueError(f"{name!r} has the unknown dtype {dtype!r}")
    return Entry(dtype, shape, base + start, stop - start)

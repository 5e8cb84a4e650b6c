"""Which dtypes are narrow: those that are stored and moved as bytes, and never cast by a sweep."""

from __future__ import annotations

NARROW = frozenset(
    {
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    }
)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_narrow(dtype: object) -> bool:
    return dtype_name(dtype) in NARROW

"""The dtype rules. Dtypes are torch's, or their names, so that this needs no torch."""

from __future__ import annotations

from typing import TypeVar

Dtype = TypeVar("Dtype")

STANDARD = frozenset({"float16", "bfloat16", "float32", "float64"})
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


def stored_dtype(own: Dtype, wanted: Dtype) -> Dtype:
    """The dtype in which to keep a parameter or buffer that the model wants as `wanted`.

    By an allow-list: "is it floating point?" would sweep up FP8, FP4 and e8m0 scales.
    """
    return wanted if dtype_name(own) in STANDARD else own

"""Finds a file's quantized layers and checks their scales, reading only tiny tensors."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from . import bounded_json
from .dtypes import STANDARD
from .families import model_prefix
from .header import Entry, Header, check_limit, refuse

_MOST_DESCRIPTION_BYTES = 10_000_000
"""The limit for the descriptions of all quantized layers together."""
_NEEDED_SCALES = {
    **dict.fromkeys(
        ("float8_e4m3fn", "float8_e5m2", "mxfp8", "int8_tensorwise", "convrot_w4a4"),
        ("weight_scale",),
    ),
    "nvfp4": ("weight_scale", "weight_scale_2"),
}
_SCALES = ("weight_scale", "scale_weight", "weight_scale_2", "input_scale", "scale_input")
_CODES = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}


@dataclass(frozen=True)
class Layer:
    format: str
    """ComfyUI's name for it."""
    scales: tuple[str, ...]
    """The keys of the scales that it needs. For a format that is newer than this code, those that
    it has."""


def quantized_layers(header: Header) -> dict[str, Layer]:
    """Finds them by any of the three ways in which a file can list them."""
    tensors = header.tensors
    prefix = model_prefix(header.tensors)
    layers = {}
    if f"{prefix}scaled_fp8" in tensors:
        for key in tensors:
            if key.startswith(prefix) and key.endswith(".scale_weight"):
                layers[key.removesuffix(".scale_weight")] = Layer("float8_e4m3fn", (key,))
    beside_weight = defaultdict(list)
    for key in tensors:
        layer, _, name = key.rpartition(".")
        if name.startswith("weight_"):
            beside_weight[layer].append(name)
    try:
        for name, description in _descriptions(header):
            name = name if f"{name}.weight" in tensors else prefix + name
            kind = str(description.get("format"))
            scales = _NEEDED_SCALES.get(kind) or beside_weight[name]
            if f"{name}.weight" in tensors:
                layers[name] = Layer(kind, tuple(f"{name}.{scale}" for scale in scales))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        refuse(header.path, f"has a damaged description of its quantization ({error!s:.200})")
    return layers


def missing_scales(header: Header, layers: dict[str, Layer]) -> list[str]:
    return [key for layer in layers.values() for key in layer.scales if key not in header.tensors]


def odd_scales(header: Header, layers: dict[str, Layer]) -> dict[str, str]:
    """Says what is wrong with each scale that cannot be right, by its key."""
    odd = {}
    with open(header.path, "rb") as file:
        for key, entry in header.tensors.items():
            layer, _, name = key.rpartition(".")
            if name not in _SCALES:
                continue
            if layer not in layers:
                odd[key] = "its layer is not listed as quantized, so ComfyUI ignores it"
            elif entry.elements == 1 and entry.dtype in STANDARD:
                if not 0 < (value := _number(file, entry)) < math.inf:
                    odd[key] = f"its value is {value}"
            elif layers[layer].format in ("float8_e4m3fn", "float8_e5m2"):
                odd[key] = f"it is {entry.dtype} of shape {list(entry.shape)}, not one float"
    return odd


def _descriptions(header: Header) -> Iterator[tuple[str, Any]]:
    inline = {key: e for key, e in header.tensors.items() if key.endswith(".comfy_quant")}
    size = sum(entry.nbytes for entry in inline.values())
    check_limit(header.path, size, _MOST_DESCRIPTION_BYTES, "bytes about its quantization")
    with open(header.path, "rb") as file:
        for key, entry in inline.items():
            file.seek(entry.start)
            description = bounded_json.parse(header.path, file.read(entry.nbytes))
            yield key.removesuffix(".comfy_quant"), description
    if listed := header.metadata.get("_quantization_metadata"):
        yield from bounded_json.parse(header.path, listed.encode())["layers"].items()


def _number(file: IO[bytes], entry: Entry) -> float:
    file.seek(entry.start)
    code = _CODES[entry.dtype]  # bfloat16 is the upper half of a float32
    return float(
        struct.unpack(code, file.read(entry.nbytes).rjust(struct.calcsize(code), b"\0"))[0]
    )

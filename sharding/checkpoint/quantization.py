"""Finds a file's quantized layers and checks their scales, reading only tiny tensors."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from .dtypes import STANDARD
from .families import model_prefix
from .header import Entry, Header, refuse

_LONGEST_DESCRIPTION = 1 << 16
_SCALES = ("weight_scale", "scale_weight", "weight_scale_2", "input_scale", "scale_input")
_CODES = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}


@dataclass(frozen=True)
class Layer:
    format: str
    """ComfyUI's name for it."""
    scales: tuple[str, ...]
    """The keys of the scales that it needs."""


def quantized_layers(header: Header) -> dict[str, Layer]:
    """Finds them by any of the three ways in which a file can list them."""
    tensors = header.tensors
    prefix = model_prefix(header.tensors)
    layers = {}
    if f"{prefix}scaled_fp8" in tensors:
        for key in tensors:
            if key.startswith(prefix) and key.endswith(".scale_weight"):
                layers[key.removesuffix(".scale_weight")] = Layer("float8_e4m3fn", (key,))
    try:
        for name, description in _descriptions(header):
            name = name if f"{name}.weight" in tensors else prefix + name
            kind = str(description.get("format"))
            scales = ("weight_scale", "weight_scale_2") if kind == "nvfp4" else ("weight_scale",)
            if f"{name}.weight" in tensors:
                layers[name] = Layer(kind, tuple(f"{name}.{scale}" for scale in scales))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        refuse(header.path, f"has a damaged description of its quantization ({error!s:.200})")
    return layers


def missing_scales(header: Header, layers: dict[str, Layer]) -> list[str]:
    return [key for layer in layers.values() for key in layer.scales if key not in header.tensors]


def odd_scales(header: Header, layers: dict[str, Layer]) -> dict[str, str]:
    """What is odd, by key."""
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
            elif layers[layer].format.startswith("float8"):
                odd[key] = f"it is {entry.dtype} of shape {list(entry.shape)}, not one float"
    return odd


def _descriptions(header: Header) -> Iterator[tuple[str, Any]]:
    with open(header.path, "rb") as file:
        for key, entry in header.tensors.items():
            if key.endswith(".comfy_quant"):
                file.seek(entry.start)
                text = file.read(min(entry.nbytes, _LONGEST_DESCRIPTION))
                yield key.removesuffix(".comfy_quant"), json.loads(text)
    if listed := header.metadata.get("_quantization_metadata"):
        yield from json.loads(listed)["layers"].items()


def _number(file: IO[bytes], entry: Entry) -> float:
    file.seek(entry.start)
    code = _CODES[entry.dtype]  # bfloat16 is the upper half of a float32
    return float(
        struct.unpack(code, file.read(entry.nbytes).rjust(struct.calcsize(code), b"\0"))[0]
    )

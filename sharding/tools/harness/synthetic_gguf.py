"""Writes GGUF checkpoints with random weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from ...tensors.ggml import FORMATS
from .synthetic import Shapes, random_weight


def write_gguf(path: Path, shapes: Shapes, formats: Sequence[str]) -> None:
    """The matrices take `formats` in turn. All else is F32, as converters leave it."""
    generator = torch.Generator().manual_seed(0)
    turns = itertools.cycle(formats)
    writer = gguf.GGUFWriter(path, "random")
    for key, shape in shapes.items():
        name = next(turns) if len(shape) == 2 else "F32"
        kind = gguf.GGMLQuantizationType[name]
        if name in FORMATS:
            data = random_blocks(name, math.prod(shape), shape[1] ** -0.5, generator)
            if shape[1] % FORMATS[name].values:
                writer.add_array(f"comfy.gguf.orig_shape.{key}", list(shape))
            else:
                data = data.reshape(shape[0], -1)
        else:
            data = gguf.quants.quantize(random_weight(key, shape, generator).numpy(), kind)
        writer.add_tensor(key, data, raw_dtype=kind)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(name: str, values: int, spread: float, generator: torch.Generator) -> Any:
    """The package cannot encode the K formats. So the bytes are random, and the fp16 step and
    offset are set so that the values centre on 0 with about that spread."""
    per_block, fields, _ = FORMATS[name]
    size = (values // per_block, sum(fields))
    blocks = torch.randint(256, size, dtype=torch.uint8, generator=generator).numpy()
    starts = itertools.accumulate(fields, initial=0)
    halves = [at for at, field in zip(starts, fields, strict=False) if field == 2]

    def decode_with(numbers: Any, some: Any) -> Any:
        for at, number in zip(halves, numbers, strict=False):
            some[:, at : at + 2] = np.asarray(number, np.float16).reshape(-1, 1).view(np.uint8)
        return gguf.quants.dequantize(some[:256], gguf.GGMLQuantizationType[name])

    sample = blocks[:256].copy()
    offset = 0.0
    if len(halves) == 2:
        offset = -decode_with((1, 0), sample).mean() / decode_with((0, 1), sample).mean()
    steps = spread / decode_with((1, offset), sample).std()
    steps = steps * (0.5 + torch.rand(len(blocks), generator=generator).numpy())
    decode_with((steps, steps * offset), blocks)
    return blocks

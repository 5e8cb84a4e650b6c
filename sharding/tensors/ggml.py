"""Decodes GGUF's block formats: the common ones with torch, on any device, and all others with the
gguf package, on the CPU.

Each of ours comes down to `step * level - offset`: small whole levels, with a step and perhaps an
offset for each group of 16 or 32 of them. The formats differ in how they pack those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import FormatError

_CHUNK = 1 << 24
"""Values decoded at a time. Work is in fp32, and a whole layer of that can be gigabytes."""
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the four bits of the IQ4 formats stand for."""


class Format(NamedTuple):
    values: int
    fields: tuple[int, ...]
    """The bytes of each field of a block, in the order in which `decode` takes them."""
    decode: Callable[..., Tensor]


def decode(data: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Flat bytes to flat values."""
    values, fields, decode_blocks = format_of(name)
    blocks = data.view(-1, sum(fields))
    out = torch.empty(len(blocks), values, dtype=dtype, device=data.device)
    for some, place in zip(
        blocks.split(_CHUNK // values), out.split(_CHUNK // values), strict=True
    ):
        place.copy_(decode_blocks(*some.split(list(fields), dim=1)).flatten(1))
    return out.view(-1)


def format_of(name: str) -> Format:
    if name in FORMATS:
        return FORMATS[name]
    import gguf  # only GGUF files need it

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return Format(values, (size,), functools.partial(_decode_by_package, name))


def can_decode(name: str) -> bool:
    try:
        decode(torch.zeros(sum(format_of(name).fields), dtype=torch.uint8), name, torch.float32)
    except FormatError:
        return False
    return True


@torch.library.custom_op("shardweave::decode_by_package", mutates_args=())
def _decode_by_package(name: str, blocks: Tensor) -> Tensor:
    """An operator, so that `torch.compile` does not follow it into numpy."""
    import gguf

    # The package loops over rows in Python, so all blocks go in as one.
    row = blocks.cpu().numpy().reshape(1, -1)
    try:
        values = gguf.quants.dequantize(row, gguf.GGMLQuantizationType[name])
    except NotImplementedError as error:
        raise FormatError(f"The gguf package cannot decode {name} tensors.") from error
    return torch.from_numpy(values).view(len(blocks), -1).to(blocks.device)


@_decode_by_package.register_fake
def _decoded_like(name: str, blocks: Tensor) -> Tensor:
    return blocks.new_empty(len(blocks), format_of(name).values, dtype=torch.float32)


def _unpack(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives its lowest `bits` first, then the next lowest, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device).unsqueeze(1)
    runs = torch.unflatten(packed, 1, (-1, 1, run))
    return torch.flatten((runs >> shifts) & (2**bits - 1), 1)


def _half(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _scaled(levels: Tensor, steps: Tensor, offsets: Tensor | None = None) -> Tensor:
    values = torch.unflatten(levels, 1, (steps.shape[1], -1)) * steps.unsqueeze(2)
    return values if offsets is None else values.sub_(offsets.unsqueeze(2))


def _centred(levels: Tensor, middle: int) -> Tensor:
    return levels.view(torch.int8) - middle


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _unpack(low, 4, 16) | _unpack(high, 1, 1) << 4


def _q2_k(factors: Tensor, levels: Tensor, step: Tensor, offset: Tensor) -> Tensor:
    steps = _half(step) * (factors & 15)
    offsets = _half(offset) * (factors >> 4)
    return _scaled(_unpack(levels, 2, 32), steps, offsets)


def _q3_k(
    high: Tensor, low: Tensor, factors_low: Tensor, factors_high: Tensor, step: Tensor
) -> Tensor:
    factors = _unpack(factors_low, 4, 8) | _unpack(factors_high, 2, 4) << 4
    levels = _unpack(low, 2, 32) | _unpack(high, 1, 32) << 2
    return _scaled(_centred(levels, 4), _half(step) * _centred(factors, 32))


def _with_six_bit_factors(step: Tensor, offset: Tensor, factors: Tensor, levels: Tensor) -> Tensor:
    # Eight bytes hold the first four of each kind, and lend their top bits to the last four.
    first, low = factors.split([8, 4], dim=1)
    last = _unpack(low, 4, 4) | (first >> 6) << 4
    both = torch.cat([torch.unflatten(half, 1, (2, 4)) for half in (first & 63, last)], dim=2)
    return _scaled(levels, _half(step) * both[:, 0], _half(offset) * both[:, 1])


def _q4_k(step: Tensor, offset: Tensor, factors: Tensor, low: Tensor) -> Tensor:
    return _with_six_bit_factors(step, offset, factors, _unpack(low, 4, 32))


def _q5_k(step: Tensor, offset: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> Tensor:
    levels = _unpack(low, 4, 32) | _unpack(high, 1, 32) << 4
    return _with_six_bit_factors(step, offset, factors, levels)


def _q6_k(low: Tensor, high: Tensor, factors: Tensor, step: Tensor) -> Tensor:
    levels = _unpack(low, 4, 64) | _unpack(high, 2, 32) << 4
    return _scaled(_centred(levels, 32), _half(step) * factors.view(torch.int8))


def _iq4_levels(packed: Tensor) -> Tensor:
    table = torch.tensor(_IQ4_LEVELS, dtype=torch.int8).to(packed.device, non_blocking=True)
    return table[_unpack(packed, 4, 16).int()]


def _iq4_xs(step: Tensor, factors: Tensor, packed: Tensor) -> Tensor:
    high, low = factors.split([2, 4], dim=1)
    six_bits = _unpack(low, 4, 1) | _unpack(high, 2, 1) << 4
    return _scaled(_iq4_levels(packed), _half(step) * _centred(six_bits, 32))


FORMATS = {
    "Q8_0": Format(32, (2, 32), lambda d, q: _scaled(q.view(torch.int8), _half(d))),
    "Q4_0": Format(32, (2, 16), lambda d, q: _scaled(_centred(_unpack(q, 4, 16), 8), _half(d))),
    "Q4_1": Format(32, (2, 2, 16), lambda d, m, q: _scaled(_unpack(q, 4, 16), _half(d), -_half(m))),
    "Q5_0": Format(32, (2, 4, 16), lambda d, *q: _scaled(_centred(_five_bits(*q), 16), _half(d))),
    "Q5_1": Format(
        32, (2, 2, 4, 16), lambda d, m, *q: _scaled(_five_bits(*q), _half(d), -_half(m))
    ),
    "Q2_K": Format(256, (16, 64, 2, 2), _q2_k),
    "Q3_K": Format(256, (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": Format(256, (2, 2, 12, 128), _q4_k),
    "Q5_K": Format(256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": Format(256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": Format(32, (2, 16), lambda d, q: _scaled(_iq4_levels(q), _half(d))),
    "IQ4_XS": Format(256, (2, 6, 128), _iq4_xs),
}
"""Those that torch decodes."""

"""Decodes GGUF's block formats with torch, and so on any device.

Every format comes down to `step * level - offset`: small whole levels, with a step and perhaps an
offset for each group of 16 or 32 of them. The formats differ in how they pack those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 1 << 24
"""Values decoded at a time. Work is in fp32, and a whole layer of that can be gigabytes."""


class Format(NamedTuple):
    values: int
    fields: tuple[int, ...]
    """The bytes of each field of a block, in the order in which `decode` takes them."""
    decode: Callable[..., Tensor]


def decode(data: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Flat bytes to flat values."""
    values, fields, decode_blocks = FORMATS[name]
    blocks = data.view(-1, sum(fields))
    out = torch.empty(len(blocks), values, dtype=dtype, device=data.device)
    for some, place in zip(
        blocks.split(_CHUNK // values), out.split(_CHUNK // values), strict=True
    ):
        place.copy_(decode_blocks(*some.split(list(fields), dim=1)).flatten(1))
    return out.view(-1)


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
}

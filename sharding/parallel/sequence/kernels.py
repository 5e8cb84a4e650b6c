"""Attention kernels that also return the log-sum-exp, which Ring needs to merge its parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

PartialKernel = Callable[[Tensor, Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
"""(q, k, v, scale) to the output and the natural log-sum-exp of each query's scores. Tensors are
[batch, heads, tokens, width]."""

_aten = torch.ops.aten


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
    return out, lse


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    return out, lse


def _efficient(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, scale=scale)
    return out, lse[..., : q.shape[2]]  # it pads the log-sum-exp to a multiple of 32 queries


CANDIDATES: dict[str, tuple[PartialKernel, ...]] = {
    "cpu": (_cpu_flash,),
    "cuda": (_flash, _efficient),
    "xpu": (_flash,),
}


@functools.cache
def partial_kernel(device: torch.device, dtype: torch.dtype, width: int) -> PartialKernel | None:
    """The first candidate that is right on this device. These are private ops of torch: some
    builds lack them, and some kernels return zeros or base 2 for the log-sum-exp."""
    candidates = CANDIDATES.get(device.type, ())
    return next((k for k in candidates if is_right(k, device, dtype, width)), None)


def is_right(
    kernel: PartialKernel, device: torch.device, dtype: torch.dtype, width: int, keys: int = 45
) -> bool:
    """Whether `kernel` agrees with plain arithmetic in float64."""
    # Odd sizes, and the strides of the token-major tensors that Ring passes.
    queries = slice(keys - 8)
    generator = torch.Generator().manual_seed(0)
    packed = torch.randn(keys, 3, 2, 3, width, generator=generator).to(dtype)
    q, k, v = packed.double().permute(1, 2, 3, 0, 4)
    scores = q[:, :, queries] @ k.mT / math.sqrt(width)
    expected = (scores.softmax(-1) @ v, scores.logsumexp(-1))
    q, k, v = packed.to(device).permute(1, 2, 3, 0, 4)
    try:
        results = [result.cpu().double() for result in kernel(q[:, :, queries], k, v, None)]
    except (RuntimeError, AttributeError):  # the op or a result is missing, or the op refuses
        return False
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    return all(
        got.shape == want.shape and torch.allclose(got, want, atol=tolerance)
        for got, want in zip(results, expected, strict=True)
    )

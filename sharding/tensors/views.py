"""Tensors as bytes.

Some back ends have no copy or collective for FP8 (XPU's foreach copy, NCCL before sm90), and all
have them for uint8. So whatever stores or moves a tensor goes through these views.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 1024
"""In a buffer, every tensor starts at a multiple of this, as FP8 kernels need."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes, flat and in row-major order: a view where it is contiguous."""
    is_flat = type(tensor) is Tensor and tensor.dtype is torch.uint8 and tensor.ndim == 1
    if is_flat and tensor.is_contiguous():
        return tensor
    count = tensor.numel()
    if count == 0:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    if tensor.dtype.itemsize == 1:
        tensor = tensor.view(torch.uint8)  # first, so that making it contiguous copies bytes
    return tensor.contiguous().as_strided([count], [1]).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A view of flat bytes as a tensor."""
    if data.numel() == 0:
        return torch.empty(tuple(shape), dtype=dtype, device=data.device)
    return data.view(dtype).view(tuple(shape))


def empty_bytes(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)

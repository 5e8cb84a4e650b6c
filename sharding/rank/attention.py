"""Meets ComfyUI at its `optimized_attention_override`, and runs self-attention split."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from ..checkpoint.dtypes import dtype_name
from ..errors import PlanError
from ..parallel.attention import Partial, split_attention
from ..parallel.kernels import partial_kernel
from ..parallel.mesh import TokenGroups
from ..parallel.partition import Partition

OVERRIDE = "optimized_attention_override"

_PLAIN_KERNELS = {
    f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")
}
"""ComfyUI's kernels that compute plain attention, so that torch's can stand in under Ring. Others,
such as Sage, quantize, and are kept by gathering the keys and values for them."""


_HEAD_WIDTH = 128


def try_kernels(device: torch.device) -> None:
    """Finds Ring's kernels at start-up, since a trial waits for the device. Other head widths
    than FLUX's and Wan's are tried on first use."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        partial_kernel(device, dtype, _HEAD_WIDTH)


class SplitAttention:
    """Stands in for attention during one block. `chained` is an override that was there before."""

    def __init__(
        self, partition: Partition, groups: TokenGroups, chained: Callable[..., Any] | None
    ) -> None:
        self.partition = partition
        self.is_self_attention = False
        self.calls = 0
        self._groups, self._chained = groups, chained
        self._worker = groups.tokens.rank

    def __call__(
        self, func: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.update(zip(("mask", "attn_precision", "skip_reshape"), args, strict=False))
        kernel = functools.partial(self._chained, func) if self._chained else func
        if self.is_self_attention:
            return self._self_attention(func, kernel, (q, k, v), heads, kwargs)
        dim = 2 if kwargs.get("skip_reshape") else 1
        if not self._chained or q.shape[dim] != self.partition.count(self._worker):
            return kernel(q, k, v, heads, **kwargs)
        # An override may treat cross-attention's queries by position, as regional prompts do.
        out = kernel(self.partition.spread(q, self._worker, 0.0, dim), k, v, heads, **kwargs)
        return self.partition.take(out, self._worker, 2 if kwargs.get("skip_output_reshape") else 1)

    def _self_attention(
        self, func: Any, kernel: Any, qkv: tuple[Tensor, ...], heads: int, kwargs: dict[str, Any]
    ) -> Tensor:
        self.calls += 1
        by_head_in, by_head_out = kwargs.get("skip_reshape"), kwargs.get("skip_output_reshape")
        q, k, v = qkv if by_head_in else (_by_head(tensor, heads) for tensor in qkv)
        expected = self.partition.count(self._worker)
        if not (q.shape == k.shape == v.shape and q.shape[2] == expected):
            raise PlanError(
                f"Self-attention got queries {tuple(q.shape)} and keys {tuple(k.shape)}, where the "
                f"plan expects {expected} tokens in each. Use a layout with ulysses=1 and ring=1."
            )

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            # In the form that the model chose, since an override may rely on it.
            tensors = (q, k, v) if by_head_in else map(_by_token, (q, k, v))
            masked = {} if mask is None else {"mask": mask}
            out: Tensor = kernel(*tensors, q.shape[1], **kwargs, **masked)
            return out if by_head_out else _by_head(out, q.shape[1])

        mask = kwargs.pop("mask", None)
        out = split_attention(
            *(q, k, v, self.partition, self._groups, run),
            partial=self._partial(func, q, kwargs),
            mask=mask,
            in_order=self._chained is not None,
        )
        return out if by_head_out else _by_token(out)

    def _partial(self, func: Any, q: Tensor, kwargs: dict[str, Any]) -> Partial | None:
        if self._groups.ring.size == 1 or self._chained or func.__name__ not in _PLAIN_KERNELS:
            return None
        upcast = comfy.ldm.modules.attention.get_attn_precision(
            kwargs.get("attn_precision"), q.dtype
        )
        kernel = partial_kernel(q.device, q.dtype, q.shape[-1])
        if kernel is None or (upcast == torch.float32 != q.dtype):
            _say_ring_gathers(q.device.type, q.dtype)
            return None
        return lambda q, k, v: kernel(q, k, v, kwargs.get("scale"))


@functools.cache
def _say_ring_gathers(kind: str, dtype: torch.dtype) -> None:
    logging.warning(
        "no %s attention kernel on %s gives a right log-sum-exp, so Ring gathers the keys and "
        "values before it attends.",
        dtype_name(dtype),
        kind,
    )


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    return torch.unflatten(tensor, 2, (heads, -1)).transpose(1, 2)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2)

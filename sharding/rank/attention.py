"""Meets ComfyUI at its `optimized_attention_override`, and runs self-attention split."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.dtypes import dtype_name
from ..errors import PlanError
from ..parallel.attention import Partial, attention_to_split_keys, split_attention
from ..parallel.kernels import partial_kernel
from ..parallel.mesh import TokenGroups
from ..parallel.partition import Partition
from .forms import by_head, by_token, in_form_of, name_arguments
from .xfuser import XfuserKernel

OVERRIDE = "optimized_attention_override"
SELF, SPLIT_KEYS = "self", "split keys"

_PLAIN_KERNELS = {
    f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")
}
"""ComfyUI's kernels that compute plain attention, so that torch's can stand in under Ring. Others,
such as Sage, quantize, and are kept by gathering the keys and values for them."""

_HEAD_WIDTH = 128


@dataclass
class _Now:
    """What `attend` is to do. It stays one function, or compiled blocks would see a change."""

    split: SplitAttention | None = None
    """Set inside a block that is split."""
    role: str = ""
    """Of the submodule that is running."""
    self_attended: bool = False
    kernel: XfuserKernel | None = None
    outer: Any = None
    """The call's own override."""
    inside: bool = False


NOW = _Now()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(func: Any, *args: Any, **kwargs: Any) -> Any:
    if NOW.inside:  # through a patch that chained its override to ours
        return _through(NOW.outer, func)(*args, **kwargs)
    NOW.inside = True
    try:
        chosen = functools.partial(NOW.kernel, func) if NOW.kernel else func
        if NOW.split:
            return NOW.split(func.__name__, chosen, *args, **kwargs)
        return _through(NOW.outer, chosen)(*args, **kwargs)
    finally:
        NOW.inside = False


def in_role(role: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps a submodule's `forward`. With hooks, torch.compile would take each block for new."""
    NOW.role = role
    if role == SELF:
        NOW.self_attended = True
    result = forward(*args, **kwargs)
    NOW.role = ""
    return result


def reach_without_options(names: dict[str, Any]) -> None:
    """For a model that gives ComfyUI's attention no `transformer_options`, and so no override.
    `names` are the globals of the file that calls it."""

    def with_override(function: Any, *args: Any, **kwargs: Any) -> Any:
        if NOW.split or (NOW.kernel and not NOW.outer):
            kwargs.setdefault("transformer_options", {OVERRIDE: attend})
        return function(*args, **kwargs)

    for name, function in list(names.items()):
        if name.startswith("optimized_attention") and not isinstance(function, functools.partial):
            names[name] = functools.partial(with_override, function)


def try_kernels(device: torch.device) -> None:
    """Finds the kernel by which Ring merges at start-up, since a trial waits for the device. Other
    head widths than FLUX's and Wan's are tried on first use."""
    partial_kernel(device, torch.float32, _HEAD_WIDTH)


@dataclass
class SplitAttention:
    """Stands in for attention during one block."""

    partition: Partition
    groups: TokenGroups
    chained: Any
    """An override that was there before."""
    mask: Any
    """Over the whole sequence, where the plan takes the block's own away."""
    repeats: int
    quantizes: bool
    """Whether the model rounds activations to a narrow format."""
    calls: int = 0

    def __call__(
        self, name: str, func: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        heads, kwargs = name_arguments(args, kwargs)
        kernel, worker = _through(self.chained, func), self.groups.tokens.rank
        if NOW.role:
            return self._across_workers(name, kernel, (q, k, v), heads, kwargs)
        dim = 2 if kwargs.get("skip_reshape") else 1
        if not self.chained or q.shape[dim] != self.partition.count(worker):
            return kernel(q, k, v, heads, **kwargs)
        # An override may treat cross-attention's queries by position, as regional prompts do.
        out = kernel(self.partition.spread(q, worker, 0.0, dim), k, v, heads, **kwargs)
        return self.partition.take(out, worker, 2 if kwargs.get("skip_output_reshape") else 1)

    def _across_workers(
        self, name: str, kernel: Any, qkv: tuple[Tensor, ...], heads: int, kwargs: dict[str, Any]
    ) -> Tensor:
        q, k, v = by_head(qkv, heads, kwargs)
        mask = kwargs.pop("mask", None)
        kwargs.pop("enable_gqa", None)  # the exchange repeats the heads
        self._check(q, k, v, mask)
        if isinstance(self.mask, list):
            kwargs["low_precision_attention"] = False  # as stock has it for such masks

        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            # In the form that the model chose, since an override may rely on it.
            tensors = (q, k, v) if kwargs.get("skip_reshape") else map(by_token, (q, k, v))
            masked = {} if mask is None else {"mask": mask}
            out: Tensor = kernel(*tensors, q.shape[1], **kwargs, **masked)
            return out if kwargs.get("skip_output_reshape") else by_head([out], q.shape[1], {})[0]

        if NOW.role == SPLIT_KEYS:
            partial = self._partial(name, q, kwargs)
            out = attention_to_split_keys(q, k, v, self.partition, self.groups, run, partial)
            return in_form_of(out, kwargs)
        self.calls += 1
        if k.shape[1] == q.shape[1]:
            k, v = k[:, :: self.repeats], v[:, :: self.repeats]
        out = split_attention(
            *(q, k, v, self.partition, self.groups, run),
            partial=self._partial(name, q, kwargs) if self.groups.ring.size > 1 else None,
            mask=mask if self.mask is None else self.mask,
            in_order=self.chained is not None,
        )
        return in_form_of(out, kwargs)

    def _check(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        own = self.partition.count(self.groups.tokens.rank)
        if k.shape != v.shape or k.shape[2] != own or (NOW.role == SELF and q.shape[2] != own):
            raise PlanError(
                f"attention got queries {tuple(q.shape)} and keys {tuple(k.shape)}, where the "
                f"plan expects {own} tokens"
            )
        if mask is not None and (NOW.role != SELF or mask.shape[-1] != self.partition.total):
            raise PlanError(f"attention got a mask {tuple(mask.shape)} for which there is no rule")

    def _partial(self, name: str, q: Tensor, kwargs: dict[str, Any]) -> Partial | None:
        if self.chained or not (NOW.kernel or name in _PLAIN_KERNELS):
            return None
        if not NOW.kernel and (self.quantizes or q.element_size() < 4):
            return None  # see Note [Same sums]
        find = NOW.kernel.partial if NOW.kernel else partial_kernel
        kernel = find(q.device, q.dtype, q.shape[-1])
        if kernel is None:
            _say_ring_gathers(q.device.type, q.dtype)
            return None
        return lambda q, k, v: kernel(q, k, v, kwargs.get("scale"))


def _through(override: Any, func: Any) -> Any:
    return functools.partial(override, func) if override else func


@functools.cache
def _say_ring_gathers(kind: str, dtype: torch.dtype) -> None:
    logging.warning(
        "the %s attention kernel on %s gives no right log-sum-exp, so keys and values are "
        "gathered before attention runs.",
        dtype_name(dtype),
        kind,
    )

"""Meets ComfyUI at its `optimized_attention_override`, and runs self-attention split."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.dtypes import dtype_name
from ..errors import PlanError
from ..model.overrides import overridden
from ..parallel.mesh import TokenGroups
from ..parallel.sequence.attention import attention_to_split_keys, split_attention
from ..parallel.sequence.kernels import partial_kernel
from ..parallel.sequence.partition import Partition
from ..parallel.sequence.ring import Partial
from .forms import in_form_of, merge_heads, name_arguments, split_heads
from .xfuser import XfuserKernel

OVERRIDE = "optimized_attention_override"

SELF_ATTENTION = "self-attention"
SPLIT_KEYS = "split keys"
"""The roles that a plan gives to a block's submodules. Attention in any other is local."""

_PLAIN_KERNELS = {
    f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")
}
"""ComfyUI's kernels that compute plain attention, so that torch's can stand in under Ring. Others,
such as Sage, quantize, and are kept by gathering the keys and values for them."""

_HEAD_WIDTH = 128


class AttentionRouter:
    """Takes one model's attention calls, and sends each to the kernel or across the workers."""

    def __init__(self) -> None:
        self.override = torch.compiler.disable(self._attend)
        """It stays one function for all calls, or compiled blocks would see a change."""
        self.split: SplitAttention | None = None
        """The present block's attention, if that block is split."""
        self.has_self_attended = False
        """Whether the present block has called its self-attention."""
        self._role = ""
        self._kernel: XfuserKernel | None = None
        self._patch: Any = None
        """The override that the call came with."""
        self._is_attending = False
        self._intercepted: dict[ModuleType, dict[str, Any]] = {}

    def give_role(self, module: torch.nn.Module, role: str) -> None:
        # With hooks in place of a wrapper, torch.compile would take each block for a new one.
        module.forward = functools.partial(_run_in_role, self, role, module.forward)

    def intercept(self, source: ModuleType) -> None:
        """Wraps the attention functions of a model's `source` file while it runs. This is for one
        that gives ComfyUI's attention no `transformer_options`, and so no override."""
        self._intercepted[source] = {
            name: functools.partial(self._with_override, function)
            for name, function in vars(source).items()
            if name.startswith("optimized_attention")
        }

    @contextmanager
    def routing(self, kernel: XfuserKernel | None, patch: Any) -> Iterator[None]:
        """Encloses one forward. `patch` is the attention override that its call came with."""
        self._kernel = kernel
        self._patch = patch
        with ExitStack() as stack:
            stack.callback(self.leave_block)
            for source, functions in self._intercepted.items():
                stack.enter_context(overridden(source, **functions))
            yield

    def patch_in(self, options: dict[str, Any]) -> Any:
        """The override that a block's options hold, other than ours."""
        override = options.get(OVERRIDE)
        return self._patch if override is self.override else override

    def enter_block(self, split: SplitAttention, attends_itself: bool) -> None:
        """With `attends_itself`, the block has no submodule for self-attention."""
        self.split = split
        self._role = SELF_ATTENTION if attends_itself else ""
        self.has_self_attended = attends_itself

    def leave_block(self) -> None:
        self.split = None
        self._role = ""

    def _attend(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_attending:  # through a patch that chained its override to ours
            return _through(self._patch, stock)(*args, **kwargs)
        self._is_attending = True
        try:
            function = functools.partial(self._kernel, stock) if self._kernel else stock
            if self.split is None:
                return _through(self._patch, function)(*args, **kwargs)
            route = _Route(function, stock.__name__, self._kernel, self._role)
            return self.split.attend(route, *args, **kwargs)
        finally:
            self._is_attending = False

    def _with_override(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self.split or (self._kernel and not self._patch):
            kwargs.setdefault("transformer_options", {OVERRIDE: self.override})
        return function(*args, **kwargs)


def _run_in_role(
    router: AttentionRouter, role: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    router._role = role
    if role == SELF_ATTENTION:
        router.has_self_attended = True
    result = forward(*args, **kwargs)
    router._role = ""
    return result


def try_kernels(device: torch.device) -> None:
    """Finds the kernel by which Ring merges at start-up, since a trial waits for the device. Other
    head widths than FLUX's and Wan's are tried on first use."""
    partial_kernel(device, torch.float32, _HEAD_WIDTH)


@dataclass(frozen=True)
class _Route:
    """Where one attention call comes from, and what would compute it without a split."""

    function: Any
    stock_name: str
    xfuser: XfuserKernel | None
    role: str


@dataclass
class SplitAttention:
    """Stands in for attention during one block."""

    partition: Partition
    groups: TokenGroups
    patch: Any
    """Another attention override, which runs beneath the exchange."""
    mask: Any
    """The mask over the full sequence, where the plan takes the block's own away."""
    repeats: int
    quantizes: bool
    """Whether the model rounds activations to a narrow format."""
    self_attention_calls: int = 0

    def attend(
        self, route: _Route, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        heads, kwargs = name_arguments(args, kwargs)
        if route.role:
            return self._across_workers(route, q, k, v, heads, kwargs)
        kernel = _through(self.patch, route.function)
        worker = self.groups.tokens.rank
        dim = 2 if kwargs.get("skip_reshape") else 1
        if not self.patch or q.shape[dim] != self.partition.count(worker):
            return kernel(q, k, v, heads, **kwargs)
        # An override may treat cross-attention's queries by position, as regional prompts do.
        output = kernel(self.partition.spread(q, worker, 0.0, dim), k, v, heads, **kwargs)
        return self.partition.take(output, worker, 2 if kwargs.get("skip_output_reshape") else 1)

    def _across_workers(
        self, route: _Route, q: Tensor, k: Tensor, v: Tensor, heads: int, kwargs: dict[str, Any]
    ) -> Tensor:
        q, k, v = split_heads((q, k, v), heads, kwargs)
        mask = kwargs.pop("mask", None)
        kwargs.pop("enable_gqa", None)  # the exchange repeats the heads
        self._check(route.role, q, k, v, mask)
        if isinstance(self.mask, list):
            kwargs["low_precision_attention"] = False  # as stock has it for such masks
        function = _through(self.patch, route.function)

        def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            # In the form that the model chose, since an override may rely on it.
            tensors = (q, k, v) if kwargs.get("skip_reshape") else map(merge_heads, (q, k, v))
            masked = {} if mask is None else {"mask": mask}
            output: Tensor = function(*tensors, q.shape[1], **kwargs, **masked)
            if kwargs.get("skip_output_reshape"):
                return output
            return split_heads([output], q.shape[1], {})[0]

        if route.role == SPLIT_KEYS:
            partial = self._partial(route, q, kwargs)
            output = attention_to_split_keys(q, k, v, self.partition, self.groups, kernel, partial)
            return in_form_of(output, kwargs)
        self.self_attention_calls += 1
        if k.shape[1] == q.shape[1]:
            k = k[:, :: self.repeats]
            v = v[:, :: self.repeats]
        output = split_attention(
            q,
            k,
            v,
            partition=self.partition,
            groups=self.groups,
            kernel=kernel,
            partial=self._partial(route, q, kwargs) if self.groups.ring.size > 1 else None,
            mask=mask if self.mask is None else self.mask,
            in_order=self.patch is not None,
        )
        return in_form_of(output, kwargs)

    def _check(self, role: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        own = self.partition.count(self.groups.tokens.rank)
        is_self = role == SELF_ATTENTION
        if k.shape != v.shape or k.shape[2] != own or (is_self and q.shape[2] != own):
            raise PlanError(
                f"attention got queries {tuple(q.shape)} and keys {tuple(k.shape)}, where the "
                f"plan expects {own} tokens"
            )
        if mask is not None and (not is_self or mask.shape[-1] != self.partition.total):
            raise PlanError(f"attention got a mask {tuple(mask.shape)} for which there is no rule")

    def _partial(self, route: _Route, q: Tensor, kwargs: dict[str, Any]) -> Partial | None:
        """The kernel by which Ring may merge. With None, it gathers the keys."""
        if self.patch:
            return None
        if route.xfuser:
            kernel = route.xfuser.partial(q.device, q.dtype, q.shape[-1])
        elif route.stock_name not in _PLAIN_KERNELS or self.quantizes or q.element_size() < 4:
            return None  # see Note [Same sums]
        else:
            kernel = partial_kernel(q.device, q.dtype, q.shape[-1])
        if kernel is None:
            _say_ring_gathers(q.device.type, q.dtype)
            return None
        return lambda q, k, v: kernel(q, k, v, kwargs.get("scale"))


def _through(override: Any, function: Any) -> Any:
    return functools.partial(override, function) if override else function


@functools.cache
def _say_ring_gathers(kind: str, dtype: torch.dtype) -> None:
    logging.warning(
        "the %s attention kernel on %s gives no right log-sum-exp, so keys and values are "
        "gathered before attention runs.",
        dtype_name(dtype),
        kind,
    )

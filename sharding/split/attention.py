"""Meets a model at its calls of ComfyUI's attention functions.

They are replaced in the files that import them, for the length of a call. ComfyUI's own hook, the
`optimized_attention_override`, would not do: some models pass it no options, and setting it turns
off the kernel that a file names. So the original function runs beneath the exchange, and chooses
between the file's kernel and its own as it does on one device.

A patch's override runs above the exchange, on split tensors, and so sees all rows, heads and
tokens. The kernel that it calls arrives here again, or at `libraries`.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import torch
from torch import Tensor

from ..checkpoint.dtypes import dtype_name
from ..parallel.sequence.attention import Kernel, Plain
from ..parallel.sequence.kernels import partial_kernel
from ..parallel.sequence.ring import Partial
from .call import SplitCall
from .forms import in_form_of, merge_heads, name_arguments, split_heads
from .rules.exchanges import attend
from .tensor import SplitTensor, is_split
from .xfuser import XfuserKernel

OPTIONS = "transformer_options"
OVERRIDE = "optimized_attention_override"
_PAST_OVERRIDE = "_inside_attn_wrapper"
"""The argument by which ComfyUI marks a call that an override has made."""

_PLAIN_KERNELS = {
    f"attention_{name}" for name in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")
}
"""ComfyUI's kernels that compute plain attention, so that torch's can stand in under Ring. Others,
such as Sage, quantize, and are kept by gathering the keys and values for them."""
_PLAIN_OPTIONS = {
    OPTIONS, "attn_precision", "skip_reshape", "skip_output_reshape", "scale", "enable_gqa",
    "low_precision_attention", "preferred_attention",
}  # fmt: skip
"""Any other option might depend on a query's position, as a window does."""

_WRAPPER = comfy.ldm.modules.attention.wrap_attn(print).__code__
"""The code that all of ComfyUI's attention functions share."""
_HEAD_WIDTH = 128


def _innermost() -> tuple[Any, Any]:
    return comfy.ops.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention


_STOCKS_INNERMOST = _innermost()


class AttentionCall:
    """One call of an attention function. As a kernel, it computes any part of that call."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        xfuser: XfuserKernel | None,
    ) -> None:
        self._function = function
        self._xfuser = xfuser
        # From 0.31 on they may come in containers, so that a kernel can free them.
        self._held = args[:3]
        self._heads, self.options = name_arguments(args[3:], kwargs)
        self.mask: Tensor | None = self.options.pop("mask", None)
        patch = (self.options.get(OPTIONS) or {}).get(OVERRIDE)
        preferred = getattr(self.options.get("preferred_attention"), "function", None)
        # torch's kernel may stand in for ComfyUI's only while no node has replaced what that calls.
        is_replaced = _innermost() != _STOCKS_INNERMOST
        self.needs_order = bool(patch or preferred or is_replaced) or any(
            value is not None and value is not False
            for name, value in self.options.items()
            if name not in _PLAIN_OPTIONS
        )
        """Whether the kernel must see every query, in its place."""
        if xfuser:
            override = functools.partial(_beneath, patch, xfuser)
            self.options[OPTIONS] = {**(self.options.get(OPTIONS) or {}), OVERRIDE: override}

    def peek(self) -> list[Tensor]:
        return [held if isinstance(held, Tensor) else held.peek() for held in self._held]

    def take(self) -> list[Tensor]:
        """The queries, keys and values, as [batch, heads, tokens, width]."""
        return list(split_heads(list(map(_taken, self._held)), self._heads, self.options))

    def as_it_came(self) -> Any:
        return self._function(*self._held, self._heads, mask=self.mask, **self.options)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        options = dict(self.options)
        heads = q.shape[1]
        if k.shape[1] == heads:  # the exchange repeats the heads of keys and values
            options.pop("enable_gqa", None)
        # In the form that the model chose, since an override may rely on it.
        tensors = (q, k, v) if options.get("skip_reshape") else map(merge_heads, (q, k, v))
        output: Tensor = self._function(*tensors, heads, mask=mask, **options)
        return output if options.get("skip_output_reshape") else split_heads([output], heads, {})[0]

    @property
    def kernel(self) -> Kernel:
        is_plain = self._function.__name__ in _PLAIN_KERNELS
        return Plain(self) if is_plain and not (self.needs_order or self._xfuser) else self

    def in_models_form(self, output: Tensor) -> Tensor:
        return in_form_of(output, self.options)

    def partial(self, q: Tensor, quantizes: bool) -> Partial | None:
        """The kernel by which parts of the keys may be merged. With None, they are gathered.
        `quantizes` is whether the model rounds activations to a narrow format."""
        if self.needs_order:
            return None
        if self._xfuser:
            kernel = self._xfuser.partial(q.device, q.dtype, q.shape[-1])
        elif self._function.__name__ not in _PLAIN_KERNELS or quantizes or q.element_size() < 4:
            return None  # see Note [Same sums]
        else:
            kernel = partial_kernel(q.device, q.dtype, q.shape[-1])
        if kernel is None:
            _say_ring_gathers(q.device.type, q.dtype)
            return None
        return lambda q, k, v: kernel(q, k, v, self.options.get("scale"))


Route = Callable[[AttentionCall], Any]
"""Computes one call, and gives what ComfyUI's function would."""


def attend_split(call: AttentionCall, running: Sequence[SplitCall], quantizes: bool) -> Any:
    """Computes a call whose tensors may be split, by rows or by tokens."""
    if not any(type(tensor) is SplitTensor for tensor in (*call.peek(), call.mask)):
        with ExitStack() as stack:
            for each in running:
                stack.enter_context(each.computing_alone())
            return call.as_it_came()
    q, k, v = call.take()
    own = q.local if is_split(q) and q.source.call.splits_rows else q
    tokens = next((each for each in running if not each.splits_rows), None)
    merges = tokens and (tokens.groups.ring.size > 1 or not is_split(own))
    partial = call.partial(q, quantizes) if merges else None
    return call.in_models_form(attend(q, k, v, call.mask, call.kernel, partial, call.needs_order))


class AttentionInterceptor:
    def __init__(self) -> None:
        """Make it after the model, whose files must have been imported."""
        self._route: Route | None = None
        self._xfuser: XfuserKernel | None = None
        self._is_attending = False
        files = (vars(m) for name, m in list(sys.modules.items()) if name.startswith("comfy."))
        self._places = [
            (namespace, name, value)
            for namespace in files
            for name, value in namespace.items()
            if type(value) is FunctionType and value.__code__ is _WRAPPER
        ]
        # They stay the same for all calls, or compiled blocks would see a change.
        self._stand_ins = {function: self._stand_in(function) for *_, function in self._places}

    @contextmanager
    def routing(
        self,
        route: Route | None,
        xfuser: XfuserKernel | None = None,
    ) -> Iterator[None]:
        """A patch that is unpickled inside, with no `route`, finds the stand-ins in its imports."""
        self._route = route
        self._xfuser = xfuser
        for namespace, name, function in self._places:
            namespace[name] = self._stand_ins[function]
        try:
            yield
        finally:
            self._route = None
            for namespace, name, function in self._places:
                namespace[name] = function

    def _stand_in(self, function: Any) -> Any:
        def intercept(*args: Any, **kwargs: Any) -> Any:
            if not self._takes(args):
                return function(*args, **kwargs)
            if _PAST_OVERRIDE in kwargs:
                return kernel(*args, **kwargs)
            if OVERRIDE in (kwargs.get(OPTIONS) or {}):
                # Given containers, ComfyUI would go round the override, straight to a kernel.
                return with_override(*map(_taken, args[:3]), *args[3:], **kwargs)
            return self._routed(function, args, kwargs)

        @functools.wraps(function.__wrapped__)
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if not self._takes(args):
                return function.__wrapped__(*args, **kwargs)
            options = {k: v for k, v in (kwargs.get(OPTIONS) or {}).items() if k != OVERRIDE}
            kwargs.pop(_PAST_OVERRIDE, None)
            return self._routed(function, args, {**kwargs, OPTIONS: options})

        with_override = comfy.ldm.modules.attention.wrap_attn(kernel)
        stand_in = torch.compiler.disable(intercept)
        stand_in.__name__ = function.__name__
        stand_in.__wrapped__ = kernel  # by which a patch gets at a kernel, around any override
        return stand_in

    def _takes(self, args: tuple[Any, ...]) -> bool:
        return self._route is not None and not self._is_attending and len(args) >= 3

    def _routed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._route
        self._is_attending = True
        try:
            return self._route(AttentionCall(function, args, kwargs, self._xfuser))
        finally:
            self._is_attending = False


def try_kernels(device: torch.device) -> None:
    """Finds the kernel by which Ring merges at start-up, since a trial waits for the device. Other
    head widths than FLUX's and Wan's are tried on first use."""
    partial_kernel(device, torch.float32, _HEAD_WIDTH)


def _taken(held: Any) -> Tensor:
    tensor: Tensor = held if isinstance(held, Tensor) else held.take()
    return tensor


def _beneath(patch: Any, xfuser: XfuserKernel, stock: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = functools.partial(xfuser, stock)
    return patch(kernel, *args, **kwargs) if patch else kernel(*args, **kwargs)


@functools.cache
def _say_ring_gathers(kind: str, dtype: torch.dtype) -> None:
    logging.warning(
        "the %s attention kernel on %s gives no right log-sum-exp, so keys and values are "
        "gathered before attention runs.",
        dtype_name(dtype),
        kind,
    )

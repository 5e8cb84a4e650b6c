"""Runs another library's function on split tensors. It may be compiled code, which takes pointers.

A trial finds out whether it is an attention kernel, such as SageAttention's: one that treats each
row and each head by itself. That runs beneath the exchange. Anything else gets gathered tensors.
The trial has the real number of tokens, by which a kernel may choose its way, but only two heads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tensor import gather_to_one_split, tensors_in, whole
from . import attention_rules, trials
from .operations import on_all_tokens

_FEW = 2
_QUERY_BLOCK = 256
"""A kernel may round its queries in blocks of up to so many, which is not to count as mixing."""


@dataclass(frozen=True)
class _Verdict:
    heads_dim: int
    needs_order: bool
    """Whether a query's result depends on its place, or on the other queries."""
    mixes_queries: bool
    """Whether it depends on the others."""


def run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in(args, kwargs)
    split = gather_to_one_split(tensors)
    verdict = None
    if (
        split
        and len(tensors) > 2
        and all(t.ndim == 4 and t.is_floating_point() for t in tensors[:3])
    ):
        extras = whole(tensors[3:], function.__name__)
        key = (function, trials.form_of(args), trials.form_of(kwargs))
        kernel = functools.partial(_Kernel, function, args, kwargs, tensors[0].shape, extras)
        verdict = split[0].source.call.agreed(key, lambda: _judge(kernel, tensors[:3]))
    if verdict is None:
        return on_all_tokens(function, function.__name__, args, kwargs)

    q, k, v = (tensor.transpose(1, verdict.heads_dim) for tensor in tensors[:3])
    places = _places(q) if extras else None
    output = attention_rules.attend(
        q,
        k,
        v,
        places,
        kernel(verdict.heads_dim),
        in_order=verdict.needs_order,
        mixes_queries=verdict.mixes_queries,
    )
    return output.transpose(1, verdict.heads_dim)


@dataclass(frozen=True)
class _Kernel:
    """The function, for any of its call's rows and heads, as [batch, heads, tokens, width]."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    shape: Sequence[int]
    extras: list[Tensor]
    """Its tensors after the values, such as a mask."""
    heads_dim: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, places: Tensor | None) -> Tensor:
        """`places` are the part of `_places` that goes with `q`."""
        given = [tensor.transpose(1, self.heads_dim) for tensor in (q, k, v)]
        given += [self._part(extra, places) for extra in self.extras if places is not None]
        output: Tensor = trials.call_with(self.function, self.args, self.kwargs, given)
        return output.transpose(1, self.heads_dim)

    def _part(self, extra: Tensor, places: Tensor) -> Tensor:
        heads = self.shape[self.heads_dim]
        row, head = divmod(int(places.min()), heads)
        if extra.ndim == 1 and len(extra) == heads:
            return extra[head : head + places.shape[1]]
        if extra.ndim > 2 and len(extra) == self.shape[0]:
            extra = extra[row : row + len(places)]
        if extra.ndim > 2 and extra.shape[1] == heads:
            extra = extra[:, head : head + places.shape[1]]
        return extra.contiguous()


def _places(q: Tensor) -> Tensor:
    """Numbers the rows and heads, as a mask, which the exchange cuts as it cuts them."""
    return torch.arange(len(q) * q.shape[1]).view(len(q), -1, 1, 1)


def _judge(kernel_for: Callable[[int], _Kernel], qkv: Sequence[Tensor]) -> _Verdict | None:
    heads_dim = min((1, 2), key=lambda dim: qkv[0].shape[dim] + qkv[1].shape[dim])
    device = qkv[0].device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for dim in (heads_dim, 3 - heads_dim):
            found = trials.unless_it_raises(functools.partial(_try, kernel_for(dim), qkv))
            if found:
                return found
    return None


def _try(kernel: _Kernel, qkv: Sequence[Tensor]) -> _Verdict | None:
    shapes = [(len(t), t.shape[kernel.heads_dim], t.shape[3 - kernel.heads_dim]) for t in qkv]
    rows, heads, queries = shapes[0]
    repeats, odd = divmod(heads, shapes[1][1])
    if odd or shapes[1] != shapes[2] or shapes[1][0] != rows:
        return None
    few = min(_FEW, shapes[1][1])
    q, k, v = (
        trials.made_up((min(_FEW, rows), few * times, shape[2], t.shape[3]), t, number)
        for number, (t, shape, times) in enumerate(zip(qkv, shapes, (repeats, 1, 1), strict=True))
    )
    places = torch.arange(rows * heads).view(rows, heads, 1, 1)[: len(q), : q.shape[1]]
    full = kernel(q, k, v, places)
    if full.shape != q.shape or full.dtype != q.dtype:
        return None
    q, k, v, places, wanted = (tensor[-1:, -1:] for tensor in (q, k, v, places, full))
    if not _is_close(kernel(q, k, v, places), wanted):
        return None

    def keeps_queries_apart() -> bool:
        some = torch.arange(queries - 1, -1, -3, device=q.device)
        return _is_close(kernel(q[:, :, some], k, v, places), wanted[:, :, some])

    def ignores_other_queries() -> bool:
        half = queries // 2 // _QUERY_BLOCK * _QUERY_BLOCK or queries // 2
        alone = torch.cat([q[:, :, :half], torch.zeros_like(q[:, :, half:])], 2)
        return _is_close(kernel(alone, k, v, places)[:, :, :half], wanted[:, :, :half])

    is_plain = not kernel.extras and trials.unless_it_raises(keeps_queries_apart)
    mixes = not is_plain and not ignores_other_queries()
    return _Verdict(kernel.heads_dim, needs_order=not is_plain, mixes_queries=mixes)


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    rounding = max(torch.finfo(wanted.dtype).eps / 2, 1e-5)
    return bool((found.float() - wanted.float()).norm() <= rounding * wanted.float().norm())

"""A patch's attention override, in a block that a written plan has split.

Attention is outside the compiled graph. So for as long as the override runs, the block's own
queries, keys and values can be split tensors, as under a learned plan. Beneath the exchange, it
would see only some heads, and be called once for each chunk of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...parallel.tokens.call import SplitCall
from ...parallel.tokens.tensor import is_split, order_of, whole
from ..attention import AttentionCall, attend_split
from ..detours import detouring
from .attention import SELF_ATTENTION, AttentionRouter, SplitAttention

_TOKENS = 2
_CAUSE = "the end of an attention override"


class Overrides:
    """For one forward. Give `route` and `lift` to the `AttentionInterceptor`."""

    def __init__(self, router: AttentionRouter, tokens: SplitCall) -> None:
        self._router = router
        self._tokens = tokens
        self._is_running = False

    def route(self, call: AttentionCall) -> Any:
        split = self._router.split
        if split and self._is_running:
            return attend_split(call, [self._tokens], split.quantizes)
        return self._router.route(call)

    def lift(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        split = self._router.split
        if split is None or self._is_running:
            return function(*args, **kwargs)
        call = AttentionCall(function, args, kwargs, xfuser=None)
        self._tokens.place = f"in {split.path}"
        self._tokens.note_stream(split.partition)
        self._is_running = True
        try:
            with detouring([self._tokens]):
                return call.in_models_form(self._override(call, split))
        finally:
            self._is_running = False

    def _override(self, call: AttentionCall, split: SplitAttention) -> Tensor:
        role = self._router.role
        q, k, v = call.take()
        if role:
            split.admit(call, role, q, k, v)
            k = self._wrap(k, split)
            v = self._wrap(v, split)
        has_own_queries = role == SELF_ATTENTION if role else self._are_own(q, k, split)
        if not has_own_queries:
            output: Tensor = whole(call(q, k, v, call.mask), _CAUSE)
            return output

        q = self._wrap(q, split)
        mask = split.mask if role and split.mask is not None else call.mask
        if isinstance(mask, list):
            output = torch.empty_like(q)
            for band in (band for band in mask if band.start < band.stop):
                queries = slice(band.start, band.stop)
                output[:, :, queries] = call(q[:, :, queries], k, v, band.mask)
        else:
            output = call(q, k, v, mask)
        if is_split(output) and output.axis == _TOKENS and output.partition == split.partition:
            return output.local
        return split.partition.take(whole(output, _CAUSE), self._tokens.group.rank, _TOKENS)

    def _are_own(self, q: Tensor, k: Tensor, split: SplitAttention) -> bool:
        """Whether a cross-attention's queries are the split tokens. Another stream may be as long
        as one worker's share, so all workers must find that."""
        split.cross_attention_calls += 1
        key = (split.path, split.cross_attention_calls, split.partition, k.shape)
        fits = q.shape[_TOKENS] == split.partition.count(self._tokens.group.rank)
        return bool(self._tokens.agreed(key, lambda: fits)) and fits

    def _wrap(self, own: Tensor, split: SplitAttention) -> Tensor:
        return self._tokens.wrap(own, _TOKENS, split.partition, order_of(own))

"""Attention in a block that a written plan has split. The plan says which calls span the tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import PlanError
from ...parallel.mesh import TokenGroups
from ...parallel.sequence.attention import attention_to_split_keys, split_attention
from ...parallel.sequence.partition import Partition
from ...weights.structure import late_bound
from ..attention import AttentionCall

SELF_ATTENTION = "self-attention"
SPLIT_KEYS = "split keys"
"""The roles that a plan gives to a block's submodules. Attention in any other is local."""


class AttentionRouter:
    """Takes one model's attention calls, and sends each to the kernel or across the workers."""

    def __init__(self) -> None:
        self.split: SplitAttention | None = None
        """The present block's attention, if that block is split."""
        self.has_self_attended = False
        """Whether the present block has called its self-attention."""
        self.role = ""

    def give_role(self, module: torch.nn.Module, role: str) -> None:
        # With hooks in place of a wrapper, torch.compile would take each block for a new one.
        module.forward = functools.partial(_run_in_role, self, role, late_bound(module, "forward"))

    def enter_block(self, split: SplitAttention, attends_itself: bool) -> None:
        """With `attends_itself`, the block has no submodule for self-attention."""
        self.split = split
        self.role = SELF_ATTENTION if attends_itself else ""
        self.has_self_attended = attends_itself

    def leave_block(self) -> None:
        self.split = None
        self.role = ""

    def route(self, call: AttentionCall) -> Any:
        return self.split.attend(call, self.role) if self.split else call.as_it_came()


def _run_in_role(
    router: AttentionRouter, role: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    router.role = role
    if role == SELF_ATTENTION:
        router.has_self_attended = True
    result = forward(*args, **kwargs)
    router.role = ""
    return result


@dataclass
class SplitAttention:
    """Stands in for attention during one block."""

    path: str
    partition: Partition
    groups: TokenGroups
    mask: Any
    """The mask over the full sequence, where the plan takes the block's own away."""
    repeats: int
    quantizes: bool
    """Whether the model rounds activations to a narrow format."""
    self_attention_calls: int = 0
    cross_attention_calls: int = 0
    """Those that an override has taken."""

    def attend(self, call: AttentionCall, role: str) -> Any:
        if not role and not call.needs_order:
            return call.as_it_came()
        q, k, v = call.take()
        worker = self.groups.tokens.rank
        if role:
            output = self._across_workers(call, role, q, k, v)
        elif q.shape[2] == self.partition.count(worker):
            # The kernel may treat cross-attention's queries by position, as a window does.
            output = call(self.partition.spread(q, worker, 0.0, 2), k, v, call.mask)
            output = self.partition.take(output, worker, 2)
        else:
            output = call(q, k, v, call.mask)
        return call.in_models_form(output)

    def _across_workers(
        self, call: AttentionCall, role: str, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        self.admit(call, role, q, k, v)
        if role == SPLIT_KEYS:
            partial = call.partial(q, self.quantizes)
            return attention_to_split_keys(q, k, v, self.partition, self.groups, call, partial)
        if k.shape[1] == q.shape[1]:
            k = k[:, :: self.repeats]
            v = v[:, :: self.repeats]
        groups = self.groups.without_ring() if call.needs_order else self.groups
        return split_attention(
            q,
            k,
            v,
            partition=self.partition,
            groups=groups,
            kernel=call.kernel,
            partial=call.partial(q, self.quantizes) if groups.ring.size > 1 else None,
            mask=call.mask if self.mask is None else self.mask,
            in_order=call.needs_order,
        )

    def admit(self, call: AttentionCall, role: str, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Holds a call that spans the tokens to the plan, and counts it."""
        mask = call.mask
        own = self.partition.count(self.groups.tokens.rank)
        is_self = role == SELF_ATTENTION
        if k.shape != v.shape or k.shape[2] != own or (is_self and q.shape[2] != own):
            raise PlanError(
                f"attention got queries {tuple(q.shape)} and keys {tuple(k.shape)}, where the "
                f"plan expects {own} tokens"
            )
        if mask is not None and (not is_self or mask.shape[-1] != self.partition.total):
            raise PlanError(f"attention got a mask {tuple(mask.shape)} for which there is no rule")
        if is_self:
            self.self_attention_calls += 1
        if isinstance(self.mask, list):
            call.options["low_precision_attention"] = False  # as stock has it for such masks

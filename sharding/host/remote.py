"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here.
"""

from __future__ import annotations

import inspect
import logging
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..cluster.pool import POOL, CallStatus
from ..errors import PatchError, ShardweaveError
from ..layout import Layout
from ..model import wire
from ..model.call import Call, shared_objects
from ..model.skeleton import PREFIX, Skeleton
from ..model.torch_state import apply_generators, read_flags, read_generators
from ..planner import Round, plan_round
from ..protocol import Forward, Outcome
from .demands import Demands, demands_of
from .notes import slowdowns
from .outbox import Outbox
from .residence import Residence
from .rows import deal, divisible_rows
from .tampering import Snapshot

log = logging.getLogger("shardweave")

_HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""


@dataclass(frozen=True)
class Request:
    call: Call
    demands: Demands


submit: ContextVar[Callable[[Request], Tensor] | None] = ContextVar("submit", default=None)
"""Where set, takes over a model call, so that it can run beside others."""


class RemoteModel:
    """Shared by all clones of one loader's `MODEL`."""

    def __init__(self, skeleton: Skeleton, layout: Layout, device: torch.device) -> None:
        self.skeleton, self.layout, self.device = skeleton, layout, device
        self.residence = Residence(skeleton, layout, device)
        self.active: Callable[[], Any] = lambda: None
        """The patcher that ComfyUI loaded last."""
        self._heads: int = getattr(skeleton.network, skeleton.plan.heads)
        self._parameters = list(inspect.signature(skeleton.network._forward).parameters)
        self._outbox: Outbox | None = None
        self._said: set[str] = set()

        method = weakref.WeakMethod(self._forward)  # a cycle would delay the model's unloading

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if (bound := method()) is None:
                raise ShardweaveError("The MODEL that this diffusion model belonged to is gone.")
            return bound(*args, **kwargs)

        skeleton.network._forward = torch.compiler.disable(forward)
        self._snapshot = Snapshot(skeleton)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("Shardweave: %s", message)

    def open(self) -> None:
        if self.residence.open():
            self._outbox = None  # these workers have seen none of it

    def end_run(self) -> None:
        self._outbox = None
        self.residence.rest()

    def run(self, requests: Sequence[Request]) -> list[Tensor]:
        """Runs calls side by side. Only a lone call may have patches that make demands."""
        demands = requests[0].demands
        rows = [divisible_rows(request.call) for request in requests]
        together = [1] * len(rows) if demands.rows_together else rows
        plan = plan_round(self.layout, self._heads, together, demands.tokens, POOL.together)
        dealt = zip(requests, plan.parts, strict=True)
        calls = [part for request, parts in dealt for part in deal(request.call, parts)]
        self.residence.reserve(max(map(self._activation_bytes, calls)) / plan.degrees.tokens)
        outcomes = self._send(calls, plan, demands)

        split = any(outcome.split for outcome in outcomes)
        POOL.last_call = CallStatus(
            ulysses=plan.degrees.ulysses if split else 1,
            ring=plan.degrees.ring if split else 1,
            replicas=len(calls),
            attention_bytes=sum(outcome.attention_bytes for outcome in outcomes),
            gathered_bytes=sum(outcome.gathered_bytes for outcome in outcomes),
        )
        for note in slowdowns(self.layout, self._heads, rows, demands, plan, split):
            self.say_once(note)

        answers = [wire.loads(o.result, self.device) for o in outcomes if o.result]
        if generators := answers[0][1]:
            apply_generators(generators, self.device)
        outputs = (output for output, _ in answers)
        return [torch.cat([next(outputs) for _ in range(parts)]) for parts in plan.parts]

    def _forward(self, *args: Any, **kwargs: Any) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled() and torch.is_tensor(args[0]) and args[0].requires_grad:
            raise PatchError("Shardweave computes no gradients. Train with the stock loader.")
        patcher = self._patcher()
        patcher.sync_weights()
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        options = arguments.get("transformer_options") or {}
        arguments["transformer_options"] = {k: v for k, v in options.items() if k not in _HOST_ONLY}
        objects = {k: v for k, v in patcher.object_patches.items() if k.startswith(PREFIX)}
        call = Call(
            arguments,
            {**self._snapshot.changes(objects), **objects},
            patcher.injections,
            patcher.weight_wrapper_patches,
            patcher.force_cast_weights,
        )
        demands = demands_of(call, self.skeleton)
        if demands.rows_together:  # there is code on the workers, which may read these
            call.generators = read_generators(self.device)
            if "model_sampling" in patcher.object_patches:
                call.objects["model_sampling"] = patcher.object_patches["model_sampling"]
        request = Request(call, demands)
        take_over = submit.get()
        return take_over(request) if take_over else self.run([request])[0]

    def _activation_bytes(self, call: Call) -> float:
        """ComfyUI's own estimate, with the inputs that it counts, such as references."""
        model = self.skeleton.model
        shapes = {
            name: [t.shape for t in tree_leaves(call.arguments.get(name)) if isinstance(t, Tensor)]
            for name in model.memory_usage_factor_conds
        }
        return float(model.memory_required(call.arguments["x"].shape, shapes))

    def _patcher(self) -> Any:
        patcher = self.skeleton.model.current_patcher or self.active()
        if patcher is None:
            raise ShardweaveError("The model was called before ComfyUI loaded it.")
        return patcher

    def _send(self, calls: list[Call], plan: Round, demands: Demands) -> list[Outcome]:
        if self._outbox is None:
            patcher = self._patcher()
            names = {id(v): name for name, v in shared_objects(self.skeleton, patcher).items()}
            while patcher := patcher.parent:
                names[id(patcher)] = "patcher"
            self._outbox = Outbox(self.device, names)
        try:
            packed, parcel = self._outbox.pack(calls)
            number = self.residence.number
            request = Forward(number, plan.degrees, packed, parcel, demands.reach, read_flags())
            cancelled = comfy.model_management.processing_interrupted
            outcomes = self.residence.call("forward", request, cancelled=cancelled)
            if cancelled() or None in outcomes:
                comfy.model_management.interrupt_current_processing(False)
                raise comfy.model_management.InterruptProcessingException
            return outcomes
        except BaseException:
            self.end_run()
            raise

"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either.
"""

from __future__ import annotations

import inspect
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..cluster.pool import POOL
from ..cluster.status import CallStatus, RunStatus
from ..costs import Round, TokenSplit
from ..errors import PatchError, PlanError, ShardweaveError
from ..layout import Layout
from ..model import wire
from ..model.call import Call, shared_objects
from ..model.skeleton import PREFIX, Skeleton
from ..model.torch_state import apply_generators, read_flags, read_generators
from ..protocol import Forward, Outcome
from . import rows
from .demands import Demands, demands_of
from .notes import slowdowns
from .outbox import Outbox
from .pooling import call_pool
from .residence import Residence
from .tampering import Snapshot
from .workload import work_of

log = logging.getLogger("shardweave")

_HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""
_NO_SPLIT = "Its weights are sharded and its rows go to replicas, but its tokens are not split."
_NOT_A_NUMBER = "the result holds NaN, as it would if tokens were mixed between blocks"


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
        entry = getattr(skeleton.network, skeleton.entry)
        self._parameters = list(inspect.signature(entry).parameters)
        self._order = tuple(skeleton.blocks)
        self._outbox: Outbox | None = None
        self._spent = RunStatus()
        self._planned = skeleton.plan is not None
        """False for the rest of a run, once a call has not behaved as the plan says."""
        self._said: set[str] = set()
        self._reasons: set[str] = set()

        method = weakref.WeakMethod(self._forward)  # a cycle would delay the model's unloading

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if (bound := method()) is None:
                raise ShardweaveError("The MODEL that this diffusion model belonged to is gone.")
            return bound(*args, **kwargs)

        setattr(skeleton.network, skeleton.entry, torch.compiler.disable(forward))
        self._snapshot = Snapshot(skeleton)
        if skeleton.misfit:
            self._say_misfit(skeleton.misfit)
        elif not skeleton.plan and layout.workers > 1:
            self.say_once(f"there is no plan for {type(skeleton.network).__name__}. {_NO_SPLIT}")

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("Shardweave: %s", message)

    def open(self) -> None:
        if self.residence.open():
            self._outbox = None  # these workers have seen none of it

    def end_run(self) -> None:
        if self._spent.calls:
            POOL.last_run, self._spent = self._spent, RunStatus()
            log.info("Shardweave: %s", POOL.last_run)
        self._outbox, self._planned = None, self.skeleton.plan is not None
        self._reasons.clear()
        self.residence.rest()

    def run(self, requests: Sequence[Request]) -> list[Tensor]:
        """Runs calls side by side. Only a lone call may have patches that make demands."""
        demands, calls = requests[0].demands, [request.call for request in requests]
        allowed = demands.tokens if self._planned else TokenSplit.NONE
        work = work_of(self.skeleton, calls, bool(demands.rows_together), allowed)
        work = replace(work, has_whole_blocks=bool(demands.whole))
        plan, reason = self.residence.reserve(work)
        if reason not in self._reasons:
            self._reasons.add(reason)
            log.info("Shardweave: %s", reason)
        dealt = zip(calls, plan.parts, strict=True)
        outcomes = self._send([part for c, n in dealt for part in rows.deal(c, n)], plan, demands)

        split = any(outcome.split for outcome in outcomes)
        results = (outcomes[plan.members(seat)[0]].result for seat in plan.seats)
        answers = [wire.loads(result, self.device) for result in results if result]
        misfit = max(outcome.misfit for outcome in outcomes)
        if not misfit and split and not demands.rows_together and _has_nan(answers):
            misfit = _NOT_A_NUMBER
        if misfit:
            return self._run_unsplit(requests, misfit)

        POOL.last_call = CallStatus(
            ulysses=plan.degrees.ulysses if split else 1,
            ring=plan.degrees.ring if split else 1,
            replicas=len(plan.seats),
            attention_bytes=sum(outcome.spent.attention_bytes for outcome in outcomes),
            gathered_bytes=sum(outcome.spent.gathered_bytes for outcome in outcomes),
            reason=reason,
        )
        for note in slowdowns(self.layout, work, demands, plan, split, self._planned):
            self.say_once(note)
        if order := max(outcome.order for outcome in outcomes):
            self._order = tuple(dict.fromkeys((*order, *self._order)))
        if generators := answers[0][1]:
            apply_generators(generators, self.device)
        outputs = (output for output, _ in answers)
        return [rows.join([next(outputs) for _ in range(parts)]) for parts in plan.parts]

    def _run_unsplit(self, requests: Sequence[Request], misfit: str) -> list[Tensor]:
        if patch := requests[0].demands.rows_together:  # it may have changed its state by now
            self.end_run()
            raise PlanError(
                f"With {patch}, the model does not behave as its plan says: {misfit}. Use a "
                "layout with ulysses=1 and ring=1."
            )
        self._say_misfit(misfit)
        self._planned = False
        return self.run(requests)

    def _say_misfit(self, misfit: str) -> None:
        name = type(self.skeleton.network).__name__
        self.say_once(f"the plan for {name} does not fit this ComfyUI: {misfit}. {_NO_SPLIT}")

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
            patcher.force_cast_weights and not patcher.follows_dynamic_vram,  # as in stock
            _compile_settings(patcher.model_options.get("torch_compile_kwargs")),
        )
        demands = demands_of(call, self.skeleton)
        if demands.rows_together:  # there is code on the workers, which may read these
            call.generators = read_generators(self.device)
            if "model_sampling" in patcher.object_patches:
                call.objects["model_sampling"] = patcher.object_patches["model_sampling"]
        request = Request(call, demands)
        take_over = submit.get()
        return take_over(request) if take_over else self.run([request])[0]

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
        began, residence = time.perf_counter(), self.residence
        try:
            packed, parcel = self._outbox.pack(calls)
            request = Forward(
                *(residence.number, plan.degrees, plan.shares),
                calls=dict(zip(plan.seats, packed, strict=True)),
                alone=plan.is_alone(residence.placement),
                parcel=parcel,
                reach=demands.reach,
                torch_flags=read_flags(),
                attention=self.layout.attention,
                wire=self.layout.wire,
                order=self._order,
                one_lap=self._planned and not demands.rows_together,
            )
            outcomes: list[Outcome] = call_pool("forward", request, advice=residence.advice)
        except BaseException:
            self.end_run()
            raise
        crossed = (*packed, *parcel.tensors.values(), parcel.objects, *(o.result for o in outcomes))
        spent = [outcome.spent for outcome in outcomes]
        self._spent.add(spent, time.perf_counter() - began, sum(map(len, crossed)))
        return outcomes


def _has_nan(answers: Any) -> bool:
    return any(leaf.isnan().any() for leaf in tree_leaves(answers) if isinstance(leaf, Tensor))


def _compile_settings(stock: dict[str, Any] | None) -> dict[str, Any] | None:
    """Attention breaks the graph. And stock's filter on guards is left out: it would let a block
    that was compiled without a patch run again as if there were none."""
    if stock is None:
        return None
    options = {k: v for k, v in (stock.get("options") or {}).items() if k != "guard_filter_fn"}
    return {**stock, "options": options or None, "fullgraph": False}

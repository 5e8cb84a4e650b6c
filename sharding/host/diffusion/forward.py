"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either.
"""

from __future__ import annotations

import bisect
import inspect
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...components.diffusion.cache import CacheSender, shared_objects
from ...components.diffusion.component import DiffusionModel
from ...components.diffusion.messages import PREFIX, ForwardInputs, ForwardOutputs, ModelCall
from ...errors import PatchError, PlanError, ShardweaveError
from ...layout import Layout
from ...model import serialize
from ...model.structure import entry_of, plan_mismatch
from ...model.torch_state import apply_generators, read_generators
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...protocol.messages import CallResult
from ...split.constraints import PatchConstraints
from ..runtime import Runtime
from ..status import CallStatus, RunStatus
from ..weight_manager import WeightManager
from . import slowdowns
from .patches import constraints_of
from .tampering import Snapshot
from .workload import join_rows, split_rows, workload_of

log = logging.getLogger("shardweave")

_HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""
_NO_SPLIT = "Its weights are sharded and its rows go to replicas, but its tokens are not split."
_NOT_A_NUMBER = "the result holds NaN, as it would if tokens were mixed between blocks"
_TOKEN_COUNTS = range(64, 1 << 21, 64)
"""The lengths of call that `batch_bytes` considers."""


@dataclass(frozen=True)
class PendingCall:
    call: ModelCall
    constraints: PatchConstraints


submit: ContextVar[Callable[[PendingCall], Tensor] | None] = ContextVar("submit", default=None)
"""Where set, takes over a model call, so that it can run beside others."""


@dataclass
class _Run:
    """The state of one sampling run."""

    has_plan: bool
    """False for the rest of the run, once a call has not behaved as the plan says."""
    cache: CacheSender | None = None
    status: RunStatus = field(default_factory=RunStatus)
    logged_reasons: set[str] = field(default_factory=set)
    batch_bytes: dict[Workload, float] = field(default_factory=dict)


class RemoteModel:
    """All clones of one loader's `MODEL` share this."""

    def __init__(
        self, runtime: Runtime, component: DiffusionModel, layout: Layout, device: torch.device
    ) -> None:
        self.component = component
        self.skeleton = component.build()
        self.layout = layout
        self.device = device
        self.weights = WeightManager(runtime, component, self.skeleton, layout, device)
        self.loaded_patcher: Callable[[], Any] = lambda: None
        """A weak reference to the patcher that ComfyUI loaded last."""
        self._runtime = runtime
        self._said: set[str] = set()
        self._run = _Run(has_plan=self.skeleton.plan is not None)

        network = self.skeleton.network
        entry = entry_of(network)
        self._parameters = list(inspect.signature(getattr(network, entry)).parameters)
        method = weakref.WeakMethod(self._forward)  # a cycle would delay the model's unloading

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if (bound := method()) is None:
                raise ShardweaveError("The MODEL that this diffusion model belonged to is gone.")
            return bound(*args, **kwargs)

        setattr(network, entry, torch.compiler.disable(forward))
        self._snapshot = Snapshot(self.skeleton)
        if self.skeleton.plan is None:
            if plan := component.find_plan(type(network)):
                self._say_mismatch(plan_mismatch(plan, network))
            elif layout.workers > 1:
                self.say_once(f"there is no plan for {type(network).__name__}. {_NO_SPLIT}")

    def _forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stock's sampler arrives here, at every step."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled() and torch.is_tensor(args[0]) and args[0].requires_grad:
            raise PatchError("Shardweave computes no gradients. Train with the stock loader.")
        patcher = self._patcher()
        patcher.sync_weights()
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        options = arguments.get("transformer_options") or {}
        arguments["transformer_options"] = {k: v for k, v in options.items() if k not in _HOST_ONLY}
        objects = {k: v for k, v in patcher.object_patches.items() if k.startswith(PREFIX)}
        call = ModelCall(
            arguments=arguments,
            objects={**self._snapshot.changes(objects), **objects},
            injections=patcher.injections,
            weight_functions=patcher.weight_wrapper_patches,
            force_cast=patcher.force_cast_weights and not patcher.follows_dynamic_vram,  # as stock
            compile=_compile_settings(patcher.model_options.get("torch_compile_kwargs")),
        )
        constraints = constraints_of(call, self.skeleton)
        if constraints.on_workers:  # that code may read these
            call.generators = read_generators(self.device)
            if "model_sampling" in patcher.object_patches:
                call.objects["model_sampling"] = patcher.object_patches["model_sampling"]
        pending = PendingCall(call, constraints)
        take_over = submit.get()
        return take_over(pending) if take_over else self.run([pending])[0]

    def run(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        """Runs calls side by side. Only a lone call may have patches on the workers."""
        calls = [each.call for each in pending]
        constraints = pending[0].constraints
        work = workload_of(self.skeleton, calls, constraints, self._run.has_plan)
        schedule, reason = self.weights.reserve(work)
        if reason not in self._run.logged_reasons:
            self._run.logged_reasons.add(reason)
            log.info("Shardweave: %s", reason)
        pairs = zip(calls, schedule.parts, strict=True)
        parts = [part for call, count in pairs for part in split_rows(call, count)]

        results = self._call_workers(parts, schedule, constraints)

        firsts = (results[schedule.members(r)[0]].outputs for r in schedule.busy_replicas)
        predictions = [serialize.loads(o.prediction, self.device) for o in firsts if o.prediction]
        outputs = [prediction.output for prediction in predictions]
        was_split = any(result.outputs.was_split for result in results)
        mismatch = max(result.outputs.mismatch for result in results)
        if not mismatch and was_split and not constraints.on_workers and _has_nan(outputs):
            mismatch = _NOT_A_NUMBER
        if mismatch:
            return self._run_unsplit(pending, mismatch)

        self._report(work, constraints, schedule, reason, results)
        if generators := predictions[0].generators:
            apply_generators(generators, self.device)
        in_order = iter(outputs)
        return [join_rows([next(in_order) for _ in range(count)]) for count in schedule.parts]

    def _call_workers(
        self, calls: list[ModelCall], schedule: Schedule, constraints: PatchConstraints
    ) -> list[CallResult[ForwardOutputs]]:
        if self._run.cache is None:
            self._run.cache = self._new_cache()
        began = time.perf_counter()
        try:
            serialized, cache_update = self._run.cache.pack(calls)
            inputs = ForwardInputs(
                calls=dict(zip(schedule.busy_replicas, serialized, strict=True)),
                cache_update=cache_update,
                constraints=constraints,
                attention=self.layout.attention,
            )
            keeps_order = self._run.has_plan and not constraints.on_workers
            results = self.weights.call(schedule, inputs, keeps_order)
        except BaseException:
            self.end_run()
            raise
        self._run.status.add(
            costs=[result.cost for result in results],
            seconds=time.perf_counter() - began,
            transport_bytes=inputs.nbytes + sum(result.outputs.nbytes for result in results),
        )
        return results

    def open(self) -> None:
        if not self.weights.open():
            return
        self._run.cache = None  # these workers have seen none of it
        # Inputs are cast here, and this process's device need not be among the workers'.
        if self.skeleton.dtypes.compute != self.skeleton.model.get_dtype_inference():
            self.skeleton.model.manual_cast_dtype = self.skeleton.dtypes.compute

    def end_run(self) -> None:
        if self._run.status.calls:
            self._runtime.note_run(self._run.status)
            log.info("Shardweave: %s", self._run.status)
        self._run = _Run(has_plan=self.skeleton.plan is not None)
        self.weights.end_run()

    def batch_bytes(self, like: Workload) -> float:
        """The most activations, by ComfyUI's estimate, for which the planner has room in a call
        `like` this one, with any number of tokens."""
        if like not in self._run.batch_bytes:
            has_room_for = self.weights.room_test()
            bytes_per_token = like.row_bytes / like.tokens

            def is_too_large(tokens: int) -> bool:
                return not has_room_for(
                    replace(like, tokens=tokens, row_bytes=bytes_per_token * tokens)
                )

            tokens = _TOKEN_COUNTS.step * bisect.bisect_left(_TOKEN_COUNTS, True, key=is_too_large)
            self._run.batch_bytes[like] = sum(like.rows) * bytes_per_token * tokens
        return self._run.batch_bytes[like]

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("Shardweave: %s", message)

    def _run_unsplit(self, pending: Sequence[PendingCall], mismatch: str) -> list[Tensor]:
        if patch := pending[0].constraints.on_workers:  # it may have changed its state by now
            self.end_run()
            raise PlanError(
                f"With {patch}, the model does not behave as its plan says: {mismatch}. Use a "
                "layout with ulysses=1 and ring=1."
            )
        self._say_mismatch(mismatch)
        self._run.has_plan = False
        return self.run(pending)

    def _say_mismatch(self, mismatch: str) -> None:
        name = type(self.skeleton.network).__name__
        self.say_once(f"the plan for {name} does not fit this ComfyUI: {mismatch}. {_NO_SPLIT}")

    def _report(
        self,
        work: Workload,
        constraints: PatchConstraints,
        schedule: Schedule,
        reason: str,
        results: Sequence[CallResult[ForwardOutputs]],
    ) -> None:
        was_split = any(result.outputs.was_split for result in results)
        status = CallStatus(
            ulysses=schedule.degrees.ulysses if was_split else 1,
            ring=schedule.degrees.ring if was_split else 1,
            replicas=len(schedule.busy_replicas),
            attention_bytes=sum(result.cost.attention_bytes for result in results),
            gathered_bytes=sum(result.cost.gathered_bytes for result in results),
            reason=reason,
        )
        self._runtime.note_call(status)
        for message in slowdowns.of_rows(
            self.layout, work, constraints, schedule, self._run.has_plan
        ):
            self.say_once(message)
        if self._run.has_plan:
            for message in slowdowns.of_tokens(self.layout, constraints, schedule, was_split):
                self.say_once(message)

    def _patcher(self) -> Any:
        patcher = self.skeleton.model.current_patcher or self.loaded_patcher()
        if patcher is None:
            raise ShardweaveError("The model was called before ComfyUI loaded it.")
        return patcher

    def _new_cache(self) -> CacheSender:
        patcher = self._patcher()
        names = {id(value): name for name, value in shared_objects(self.skeleton, patcher).items()}
        while patcher := patcher.parent:
            names[id(patcher)] = "patcher"
        return CacheSender(self.device, names)


def _has_nan(outputs: Any) -> bool:
    return any(leaf.isnan().any() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))


def _compile_settings(stock: dict[str, Any] | None) -> dict[str, Any] | None:
    """Attention breaks the graph. And stock's filter on guards is left out: it would let a block
    that was compiled without a patch run again as if there were none."""
    if stock is None:
        return None
    options = {k: v for k, v in (stock.get("options") or {}).items() if k != "guard_filter_fn"}
    return {**stock, "options": options or None, "fullgraph": False}

"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either.
"""

from __future__ import annotations

import bisect
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...components.diffusion.cache import CacheSender, shared_objects
from ...components.diffusion.component import WEIGHT_DTYPES, DiffusionModel
from ...components.diffusion.messages import (
    NETWORK,
    PREFIX,
    ForwardInputs,
    ForwardOutputs,
    ModelCall,
    Prediction,
)
from ...errors import PatchError, PlanError, ShardweaveError
from ...layout import Layout
from ...model import serialize
from ...model.structure import entry_of, plan_mismatch
from ...model.torch_state import apply_generators, read_generators
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...protocol.messages import CallResult
from ...split.attention import OPTIONS
from ...split.constraints import PatchConstraints
from ...split.report import SplitReport
from ..remote import Remote, weakly
from ..runtime import Runtime
from ..status import CallStatus, RunStatus
from ..tampering import Snapshot
from . import slowdowns
from .patches import constraints_of
from .preparation import Preparation
from .workload import join_rows, split_rows, workload_of

log = logging.getLogger("shardweave")

_HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""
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

    trusts_plan: bool = True
    """False for the rest of the run, once a call has not behaved as the written plan says."""
    cache: CacheSender | None = None
    status: RunStatus = field(default_factory=RunStatus)
    logged_reasons: set[str] = field(default_factory=set)
    batch_bytes: dict[Workload, float] = field(default_factory=dict)
    side_by_side_pays: dict[Workload, bool] = field(default_factory=dict)


class RemoteModel(Remote[ForwardInputs, ForwardOutputs]):
    def __init__(
        self, runtime: Runtime, component: DiffusionModel, layout: Layout, device: torch.device
    ) -> None:
        super().__init__(runtime, component, component.build(), layout, device)
        self.component = component
        self._run = _Run()

        network = self.skeleton.network
        entry = entry_of(network)
        self._parameters = list(inspect.signature(getattr(network, entry)).parameters)
        self._preparation = Preparation(network, self.weights.layers)
        setattr(network, entry, torch.compiler.disable(weakly(self._forward)))
        self.skeleton.model.extra_conds = weakly(self._extra_conds)
        self._snapshot = Snapshot(network, NETWORK)
        name = type(network).__name__
        if self.skeleton.plan is None and (plan := component.find_plan(type(network))):
            self._say_mismatch(plan_mismatch(plan, network))
        if not self.skeleton.splits_tokens and layout.workers > 1:
            self.say_once(
                f"the blocks of {name} convolve, so its tokens are not split. Its weights are "
                "sharded, and its rows go to replicas."
            )

    def _extra_conds(self, **kwargs: Any) -> Any:
        """Stock's sampler arrives here once for each prompt."""
        model = self.skeleton.model
        with self._preparation.diverting(self._run_method):
            return type(model).extra_conds(model, **kwargs)

    def _run_method(self, name: str, arguments: dict[str, Any]) -> Any:
        self._patcher().sync_weights()
        call = replace(self._call_with(arguments), method=name, compile=None)
        schedule = self.weights.reserve_aside()
        results = self._call_workers([call], schedule, PatchConstraints(), keeps_order=False)
        [prediction] = self._predictions(results, schedule)
        return prediction.output

    def _forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stock's sampler arrives here, at every step."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled() and torch.is_tensor(args[0]) and args[0].requires_grad:
            raise PatchError("Shardweave computes no gradients. Train with the stock loader.")
        patcher = self._patcher()
        patcher.sync_weights()
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        call = self._call_with({**arguments, OPTIONS: _for_workers(arguments.get(OPTIONS))})
        constraints = constraints_of(call, self.skeleton)
        if constraints.on_workers:  # that code may read these
            call.generators = read_generators(self.device)
            if "model_sampling" in patcher.object_patches:
                call.objects["model_sampling"] = patcher.object_patches["model_sampling"]
        pending = PendingCall(call, constraints)
        take_over = submit.get()
        return take_over(pending) if take_over else self.run([pending])[0]

    def constraints_under(self, options: dict[str, Any]) -> PatchConstraints:
        """Those that a call with these `transformer_options` would have."""
        return constraints_of(self._call_with({OPTIONS: _for_workers(options)}), self.skeleton)

    def run(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        """Runs calls side by side. Only a lone call may have patches on the workers."""
        calls = [each.call for each in pending]
        constraints = pending[0].constraints
        work = workload_of(self.skeleton, calls, constraints)
        schedule, reason = self.weights.reserve(work)
        if reason not in self._run.logged_reasons:
            self._run.logged_reasons.add(reason)
            log.info("Shardweave: %s", reason)
        pairs = zip(calls, schedule.parts, strict=True)
        parts = [part for call, count in pairs for part in split_rows(call, count)]

        has_order = self.skeleton.plan is not None and self._run.trusts_plan
        keeps_order = has_order and not (constraints.on_workers or calls[0].compile)
        results = self._call_workers(parts, schedule, constraints, keeps_order)

        predictions = self._predictions(results, schedule)
        outputs = [prediction.output for prediction in predictions]
        split = results[schedule.members(schedule.busy_replicas[0])[0]].outputs.split
        mismatch = max(result.outputs.mismatch for result in results)
        if not mismatch and split.is_written and not constraints.on_workers and _has_nan(outputs):
            mismatch = _NOT_A_NUMBER
        if mismatch:
            return self._run_without_plan(pending, mismatch)

        self._report(work, constraints, schedule, reason, split, results)
        if generators := predictions[0].generators:
            apply_generators(generators, self.device)
        in_order = iter(outputs)
        return [join_rows([next(in_order) for _ in range(count)]) for count in schedule.parts]

    def run_the_faster_way(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        """Runs calls side by side, or else in turn, each split among all workers."""
        work = workload_of(self.skeleton, [each.call for each in pending], pending[0].constraints)
        verdicts = self._run.side_by_side_pays
        if work not in verdicts:
            verdicts[work] = self.weights.side_by_side_pays(work)
        return self.run(pending) if verdicts[work] else [self.run([one])[0] for one in pending]

    def _call_with(self, arguments: dict[str, Any]) -> ModelCall:
        patcher = self._patcher()
        objects = {k: v for k, v in patcher.object_patches.items() if k.startswith(PREFIX)}
        return ModelCall(
            arguments=arguments,
            objects={**self._snapshot.changes(objects), **objects},
            injections=patcher.injections,
            weight_functions=patcher.weight_wrapper_patches,
            force_cast=patcher.force_cast_weights and not patcher.follows_dynamic_vram,  # as stock
            compile=_compile_settings(patcher.model_options.get("torch_compile_kwargs")),
        )

    def _predictions(
        self, results: Sequence[CallResult[ForwardOutputs]], schedule: Schedule
    ) -> list[Prediction]:
        firsts = (results[schedule.members(r)[0]].outputs for r in schedule.busy_replicas)
        return [serialize.loads(o.prediction, self.device) for o in firsts if o.prediction]

    def _call_workers(
        self,
        calls: list[ModelCall],
        schedule: Schedule,
        constraints: PatchConstraints,
        keeps_order: bool,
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
                trusts_plan=self._run.trusts_plan,
            )
            results = self.weights.call(schedule, inputs, keeps_order, stage="sampling")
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
        self._run = _Run()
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

    def compute_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.skeleton.model.get_dtype_inference()
        return dtype

    def load_stock(self) -> Any:
        return self.component.load_stock(dict(WEIGHT_DTYPES[self.component.weight_dtype]))

    def _run_without_plan(self, pending: Sequence[PendingCall], mismatch: str) -> list[Tensor]:
        if patch := pending[0].constraints.on_workers:  # it may have changed its state by now
            self.end_run()
            raise PlanError(
                f"With {patch}, the compiled model does not behave as its plan says: {mismatch}. "
                "Remove the compile node, or use a layout with ulysses=1 and ring=1."
            )
        self._say_mismatch(mismatch)
        self._run.trusts_plan = False
        return self.run(pending)

    def _say_mismatch(self, mismatch: str) -> None:
        self.say_once(
            f"the written plan for {type(self.skeleton.network).__name__} does not fit this "
            f"ComfyUI: {mismatch}. A learned plan takes its place."
        )

    def _report(
        self,
        work: Workload,
        constraints: PatchConstraints,
        schedule: Schedule,
        reason: str,
        split: SplitReport,
        results: Sequence[CallResult[ForwardOutputs]],
    ) -> None:
        status = CallStatus(
            ulysses=schedule.degrees.ulysses if split.was_split else 1,
            ring=schedule.degrees.ring if split.was_split else 1,
            replicas=len(schedule.busy_replicas),
            attention_bytes=sum(result.cost.attention_bytes for result in results),
            gathered_bytes=sum(result.cost.gathered_bytes for result in results),
            reason=f"{reason} {split}" if split.was_split else reason,
        )
        self._runtime.note_call(status)
        if split.was_split:
            self._runtime.note_split(self.component.file, str(split))
        skeleton = self.skeleton
        for message in (
            *slowdowns.of_rows(self.layout, work, constraints, schedule, skeleton.splits_tokens),
            *slowdowns.of_tokens(self.layout, constraints, schedule, split, len(skeleton.blocks)),
        ):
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


def _for_workers(options: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (options or {}).items() if key not in _HOST_ONLY}


def _has_nan(outputs: Any) -> bool:
    return any(leaf.isnan().any() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))


def _compile_settings(stock: dict[str, Any] | None) -> dict[str, Any] | None:
    """Attention breaks the graph. And stock's filter on guards is left out: it would let a block
    that was compiled without a patch run again as if there were none."""
    if stock is None:
        return None
    options = {k: v for k, v in (stock.get("options") or {}).items() if k != "guard_filter_fn"}
    return {**stock, "options": options or None, "fullgraph": False}

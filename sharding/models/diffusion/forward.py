"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either. Where a node has replaced `forward`, the whole
call of the network goes to the workers.
"""

from __future__ import annotations

import bisect
import inspect
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...errors import PatchError, ShardweaveError
from ...host.remote import Remote, weakly
from ...host.runtime import Runtime
from ...host.status import CallStatus, RunStatus
from ...layout import Layout
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...planner.search import Decision
from ...protocol.messages import CallResult
from ...split.constraints import PatchConstraints
from ...split.report import SplitReport
from ...weights.structure import entry_of, plan_mismatch
from .authors import Authors
from .cache import shared_objects
from .calls import CallWriter
from .component import WEIGHT_DTYPES, DiffusionModel
from .messages import ForwardInputs, ForwardOutputs, ModelCall, Prediction
from .patches import constraints_of
from .preparation import Preparation
from .slowdowns import Slowdowns
from .state import RunState
from .workload import join_rows, keeps_rows_together, split_rows, workload_of

log = logging.getLogger("shardweave")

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
    state: RunState | None = None
    authors: Authors | None = None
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
        parameters = list(inspect.signature(getattr(network, entry)).parameters)
        self._preparation = Preparation(network, self.weights.layers)
        setattr(network, entry, torch.compiler.disable(weakly(self._forward)))
        vars(network)["_call_impl"] = torch.compiler.disable(weakly(self._call_network))
        self.skeleton.model.extra_conds = weakly(self._extra_conds)
        self._calls = CallWriter(network, parameters)
        self._gathers: dict[str, bool] = {}
        """For the patches inside the blocks, whether any call with them has needed all tokens."""
        if self.skeleton.plan is None and (plan := component.find_plan(type(network))):
            self._say_mismatch(plan_mismatch(plan, network))

    def _extra_conds(self, **kwargs: Any) -> Any:
        """Stock's sampler arrives here once for each prompt."""
        model = self.skeleton.model
        with self._preparation.diverting(self._run_method):
            return type(model).extra_conds(model, **kwargs)

    def _run_method(self, name: str, arguments: dict[str, Any]) -> Any:
        self._patcher().sync_weights()
        call = self._calls.method(self._patcher(), name, arguments)
        schedule = self.weights.reserve_aside()
        results = self._call_workers([call], schedule, PatchConstraints(), keeps_order=False)
        [prediction] = self._predictions(results, schedule)
        return prediction.output

    def _call_network(self, *args: Any, **kwargs: Any) -> Any:
        """torch's `Module.__call__` arrives here."""
        network = self.skeleton.network
        if self._calls.is_forward_replaced():
            return self._step(args, kwargs, replaces_forward=True)
        return type(network)._call_impl(network, *args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stock's sampler arrives here, at every step."""
        return self._step(args, kwargs, replaces_forward=False)

    def _step(self, args: Any, kwargs: dict[str, Any], replaces_forward: bool) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled() and torch.is_tensor(args[0]) and args[0].requires_grad:
            raise PatchError("Shardweave computes no gradients. Train with the stock loader.")
        patcher = self._patcher()
        patcher.sync_weights()
        call, with_leftovers = self._calls.step(patcher, args, kwargs, replaces_forward)
        constraints = constraints_of(call, self.skeleton, self._authors())
        if constraints.on_workers:  # that code may read these
            call = with_leftovers
            call.generators = read_generators(self.device)
            if "model_sampling" in patcher.object_patches:
                call.objects["model_sampling"] = patcher.object_patches["model_sampling"]
        pending = PendingCall(call, constraints)
        take_over = submit.get()
        return take_over(pending) if take_over else self.run([pending])[0]

    def run(self, pending: Sequence[PendingCall], is_in_order: bool = True) -> list[Tensor]:
        """Unless the one call `is_in_order`, as stock makes them, no patch may change its state."""
        calls = [each.call for each in pending]
        constraints = _constraints(pending)
        work = self._workload(pending)
        # The first call with a patch has had room for the worst, which it may not have needed.
        may_move = self._run.status.calls == 1 and bool(constraints.inside_blocks)
        decision, reason = self.weights.reserve(work, may_move)
        schedule = decision.schedule
        if reason not in self._run.logged_reasons:
            self._run.logged_reasons.add(reason)
            log.info("Shardweave: %s", reason)
        counts = (1,) if _is_one_program(calls, constraints) else schedule.parts
        pairs = zip(calls, counts, strict=True)
        parts = [part for call, count in pairs for part in split_rows(call, count)]

        has_order = self.skeleton.plan is not None and self._run.trusts_plan
        keeps_order = has_order and not (constraints.on_workers or calls[0].compile)
        results = self._call_workers(parts, schedule, constraints, keeps_order)

        predictions = self._predictions(results, schedule)
        outputs = [prediction.output for prediction in predictions]
        first = schedule.members(min(schedule.busy_replicas))[0]
        split = results[first].outputs.split
        mismatch = max(result.outputs.mismatch for result in results)
        is_suspect = split.is_written and _has_nan(outputs)
        if not mismatch and is_suspect and not _has_nan([call.arguments for call in calls]):
            mismatch = _NOT_A_NUMBER
        if mismatch:
            return self._run_without_plan(pending, is_in_order, mismatch)

        replies = [result.outputs for result in results]
        if constraints.on_workers and not is_in_order:
            self._state().require_unchanged(parts, predictions, replies, constraints.on_workers)
        self._state().take_changes(replies, first)
        if generators := predictions[0].generators:
            apply_generators(generators, self.device)
        self._report(pending, decision, reason, split, results)
        in_order = iter(outputs)
        return [join_rows([next(in_order) for _ in range(count)]) for count in counts]

    def run_side_by_side(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        return self.run(pending, is_in_order=False)

    def run_the_faster_way(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        """Runs calls side by side, or else in turn, each split among all workers."""
        work = self._workload(pending)
        verdicts = self._run.side_by_side_pays
        if work not in verdicts:
            verdicts[work] = self.weights.side_by_side_pays(work)
        if verdicts[work]:
            return self.run_side_by_side(pending)
        return [self.run_side_by_side([one])[0] for one in pending]

    def may_run_side_by_side(self) -> bool:
        """Whether this step's prompts may, for all that the run has shown of its patches."""
        return self._state().begin_step()

    def _workload(self, pending: Sequence[PendingCall]) -> Workload:
        constraints = _constraints(pending)
        patch = constraints.inside_blocks
        may_gather = bool(patch) and self._gathers.get(patch, True)
        return workload_of(self.skeleton, [each.call for each in pending], constraints, may_gather)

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
        """There is a call for each busy replica, or one that they all run."""
        busy = schedule.busy_replicas
        is_one_program = _is_one_program(calls, constraints)
        state = self._state()
        began = time.perf_counter()
        try:
            serialized, cache_update = state.pack(
                calls, [w for r in busy for w in schedule.members(r)], bool(constraints.on_workers)
            )
            inputs = ForwardInputs(
                calls=dict(zip(busy, itertools.cycle(serialized))),
                cache_update=cache_update,
                stale_ranks=state.stale_ranks,
                constraints=constraints,
                layers=schedule.layers,
                attention=self.layout.attention,
                trusts_plan=self._run.trusts_plan,
            )
            results = self.weights.call(schedule, inputs, keeps_order, "sampling", is_one_program)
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
        if self._run.state:
            self._run.state.abandon()
        # Inputs are cast here, and this process's device need not be among the workers'.
        if self.skeleton.dtypes.compute != self.skeleton.model.get_dtype_inference():
            self.skeleton.model.manual_cast_dtype = self.skeleton.dtypes.compute

    def end_run(self) -> None:
        if self._run.status.calls:
            self._runtime.note_run(self._run.status)
            log.info("Shardweave: %s", self._run.status)
        state = self._run.state
        self._run = _Run()
        if state:
            state.close(is_lazy=True)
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

    def _run_without_plan(
        self, pending: Sequence[PendingCall], is_in_order: bool, mismatch: str
    ) -> list[Tensor]:
        self._state().close()  # a patch may have changed its state on the workers by now
        self._say_mismatch(mismatch)
        self._run.trusts_plan = False
        return self.run(pending, is_in_order)

    def _say_mismatch(self, mismatch: str) -> None:
        self.say_once(
            f"the written plan for {type(self.skeleton.network).__name__} does not fit this "
            f"ComfyUI: {mismatch}. A learned plan takes its place."
        )

    def _report(
        self,
        pending: Sequence[PendingCall],
        decision: Decision,
        reason: str,
        split: SplitReport,
        results: Sequence[CallResult[ForwardOutputs]],
    ) -> None:
        schedule = decision.schedule
        constraints = _constraints(pending)
        if patch := constraints.inside_blocks:
            self._gathers[patch] = self._gathers.get(patch, False) or bool(split.findings)
        status = CallStatus(
            ulysses=schedule.degrees.ulysses if split.was_split else 1,
            ring=schedule.degrees.ring if split.was_split else 1,
            replicas=len(schedule.busy_replicas),
            attention_bytes=sum(result.cost.attention_bytes for result in results),
            gathered_bytes=sum(result.cost.gathered_bytes for result in results),
            reason=f"{reason} {split}" if split.was_split or split.findings else reason,
        )
        self._runtime.note_call(status)
        if split.was_split:
            self._runtime.note_split(self.component.file, str(split))
        rows_together = ""
        if self._state().steps_in_turn:
            rows_together = "it keeps state from call to call, and so the prompts ran in turn"
        elif keeps_rows_together(pending[0].call, constraints):
            rows_together = "it must see all rows, which compiled blocks cannot share"
        slowdowns = Slowdowns(
            skeleton=self.skeleton,
            layout=self.layout,
            decision=decision,
            constraints=constraints,
            split=split,
            authors=self._authors(),
            rows_together=rows_together,
        )
        # Many a patch only leaves its settings on the layers, which costs one step in one job.
        for notice in slowdowns.notices(with_idle=self._state().steps_in_turn != 1):
            self._runtime.job.notify(notice)
        if (part := self._calls.compiled_part(self._patcher())) is not None:
            slowdown = "It compiles the model in ComfyUI's process, which has no effect."
            remedy = "Use TorchCompileModel, which the workers follow."
            self.notify(slowdown, remedy, cause=self._authors().of_patch(part))

    def _patcher(self) -> Any:
        patcher = self.skeleton.model.current_patcher or self.loaded_patcher()
        if patcher is None:
            raise ShardweaveError("The model was called before ComfyUI loaded it.")
        return patcher

    def _authors(self) -> Authors:
        self._run.authors = self._run.authors or Authors(self._patcher())
        return self._run.authors

    def _state(self) -> RunState:
        if self._run.state is None:
            patcher = self._patcher()
            shared = shared_objects(self.skeleton, patcher, self._calls.stand_in)
            aliases: dict[int, Hashable] = {}
            while patcher := patcher.parent:
                aliases[id(patcher)] = "patcher"
            snapshot = self._calls.snapshot
            self._run.state = RunState(self.weights, snapshot, self.device, shared, aliases)
        return self._run.state


def _constraints(pending: Sequence[PendingCall]) -> PatchConstraints:
    """A prompt may have patches of its own."""
    each = (astuple(one.constraints) for one in pending)
    return PatchConstraints(*map(max, zip(*each, strict=True)))


def _is_one_program(calls: Sequence[ModelCall], constraints: PatchConstraints) -> bool:
    """Under a patch, all replicas run the one call, and its rows are split as it runs."""
    return bool(constraints.needs_all_rows) and len(calls) == 1


def _has_nan(outputs: Any) -> bool:
    return any(leaf.isnan().any() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))

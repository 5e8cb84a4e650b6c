"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either. Where a node has replaced `forward`, the whole
call of the network goes to the workers.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...changes.snapshot import is_own_method
from ...changes.verdict import NeedsStock
from ...host.authors import Authors
from ...host.remote import BorrowedRun, Remote
from ...host.status import CallStatus
from ...monkeypatch import StandIn, on_instance
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...planner.search import Decision
from ...protocol.messages import CallResult
from ...split.attention import OPTIONS
from ...split.constraints import PatchConstraints
from ...split.report import SplitReport
from ...weights.structure import late_bound
from . import prompts
from .cache import shared_objects
from .calls import CallWriter, method_call
from .lockstep import PendingCall, submit
from .messages import PREFIX, ForwardInputs, ForwardOutputs, ModelCall, Prediction
from .patches import constraints_of
from .preparation import Preparation
from .slowdowns import Slowdowns
from .state import RunState
from .workload import batch_of_two, join_rows, split_rows, workload_of

log = logging.getLogger("shardweave")

_BATCH_MARGIN = 1.5
"""The margin that stock's `calc_cond_batch` applies."""
_TOKEN_COUNTS = range(64, 1 << 21, 64)
"""The lengths of call that `_most_activations` considers."""


class RemoteModel(Remote[ForwardInputs, ForwardOutputs]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.calls = CallWriter(self.detector.network)
        self.methods_on_workers: set[str] = set()
        self.gathers: dict[str, bool] = {}
        """For the patches inside the blocks, whether any call with them has needed all tokens."""

    def begin(self, patcher: Any, owner: Any) -> SamplingRun:
        return SamplingRun(self, patcher, owner)


class SamplingRun(BorrowedRun[ForwardInputs, ForwardOutputs]):
    takes_code = True
    remote: RemoteModel

    def __init__(self, remote: RemoteModel, patcher: Any, model_options: Any) -> None:
        super().__init__(remote, patcher)
        self.model = patcher.model
        if patcher.load_device.type != "cpu":  # Select Model Device may have named another
            self.device = patcher.load_device
        self._model_options = model_options
        self._mirrored: RunState | None = None
        self._logged_reasons: set[str] = set()
        self._batch_bytes: dict[Workload, float] = {}
        self._side_by_side_pays: dict[Workload, bool] = {}
        self._compiled: list[torch.nn.Module] = []

    @functools.cached_property
    def _authors(self) -> Authors:
        return Authors(self.patcher)

    def stand_in(self) -> None:
        network = self.network
        entry = self.remote.calls.entry
        self._stand_in = StandIn(torch.compiler.disable(self._forward))
        self.undo.callback(delattr, self, "_stand_in")  # a cycle would delay the model's unloading
        on_network = {"_call_impl": StandIn(torch.compiler.disable(self._call_network))}
        if entry not in vars(network) or is_own_method(network, entry, vars(network)[entry]):
            on_network[entry] = self._stand_in
        self.undo.enter_context(on_instance(network, **on_network))
        extra_conds = StandIn(self._extra_conds, late_bound(self.model, "extra_conds"))
        self.undo.enter_context(on_instance(self.model, extra_conds=extra_conds))
        if self._model_options is not None:
            self.undo.enter_context(
                prompts.side_by_side_in(
                    self._model_options, self, self.may_run_side_by_side, self.run_the_faster_way
                )
            )
        self.undo.callback(self._close_state)

    def load(self) -> None:
        self.open()
        super().load()
        # Inputs are cast here, and this process's device need not be among the workers'.
        compute = self.skeleton.dtypes.compute
        is_patched = "manual_cast_dtype" in self.patcher.object_patches
        if compute != self.skeleton.model.get_dtype_inference() and not is_patched:
            self.undo.enter_context(on_instance(self.model, manual_cast_dtype=compute))
        self.sync_weights(show_progress=True)

    def _extra_conds(self, stock: Callable[..., Any], **kwargs: Any) -> Any:
        """Stock's sampler arrives here once for each prompt."""
        preparation = Preparation(self.network, self.remote.layers, self.remote.methods_on_workers)
        with preparation.diverting(self._prepare) if self.is_active else contextlib.nullcontext():
            return stock(**kwargs)

    def _prepare(self, name: str, arguments: dict[str, Any]) -> Any:
        ours = functools.partial(self._run_method, name, arguments)
        return self.or_stock(ours, lambda: getattr(self.network, name)(**arguments))

    def _run_method(self, name: str, arguments: dict[str, Any]) -> Any:
        self.sync_weights()
        call = method_call(self.find().changes, name, arguments)
        schedule = self.reserve_aside()
        results = self._call_workers([call], schedule, PatchConstraints())
        [prediction] = self._predictions(results, schedule)
        return prediction.output

    def _call_network(self, *args: Any, **kwargs: Any) -> Any:
        """torch's `Module.__call__` arrives here."""
        stock = functools.partial(type(self.network)._call_impl, self.network, *args, **kwargs)
        if self.is_active and self.remote.calls.is_forward_replaced(self._stand_in):
            return self.or_stock(lambda: self._step(args, kwargs, replaces_forward=True), stock)
        return stock()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Stock's sampler arrives here, at every step."""
        stock = getattr(type(self.network), self.remote.calls.entry)
        return self.or_stock(
            lambda: self._step(args, kwargs, replaces_forward=False),
            lambda: stock(self.network, *args, **kwargs),
        )

    def _step(self, args: Any, kwargs: dict[str, Any], replaces_forward: bool) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled():
            raise NeedsStock("A node computes gradients through it.")
        self.sync_weights()
        found = self.find()
        call = self.remote.calls.step(self.patcher, found.changes, args, kwargs, replaces_forward)
        # The workers follow a node that leaves its settings, as TorchCompileModel does.
        self._compiled = found.compiled if call.compile is None else []
        constraints = constraints_of(call, self.skeleton, self._authors)
        if constraints.on_workers:  # that code may read these
            call.objects = call.objects | found.for_patches.objects
            call.code = call.code | found.for_patches.code
            call.generators = read_generators(self.device)
            call.on_unlike_cards = len({worker.name for worker in self.runtime.pool.workers}) > 1
        pending = PendingCall(call, constraints)
        take_over = submit.get()
        return take_over(pending) if take_over else self.run([pending])[0]

    def run(self, pending: Sequence[PendingCall], is_in_order: bool = True) -> list[Tensor]:
        """Unless the one call `is_in_order`, as stock makes them, no patch may change its state."""
        if not self.is_active:  # another of the calls that run in step has left for stock
            raise NeedsStock("It has been given back.")
        calls = [each.call for each in pending]
        constraints = _constraints(pending)
        work = self._workload(pending)
        # The first call with a patch has had room for the worst, which it may not have needed.
        may_move = self.status.calls == 1 and bool(constraints.inside_blocks)
        decision, reason = self.reserve(work, may_move)
        schedule = decision.schedule
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            log.info("Shardweave: %s", reason)
        counts = (1,) if _is_one_program(calls, constraints) else schedule.parts
        pairs = zip(calls, counts, strict=True)
        parts = [part for call, count in pairs for part in split_rows(call, count)]

        results = self._call_workers(parts, schedule, constraints)

        predictions = self._predictions(results, schedule)
        outputs = [prediction.output for prediction in predictions]
        first = schedule.members(min(schedule.busy_replicas))[0]
        split = results[first].outputs.split
        self.require_whole_file(outputs)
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
        verdicts = self._side_by_side_pays
        if work not in verdicts:
            verdicts[work] = self.side_by_side_pays(work)
        if verdicts[work]:
            return self.run_side_by_side(pending)
        return [self.run_side_by_side([one])[0] for one in pending]

    def may_run_side_by_side(self) -> bool:
        """Whether this step's prompts may, for all that the run has shown of its patches."""
        return self._state().begin_step()

    def _workload(self, pending: Sequence[PendingCall]) -> Workload:
        constraints = _constraints(pending)
        patch = constraints.inside_blocks
        may_gather = bool(patch) and self.remote.gathers.get(patch, True)
        return workload_of(
            self.skeleton, self.model, [each.call for each in pending], constraints, may_gather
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
                traces=schedule.traces,
                layers=schedule.layers,
                attention=self.layout.attention,
            )
            sent = calls[0].code.keys()
            results = self.call(schedule, inputs, "sampling", is_one_program, sent)
        except BaseException:
            state.close()
            raise
        self.status.add(
            costs=[result.cost for result in results],
            seconds=time.perf_counter() - began,
            transport_bytes=inputs.nbytes + sum(result.outputs.nbytes for result in results),
        )
        return results

    def open(self) -> None:
        if self.weights.open() and self._mirrored:
            self._mirrored.abandon()

    def free_memory(self) -> float:
        """Stock batches prompts if this exceeds its estimate for them, with a margin. So it is
        as much as has that happen wherever the planner has room for the batch."""
        self.open()
        patcher = self.patcher
        is_patched = bool(patcher.model_options[OPTIONS].get("patches")) or any(
            path.startswith(PREFIX) for path in patcher.object_patches
        )
        work = batch_of_two(self.skeleton, self.model, may_gather=is_patched)
        return _BATCH_MARGIN * self._most_activations(work)

    def _most_activations(self, like: Workload) -> float:
        """The most activations, by ComfyUI's estimate, for which the planner has room in a call
        `like` this one, with any number of tokens."""
        if like not in self._batch_bytes:
            has_room_for = self.room_test()
            bytes_per_token = like.row_bytes / like.tokens

            def is_too_large(tokens: int) -> bool:
                return not has_room_for(
                    replace(like, tokens=tokens, row_bytes=bytes_per_token * tokens)
                )

            tokens = _TOKEN_COUNTS.step * bisect.bisect_left(_TOKEN_COUNTS, True, key=is_too_large)
            self._batch_bytes[like] = sum(like.rows) * bytes_per_token * tokens
        return self._batch_bytes[like]

    def compute_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.get_dtype_inference()
        return dtype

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
            self.remote.gathers[patch] = self.remote.gathers.get(patch, False) or bool(
                split.findings
            )
        status = CallStatus(
            ulysses=schedule.degrees.ulysses if split.was_split else 1,
            ring=schedule.degrees.ring if split.was_split else 1,
            replicas=len(schedule.busy_replicas),
            attention_bytes=sum(result.cost.attention_bytes for result in results),
            gathered_bytes=sum(result.cost.gathered_bytes for result in results),
            reason=f"{reason} {split}" if split.was_split or split.findings else reason,
        )
        self.runtime.note_call(status)
        if split.was_split:
            self.runtime.note_split(self.weights.component.file, str(split))
        rows_together = ""
        if self._state().steps_in_turn:
            rows_together = "it keeps state from call to call, and so the prompts ran in turn"
        slowdowns = Slowdowns(
            skeleton=self.skeleton,
            layout=self.layout,
            decision=decision,
            constraints=constraints,
            split=split,
            authors=self._authors,
            rows_together=rows_together,
        )
        # Many a patch only leaves its settings on the layers, which costs one step in one job.
        for notice in slowdowns.notices(with_idle=self._state().steps_in_turn != 1):
            self.job.notify(notice)
        for part in self._compiled[:1]:
            slowdown = "It compiles the model in ComfyUI's process, which has no effect."
            remedy = "Use TorchCompileModel, which the workers follow."
            self.notify(slowdown, remedy, cause=self._authors.of_patch(part))

    def _state(self) -> RunState:
        if self._mirrored is None:
            patcher = self.patcher
            detector = self.remote.detector
            shared = shared_objects(detector.snapshot.modules, patcher, self._stand_in)
            aliases: dict[int, Hashable] = {}
            while patcher := patcher.parent:
                aliases[id(patcher)] = "patcher"
            self._mirrored = RunState(self, detector, self.device, shared, aliases)
        return self._mirrored

    def _close_state(self) -> None:
        state = self._mirrored
        self._mirrored = None
        if state:
            state.close(is_lazy=not self.has_left)


def _constraints(pending: Sequence[PendingCall]) -> PatchConstraints:
    """A prompt may have patches of its own."""
    each = (astuple(one.constraints) for one in pending)
    return PatchConstraints(*map(max, zip(*each, strict=True)))


def _is_one_program(calls: Sequence[ModelCall], constraints: PatchConstraints) -> bool:
    """Under a patch, all replicas run the one call, and its rows are split as it runs."""
    return bool(constraints.needs_all_rows) and len(calls) == 1

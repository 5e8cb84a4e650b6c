"""Stands in for the diffusion model's `_forward`, and has the workers compute it.

`_forward` and not `forward`, so that ComfyUI's wrappers (EasyCache, for one) still run here. A
model that has no `_forward` has no wrappers either. Where a node has replaced `forward`, the whole
call of the network goes to the workers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import comfy.model_management
import torch
from torch import Tensor

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...changes.snapshot import is_own_method
from ...changes.sweep import Entries
from ...changes.verdict import NeedsStock
from ...host.origins import Origins
from ...host.remote import COMPILES_IN_VAIN, BorrowedRun, Remote
from ...host.status import CallStatus, RunStatus
from ...monkeypatch import StandIn, on_instance
from ...monkeypatch.comfyui import MAY_RECORD_ALLOCATIONS
from ...planner.inputs import Workload, joined
from ...planner.schedule import Schedule
from ...planner.search import Decision
from ...protocol.messages import CallResult
from ...protocol.request import Request
from ...split.attention_arguments import OPTIONS
from ...split.constraints import PatchConstraints
from ...split.findings import SplitReport
from ...weights.structure import late_bound
from ...worker.interface import WorkerApi
from . import steps
from .cache import shared_objects
from .calls import CallWriter, constraints_of, method_call
from .messages import PREFIX, SCHEDULE, ForwardInputs, ForwardOutputs, ModelCall, PendingCall
from .planning import Planning
from .preparation import Preparation
from .slowdowns import Slowdowns
from .state import RunState
from .steps import Results, Scheduled, Sent
from .workload import batch_of_two, join_rows, workload_of

log = logging.getLogger("shardweave")

_BATCH_MARGIN = 1.5
"""The margin that stock's `calc_cond_batch` applies."""

Ranks = tuple[int, ...]

Describe = Callable[["SamplingRun", Any], PendingCall]
"""Describes a call of the network for a run, and the patcher of the sampler that makes it."""
hand_over: ContextVar[Callable[[SamplingRun, Describe], Any] | None] = ContextVar(
    "shardweave_hand_over", default=None
)
"""Where set, it takes over this thread's model calls, so that they can run beside others."""


class Company(Protocol):
    """The later samplers that run beside a run's own. The scheduler has the details."""

    def may_share(self) -> bool: ...
    def compute(self, pending: PendingCall) -> Any: ...
    def make_way(self) -> None: ...


class RemoteModel(Remote[ForwardInputs, ForwardOutputs]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.calls = CallWriter(self.detector.network)
        self.methods_on_workers: set[str] = set()
        self.gathers: dict[str, bool] = {}
        """For the patches inside the blocks, whether any call with them has needed all tokens."""
        self.spoilers = Counter[str]()
        """For each patch, the runs in which its state has spoiled a step that had company."""

    def begin(self, patcher: Any, owner: Any) -> SamplingRun:
        return SamplingRun(self, patcher)


class SamplingRun(BorrowedRun[ForwardInputs, ForwardOutputs]):
    takes_code = True
    remote: RemoteModel

    def __init__(self, remote: RemoteModel, patcher: Any) -> None:
        super().__init__(remote, patcher)
        self.model = patcher.model
        if patcher.load_device.type != "cpu":  # Select Model Device may have named another
            self.device = patcher.load_device
        self.company: Company | None = None
        self._everyone = tuple(range(self.layout.workers))
        self._states: dict[Ranks, RunState] = {}
        self._logged_reasons: set[str] = set()
        self._workloads: dict[Hashable, Workload] = {}
        self._reported: object = None
        """All that the latest notices were made from."""
        self.planning = Planning(self.weights)
        self._compiled: list[torch.nn.Module] = []

    @functools.cached_property
    def _origins(self) -> Origins:
        return Origins(self.patcher)

    def stand_in(self) -> None:
        network = self.network
        entry = self.remote.calls.entry
        self._stand_in = StandIn(torch.compiler.disable(self._forward))
        self.undo.callback(delattr, self, "_stand_in")  # a cycle would delay the model's unloading
        on_network = {"_call_impl": StandIn(torch.compiler.disable(self._call_network))}
        if entry not in vars(network) or is_own_method(network, entry, vars(network)[entry]):
            on_network[entry] = self._stand_in
        self.undo.enter_context(on_instance(network, **on_network))
        extra_conds = StandIn(self.extra_conds, late_bound(self.model, "extra_conds"))
        self.undo.enter_context(on_instance(self.model, extra_conds=extra_conds))
        self.undo.callback(self._close_states)

    def load(self) -> None:
        self.open()
        super().load()
        # Inputs are cast here, and this process's device need not be among the workers'.
        compute = self.skeleton.dtypes.compute
        is_patched = "manual_cast_dtype" in self.patcher.object_patches
        if compute != self.skeleton.model.get_dtype_inference() and not is_patched:
            self.undo.enter_context(on_instance(self.model, manual_cast_dtype=compute))
        self.sync_weights(show_progress=True)

    def extra_conds(self, stock: Callable[..., Any], **kwargs: Any) -> Any:
        """Stock's sampler arrives here once for each prompt."""
        preparation = Preparation(self.network, self.remote.layers, self.remote.methods_on_workers)
        with preparation.diverting(self._prepare) if self.is_active else contextlib.nullcontext():
            return stock(**kwargs)

    def _prepare(self, name: str, arguments: dict[str, Any]) -> Any:
        ours = functools.partial(self._run_method, name, arguments)
        return self.or_stock(ours, lambda: getattr(self.network, name)(**arguments))

    def _run_method(self, name: str, arguments: dict[str, Any]) -> Any:
        if self.company:
            self.company.make_way()
        self.sync_weights()
        found = self.find()
        call = method_call(found.changes, name, arguments)
        schedule = self.planning.on_one_worker()
        results = self._call_workers([call], schedule, PatchConstraints(), found.replaced)
        [output] = self._predictions(results, schedule)
        return output

    def _call_network(self, *args: Any, **kwargs: Any) -> Any:
        """torch's `Module.__call__` arrives here."""
        stock: Any = type(self.network)._call_impl
        token = MAY_RECORD_ALLOCATIONS.set(False)
        try:
            if self.is_active and self.remote.calls.is_forward_replaced(self._stand_in):
                return self._step_or_stock(stock, args, kwargs, replaces_forward=True)
            return stock(self.network, *args, **kwargs)
        finally:
            MAY_RECORD_ALLOCATIONS.reset(token)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Stock's sampler arrives here, at every step."""
        stock = getattr(type(self.network), self.remote.calls.entry)
        return self._step_or_stock(stock, args, kwargs, replaces_forward=False)

    def _step_or_stock(self, stock: Any, args: Any, kwargs: Any, replaces_forward: bool) -> Any:
        def by_stock() -> Any:
            named = {name: _with_own_lists(value) for name, value in kwargs.items()}
            return stock(self.network, *map(_with_own_lists, args), **named)

        return self.or_stock(lambda: self._step(args, kwargs, replaces_forward), by_stock)

    def _step(self, args: Any, kwargs: dict[str, Any], replaces_forward: bool) -> Any:
        def describe(run: SamplingRun, patcher: Any) -> PendingCall:
            return run.describe(patcher, args, kwargs, replaces_forward)

        if take_over := hand_over.get():
            return take_over(self, describe)
        pending = describe(self, self.patcher)
        return self.company.compute(pending) if self.company else self.run([pending])[0]

    def describe(self, patcher: Any, args: Any, kwargs: Any, replaces_forward: bool) -> PendingCall:
        """`patcher` is the run's own, or that of a sampler which runs beside it."""
        if torch.is_grad_enabled():
            raise NeedsStock("A node computes gradients through it.")
        if patcher is self.patcher:
            comfy.model_management.throw_exception_if_processing_interrupted()
            self.sync_weights()
        found = self.find()
        call = self.remote.calls.step(patcher, found.changes, args, kwargs, replaces_forward)
        # The workers follow a node that leaves its settings, as TorchCompileModel does.
        self._compiled = found.compiled if call.compile is None else []
        constraints = constraints_of(call, self.skeleton, self._origins)
        if constraints.on_workers:  # that code may read these
            call.objects = call.objects | found.for_patches.objects
            call.code = call.code | found.for_patches.code
            call.generators = read_generators(self.device)
            call.on_unlike_cards = self.has_unlike_cards
        if patcher is not self.patcher:
            call.sampler = id(patcher)
            if constraints.on_workers and SCHEDULE in call.objects | patcher.object_patches:
                call.objects[SCHEDULE] = getattr(patcher.model, SCHEDULE)
        return PendingCall(call, constraints, found.replaced)

    @property
    def has_unlike_cards(self) -> bool:
        return len({worker.name for worker in self.weights.pool.workers}) > 1

    def run(self, pending: Sequence[PendingCall], is_in_order: bool = True) -> list[Tensor]:
        """Computes the calls, and gives their outputs. A patch may change its state only in a call
        that `is_in_order`, which means that it comes alone and just when stock would make it."""
        if not self.is_active:  # another of the step's prompts has given the model back
            raise NeedsStock("It has been given back.")
        # The first call with a patch has had room for the worst, which it may not have needed.
        may_move = self.status.calls == 1 and bool(steps.joint_constraints(pending).inside_blocks)
        step = steps.divided(pending, self.decide(self.workload(pending), may_move))
        schedule = step.decision.schedule
        results = self._call_workers(
            step.parts, schedule, step.constraints, steps.replaced_code(pending)
        )
        outputs = self._postprocess(step, self._state(), results, is_in_order)
        self._report(step, step.decision, results)
        return outputs

    def run_the_faster_way(self, pending: Sequence[PendingCall]) -> list[Tensor]:
        """Runs calls side by side, or else in turn, each split among all workers."""
        if self.planning.side_by_side_pays(self.workload(pending)):
            return self.run(pending, is_in_order=False)
        return [self.run([one], is_in_order=False)[0] for one in pending]

    def may_run_side_by_side(self) -> bool:
        """Whether this step's prompts may run at once, by what the run has shown of its patches."""
        return self._state().begin_step()

    @property
    def is_steady(self) -> bool:
        return all(state.is_steady for state in self._states.values())

    def decide(self, work: Workload, may_move: bool) -> Decision:
        """Has the planner choose for this size, if it has not yet."""
        decision = self.reserve(work, may_move)
        assert isinstance(decision, Decision)
        if decision.reason not in self._logged_reasons:
            self._logged_reasons.add(decision.reason)
            log.info("Shardweave: %s", decision.reason)
        return decision

    def send(self, pending: Sequence[PendingCall], decision: Decision, ranks: Ranks) -> Sent:
        """Begins calls on some of the workers, out of stock's order. `receive` must follow."""
        step = steps.divided(pending, decision)
        state = self._state(ranks)
        began = time.time()
        with _closing_on_error(state):
            request, nbytes = self._request(
                state, step.parts, decision.schedule, step.constraints, steps.replaced_code(pending)
            )
            return Sent(self.weights.pool.send(request, ranks), step, state, nbytes, began)

    def receive(self, sent: Sent, shown: Decision | None) -> tuple[list[Tensor], RunStatus]:
        """Gives the calls' outputs and cost. The job reports the decision `shown`, if any."""
        ticket = sent.ticket
        with _closing_on_error(sent.state):
            results = dict(zip(ticket.ranks, ticket.results(), strict=True))
        self.note_results(results, sent.began, sent.began + ticket.seconds)
        outputs = self._postprocess(sent.step, sent.state, results, is_in_order=False)
        if shown:
            self._report(sent.step, shown, results)
        status = RunStatus()
        steps.add_costs(status, results, ticket.seconds, sent.nbytes)
        return outputs, status

    def _call_workers(
        self,
        calls: list[ModelCall],
        schedule: Schedule,
        constraints: PatchConstraints,
        replaced: Entries,
    ) -> Results:
        state = self._state()
        began = time.perf_counter()
        with _closing_on_error(state):
            request, nbytes = self._request(state, calls, schedule, constraints, replaced)
            results = dict(enumerate(self.carry_out(request, "sampling")))
        steps.add_costs(self.status, results, time.perf_counter() - began, nbytes)
        return results

    def _request(
        self,
        state: RunState,
        calls: list[ModelCall],
        schedule: Schedule,
        constraints: PatchConstraints,
        replaced: Entries,
    ) -> tuple[Request[WorkerApi, CallResult[ForwardOutputs]], int]:
        """There is a call for each busy replica, or one that they all run. Gives its bytes too."""
        busy = schedule.busy_replicas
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
        process_state = self.weights.requests.process_state(replaced, calls[0].code.keys())
        as_one = steps.is_one_program(calls, constraints)
        return self.request(schedule, inputs, as_one, process_state), inputs.nbytes

    def _postprocess(
        self, step: Scheduled, state: RunState, results: Results, is_in_order: bool
    ) -> list[Tensor]:
        """Takes over what the patches have changed, and joins each call's parts."""
        schedule = step.decision.schedule
        predictions = self._predictions(results, schedule)
        self.require_whole_file(predictions)
        replies = {rank: result.outputs for rank, result in results.items()}
        first = steps.first_worker(schedule)
        if (patch := step.constraints.on_workers) and not is_in_order:
            drawn = [reply.generators for reply in steps.senders(results, schedule)]
            state.require_unchanged(step.parts, drawn, replies.values(), patch)
        state.take_changes(replies, first)
        if is_in_order and (generators := replies[first].generators):
            apply_generators(generators, self.device)
        in_order = iter(predictions)
        return [join_rows([next(in_order) for _ in range(count)]) for count in step.counts]

    def workload(self, pending: Sequence[PendingCall]) -> Workload:
        constraints = steps.joint_constraints(pending)
        patch = constraints.inside_blocks
        may_gather = bool(patch) and self.remote.gathers.get(patch, True)
        key = (
            *(steps.sizes_of(each.call) for each in pending),
            *vars(constraints).values(),
            may_gather,
        )
        if key not in self._workloads:
            self._workloads[key] = joined(
                [
                    workload_of(self.skeleton, self.model, each.call, constraints, may_gather)
                    for each in pending
                ]
            )
        return self._workloads[key]

    def _predictions(self, results: Results, schedule: Schedule) -> list[Any]:
        sent = [reply.prediction for reply in steps.senders(results, schedule)]
        return [serialize.loads(prediction, self.device) for prediction in sent if prediction]

    def open(self) -> None:
        if self.weights.open():
            for state in self._states.values():
                state.abandon()

    def free_memory(self) -> float:
        """Stock batches prompts if this exceeds its estimate for them, with a margin. So it is
        as much as has that happen wherever the planner has room for the batch."""
        self.open()
        patcher = self.patcher
        is_patched = bool(patcher.model_options[OPTIONS].get("patches")) or any(
            path.startswith(PREFIX) for path in patcher.object_patches
        )
        work = batch_of_two(self.skeleton, self.model, may_gather=is_patched)
        return _BATCH_MARGIN * self.planning.most_activations(work)

    def compute_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.get_dtype_inference()
        return dtype

    def _report(self, step: Scheduled, decision: Decision, results: Results) -> None:
        """The `decision` covers all workers, also where the `step` has had only some."""
        split = results[steps.first_worker(step.decision.schedule)].outputs.split
        schedule = decision.schedule
        constraints = step.constraints
        if patch := constraints.inside_blocks:
            self.remote.gathers[patch] = self.remote.gathers.get(patch, False) or bool(
                split.findings
            )
        reason = decision.reason
        status = CallStatus(
            ulysses=schedule.degrees.ulysses if split.was_split else 1,
            ring=schedule.degrees.ring if split.was_split else 1,
            replicas=len(schedule.busy_replicas),
            attention_bytes=sum(result.cost.attention_bytes for result in results.values()),
            gathered_bytes=sum(result.cost.gathered_bytes for result in results.values()),
            reason=f"{reason} {split}" if split.was_split or split.findings else reason,
        )
        self.runtime.note_call(self.sampler, status)
        steps_in_turn = min(self._state(tuple(results)).steps_in_turn, 2)
        facts = (decision, constraints, split, steps_in_turn, list(map(id, self._compiled)))
        if facts != self._reported:
            self._reported = facts
            self._give_notices(step, decision, split, steps_in_turn)

    def _give_notices(
        self, step: Scheduled, decision: Decision, split: SplitReport, steps_in_turn: int
    ) -> None:
        if split.was_split:
            self.runtime.note_split(self.weights.component.file, str(split))
        slowdowns = Slowdowns(
            skeleton=self.skeleton,
            layout=self.layout,
            decision=decision,
            constraints=step.constraints,
            split=split,
            origins=self._origins,
            compiles=step.parts[0].compile is not None,
            has_state=bool(steps_in_turn),
        )
        # Many a patch only leaves its settings on the layers, which costs one step in one job.
        for notice in slowdowns.notices(with_idle=steps_in_turn != 1):
            self.job.notify(notice)
        for part in self._compiled[:1]:
            remedy = "Use ComfyUI's own TorchCompileModel node in its place."
            self.notify(COMPILES_IN_VAIN, remedy, cause=self._origins.of_patch(part))

    def _state(self, ranks: Ranks = ()) -> RunState:
        """What those workers, or all, keep of this run. Each keeps only one such state."""
        ranks = ranks or self._everyone
        if ranks not in self._states:
            for others in [each for each in self._states if not set(each).isdisjoint(ranks)]:
                self._states.pop(others).close()
            patcher = self.patcher
            detector = self.remote.detector
            shared = shared_objects(detector.snapshot.modules, patcher, self._stand_in)
            aliases: dict[int, Hashable] = {}
            while patcher := patcher.parent:
                aliases[id(patcher)] = "patcher"
            self._states[ranks] = RunState(self, detector, self.device, shared, aliases)
        return self._states[ranks]

    def _close_states(self) -> None:
        while self._states:
            self._states.popitem()[1].close(is_lazy=not self.has_left)


@contextlib.contextmanager
def _closing_on_error(state: RunState) -> Iterator[None]:
    try:
        yield
    except BaseException:
        state.close()
        raise


def _with_own_lists(argument: Any) -> Any:
    """A UNet pops a ControlNet's outputs off their lists, and stock may begin a call twice."""
    if type(argument) is dict and argument and all(type(v) is list for v in argument.values()):
        return {key: [*outputs] for key, outputs in argument.items()}
    return argument

"""One node's use of a component on the workers: its job, its decisions and its figures."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Mapping
from typing import Any, Generic

from ..planner.decision import BaseDecision, BaseSchedule
from ..planner.inputs import Workload
from ..protocol.messages import CallResult, ComponentCall, ProcessState
from ..protocol.request import Request
from ..worker.component import Inputs, Outputs
from ..worker.interface import WorkerApi
from .job import Notice
from .origins import running_node
from .status import RunStatus, SamplerStatus
from .weight_manager import WeightManager

log = logging.getLogger("shardweave")


class Run(Generic[Inputs, Outputs]):
    """Once the weights are stored, a run is `reserve`, any number of `call`s, and `end`."""

    def __init__(self, weights: WeightManager[Inputs, Outputs]) -> None:
        self.weights = weights
        self.runtime = weights.runtime
        self.layout = weights.layout
        self.skeleton = weights.skeleton
        self.job = weights.runtime.job
        self.status = RunStatus()
        self._decisions: dict[tuple[int, Workload], BaseDecision] = {}
        """The planner's choices, by the weights' epoch and the workload."""
        self._has_called = False
        """Whether the workers keep anything for this run."""

    @property
    def is_loaded(self) -> bool:
        return self.weights.is_loaded

    @functools.cached_property
    def sampler(self) -> SamplerStatus:
        return self.runtime.sampler_status(running_node(), self.skeleton.mapped.name)

    def notify(self, slowdown: str, remedy: str, cause: str = "", details: str = "") -> None:
        """Tells the user what has slowed this model. With no `cause`, it is the model itself."""
        file = self.skeleton.mapped.name
        self.job.notify(Notice(cause or file, slowdown, remedy, file, details=details))

    def reserve(self, work: Workload, may_move: bool = False) -> BaseDecision:
        """Has the planner choose, and makes room for its choice. Until `end`, no other component
        evicts this one, and after the first choice its weights stay where they are, unless they do
        not fit or `may_move`."""
        weights = self.weights
        weights.store_postponed(work)
        if (weights.epoch, work) not in self._decisions:
            if may_move:
                weights.holders.discard(id(self))
            if formats := ", ".join(self.skeleton.slow_formats):
                slowdown = f"Its {formats} weights are slow to unpack, at every step."
                self.notify(slowdown, "Use a file of this model in Q8_0, IQ4_XS or a K format.")
            decision = weights.fit(work)
            weights.latest_work = work
            weights.holders.add(id(self))
            self._decisions[weights.epoch, work] = decision
        return self._decisions[weights.epoch, work]

    def call(
        self, schedule: BaseSchedule, inputs: Inputs, stage: str = ""
    ) -> list[CallResult[Outputs]]:
        """Runs the component's runner on every worker. `stage` names that time in the status."""
        return self.carry_out(self.request(schedule, inputs), stage or self.weights.component.kind)

    def request(
        self,
        schedule: BaseSchedule,
        inputs: Inputs,
        is_one_program: bool = False,
        process_state: ProcessState | None = None,
    ) -> Request[WorkerApi, CallResult[Outputs]]:
        """A caller that has just looked for replaced code gives the `process_state` itself."""
        weights = self.weights
        if process_state is None:
            process_state = weights.requests.process_state(self.runtime.code.differing_now())
        call = ComponentCall(
            component=weights.id,
            inputs=inputs,
            schedule=schedule,
            has_lone_worker=schedule.has_lone_worker(weights.placement),
            block_order=weights.block_order,
            process_state=process_state,
            is_one_program=is_one_program,
            ahead=self.runtime.ahead.for_workers(),
        )
        self._has_called = True
        return Request(WorkerApi.call, call)

    def carry_out(
        self, request: Request[WorkerApi, CallResult[Outputs]], stage: str
    ) -> list[CallResult[Outputs]]:
        began = time.time()
        results = self.weights.requests.send(request, stage)
        self.note_results(dict(enumerate(results)), began, time.time())
        return results

    def note_results(
        self, results: Mapping[int, CallResult[Outputs]], began: float, ended: float
    ) -> None:
        weights = self.weights
        in_pool = enumerate(weights.pool.ranks)
        costs = {rank: results[own].cost for own, rank in in_pool if own in results}
        self.job.timeline.add_call(began, ended, costs)
        if observed := max(result.block_order for result in results.values()):
            weights.block_order = tuple(dict.fromkeys((*observed, *weights.block_order)))

    def kept(self, rank: int, question: Any) -> list[Any]:
        """What one worker's runner has kept in this run."""
        request = Request(WorkerApi.kept, self.weights.id, rank, question)
        return self.weights.requests.send(request)[rank]

    def end(self) -> None:
        weights = self.weights
        if self.status.calls:
            self.runtime.note_run(self.sampler, self.status)
            log.info("Shardweave: %s", self.status)
        has_used_workers = self._has_called or id(self) in weights.holders
        weights.holders.discard(id(self))
        if weights.is_transient:
            weights.unload()
        elif has_used_workers:
            weights.clean_up(Request(WorkerApi.end_run, weights.id))
        weights.is_in_use = False

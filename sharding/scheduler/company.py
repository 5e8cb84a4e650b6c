"""Runs later samplers beside the watched one, for the length of its run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management

from ..errors import WorkerError
from ..models.diffusion.forward import SamplingRun
from ..models.diffusion.messages import PendingCall
from ..models.diffusion.state import StateChanged
from ..planner.inputs import Workload, joined
from ..planner.search import Decision, most_replicas
from ..planner.teams import Team, share_weights, teams_of
from . import judge
from .flights import Flights
from .guest import as_between_calls
from .judge import Obstacle
from .tasks import RUNNING, Caller, Task, apart

log = logging.getLogger("shardweave")

Source = Callable[[Any], Iterator[Task] | None]
"""Yields the tasks on a patcher's model that are neither finished nor dropped, in their order.
None is its cheapest way to say that there are none."""

_MOST_TRIES = 3
"""The runs in which a patch may spoil a step with its state. After the first, company waits for a
step that changes nothing, since many a patch only leaves its settings on the layers."""
_KEEPS_STATE = "It keeps state from step to step"


class Company:
    def __init__(self, run: SamplingRun, sources: Sequence[Source], own: Task | None) -> None:
        """`own` is the task whose turn has come, if that is the watched sampler."""
        self._run = run
        self._sources = sources
        self._own = own
        self._watched = Caller(run.patcher, run.job.id)
        self._flights = Flights(run, self._watched, self._after_failure)
        self._guests: list[Task] = []
        self._joined: list[Task] = []
        self._most = min(most_replicas(run.layout), 2)
        """The samplers that the planner has use for. It is asked once there is a second."""
        self._planned: tuple[object, ...] = ()
        """The epoch of the weights, and the callers, for which the seats were given out."""
        self._seats: list[Caller] = []
        self._teams: list[Team] = []
        self._reserved: tuple[Workload, Decision] | None = None
        self._merges_at_each_use: dict[Hashable, bool] = {}
        """For each version of the weights that a guest has."""

    def may_share(self) -> bool:
        """Whether the watched sampler's next call may have company."""
        if self._guests or self._seats:
            return bool(self._seats) or self._planned != self._present()
        return self._most > 1 and next(self._waiting(), None) is not None

    def compute(self, pending: PendingCall) -> Any:
        """Gives the output of the watched sampler's call. Meanwhile the guests go on."""
        watched = self._watched
        watched.pending = pending
        try:
            if (self._guests or self.may_share()) and self._allows(pending.constraints.on_workers):
                self._serve()
            if watched.answer is not None:
                return watched.answer
        except BaseException:
            self.disband(is_urgent=True)
            raise
        finally:
            watched.pending = watched.answer = None
        return self._run.run([pending])[0]

    def make_way(self) -> None:
        """Frees all workers for a call with the watched sampler's own weights."""
        run = self._run
        task = RUNNING.get()
        if task and run.weights_version(task.model) != run.weights_version(run.patcher):
            raise Obstacle(judge.OTHER_LORAS_ON_THE_PROMPT)
        self._await_watched()
        self.disband()

    def disband(self, is_urgent: bool = False) -> None:
        """Afterwards no worker computes for a guest. The guests stay paused."""
        self._flights.settle(is_urgent)
        self._seats = []
        self._teams = []
        self._planned = ()
        if self._run.weights.apart.versions:  # so that the next call on all workers merges again
            self._run.weights.patches_version = None
        self._run.runtime.jobs_by_rank = None

    def close(self, is_urgent: bool) -> None:
        """Ends the company. A guest that has had its last answer finishes."""
        run = self._run
        self._most = 0
        self.disband(is_urgent)
        if run.is_active and not is_urgent:
            self._advance()
        for task in self._joined:
            task.leave()
        self._guests = self._joined = []
        run.status = run.status.joined(self._watched.status)
        self._watched = Caller(None, "")
        del self._flights  # a cycle would delay the model's unloading

    def _allows(self, patch: str) -> bool:
        """Whether the patch that runs on the workers may leave its state alone in this call."""
        run = self._run
        tries = run.remote.spoilers[patch]
        if self._seats or (run.is_steady and tries < (_MOST_TRIES if run.status.calls else 1)):
            return True
        if tries >= _MOST_TRIES or run.status.calls > 1:
            self._end(Obstacle(_KEEPS_STATE, patch))
        return False

    def _serve(self) -> None:
        """Returns with the watched sampler's answer, or with none if it is to compute alone."""
        while self._watched.answer is None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._launch()  # first, so that those teams compute while a new guest is prepared
            self._advance()
            self._admit()
            self._arrange()
            if not self._seats:
                return
            self._launch()
            if self._watched.answer is None:
                self._flights.wait()

    def _launch(self) -> None:
        for team in self._teams:
            callers = [self._seats[seat] for seat in team.seats]
            if not self._flights.is_busy(team) and all(map(self._is_ready, callers)):
                assert self._reserved
                whole = self._reserved[1]
                pieces = joined([*map(self._work_of, callers)]).pieces
                self._flights.launch(team, callers, team.narrow(whole, pieces), whole)

    def _is_ready(self, caller: Caller) -> bool:
        is_waiting = caller.pending is not None and caller.answer is None
        return is_waiting and self._planned == self._present() and self._has_room(caller)

    def _has_room(self, caller: Caller) -> bool:
        return bool(self._reserved and self._reserved[0].covers(self._work_of(caller)))

    def _work_of(self, caller: Caller) -> Workload:
        assert caller.pending
        run = self._run
        work = run.workload([caller.pending])
        if (version := run.weights_version(caller.model)) == run.weights_version(run.patcher):
            return work
        if version not in self._merges_at_each_use:
            patches = run.weight_patches(caller.model)
            self._merges_at_each_use[version] = run.weights.merges_at_each_use(patches)
        return replace(work, stores_patches=True, merges_patches=self._merges_at_each_use[version])

    def _advance(self) -> None:
        for guest in self._guests:
            if guest.answer is not None or guest.is_dropped:
                guest.advance()
                self._tell(guest.obstacle)
        self._guests = [guest for guest in self._guests if guest.pending]

    def _waiting(self) -> Iterator[Task]:
        for source in self._sources:
            tasks = source(self._run.patcher)
            while tasks:
                with apart(), as_between_calls(self._run):
                    task = next(tasks, None)
                if not task:
                    break
                if task is not self._own and task not in self._guests:
                    yield task

    def _admit(self) -> None:
        waiting = self._waiting()
        while self._sources and len(self._guests) + 1 < self._most:
            if not (task := next(waiting, None)):
                return
            try:
                judge.require_company(self._run, task.model)
            except Obstacle as obstacle:
                self._bar(obstacle)
                return
            self._joined.append(task)
            task.join(self._run)
            if task.pending:
                self._guests.append(task)
            elif task.obstacle and task.obstacle.reason:  # the next is likely to be like it
                self._bar(task.obstacle)

    def _present(self) -> tuple[object, ...]:
        return self._run.weights.epoch, *self._guests

    def _arrange(self) -> None:
        """Gives out the seats anew, if the callers or their sizes have changed."""
        if self._planned == self._present() and all(map(self._has_room, self._seats)):
            return
        run = self._run
        callers = self._chosen()
        if len(callers) == len(self._seats) and self._planned[:1] == self._present()[:1]:
            newcomers = (caller for caller in callers if caller not in self._seats)
            seats = [each if each in callers else next(newcomers) for each in self._seats]
            if all(map(self._has_room, seats)) and self._share_weights(seats):
                self._seat(seats)
                return
        self._await_watched()
        self.disband()
        run.sync_weights()
        if len(callers) > 1 and all(caller.pending for caller in callers) and self._most:
            work = joined([*map(self._work_of, callers)])
            self._reserved = work, run.decide(work, may_move=True)
            self._teams = teams_of(self._reserved[1])
            if self._share_weights(callers):
                self._seat(callers)
                return
            self._teams = []
        self._planned = self._present()

    def _chosen(self) -> list[Caller]:
        """The samplers that the planner would run side by side, the watched one first."""
        run = self._run
        if not self._guests:
            return [self._watched]
        if (most := most_replicas(run.layout)) > 2:
            own = self._work_of(self._watched)
            self._most = max(run.planning.how_many([own] * most, [0] * most), 2)
            self._admit()
        callers = [self._watched, *self._guests]
        works = [*map(self._work_of, callers)]
        count = run.planning.how_many(works, self._merged(callers))
        if count == 1 and run.planning.how_many(works, [0] * len(works)) > 1:
            self._tell(Obstacle("The jobs have different LoRAs, and no GPU holds all of it"))
        return callers[:count]

    def _merged(self, callers: Sequence[Caller]) -> list[int]:
        versions = [self._run.weights_version(caller.model) for caller in callers]
        return [versions.index(version) for version in versions]

    def _share_weights(self, seats: Sequence[Caller]) -> bool:
        return share_weights(self._teams, self._merged(seats))

    def _seat(self, seats: list[Caller]) -> None:
        assert self._reserved
        self._seats = seats
        self._planned = self._present()
        members = self._reserved[1].schedule.members
        self._run.runtime.jobs_by_rank = {
            rank: seats[seat].job_id
            for team in self._teams
            for seat, replicas in team.seats.items()
            for replica in replicas
            for rank in members(replica)
        }

    def _await_watched(self) -> None:
        while self._flights.has(self._watched):
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._flights.wait()

    def _after_failure(self, callers: Sequence[Caller], error: Exception) -> None:
        """The watched sampler repeats its call alone, which raises the error if it is its own."""
        if isinstance(error, StateChanged):
            self._run.remote.spoilers[error.patch] += bool(self._most)
            callers = [self._watched, *self._guests]
            self._tell(Obstacle(_KEEPS_STATE, error.patch))
        else:
            words = str(error).partition("\n")[0] if isinstance(error, WorkerError) else repr(error)
            log.info("Shardweave: the samplers go on in turn, after this: %s", words)
        for guest in self._joined:
            if guest in callers:
                guest.drop()
        self._guests = [guest for guest in self._guests if guest.pending]
        if self._watched in callers or not self._run.is_loaded:
            self._end(None)

    def _end(self, obstacle: Obstacle | None) -> None:
        """The watched sampler is alone for the rest of its run."""
        self._most = 0
        self._guests = []
        self._bar(obstacle)

    def _bar(self, obstacle: Obstacle | None) -> None:
        """No further guest is taken in this run."""
        self._sources = ()
        self._tell(obstacle)

    def _tell(self, obstacle: Obstacle | None) -> None:
        if obstacle and obstacle.reason:
            slowdown = f"{obstacle.reason}, so jobs, seeds and prompts run in turn."
            remedy = "The pictures are the same. A larger batch_size may use more of the GPUs."
            self._run.notify(slowdown, remedy, obstacle.cause)

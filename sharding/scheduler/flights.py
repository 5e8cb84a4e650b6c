"""The requests that teams of workers are computing for samplers that run side by side."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.model_management

from ..cluster.tickets import Ticket
from ..models.diffusion.forward import Ranks, SamplingRun
from ..planner.search import Decision
from ..planner.teams import Team
from ..protocol.cancel import Cancelled
from ..protocol.messages import Callbacks
from .tasks import Caller

_GRACE = 0.25
"""The part of a step for which the watched sampler waits, where a guest's call is nearly done."""


@dataclass
class _Flight:
    callers: Sequence[Caller]
    steps: Iterator[Ticket[Any]]
    ticket: Ticket[Any]
    began: float


class Flights:
    def __init__(
        self,
        run: SamplingRun,
        watched: Caller,
        on_failure: Callable[[Sequence[Caller], Exception], None],
    ) -> None:
        self._run = run
        self._pool = run.weights.pool
        self._watched = watched
        self._on_failure = on_failure
        self._flights: dict[Ranks, _Flight] = {}
        self._is_settling = False

    def is_busy(self, team: Team) -> bool:
        return team.ranks in self._flights

    def launch(
        self, team: Team, callers: Sequence[Caller], decision: Decision, whole: Decision
    ) -> None:
        """Has the team merge the callers' LoRAs, if it holds others, and compute their calls.
        `decision` is the team's part of the `whole`."""
        self._go_on(team.ranks, callers, self._steps(team.ranks, callers, decision, whole))

    def wait(self) -> None:
        """Returns once a team has answered, or the user has cancelled."""
        for flight in self._flights.values():
            if all(caller.is_dropped for caller in flight.callers):
                self._pool.cancel(flight.ticket)
        tickets = [flight.ticket for flight in self._flights.values()]
        callbacks = Callbacks(comfy.model_management.processing_interrupted)
        with self._run.job.timing("sampling"), self._run.runtime.ahead.waiting():
            self._pool.wait(tickets, callbacks)
        for ranks, flight in [*self._flights.items()]:
            if flight.ticket.is_done:
                del self._flights[ranks]
                self._go_on(ranks, flight.callers, flight.steps)

    def has(self, caller: Caller) -> bool:
        return any(caller in flight.callers for flight in self._flights.values())

    def settle(self, is_urgent: bool = False) -> None:
        """Leaves all workers idle. A call is cancelled unless it is about to end, and its caller
        then asks again."""
        step = self._watched.seconds
        now = time.monotonic()
        deadline = now + _GRACE * step
        awaited = []
        for flight in self._flights.values():
            ends = flight.began + (flight.callers[0].seconds or step)
            if is_urgent or ends > deadline:
                self._pool.cancel(flight.ticket)
            else:
                awaited.append(flight.ticket)
        for ticket in awaited:
            if not self._pool.wait([ticket], seconds=max(deadline - time.monotonic(), 0)):
                self._pool.cancel(ticket)
        self._is_settling = True
        while self._flights:
            ranks, flight = self._flights.popitem()
            self._go_on(ranks, flight.callers, flight.steps)
        self._is_settling = False

    def _go_on(self, ranks: Ranks, callers: Sequence[Caller], steps: Iterator[Ticket[Any]]) -> None:
        """Takes the latest request's results, and sends the next."""
        try:
            if ticket := next(steps, None):
                self._flights[ranks] = _Flight(callers, steps, ticket, time.monotonic())
        except Cancelled:
            pass
        except Exception as error:
            self._on_failure(callers, error)

    def _steps(
        self, ranks: Ranks, callers: Sequence[Caller], decision: Decision, whole: Decision
    ) -> Iterator[Ticket[Any]]:
        run = self._run
        patcher = callers[0].model
        pending = [caller.pending for caller in callers if caller.pending]
        version = run.weights_version(patcher)
        weights = run.weights
        if any(weights.apart.versions.get(r, weights.patches_version) != version for r in ranks):
            for ticket in weights.store_apart(run.weight_patches(patcher), version, ranks):
                yield ticket
                if self._is_settling:
                    ticket.results()
                    return
            return  # its callers may have changed meanwhile
        call = run.send(pending, decision, ranks)
        yield call.ticket
        outputs, status = run.receive(call, whole if self._watched in callers else None)
        for caller, output in zip(callers, outputs, strict=True):
            caller.answer = None if caller.is_dropped else output
            caller.seconds = call.ticket.seconds
            caller.call = run.sampler.call
            caller.status = caller.status.joined(status)
        run.job.calls_for_others += sum(caller is not self._watched for caller in callers)

"""Sees one request through on all workers: to their replies, a fault, or a cancellation."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from ..protocol.api import Heartbeat
from ..protocol.messages import Steps, TimeLimits
from ..protocol.request import Fault, Frames, Reply

CONTROL = "control"
"""The actors' second thread."""

_INLINE_BYTES = 1 << 16
_POLL_SECONDS = 0.05
_PING_SECONDS = 1.0
_BEAT_SECONDS = 0.5
_ROLL_CALL_SECONDS = 5.0
_BLAME_SECONDS = 0.5
_CANCEL_SECONDS = 60.0
"""The time that workers get to reach the end of a block. Then they count as stuck, and restart."""


class Supervisor:
    def __init__(self, actors: Sequence[Any], number: int, request: Frames | None) -> None:
        """A `request` of None has gone by the workers' own sockets."""
        self._actors = actors
        self._number = number
        if request is None:
            runs = [actor.wait_for.remote(number) for actor in actors]
        else:
            is_large = sum(map(len, request)) > _INLINE_BYTES
            shared = ray.put(request) if is_large else request
            runs = [actor.run.remote(number, shared) for actor in actors]
        self._waiting = {run: rank for rank, run in enumerate(runs)}
        self._replies: dict[int, Reply] = {}
        self._clock = 0.0
        self._pings: dict[int, tuple[Any, float]] = {}
        self._holds: list[Any] | None = None
        self._steps: Steps | None = None
        """The first worker's answer to its latest ping."""

    def replies(
        self, limits: TimeLimits, cancel: threading.Event, beat: Callable[[Heartbeat], None]
    ) -> dict[int, Reply]:
        """Every worker's reply by rank, or one fault alone: the others may be waiting for that
        worker in a collective. `beat` is called for as long as Ray's own calls return."""
        limit = limits.total
        last_beat = 0.0
        while self._waiting:
            began = time.monotonic()
            self._collect(_POLL_SECONDS)
            self._clock += min(time.monotonic() - began, 1.0)  # a machine's sleep does not count
            self._ping(limits.silence)
            if self._clock - last_beat > _BEAT_SECONDS:
                last_beat = self._clock
                beat(Heartbeat(self._steps))
            if cancel.is_set():
                limit = min(limit, self._clock + _CANCEL_SECONDS)
                self._cancel()
            if self._waiting and self._clock > limit:
                ranks = sorted(self._waiting.values())
                details = f"workers {ranks} have not finished after {math.floor(limit)} s"
                self._replies[ranks[0]] = Reply(fault=Fault.STUCK, details=details)
            if any(reply.fault for reply in self._replies.values()):
                return self._blame()
        return self._replies

    def _collect(self, seconds: float) -> None:
        for done in ray.wait(list(self._waiting), timeout=seconds)[0]:
            rank = self._waiting.pop(done)
            self._replies[rank] = _fetch(done)

    def _ping(self, silence: float) -> None:
        """Ray itself never notices a frozen worker."""
        for rank, actor in enumerate(self._actors):
            ping, sent = self._pings.get(rank, (None, 0.0))
            if self._clock - sent < _PING_SECONDS:
                continue
            if ping is not None and not ray.wait([ping], timeout=0)[0]:
                if self._clock - sent > silence:
                    details = f"it has not answered for {silence:g} s"
                    self._replies[rank] = Reply(fault=Fault.SILENT, details=details)
                continue
            answer = None if ping is None else _fetch(ping)
            if isinstance(answer, Reply):
                self._replies[rank] = answer
                continue
            if rank == 0:
                self._steps = answer
            self._pings[rank] = (_control(actor.ping), self._clock)

    def _cancel(self) -> None:
        """See Note [Two-phase cancel]."""
        if self._holds is None:
            self._holds = [_control(actor.hold, self._number) for actor in self._actors]
        if self._holds and not ray.wait(self._holds, num_returns=len(self._holds), timeout=0)[1]:
            everyone = [*map(_fetch, self._holds)]
            self._holds = []
            if not any(isinstance(progress, Reply) for progress in everyone):
                for actor in self._actors:
                    _control(actor.release, self._number, everyone)

    def _blame(self) -> dict[int, Reply]:
        """A worker that only lost its peer may report before that peer's death is known."""
        deadline = time.monotonic() + _BLAME_SECONDS
        while self._waiting and time.monotonic() < deadline:
            self._collect(_POLL_SECONDS)
        faults = {rank: reply.fault for rank, reply in self._replies.items() if reply.fault}
        rank = min(faults, key=faults.__getitem__)
        return {rank: self._replies[rank]}


class DeathWatch:
    """Pings idle workers, and waits for none. One that is frozen has a single ping pending."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._pings = [_control(actor.ping) for actor in actors]

    def dead_ranks(self) -> tuple[int, ...]:
        dead = []
        for rank, ping in enumerate(self._pings):
            if not ray.wait([ping], timeout=0)[0]:
                continue
            if _has_died(ping):
                dead.append(rank)
            else:
                self._pings[rank] = _control(self._actors[rank].ping)
        return tuple(dead)


def all_answer(actors: Sequence[Any]) -> bool:
    pings = [_control(actor.ping) for actor in actors]
    answered, silent = ray.wait(pings, num_returns=len(pings), timeout=_ROLL_CALL_SECONDS)
    return not silent and not any(map(_has_died, answered))


def _control(method: Any, *arguments: Any) -> Any:
    return method.options(concurrency_group=CONTROL).remote(*arguments)


def _has_died(ping: Any) -> bool:
    return isinstance(_fetch(ping), Reply)


def _fetch(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayActorError as error:
        return Reply(fault=Fault.DIED, details=str(error))
    except ray.exceptions.RayError as error:
        return Reply(fault=Fault.RAISED, details=str(error))

"""Waits for a request's workers to finish it, and handles time limits, faults and a cancel.

The same loop runs in ComfyUI's process for workers on this machine, and in the broker for a
cluster's. Only its `Channel` differs.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from ..protocol.api import ControlApi, Heartbeat
from ..protocol.cancel import Progress
from ..protocol.messages import Callbacks, TimeLimits
from ..protocol.request import Fault, Reply, Request

_POLL_SECONDS = 0.1
_PING_SECONDS = 0.5
_BLAME_SECONDS = 0.5
_CANCEL_SECONDS = 60.0
"""The time that workers get to reach the end of a block. Then they count as stuck, and restart."""


class Channel(ABC):
    """Reaches the workers that compute one request, and no others."""

    ranks: Sequence[int]
    number: int
    """The request's. It is above that of any request that these workers have got before."""

    @abstractmethod
    def control(self, rank: int, request: Request[ControlApi, Any]) -> None:
        """Asks a worker's second thread, and does not wait for the answer."""

    @abstractmethod
    def receive(self, seconds: float) -> Iterable[tuple[int, Reply | Heartbeat | Progress | None]]:
        """Gives the replies and answers that have come, with their workers' ranks. It waits that
        long for the first. A worker's death comes as a reply with a fault."""

    @abstractmethod
    def still_waiting(self, latest: Heartbeat) -> None:
        """Is called twice a second, with the first worker's latest answer to a ping."""


class Supervisor:
    def __init__(self, channel: Channel, limits: TimeLimits, callbacks: Callbacks) -> None:
        self._channel = channel
        self._limits = limits
        self._callbacks = callbacks
        self._replies: dict[int, Reply] = {}
        self._has_fault = False
        self._clock = 0.0
        self._pinged_at: dict[int, float] = {}
        """When each worker got the ping that it has yet to answer."""
        self._heartbeat = Heartbeat(None)
        self._held: dict[int, Progress] | None = None
        """After a cancel, the progress of the workers that have stopped so far."""

    def replies(self) -> dict[int, Reply]:
        """Returns every worker's reply by rank, or one fault alone: the others may be waiting for
        that worker in a collective."""
        limit = self._limits.total
        last_ping = 0.0
        while not self._has_fault:
            self._receive()
            if len(self._replies) == len(self._channel.ranks) and not self._has_fault:
                return self._replies
            if self._clock - last_ping > _PING_SECONDS:
                last_ping = self._clock
                self._ping()
            if self._held is None and self._callbacks.has_cancelled():
                limit = min(limit, self._clock + _CANCEL_SECONDS)
                self._held = {}
                self._tell_all(Request(ControlApi.hold, self._channel.number))
            if self._clock > limit and (ranks := self._unfinished()):
                details = f"workers {ranks} have not finished after {math.floor(limit)} s"
                self._note(ranks[0], Reply(fault=Fault.STUCK, details=details))
        return self._blame()

    def _receive(self) -> None:
        began = time.monotonic()
        for rank, message in self._channel.receive(_POLL_SECONDS):
            self._note(rank, message)
        self._clock += min(time.monotonic() - began, 1.0)  # a machine's sleep does not count

    def _note(self, rank: int, message: Reply | Heartbeat | Progress | None) -> None:
        match message:
            case Reply() if not (rank in self._replies and self._replies[rank].fault):
                self._replies[rank] = message
                self._has_fault |= bool(message.fault)
            case Heartbeat():
                del self._pinged_at[rank]
                if rank == self._channel.ranks[0]:
                    self._heartbeat = message
            case Progress() if self._held is not None:  # see Note [Two-phase cancel]
                self._held[rank] = message
                if len(self._held) == len(self._channel.ranks):
                    everyone = list(self._held.values())
                    self._tell_all(Request(ControlApi.release, self._channel.number, everyone))

    def _ping(self) -> None:
        """Neither a socket nor Ray notices a frozen worker by itself."""
        silence = self._limits.silence
        for rank in self._channel.ranks:
            if rank not in self._pinged_at:
                self._pinged_at[rank] = self._clock
                self._channel.control(rank, Request(ControlApi.ping))
            elif self._clock - self._pinged_at[rank] > silence:
                details = f"it has not answered for {silence:g} s"
                self._note(rank, Reply(fault=Fault.SILENT, details=details))
        self._channel.still_waiting(self._heartbeat)
        if self._heartbeat.steps and self._callbacks.show:
            self._callbacks.show(self._heartbeat.steps)

    def _tell_all(self, request: Request[ControlApi, Any]) -> None:
        for rank in self._channel.ranks:
            self._channel.control(rank, request)

    def _unfinished(self) -> list[int]:
        return [rank for rank in self._channel.ranks if rank not in self._replies]

    def _blame(self) -> dict[int, Reply]:
        """A worker that only lost its peer may report before that peer's death is known."""
        deadline = time.monotonic() + _BLAME_SECONDS
        while self._unfinished() and time.monotonic() < deadline:
            self._receive()
        faults = {rank: reply.fault for rank, reply in self._replies.items() if reply.fault}
        rank = min(faults, key=faults.__getitem__)
        return {rank: self._replies[rank]}

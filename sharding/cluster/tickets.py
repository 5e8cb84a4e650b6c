"""Requests that are under way. Those to different workers run at once, and others take turns."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any, Generic

from ..protocol.cancel import Cancelled
from ..protocol.messages import Callbacks, Steps
from ..protocol.rejections import RejectedResult, Rejections
from ..protocol.request import Reply, Result, unpack

_POLL_SECONDS = 0.05


class Ticket(Generic[Result]):
    """One request to some of the workers. Any thread may read it."""

    def __init__(self, ranks: Sequence[int], generation: int, changed: threading.Condition) -> None:
        self.in_pool = tuple(ranks)
        self.ranks = self.in_pool
        """As its sender has named them, which may be a view of the pool."""
        self.generation = generation
        """The pool's, when the request was made."""
        self.is_done = False
        self.seconds = 0.0
        """From sending to the last reply."""
        self.is_cancelled = False
        self.steps: Steps | None = None
        """The latest progress of its first worker."""
        self._changed = changed
        self._outcome: Sequence[Reply] | BaseException = ()

    def results(self) -> list[Result]:
        """Waits if need be. Gives the results in the order of `ranks`, or raises as `call` does."""
        if not self.is_done:
            with self._changed:
                self._changed.wait_for(lambda: self.is_done)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if not all(reply.result for reply in self._outcome):
            raise Cancelled
        results = [unpack(reply.result) for reply in self._outcome]
        if noted := [one for each in results if type(each) is Rejections for one in each.noted]:
            raise RejectedResult(noted)
        return results

    def end(self, outcome: Sequence[Reply] | BaseException) -> None:
        with self._changed:
            self._outcome = outcome
            self.is_done = True
            self._changed.notify_all()

    @property
    def callbacks(self) -> Callbacks:
        """For a thread that waits for the workers in place of the ticket's owner."""
        return Callbacks(lambda: self.is_cancelled, functools.partial(setattr, self, "steps"))


def wait_for_any(
    tickets: Sequence[Ticket[Any]],
    changed: threading.Condition,
    callbacks: Callbacks,
    seconds: float,
) -> list[Ticket[Any]]:
    def done() -> list[Ticket[Any]]:
        return [ticket for ticket in tickets if ticket.is_done]

    deadline = time.monotonic() + seconds
    shown = None
    while tickets and not done() and not callbacks.has_cancelled():
        left = deadline - time.monotonic()
        if left <= 0:
            break
        with changed:
            changed.wait_for(done, min(left, _POLL_SECONDS))
        if callbacks.show and (steps := tickets[0].steps) and steps != shown:
            callbacks.show(steps)
            shown = steps
    return done()

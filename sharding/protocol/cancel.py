"""Stops a call early on all workers, and leaves their process groups in step.

Note [Two-phase cancel]: if each worker read a flag by itself, one could stop just as another enters
a collective, which would then never end. So first each worker reports its progress, and holds
there. Then all go on as far as the furthest, and stop. Blocks are counted within a replica, whose
workers share their attention. Gathers are counted among the request's workers, which launch the
same ones in the same order (see Note [Gather passes]).
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace


class Cancelled(BaseException):
    """Ends a call that the user has cancelled. No `Exception`, so that no patch swallows it."""


def never() -> bool:
    """The answer to "is it cancelled?" for a request that cannot be."""
    return False


@dataclass
class Progress:
    """The blocks and gathers that one worker has begun in the present request."""

    replica: int = -1
    blocks: int = 0
    gathers: int = 0


class CancelBarrier:
    """`hold` and `release` come from another thread, and may overtake a request's `begin`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._request = -1
        self._progress = Progress()
        self._held = False
        self._everyone: Sequence[Progress] = ()
        """Every worker's progress, once the request is cancelled."""

    def begin(self, request: int) -> None:
        with self._lock:
            if request > self._request:
                self._request = request
                self._progress = Progress()
                self._held = False
                self._everyone = ()

    def hold(self, request: int) -> Progress:
        """The first phase: the worker begins nothing more until `release`."""
        with self._lock:
            self.begin(request)
            if request == self._request:
                self._held = True
            return replace(self._progress)

    def release(self, request: int, everyone: Sequence[Progress]) -> None:
        """The second phase: the worker goes on as far as the furthest of `everyone`."""
        with self._lock:
            if request == self._request:
                self._held = False
                self._everyone = everyone
                self._changed.notify_all()

    def before_block(self, replica: int) -> None:
        with self._lock:
            while self._held:
                self._changed.wait()
            if self._everyone:
                reached = [other.blocks for other in self._everyone if other.replica == replica]
                if self._progress.blocks >= max(reached, default=0):
                    raise Cancelled
            self._progress.replica = replica
            self._progress.blocks += 1

    def before_gather(self) -> None:
        with self._lock:
            while self._held:
                self._changed.wait()
            if self._everyone and self._progress.gathers >= max(o.gathers for o in self._everyone):
                raise Cancelled
            self._progress.gathers += 1

"""The pool's starts and stops, which run one after another while their callers go on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ..protocol.cancel import never

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Background:
    """It uses daemon threads, since Python would wait for an executor's at its exit."""

    def __init__(self) -> None:
        self.latest: Future[Any] | None = None
        self.lock = threading.RLock()
        """Is held while work is begun, and never while it is waited for."""

    @property
    def is_busy(self) -> bool:
        return bool(self.latest and not self.latest.done())

    def begin(self, work: Callable[[], T], hurry: Callable[[], object] = never) -> Future[T]:
        """Does the work once the earlier one has ended, and calls `hurry` until it has."""
        future = Future[T]()

        def run(earlier: Future[Any] | None) -> None:
            try:
                while earlier and wait([earlier], timeout=_POLL_SECONDS).not_done:
                    hurry()
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        with self.lock:
            threading.Thread(target=run, args=[self.latest], daemon=True).start()
            self.latest = future  # only now, since the system may refuse another thread
        return future

    def wait(self, interrupt: Callable[[], object]) -> None:
        """Returns once no work is left, unless `interrupt` raises first."""
        while self.latest and wait([self.latest], timeout=_POLL_SECONDS).not_done:
            interrupt()

    def settle(self) -> None:
        """Waits, and raises only the last work's error: it may have cut the others short."""
        while latest := self.latest:
            wait([latest])
            if latest is self.latest:
                latest.result()
                return

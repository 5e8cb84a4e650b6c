"""The setting `idle_minutes`."""

from __future__ import annotations

import logging
import threading
import time

from .. import settings
from .queue import between_jobs
from .runtime import Runtime

log = logging.getLogger("shardweave")


class IdleTimer:
    """Sleeps until the earliest time at which the workers can have been idle for long enough."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def check(self) -> None:
        """Frees the workers if that is due. Call it when they start, or the setting changes."""
        pool = self._runtime.pool
        with self._lock, between_jobs() as is_quiet:
            if self._timer:
                self._timer.cancel()
            if (minutes := settings.current().idle_minutes) is None:
                return
            left = 60 * minutes
            if is_quiet and pool.state != "starting":
                left -= time.time() - max(pool.last_use, self._runtime.last_job.outcome().ended)
            if left > 0:
                self._timer = threading.Timer(min(left, threading.TIMEOUT_MAX), self.check)
                self._timer.daemon = True
                self._timer.start()
                return
            if pool.workers:
                log.info("Shardweave frees the cards, after %g idle minutes.", minutes)
            pool.free()

"""The part of the pool that one model's layout names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ..errors import WorkerError
from ..layout import divisors
from ..layout.seats import ranks_among, seats, span
from ..planner.inputs import Link, Machine
from ..protocol.messages import NO_CALLBACKS, Callbacks
from ..protocol.request import Request, Result
from ..worker.interface import WorkerApi
from .pool import Pool
from .roster import STOPPED, WorkerStatus
from .tickets import Ticket


class PoolView:
    """It looks like a pool of only those workers, with ranks in the layout's order. It follows the
    pool as other workers come and go."""

    def __init__(self, pool: Pool, devices: tuple[str, ...]) -> None:
        self.devices = devices
        self.lock = pool.lock
        self.wait = pool.wait
        self.cancel = pool.cancel
        self._pool = pool
        self._seats = seats(devices)
        self._found: tuple[tuple[str, ...], tuple[int, ...]] = ((), ())
        """The pool's devices when `ranks` was last asked for, and the answer."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """Its workers' ranks in the pool. There are none unless all of them run."""
        everyone = self._pool.devices
        if self._found[0] is not everyone:
            ranks = tuple(rank for rank in ranks_among(self.devices, everyone) if rank is not None)
            self._found = (everyone, ranks if len(ranks) == len(self.devices) else ())
        return self._found[1]

    @property
    def generation(self) -> int:
        """Grows whenever one of its workers stops, and with it what they held together."""
        pool = self._pool
        return max(pool.births.get(seat, pool.generation) for seat in self._seats)

    @property
    def workers(self) -> list[WorkerStatus]:
        if not self.ranks:  # without the lock, which a pool that is starting holds
            return []
        with self.lock:
            workers = self._pool.workers
            return [replace(workers[rank], rank=own) for own, rank in enumerate(self.ranks)]

    @property
    def machine(self) -> Machine:
        whole = self._pool.machine
        ranks = self.ranks
        if not ranks or self.devices == self._pool.devices:
            return whole

        def slowest_link(size: int) -> Link:
            groups = (ranks[first : first + size] for first in range(0, len(ranks), size))
            links = (whole.links[span(group, len(whole.speeds))] for group in groups)
            return min(links, key=lambda link: link.speed)

        by_host = itertools.groupby(rank // whole.workers_per_host for rank in ranks)
        return replace(
            whole,
            speeds=tuple(whole.speeds[rank] for rank in ranks),
            links={size: slowest_link(size) for size in divisors(len(ranks))[1:]},
            workers_per_host=math.gcd(*(len([*neighbours]) for _, neighbours in by_host)),
        )

    def call(
        self,
        request: Request[WorkerApi, Result],
        callbacks: Callbacks = NO_CALLBACKS,
        ranks: Sequence[int] | None = None,
    ) -> list[Result]:
        return self._pool.call(request, callbacks, ranks=self._in_pool(ranks))

    def send(
        self, request: Request[WorkerApi, Result], ranks: Sequence[int] | None = None
    ) -> Ticket[Result]:
        ticket = self._pool.send(request, self._in_pool(ranks))
        ticket.ranks = tuple(range(len(self.devices)) if ranks is None else ranks)
        return ticket

    def _in_pool(self, ranks: Sequence[int] | None) -> Sequence[int]:
        """The pool's ranks for those of its own, or for all."""
        if not (own := self.ranks):
            raise WorkerError(STOPPED)
        return own if ranks is None else [own[rank] for rank in ranks]

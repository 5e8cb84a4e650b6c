"""The pool as ComfyUI's process sees it: one set of workers, started on first use and reused."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..errors import (
    WorkerError,
    WorkerInStepError,
    WorkerMemoryError,
    WorkerRaisedError,
    WorkerStuckError,
)
from ..layout.seats import Seat, ranks_among, seats
from ..planner.inputs import Machine
from ..protocol.api import StartupApi
from ..protocol.cancel import Cancelled, never
from ..protocol.messages import (
    NO_CALLBACKS,
    Callbacks,
    Launch,
    MemoryReport,
    Site,
    TimeLimits,
)
from ..protocol.request import Fault, Frames, Reply, Request, Result, pack
from ..worker.interface import WorkerApi
from .background import Background
from .fallbacks import Fallback
from .recovery import after_a_stop
from .roster import STOPPED, WorkerStatus, explain, machine_of
from .tickets import Ticket, wait_for_any
from .transport.base import Transport

log = logging.getLogger("shardweave")

_STARTING_SILENCE = 120
"""Longer than `Pool.silence`: Python answers no ping while it loads a library, and torch's are
gigabytes, which a cold disk or a virus scanner reads slowly."""
_BOOT_SECONDS = 600
_PROFILE_SECONDS = 60
_ERRORS = {
    Fault.OUT_OF_MEMORY: WorkerMemoryError,
    Fault.RAISED: WorkerRaisedError,
    Fault.STUCK: WorkerStuckError,
}


class Pool:
    def __init__(
        self, connect: Callable[[], Transport], require_same_code: Callable[[], object] = never
    ) -> None:
        """`connect` is called on first use, and again once its transport has broken.
        `require_same_code` raises if a new process would load other code than this one has."""
        self.workers: list[WorkerStatus] = []
        self.devices: tuple[str, ...] = ()
        """The devices that the running workers were asked for."""
        self.latest_devices: tuple[str, ...] = ()
        """Those of the latest start, also once its workers have stopped."""
        self.generation = 0
        """Grows whenever any workers stop or join, which may change every rank."""
        self.births: dict[Seat, int] = {}
        """The generation in which each running worker has started."""
        self.machine = Machine(speeds=(), links={}, workers_per_host=0)
        """What the workers measured when they started."""
        self.environment: dict[str, str] = {}
        """This process's variables when Ray started, which all workers inherit."""
        self.is_claimed = False
        """Whether a job has asked for the workers of the latest start."""
        self.last_use = 0.0
        """When the latest request ended, by `time.time`."""
        self.after_start: list[Callable[[], object]] = []
        """These are called whenever workers have started."""
        self.silence = 30.0
        """See `TimeLimits.silence`."""
        self.lock = threading.RLock()
        """Held while the workers start or stop. Waiting for a turn lets go of it meanwhile."""
        self._turn_ended = threading.Condition(self.lock)
        self._ticket_ended = threading.Condition()
        """It has a lock of its own, or an error would wait for the next workers' start."""
        self._tickets: list[Ticket[Any]] = []
        """Those that are not done, in the order of their turns."""
        self._spawned = 0
        """How many processes there are, which need not be workers yet."""
        self._connect = connect
        self._require_same_code = require_same_code
        self._transport: Transport | None = None
        self._launch: Launch | None = None
        """That of the running workers."""
        self._background = Background()
        """A job waits for its work before it uses the workers."""
        self._starting: Future[None] | None = None
        self.fallbacks: dict[tuple[str, ...], Fallback] = defaultdict(Fallback)
        """For each set of devices, what its workers use in place of a back end that failed."""

    @property
    def state(self) -> str:
        """Either "stopped", "starting" or "running". Any thread may ask."""
        starting = self._starting
        if starting and not starting.done():
            return "starting"
        return "running" if self.workers else "stopped"

    def statuses(self) -> list[WorkerStatus]:
        """The workers in their present states. Any thread may ask, and no worker is asked."""
        transport = self._transport
        dead = transport.dead_ranks() if transport else []
        state = "starting" if self.state == "starting" else "running"
        return [replace(w, state="dead" if w.rank in dead else state) for w in self.workers]

    def call(
        self,
        request: Request[WorkerApi, Result],
        callbacks: Callbacks = NO_CALLBACKS,
        limit: float = math.inf,
        ranks: Sequence[int] | None = None,
    ) -> list[Result]:
        """Runs a request on those workers, or on all, and returns the results in their order.
        Raises `Cancelled` once they have stopped for a cancel, and a `WorkerError` after `limit`
        seconds. It is `send` and `results`, with no further thread."""
        return self._deliver(request, TimeLimits(self.silence, total=limit), callbacks, ranks)

    def send(
        self, request: Request[WorkerApi, Result], ranks: Sequence[int] | None = None
    ) -> Ticket[Result]:
        """Begins a request. As `call` does, it first waits for those of its workers that are busy.

        A thread takes the replies, so that a cancel or a fault needs nobody to be waiting.
        """
        frames = pack(request)
        ticket = self._take_turn(ranks)
        try:
            threading.Thread(target=self._carry, args=(ticket, frames), daemon=True).start()
        except RuntimeError as error:  # the system may refuse another thread
            self._end(ticket, error)
        return ticket

    def wait(
        self,
        tickets: Sequence[Ticket[Any]],
        callbacks: Callbacks = NO_CALLBACKS,
        seconds: float = math.inf,
    ) -> list[Ticket[Any]]:
        """Gives those that are done, as soon as there is one. `callbacks.has_cancelled` only ends
        the wait, and `show` gets the progress of the first ticket."""
        return wait_for_any(tickets, self._ticket_ended, callbacks, seconds)

    def cancel(self, ticket: Ticket[Any]) -> None:
        """Begins to stop that ticket's workers, and no others. One that is done stays as it is."""
        ticket.is_cancelled = True

    def run_function(self, pickled: bytes, limit: float = math.inf) -> list[Any]:
        """Calls a function with each worker, for the warm-up, the doctor, benchmark and tests."""
        return self.call(Request(WorkerApi.run_function, pickled), limit=limit)

    def ensure(
        self, devices: tuple[str, ...], launch: Launch, interrupt: Callable[[], object] = never
    ) -> None:
        """Makes sure that there is one live worker for each of these devices, and no other.

        `interrupt` may raise. The workers then go on starting, for the next job.
        """
        starting = None
        if self._background.is_busy or not self._has_workers_on(devices):
            starting = self._begin_start(devices, launch)
        self.is_claimed = True
        if starting:
            self._background.wait(interrupt)
            starting.result()

    def start_soon(self, devices: tuple[str, ...], launch: Launch) -> None:
        """Begins to start workers, unless some run or are starting. Any thread may call it, and
        it does not wait. If the start fails, the job that needs the workers meets the error."""
        with self._background.lock:
            if self.state == "stopped":
                self._begin_start(devices, launch)

    def cluster_gpus(self, interrupt: Callable[[], object] = never) -> int:
        def count() -> int:
            with self.lock, self._closing_on_error():
                return self._connected().gpu_count()

        counting = self._background.begin(count)
        self._background.wait(interrupt)
        return counting.result()

    def free(self) -> None:
        """Begins to end the workers and Ray, even while they start. Call it between jobs."""
        self._background.begin(self._close_at_rest, hurry=self.close)

    def restart(self, devices: tuple[str, ...], launch: Launch) -> None:
        """Ends any workers as `free` does, and starts new ones, which try and time every link."""

        def forget() -> None:
            self._close_at_rest()
            self.fallbacks[devices] = Fallback()

        with self._background.lock:
            self._background.begin(forget, hurry=self.close)
            self._begin_start(devices, launch)

    def settle(self) -> None:
        """Waits for `free` or `restart`, and raises the last one's error."""
        self._background.settle()

    def note_memory(self, reports: Sequence[MemoryReport]) -> None:
        for report in reports:
            worker = self.workers[report.rank]
            worker.pinned_bytes = report.pinned_bytes
            worker.weight_bytes = report.weight_bytes
            worker.offloaded_bytes = report.offloaded_bytes
            worker.free_bytes = report.free_bytes

    def stop(self) -> None:
        """Ends the workers, and returns once their memory is free. Ray stays for the next ones."""
        with self.lock, self._closing_on_error():
            self._forget_workers()
            if transport := self._transport:
                transport.stop()
                if transport.is_broken():
                    self.close()

    def close(self) -> None:
        """Ends the workers and Ray. It takes no lock, so that it also ends a request that waits."""
        transport = self._transport
        self._transport = None
        if transport:
            transport.close()
        self._forget_workers()

    def disown(self) -> None:
        """Lets go of the workers in a fork, which must neither end them nor keep them alive."""
        if self._transport:
            self._transport.disown()
        self._transport = None
        self._tickets = []  # a fork lacks the threads that would end them
        self._forget_workers()

    def _deliver(
        self,
        request: Request[Any, Result],
        limits: TimeLimits,
        callbacks: Callbacks = NO_CALLBACKS,
        ranks: Sequence[int] | None = None,
    ) -> list[Result]:
        frames = pack(request)
        ticket: Ticket[Result] = self._take_turn(ranks)
        replies: Sequence[Reply] = ()
        try:  # an error stays off the ticket, where it would hold the callers' models in a cycle
            replies = self._replies(ticket, frames, limits, callbacks)
        finally:
            self._end(ticket, replies)
        return ticket.results()

    def _take_turn(self, ranks: Sequence[int] | None) -> Ticket[Any]:
        """Returns once the earlier requests to any of these workers are done."""
        with self.lock:
            ranks = range(self._spawned) if ranks is None else ranks
            ticket = Ticket[Any](ranks, self.generation, self._ticket_ended)
            earlier = [other for other in self._tickets if set(ranks) & set(other.in_pool)]
            self._tickets.append(ticket)
            try:
                self._turn_ended.wait_for(lambda: all(other.is_done for other in earlier))
            except BaseException:
                self.close()  # a later ticket would take these workers for idle
                self._end(ticket, WorkerError(STOPPED))
                raise
        return ticket

    def _carry(self, ticket: Ticket[Any], request: Frames) -> None:
        try:
            replies = self._replies(ticket, request, TimeLimits(self.silence), ticket.callbacks)
            self._end(ticket, replies)
        except BaseException as error:
            self._end(ticket, error)

    def _replies(
        self, ticket: Ticket[Any], request: Frames, limits: TimeLimits, callbacks: Callbacks
    ) -> list[Reply]:
        transport = self._transport
        if not transport or not self._spawned or ticket.generation != self.generation:
            raise WorkerError(STOPPED)
        began = time.perf_counter()
        try:
            replies = transport.deliver(request, ticket.in_pool, limits, callbacks)
            replies = after_a_stop(transport, ticket.in_pool, replies, self.silence)
        except BaseException:
            if ticket.generation == self.generation:
                with self._replacing_the_workers(transport):
                    self.close()  # a reply may still come, and would be taken for the next one's
            raise
        ticket.seconds = time.perf_counter() - began
        with self.lock:
            if not replies or ticket.generation != self.generation:
                raise WorkerError(STOPPED)
            for rank, reply in replies.items():
                if reply.fault:
                    message = explain(self.workers, rank, reply, transport)
                    fallback = self.fallbacks[self.devices]  # a blank one, while they start
                    with self._replacing_the_workers(transport):
                        self.stop()  # its groups are out of step now, and could give wrong numbers
                        if reply.fault is Fault.DIED:
                            self._require_same_code()  # see `Sources.guard_a_worker`
                        may_be_link = reply.fault in (Fault.RAISED, Fault.DIED)
                        of_link = may_be_link and fallback.after_failed_request(message)
                    raise of_link or _ERRORS.get(reply.fault, WorkerError)(message)
                if stop := reply.stop:
                    message = explain(self.workers, rank, reply, transport)
                    if stop.fault is Fault.OUT_OF_MEMORY:
                        raise WorkerMemoryError(message)
                    raise WorkerInStepError(message, stop.wording, stop.weight)
        for warning in dict.fromkeys(w for reply in replies.values() for w in reply.warnings):
            log.warning("Shardweave worker: %s", warning)
        if callbacks.has_cancelled():
            raise Cancelled
        return [replies[rank] for rank in ticket.in_pool]

    @contextmanager
    def _replacing_the_workers(self, transport: Transport) -> Iterator[None]:
        """Encloses their end after a fault, and begins to start new ones. It starts none where a
        start has failed, which could go on for good, or where Free or the exit has ended them."""
        devices = self.devices
        is_wanted = devices and transport is self._transport
        yield
        if is_wanted and self._launch and not self._background.is_busy:
            self.start_soon(devices, self._launch)

    def _end(self, ticket: Ticket[Any], outcome: Sequence[Reply] | BaseException) -> None:
        with self.lock:
            self._tickets = [other for other in self._tickets if other is not ticket]
            self.last_use = time.time()
            ticket.end(outcome)
            self._turn_ended.notify_all()

    def _has_workers_on(self, devices: tuple[str, ...]) -> bool:
        with self.lock:
            transport = self._transport
            return bool(devices == self.devices and transport and transport.workers_are_alive())

    def _begin_start(self, devices: tuple[str, ...], launch: Launch) -> Future[None]:
        """Gives the start that is under way for these devices, if there is one."""

        def start() -> None:
            if not self._has_workers_on(devices):
                self._start(devices, launch)

        with self._background.lock:
            starting = self._starting if self._starting is self._background.latest else None
            if not starting or starting.done() or devices != self.latest_devices:
                self.latest_devices = devices
                self.is_claimed = False
                starting = self._starting = self._background.begin(start)
            return starting

    def _close_at_rest(self) -> None:
        with self.lock:
            self.close()

    def _connected(self) -> Transport:
        transport = self._transport  # another thread may close it at any time
        if transport is None or transport.is_broken():
            self.close()
            self.environment = dict(os.environ)
            transport = self._connect()
            self._transport = transport
        return transport

    def _start(self, devices: tuple[str, ...], launch: Launch) -> None:
        began = time.perf_counter()
        fallback = self.fallbacks[devices]
        with self.lock, self._closing_on_error():  # the cause may be in Ray, or in its folder
            self._turn_ended.wait_for(lambda: not self._tickets)  # they need the lock to end
            has_started = self._regroup(devices, launch, fallback)
            while not has_started:
                self._boot(devices, launch, fallback.variables)
                self._name_backend(fallback)
                try:
                    self._profile_devices()
                    break
                except WorkerError as error:
                    if not self._transport:  # the user has ended the workers
                        raise
                    if not fallback.after_failed_start(error):
                        self.fallbacks[devices] = Fallback()  # the back end was not to blame
                        raise
            self.births = {s: self.births.get(s, self.generation) for s in seats(devices)}
            self.devices = devices
            self._launch = launch
        took = time.perf_counter() - began
        log.info("Shardweave started workers on %s in %.1f s.", ", ".join(devices), took)
        if link := self.machine.links.get(len(devices)):
            log.info("They exchange %.2g GB/s over %s.", link.speed / 1e9, link.backend)
        for notify in self.after_start:
            notify()

    def _regroup(self, devices: tuple[str, ...], launch: Launch, fallback: Fallback) -> bool:
        """Keeps the workers that remain, with the models that need no others, and starts only the
        rest. Returns False where all must start anew, which a failure here leaves no worse."""
        transport = self._transport
        former = ranks_among(devices, self.devices)
        kept = {old: new for new, old in enumerate(former) if old is not None}
        if not (kept and transport and transport.workers_are_alive() and transport.can_regroup()):
            return False
        if fallback.variables != self.fallbacks[self.devices].variables:
            return False
        self._require_same_code()
        sites = {new: Site(self.workers[old].pid) for old, new in kept.items()}
        try:
            self.call(Request(WorkerApi.leave, kept), limit=_PROFILE_SECONDS)
            self.generation += 1
            self.devices = ()
            transport.regroup(former)
            self._join(transport, devices, launch, sites)
            self._name_backend(fallback)
            self._profile_devices()
            self.note_memory(self.call(Request(WorkerApi.resume)))
        except WorkerError as error:
            if not self._transport:  # the user has ended the workers, or Ray has
                raise
            log.info("Shardweave could not keep its workers, and starts them anew. %s", error)
            return False
        return True

    def _name_backend(self, fallback: Fallback) -> None:
        trial = Request(WorkerApi.backend_to_try, fallback.may_pin, fallback.timings)
        fallback.backend = self.call(trial)[0]

    def _boot(self, devices: tuple[str, ...], launch: Launch, variables: dict[str, str]) -> None:
        self.stop()
        self._require_same_code()
        transport = self._connected()
        transport.spawn(devices, variables)
        self._join(transport, devices, launch, {})

    def _join(
        self, transport: Transport, devices: tuple[str, ...], launch: Launch, known: dict[int, Site]
    ) -> None:
        """`known` are the workers that have run before, by their new ranks."""
        self._spawned = len(devices)
        if new := [rank for rank in range(len(devices)) if rank not in known]:
            describe = Request(StartupApi.describe, launch.comfyui)
            found = self._deliver(describe, TimeLimits(silence=_STARTING_SILENCE), ranks=new)
            known = known | dict(zip(new, found, strict=True))
        sites = [known[rank] for rank in range(len(devices))]
        self._require_same_code()  # from here on, each worker guards its own imports
        devices, rendezvous = transport.attach(sites, devices, launch)
        self.workers = [
            WorkerStatus(rank=rank, pid=site.pid, device=devices[rank], host=site.host)
            for rank, site in enumerate(sites)
        ]
        boot = Request(StartupApi.boot, devices, rendezvous, launch)
        self._deliver(boot, TimeLimits(silence=_STARTING_SILENCE, total=_BOOT_SECONDS))

    def _profile_devices(self) -> None:
        # With broken peer access, a first collective hangs while the pings are still answered.
        profiles = self.call(Request(WorkerApi.profile), limit=_PROFILE_SECONDS)
        for worker, profile in zip(self.workers, profiles, strict=True):
            worker.name = profile.name
            worker.total_bytes = profile.total_bytes
            worker.free_bytes = profile.free_bytes
        self.machine = machine_of(profiles, [worker.host for worker in self.workers])

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # a reply may still come, and would be taken for the next request's
            raise

    def _forget_workers(self) -> None:
        self.workers = []
        self.births = {}
        self._spawned = 0
        self.devices = ()
        self.generation += 1

"""One call of a sampler node that runs ahead of its turn.

It computes only while the *watched* sampler, the one whose turn it is, waits for the workers.
Between such runs it stays paused, and holds nothing that other nodes can see. Whatever goes wrong
drops it: its node then runs as ever in its turn, and any error is raised there.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ..changes.ambient import apply_generators, read_generators
from ..host.status import CallStatus, RunStatus
from ..models.diffusion.forward import Describe, SamplingRun, hand_over
from ..models.diffusion.messages import PendingCall
from ..monkeypatch.comfyui import reporting_progress_to, without_console_bars
from . import guest, judge
from .coroutine import Coroutine, keeping_generators
from .judge import Obstacle

log = logging.getLogger("shardweave")

RUNNING = contextvars.ContextVar["Task | None"]("shardweave_task", default=None)
"""The task whose thread this is."""

_UNSEEDED = 0x5EED_1E55_5EED_1E55
"""A task begins with this seed, which shows whether it has drawn before setting its own."""


@contextlib.contextmanager
def apart(report: Callable[..., None] | None = None) -> Iterator[None]:
    """Encloses work for a later job, of which the running one must notice nothing."""
    with (
        keeping_generators(comfy.model_management.get_torch_device()),
        reporting_progress_to(report),
        without_console_bars(),
    ):
        yield


class Caller:
    """A sampler, as those who compute its model calls see it."""

    def __init__(self, model: Any, job_id: str) -> None:
        self.model = model
        """Its `MODEL`."""
        self.job_id = job_id
        self.pending: PendingCall | None = None
        """Its latest call, until it has taken the `answer`."""
        self.answer: Any = None
        self.status = RunStatus()
        self.call: CallStatus | None = None
        self.seconds = 0.0
        """What its latest call took."""
        self.is_dropped = False


class Task(Caller):
    def __init__(self, work: Callable[[], Any], model: Any, job_id: str, node: str) -> None:
        """`work` calls the node's function, which samples `model`."""
        super().__init__(model, job_id)
        self.node = node
        self.is_finished = False
        self.result: Any = None
        self.obstacle: Obstacle | None = None
        """Why it has been dropped, if the judge has done so."""
        self.report: Callable[..., None] | None = None
        """Takes its progress, once it is the one that is watched."""
        self.on_taken: Callable[[], None] = lambda: None
        """Is called in its turn, if its result is used."""
        self.own_patcher: Any = None
        self._work: Callable[[], Any] | None = work
        self._coroutine: Coroutine | None = None
        self._run: Callable[[], SamplingRun | None] = lambda: None
        self._host: threading.Thread | None = None
        """The thread of the run that it has joined, until it leaves."""
        self._lock = threading.RLock()
        self._latest_report: Callable[[Callable[..., None]], None] | None = None
        self._circumstances: Hashable = None
        self._first_generators: dict[str, bytes] = {}
        self._generators: dict[str, bytes] = {}

    @property
    def has_begun(self) -> bool:
        return self._circumstances is not None

    def drop(self) -> None:
        """Any thread may call it. A run that it has joined unwinds it at its next step."""
        self.is_dropped = True
        if self._host in (None, threading.current_thread()):
            with self._lock:
                self.is_finished = False
                self.result = None
                self._let_go()

    def leave(self) -> None:
        """The run that it has joined is done with it."""
        self._host = None
        if self.is_dropped:
            self.drop()

    def report_to(self, hook: Callable[..., None]) -> None:
        """Shows its progress from now on, beginning with how far it has come."""
        self.report = hook
        if self._latest_report:
            self._latest_report(hook)

    def join(self, run: SamplingRun) -> None:
        """Begins or goes on in this run, as far as its next call. It is dropped unless all is
        as it was when it began."""
        with self._lock, self._dropping_on_error():
            self._host = threading.current_thread()
            if self.is_dropped:
                raise Obstacle
            if not self.has_begun:
                self._begin(run)
            elif guest.circumstances(run, self.model) != self._circumstances:
                raise Obstacle
            self._run = weakref.ref(run)
            self.advance()

    def advance(self) -> None:
        """Hands over the `answer`, and runs to the next call. With none, it asks again."""
        with self._lock, self._dropping_on_error():
            if self.is_dropped:
                raise Obstacle
            if not (coroutine := self._coroutine):
                return
            run = self._present()
            answer = self.answer
            self.answer = None
            with apart(self._report):
                apply_generators(self._generators, run.device)
                self.pending = coroutine.resume(answer)
                self._generators = read_generators(run.device)
                is_seeded = torch.initial_seed() != _UNSEEDED
            judge.require_same_layers(run, self.model)
            if self._drawn().keys() - ({"cpu", run.device.type} if is_seeded else set()):
                raise Obstacle("Its sampler draws noise that depends on the job before it")
            if not self.pending:
                self.result = coroutine.result
                self.is_finished = True
                self._let_go()

    def leave_generators(self, device: torch.device) -> None:
        """Leaves the global generators as the sampler would have, in its turn."""
        apply_generators(read_generators(device) | self._drawn(), device)

    def own_guider(self, guider: Any, sampler: Any) -> Any:
        """Its thread calls this as it begins to sample."""
        judge.require_plain_sampling(guider, sampler)
        if guider.model_patcher is not self.model:
            raise Obstacle
        own = copy.copy(guider)
        own.model_patcher = self.own_patcher = guest.own_patcher(self.model, self._present)
        return own

    def _begin(self, run: SamplingRun) -> None:
        assert self._work
        self._circumstances = guest.circumstances(run, self.model)
        with apart():
            torch.manual_seed(_UNSEEDED)
            self._generators = self._first_generators = read_generators(run.device)
        context = contextvars.Context()
        context.run(RUNNING.set, self)
        context.run(hand_over.set, self._ask)
        self._coroutine = Coroutine(self._work, run.device, context)

    def _present(self) -> SamplingRun:
        if not (run := self._run()) or not run.is_active:
            raise Obstacle
        return run

    def _ask(self, called: SamplingRun, describe: Describe) -> Any:
        if called is not self._present():
            raise Obstacle
        while True:
            assert self._coroutine
            answer = self._coroutine.pause(describe(self._present(), self.own_patcher))
            if answer is not None:
                return answer

    def _report(self, *args: Any, **kwargs: Any) -> None:
        if self.report:
            self.report(*args, **kwargs)
        else:
            self._latest_report = lambda hook: hook(*args, **kwargs)

    def _drawn(self) -> dict[str, bytes]:
        return {k: v for k, v in self._generators.items() if v != self._first_generators[k]}

    def _let_go(self) -> None:
        if self._coroutine:
            self._coroutine.abandon()
        if self.own_patcher:  # or a cycle would hold the network
            vars(self.own_patcher.model).clear()
        self._coroutine = self._work = self.own_patcher = self.pending = self.answer = None

    @contextlib.contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
            return
        except comfy.model_management.InterruptProcessingException:
            comfy.model_management.interrupt_current_processing()  # it is the running job's
        except Obstacle as obstacle:
            self.obstacle = Obstacle(obstacle.reason, obstacle.cause)
        except Exception as error:
            log.info("Shardweave: %s will run in its turn, after %r.", self.node, error)
        self.drop()

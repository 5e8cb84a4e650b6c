"""Where ComfyUI's samplers meet the scheduler: a run takes company, and a task has its turn."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import comfy.model_management
import comfy.utils

from .. import settings
from ..host.runtime import Runtime
from ..models.diffusion.forward import SamplingRun
from . import prompts
from .company import Company, Source
from .tasks import RUNNING, Task

log = logging.getLogger("shardweave")

Borrow = Callable[[Any], AbstractContextManager[Any]]
"""Encloses a run of a `MODEL`, and yields it, or None if stock has to compute."""


class Scheduler:
    def __init__(self, runtime: Runtime, borrow: Borrow) -> None:
        self.sources: list[Source] = []
        """Lists and queued jobs, which are asked only while `is_on`."""
        self._runtime = runtime
        self._borrow = borrow
        self.entries: list[Task] = []
        """The running node's own samplers."""
        self._has_company = False
        self._at_rest: dict[int, Any] = {}
        """Copies of the guiders that are sampling, from before they began, by their `id`."""

    @property
    def is_on(self) -> bool:
        return settings.current().side_by_side

    @contextlib.contextmanager
    def running_beside(self, tasks: list[Task]) -> Iterator[None]:
        """For a node that is there to run its samplers side by side, whatever the setting."""
        self.entries = tasks
        try:
            yield
        finally:
            self.entries = []
            for task in tasks:
                task.drop()

    def at_rest(self, guider: Any) -> Any:
        return self._at_rest.get(id(guider), guider)

    @contextlib.contextmanager
    def guiding(self, guider: Any, sampler: Any) -> Iterator[Any]:
        """Encloses `CFGGuider.sample`, and yields the guider that is to sample."""
        if task := RUNNING.get():
            yield task.own_guider(self.at_rest(guider), sampler)
            return
        self._at_rest[id(guider)] = copy.copy(guider)
        try:
            yield guider
        finally:
            self._at_rest.pop(id(guider), None)

    @contextlib.contextmanager
    def watching(self, run: SamplingRun, model_options: Any) -> Iterator[None]:
        """Encloses the run of a sampler whose turn it is."""
        with contextlib.ExitStack() as stack:
            if not self._has_company:
                stack.enter_context(self._company(run, None))
            if model_options is not None:
                stack.enter_context(prompts.side_by_side_in(model_options, run))
            yield

    def take(self, task: Task) -> bool:
        """Call it in the turn of the task's node. If this returns True, the task's `result` is
        that node's. Otherwise the node is to run as ever, and will meet any error or cancel."""
        try:
            if task.has_begun and not task.is_dropped:
                with self._borrow(task.model) as run:
                    if run and self._finish(task, run):
                        return True
        except comfy.model_management.InterruptProcessingException:
            comfy.model_management.interrupt_current_processing()
        except Exception as error:
            log.info("Shardweave: %s begins anew, after %r.", task.node, error)
        finally:
            task.leave()
        task.drop()
        return False

    def _finish(self, task: Task, run: SamplingRun) -> bool:
        early = task.status
        if (hook := comfy.utils.PROGRESS_BAR_HOOK) and not task.report:
            # The hook asks the context whose progress this is.
            task.report_to(functools.partial(contextvars.copy_context().run, hook))
        if not task.is_finished:
            comfy.model_management.load_models_gpu([task.model])
        task.join(run)
        if task.pending:
            with self._company(run, task) as company:
                while pending := task.pending:
                    comfy.model_management.throw_exception_if_processing_interrupted()
                    run.sync_weights()
                    task.answer = company.compute(pending)
                    task.advance()
        if task.is_finished:
            if task.call and not run.sampler.call:
                self._runtime.note_call(run.sampler, task.call)
            task.leave_generators(run.device)
            run.status = run.status.joined(early)
            run.job.early_calls += early.calls
            task.on_taken()
        return task.is_finished

    @contextlib.contextmanager
    def _company(self, run: SamplingRun, own: Task | None) -> Iterator[Company]:
        sources: list[Source] = [self._own_entries] if self.entries else []
        if self.sources and run.job is self._runtime.last_job and self.is_on:  # not in a comparison
            sources += self.sources
        run.company = company = Company(run, sources, own)
        self._has_company = True

        def close(is_urgent: bool = True) -> None:
            if run.company:
                run.company = None
                self._has_company = False
                company.close(is_urgent)

        run.undo.callback(close)  # the run may leave for stock before its sampler ends
        try:
            yield company
        except BaseException:
            close()
            raise
        close(is_urgent=False)

    def _own_entries(self, patcher: Any) -> Iterator[Task]:
        for task in self.entries:
            if task.model.model is patcher.model and not (task.is_finished or task.is_dropped):
                yield task

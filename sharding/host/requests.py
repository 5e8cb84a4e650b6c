"""Sends one component's requests on ComfyUI's terms: with its cancel button, its out-of-memory
error, and whatever nodes have changed in its process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection

import comfy.model_management
import torch

from ..changes import serialize
from ..changes.ambient import read_flags
from ..changes.sweep import Entries
from ..changes.verdict import NeedsStock
from ..cluster.view import PoolView
from ..errors import WorkerMemoryError
from ..protocol.cancel import Cancelled
from ..protocol.messages import NO_CALLBACKS, Callbacks, ProcessState
from ..protocol.rejections import Place, RejectedResult
from ..protocol.request import Request, Result
from ..worker.interface import WorkerApi
from .job import PLACING
from .progress import show_steps
from .runtime import Runtime


class OutOfMemory(WorkerMemoryError, torch.OutOfMemoryError):
    """ComfyUI knows this error by torch's class, and then unloads its models."""


class Requests:
    def __init__(
        self, runtime: Runtime, pool: PoolView, memory_advice: str, device: torch.device
    ) -> None:
        self._runtime = runtime
        self._pool = pool
        self._memory_advice = memory_advice
        self._device = device
        self._needed: set[Place] = set()
        """The replaced functions that building or merging has been seen to call."""
        self._latest: tuple[Entries, object, ProcessState] | None = None
        """The latest `process_state`, with all that it was made from."""

    def send(self, request: Request[WorkerApi, Result], stage: str = "") -> list[Result]:
        """Only a request with a `stage`, which computes, can be cancelled."""
        memory = comfy.model_management
        callbacks = Callbacks(memory.processing_interrupted, show_steps) if stage else NO_CALLBACKS
        ahead = self._runtime.ahead
        disk = ahead.waiting() if stage else ahead.loading()
        try:
            with disk, self._runtime.job.timing(stage or PLACING, self._pool.ranks):
                return self._pool.call(request, callbacks)
        except WorkerMemoryError as error:
            raise OutOfMemory(
                f"A GPU ran out of memory. {self._memory_advice}\n\n{error}"
            ) from None
        except Cancelled:
            memory.interrupt_current_processing(False)
            raise memory.InterruptProcessingException from None
        except RejectedResult as rejected:
            rejection = rejected.rejections[0]
            entry = rejection.replaced and self._runtime.code.differing_now().get(
                rejection.replaced
            )
            raise NeedsStock(rejection.reason, entry and entry.value) from rejected

    def send_with_code(
        self, request: Callable[[ProcessState], Request[WorkerApi, Result]], changed: Entries
    ) -> list[Result]:
        """Sends a request to build or to merge. Those work on unsplit tensors, so a replaced
        function that they call can simply be sent, and the request made again."""
        replaced = self._runtime.code.differing(changed)
        while True:
            try:
                return self.send(request(self._describe(replaced, sent=self._needed)))
            except NeedsStock as error:
                cause = error.__cause__
                rejections = cause.rejections if isinstance(cause, RejectedResult) else []
                places = {rejection.replaced for rejection in rejections}
                sendable = {p for p in replaced.keys() - self._needed if replaced[p].can_be_sent}
                if not places or not places <= sendable:
                    raise
                self._needed |= sendable & places

    def for_merging(self) -> ProcessState:
        """What `send_with_code` has learnt to send, for a request that is not made again."""
        return self._describe(self._runtime.code.differing_now(), sent=self._needed)

    def process_state(self, replaced: Entries, in_inputs: Collection[Place] = ()) -> ProcessState:
        """Describes this process for a call, and does so anew only when something has changed.
        `in_inputs` is the replaced code that the call's inputs carry."""
        # Reading `os.environ` itself would decode every variable, in Python.
        variables = dict(getattr(os.environ, "_data", os.environ))
        state = (read_flags(), variables, self._runtime.pool.generation, set(in_inputs))
        if not (self._latest and self._latest[0] is replaced and self._latest[1] == state):
            rest = {place: entry for place, entry in replaced.items() if place not in in_inputs}
            self._latest = (replaced, state, self._describe(rest, sent=()))
        return self._latest[2]

    def _describe(self, replaced: Entries, sent: Collection[Place]) -> ProcessState:
        values = {p: entry.value for p, entry in replaced.items() if entry.is_setting or p in sent}
        before = self._runtime.pool.environment
        now = dict(os.environ)
        try:
            with serialize.node_code_by_value() if sent else contextlib.nullcontext():
                serialized = serialize.dumps(values, self._device) if values else None
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            place = next(p for p in values if p in sent)
            reason = (
                f"A node has replaced {'.'.join(place)} with code that cannot be sent ({error})."
            )
            raise NeedsStock(reason, values[place]) from error
        return ProcessState(
            torch_flags=read_flags(),
            variables={name: now.get(name) for name, _ in now.items() ^ before.items()},
            values=serialized,
            tripwires=tuple(replaced.keys() - values.keys()),
        )

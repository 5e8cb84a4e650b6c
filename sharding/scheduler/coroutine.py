"""Runs stock's code so that it can pause in the middle, at a model call.

Each coroutine is a thread, but it runs only while its caller waits: ComfyUI's code is not written
for two at once.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any

import torch

from ..changes.ambient import apply_generators, read_generators
from ..models.diffusion.messages import PendingCall
from ..monkeypatch.comfyui import MAY_RECORD_ALLOCATIONS


class _Abandoned(BaseException):
    """Unwinds a coroutine whose answer will not come."""


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    before = read_generators(device)
    try:
        yield
    finally:
        apply_generators(before, device)


class Coroutine:
    def __init__(self, work: Callable[[], Any], device: torch.device, context: Context) -> None:
        self.result: Any = None
        self._work = work
        self._device = device
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pauses: queue.SimpleQueue[PendingCall | BaseException | None] = queue.SimpleQueue()
        # A daemon, since it may still be paused when ComfyUI exits.
        self._thread = threading.Thread(
            target=context.run, args=[self._main], name="shardweave-sampler", daemon=True
        )

    def resume(self, answer: Any = None) -> PendingCall | None:
        """Runs it to its next call, or to its end. Its error is raised here."""
        if self._thread.ident:
            self._answers.put(answer)
        else:
            self._thread.start()
        if isinstance(paused := self._pauses.get(), BaseException):
            raise paused
        return paused

    def pause(self, pending: PendingCall) -> Any:
        """The coroutine itself calls this, and gets the answer that it is resumed with."""
        self._pauses.put(pending)
        if (answer := self._answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    def abandon(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._answers.put(_Abandoned)
            self._thread.join()

    def _main(self) -> None:
        MAY_RECORD_ALLOCATIONS.set(False)  # also for a ControlNet, or a model that is given back
        try:
            if self._device.type in ("cuda", "xpu"):
                torch.get_device_module(self._device).set_device(self._device)
            with torch.inference_mode():
                self.result = self._work()
        except _Abandoned:
            pass
        except BaseException as error:  # ComfyUI's interrupt is no `Exception`
            self._pauses.put(error)
        else:
            self._pauses.put(None)

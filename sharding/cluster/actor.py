"""The Ray actor: a thin shell that hands requests to a worker and reports how they went."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import re
import socket
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ..brake import Brake, Cancelled, Position
from ..protocol import Launch, Meeting
from . import frames, variables
from .sites import Site


class Fault(IntEnum):
    """When several workers fail, the lowest of these is the likeliest cause."""

    DIED = 1
    OUT_OF_MEMORY = 2
    BAD_LINK = 3
    RAISED = 4
    SILENT = 5
    STUCK = 6
    LOST_A_PEER = 7


_BY_WORDS = {
    # torch's CPU allocator, XPU, gloo and NCCL all raise plain errors.
    Fault.OUT_OF_MEMORY: r"MemoryError|out.of.(device.)?memory|can't allocate memory",
    # CUDA's errors 217 and 711, and the words of `parallel.link_check`.
    Fault.BAD_LINK: r"peer access is not supported|peer mapping resources|corrupts data",
    Fault.LOST_A_PEER: r"(closed|reset) by peer|remote process exited",
}


@dataclass(frozen=True)
class Reply:
    value: bytes = pickle.dumps(None)
    """Pickled, so that the broker needs none of its classes."""
    fault: Fault | None = None
    details: str = ""
    """A traceback, or what else is known of the fault."""
    warnings: tuple[str, ...] = ()
    """What ComfyUI's code logged meanwhile, such as a LoRA that does not fit its layer."""


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Actor:
    """`ping`, `hold` and `release` run on a second thread, which answers during a collective."""

    def __init__(self, rank: int, environment: variables.Changes) -> None:
        variables.apply(environment)
        variables.apply(variables.native_allocator(os.environ))  # torch reads it on import
        self._rank, self._brake = rank, Brake()
        self._worker: Any = self
        """What answers requests: until `boot`, the actor itself."""
        self._finished, self._outcome = threading.Condition(), (-1, Reply())
        self._warnings = _Warnings()
        logging.getLogger().addHandler(self._warnings)

    def run(self, call: int, request: bytes) -> Reply:
        self._warnings.messages.clear()
        self._brake.begin(call)
        try:
            value = pickle.dumps(self._worker.handle(*pickle.loads(request)))
        except Cancelled:
            return Reply()
        except Exception as error:
            words = f"{type(error).__name__}: {error}"
            faults = (fault for fault, sign in _BY_WORDS.items() if re.search(sign, words, re.I))
            return Reply(fault=next(faults, Fault.RAISED), details=traceback.format_exc())
        return Reply(value, warnings=tuple(self._warnings.messages))

    def outcome(self, call: int) -> Reply:
        """How a call on the direct line ends, without its value."""
        with self._finished:
            self._finished.wait_for(lambda: self._outcome[0] >= call)
            return self._outcome[1]

    def ping(self) -> None:
        pass

    def hold(self, call: int) -> Position:
        return self._brake.hold(call)

    def release(self, call: int, everyone: Sequence[Position]) -> None:
        self._brake.release(call, everyone)

    def handle(self, method: str, arguments: Sequence[Any]) -> Any:
        return getattr(self, method)(*arguments)

    def describe(self, comfyui: str) -> Site:
        return Site(os.getpid())

    def listen(self, paths: Sequence[str]) -> None:
        """Opens this worker's direct line. See `lines`."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(paths[self._rank])
        listener.listen()
        threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        try:
            with listener:
                pipe = listener.accept()[0].makefile("rwb")
            while True:
                call, request = frames.read(pipe)
                reply = self.run(call, request)
                with self._finished:
                    self._outcome = call, Reply(fault=reply.fault, details=reply.details)
                    self._finished.notify_all()
                frames.write(pipe, reply)
                del request, reply  # they may be large, and the next may be long in coming
        finally:
            os._exit(1)

    def boot(self, devices: tuple[str, ...], meeting: Meeting, launch: Launch) -> None:
        gc.disable()  # a fifth of the imports' time; the worker turns it on again
        from ..rank.boot import boot  # torch loads only now, in the restored environment

        self._worker = boot(self._rank, devices, meeting, launch, self._brake)

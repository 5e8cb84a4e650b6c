"""A worker's process: it takes requests from a transport, and reports how each has ended."""

from __future__ import annotations

import gc
import logging
import os
import re
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from ..protocol import loopback
from ..protocol.api import ControlApi, Heartbeat, StartupApi
from ..protocol.cancel import CancelBarrier, Cancelled, Progress
from ..protocol.in_step import StoppedInStep, wording
from ..protocol.messages import Endpoint, Launch, Rendezvous, Site
from ..protocol.request import (
    Fault,
    Frames,
    Reply,
    Request,
    Result,
    StopInStep,
    pack,
    read_frames,
    unpack,
    write,
)
from . import shared_pipe, variables
from .sources import Sources

if TYPE_CHECKING:
    from ..worker.worker import Worker

_FAULTS_BY_WORDS = {
    # torch's CPU allocator, XPU, gloo and NCCL all raise plain errors.
    Fault.OUT_OF_MEMORY: r"MemoryError|out.of.(device.)?memory|can't allocate memory|CUDA .alloc",
    Fault.LOST_A_PEER: r"(closed|reset) by peer|remote process exited",
}


def fault_of(error: BaseException) -> Fault:
    words = f"{type(error).__name__}: {error}"
    for fault, pattern in _FAULTS_BY_WORDS.items():
        if re.search(pattern, words, re.IGNORECASE):
            return fault
    return Fault.RAISED


def reply_to(stopped: StoppedInStep) -> Reply:
    error = stopped.__cause__
    assert error
    stop = StopInStep(fault_of(error), wording(error), stopped.weight)
    return Reply(details="".join(traceback.format_exception(error)), stop=stop)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Actor(StartupApi, ControlApi):
    def __init__(self, rank: int, environment: variables.Changes) -> None:
        variables.apply(environment)
        variables.apply(variables.native_allocator(os.environ))  # torch reads it on import
        self._rank = rank
        self._barrier = CancelBarrier()
        self._worker: Worker | None = None
        self._warnings = _Warnings()
        logging.getLogger().addHandler(self._warnings)

    def run(self, number: int, frames: Frames) -> Reply:
        self._warnings.messages.clear()
        self._barrier.begin(number)
        try:
            result = pack(self.answer(unpack(frames)))
        except Cancelled:
            return Reply()
        except StoppedInStep as stopped:
            return reply_to(stopped)
        except Exception as error:
            return Reply(fault=fault_of(error), details=traceback.format_exc())
        return Reply(result, warnings=tuple(self._warnings.messages))

    def answer(self, request: Request[Any, Result]) -> object:
        if self._worker and not hasattr(StartupApi, request.name):
            return self._worker.handle(request)
        return request.run(self)

    def control(self, request: Request[ControlApi, Result]) -> Result:
        return request.run(self)

    def ping(self) -> Heartbeat:
        return Heartbeat(self._worker.steps if self._worker else None)

    def hold(self, number: int) -> Progress:
        return self._barrier.hold(number)

    def release(self, number: int, everyone: Sequence[Progress]) -> None:
        self._barrier.release(number, everyone)

    def describe(self, comfyui: str) -> Site:
        Sources(comfyui).guard_a_worker()
        return Site(os.getpid())

    def boot(self, devices: tuple[str, ...], rendezvous: Rendezvous, launch: Launch) -> None:
        if self._worker:
            from ..worker.boot import join_again

            return join_again(self._worker, len(devices), rendezvous)
        if sight := launch.sights.get(devices[self._rank]):
            variables.apply(sight.variables)
            devices = tuple(launch.sights[device].device for device in devices)
        gc.disable()  # a fifth of the imports' time; the worker turns it on again
        from ..worker.boot import boot  # torch loads only now, in the restored environment

        self._worker = boot(self._rank, devices, rendezvous, launch, self._barrier)


class LocalActor(Actor):
    """A worker on ComfyUI's machine. Ray only has it listen, and all else comes by sockets."""

    def listen(self) -> Endpoint:
        requests = loopback.Listener()
        control = loopback.Listener()
        offer = shared_pipe.Offer()
        threading.Thread(target=self._serve_requests, args=[requests, offer], daemon=True).start()
        threading.Thread(target=self._serve_control, args=[control], daemon=True).start()
        return Endpoint(os.getpid(), requests.address, control.address, offer.name)

    def rest(self) -> None:
        """Holds Ray's main thread, which would otherwise take the GIL a hundred times a second."""
        threading.Event().wait()

    def _serve_requests(self, listener: loopback.Listener, offer: shared_pipe.Offer) -> None:
        try:
            pipe = offer.pipe(listener.accept())
            while True:
                write(pipe, self._run_numbered(read_frames(pipe)))
        finally:
            os._exit(1)

    def _run_numbered(self, frames: Frames) -> Reply:
        return self.run(int(frames[0]), Frames(frames[1:]))

    def _serve_control(self, listener: loopback.Listener) -> None:
        try:
            connection = Connection(listener.accept().detach())
            while True:
                number, request = connection.recv()
                connection.send((number, self.control(request)))
        finally:
            os._exit(1)

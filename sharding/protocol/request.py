"""A typed request to another process, its reply, and the frames in which both travel.

A message is a list of frames. The first is a small pickle, and its large values follow as pickle's
out-of-band buffers. So tensors and patches, which `changes.serialize` has pickled already, are not
copied again on their way.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, SupportsIndex, TypeVar

Target = TypeVar("Target")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_LENGTH_BYTES = 8
_OUT_OF_BAND = 5
"""The first of pickle's protocols that has such buffers."""


class Frames(list[bytes]):
    """A packed message. Inside another message, its frames stay frames."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _frames_of, ([out_of_band(frame, protocol) for frame in self],)


class Pipe(Protocol):
    def write(self, data: bytes, /) -> object: ...

    def read(self, size: int, /) -> bytes: ...

    def flush(self) -> None: ...


class Request(Generic[Target, Result]):
    """A method of an interface such as `WorkerApi`, with arguments that mypy holds to it.

    `Request(WorkerApi.room, component)` is a `Request[WorkerApi, int]`.
    """

    def __init__(
        self,
        method: Callable[Concatenate[Target, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        self.name = method.__name__
        self._args: tuple[Any, ...] = args
        self._kwargs: dict[str, Any] = kwargs

    def run(self, target: Target) -> Result:
        result: Result = getattr(target, self.name)(*self._args, **self._kwargs)
        return result


class Fault(IntEnum):
    """When several workers fail, the lowest of these is the likeliest cause."""

    DIED = 1
    OUT_OF_MEMORY = 2
    RAISED = 3
    SILENT = 4
    STUCK = 5
    LOST_A_PEER = 6


@dataclass(frozen=True)
class StopInStep:
    """An exception after which no worker waits for this one. See Note [Errors in step]."""

    fault: Fault
    """What it counts as, unless the workers prove to be in step."""
    wording: str
    weight: str


@dataclass(frozen=True)
class Reply:
    """How a request ended on one worker."""

    result: Frames = field(default_factory=Frames)
    """Left packed, so that the broker needs none of its classes. Empty after a cancel."""
    fault: Fault | None = None
    details: str = ""
    """A traceback, or what else is known of the fault."""
    warnings: tuple[str, ...] = ()
    """What ComfyUI's code logged meanwhile, such as a LoRA that does not fit its layer."""
    stop: StopInStep | None = None
    """With this in place of a `fault`, the other workers' replies are waited for."""


def out_of_band(data: bytes, protocol: SupportsIndex) -> bytes | pickle.PickleBuffer:
    """What to pickle for `data`, so that `pack` gives it a frame of its own."""
    return pickle.PickleBuffer(data) if int(protocol) >= _OUT_OF_BAND else data


def pack(message: object) -> Frames:
    buffers: list[Any] = []
    head = pickle.dumps(message, _OUT_OF_BAND, buffer_callback=buffers.append)
    return Frames([head, *[buffer.raw().obj for buffer in buffers]])


def unpack(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def write(pipe: Pipe, message: object) -> None:
    write_frames(pipe, pack(message))


def read(pipe: Pipe) -> Any:
    return unpack(read_frames(pipe))


def write_frames(pipe: Pipe, frames: Frames) -> None:
    count = len(frames)
    for data in (struct.pack("<Q", count), struct.pack(f"<{count}Q", *map(len, frames)), *frames):
        pipe.write(data)
    pipe.flush()


def read_frames(pipe: Pipe) -> Frames:
    """Raises EOFError once the other side is gone."""
    [count] = struct.unpack("<Q", _read_exactly(pipe, _LENGTH_BYTES))
    sizes = struct.unpack(f"<{count}Q", _read_exactly(pipe, count * _LENGTH_BYTES))
    return Frames([_read_exactly(pipe, size) for size in sizes])


def _frames_of(buffers: list[Any]) -> Frames:
    return Frames(map(bytes, buffers))  # Ray gives views of its store, and bytes are not copied


def _read_exactly(pipe: Pipe, size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data

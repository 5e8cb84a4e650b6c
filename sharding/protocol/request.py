"""A typed request to another process, its reply, and the frames in which both travel.

A message is a list of frames. The first is a small pickle, and each `bytes` value in the message
follows as a frame of its own. So tensors and patches, which `model.serialize` has pickled already,
are neither pickled nor copied again, however many envelopes they pass through.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import IO, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

Target = TypeVar("Target")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

Frames = list[bytes]

_LENGTH = struct.Struct("<Q")


class Pipe(Protocol):
    def write(self, data: bytes, /) -> object: ...

    def read(self, size: int, /) -> bytes: ...

    def flush(self) -> None: ...


class Request(Generic[Target, Result]):
    """A method of an interface in `protocol.api`, with arguments that mypy holds to it.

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
    BAD_LINK = 3
    RAISED = 4
    SILENT = 5
    STUCK = 6
    LOST_A_PEER = 7


@dataclass(frozen=True)
class Reply:
    """How a request ended on one worker."""

    result: Frames = field(default_factory=list)
    """Left packed, so that the broker needs none of its classes. Empty after a cancel."""
    fault: Fault | None = None
    details: str = ""
    """A traceback, or what else is known of the fault."""
    warnings: tuple[str, ...] = ()
    """What ComfyUI's code logged meanwhile, such as a LoRA that does not fit its layer."""


def pack(message: object) -> Frames:
    envelope = io.BytesIO()
    packer = _Packer(envelope)
    packer.dump(message)
    return [envelope.getvalue(), *packer.payloads]


def unpack(frames: Frames) -> Any:
    return _Unpacker(frames).load()


def write(pipe: Pipe, message: object) -> None:
    frames = pack(message)
    pipe.write(_LENGTH.pack(len(frames)))
    for frame in frames:
        pipe.write(_LENGTH.pack(len(frame)))
        pipe.write(frame)
    pipe.flush()


def read(pipe: Pipe) -> Any:
    """Raises EOFError once the other side is gone."""
    count = _read_length(pipe)
    return unpack([_read_exactly(pipe, _read_length(pipe)) for _ in range(count)])


class _Packer(pickle.Pickler):
    def __init__(self, envelope: IO[bytes]) -> None:
        super().__init__(envelope, protocol=pickle.HIGHEST_PROTOCOL)
        self.payloads: Frames = []

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) is not bytes:
            return None
        self.payloads.append(obj)
        return len(self.payloads)


class _Unpacker(pickle.Unpickler):
    def __init__(self, frames: Frames) -> None:
        super().__init__(io.BytesIO(frames[0]))
        self._frames = frames

    def persistent_load(self, index: int) -> bytes:
        return self._frames[index]


def _read_length(pipe: Pipe) -> int:
    return int(_LENGTH.unpack(_read_exactly(pipe, _LENGTH.size))[0])


def _read_exactly(pipe: Pipe, size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data

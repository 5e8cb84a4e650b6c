"""What the workers keep during a sampling run: unchanged inputs, and patches with their state.

`CacheSender`, in ComfyUI's process, sends each of them once, and later calls name it by a number.
`CacheReceiver` is the other end.
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import PatchError, ShardweaveError
from ...model import serialize
from ...model.serialize import describe, node_code_by_value, opaque_objects
from ...model.skeleton import Skeleton
from ...model.structure import entry_of
from ...protocol.messages import Serialized
from .messages import CacheUpdate, ModelCall

_SMALLEST_KEPT = 1 << 14
_IDLE_CALLS = 8
_IDLE_BYTES = 1 << 28
"""A kept tensor may go unused for a few calls, as when the prompts take turns."""


def shared_objects(skeleton: Skeleton, patcher: Any) -> dict[Hashable, Any]:
    """What a patch may hold on to that means each process's own, by a name common to all."""
    shared: dict[Hashable, Any] = {("module", k): m for k, m in skeleton.modules.items()}
    shared["patcher"] = patcher
    shared["forward"] = getattr(skeleton.network, entry_of(skeleton.network))
    return shared


@dataclass
class _KeptTensor:
    number: int
    data: bytes
    last_use: int


@dataclass(frozen=True)
class _KeptObject:
    number: int
    label: str
    value: Any
    fingerprint: bytes


class CacheSender:
    def __init__(self, device: torch.device, names: Mapping[int, Hashable]) -> None:
        """`names` maps the `id` of each of the `shared_objects` to its name."""
        self._device = device
        self._names = names
        self._numbers = itertools.count()
        self._uses = 0
        self._tensors: list[_KeptTensor] = []
        self._new_tensors: dict[int, bytes] = {}
        self._objects: dict[int, _KeptObject] = {}
        self._restart_stream()

    def pack(self, calls: Sequence[ModelCall]) -> tuple[list[Serialized[ModelCall]], CacheUpdate]:
        """If this raises, the sender is out of step with the workers: end the run."""
        self._uses += 1
        found = {id(value): (label, value) for call in calls for label, value in _objects_in(call)}
        with node_code_by_value() if found or self._objects else contextlib.nullcontext():
            stale = self._drop_stale_objects()
            objects = self._write_objects([v for k, v in found.items() if k not in self._objects])
        names = {**self._names, **{k: ("object", v.number) for k, v in self._objects.items()}}
        packed = [self._write_call(call, names) for call in calls]
        update = CacheUpdate(
            tensors=self._new_tensors,
            dropped_tensors=self._drop_idle_tensors(),
            objects=objects,
            stale_objects=stale,
        )
        self._new_tensors = {}
        return packed, update

    def keep(self, data: bytes) -> _KeptTensor:
        # By content, since ComfyUI joins the conditioning into new tensors at every step.
        kept = next((kept for kept in self._tensors if kept.data == data), None)
        if kept is None:
            kept = _KeptTensor(next(self._numbers), data, self._uses)
            self._tensors.append(kept)
            self._new_tensors[kept.number] = data
        kept.last_use = self._uses
        return kept

    def _write_call(self, call: ModelCall, names: Mapping[int, Hashable]) -> Serialized[ModelCall]:
        file = io.BytesIO()
        _CallWriter(self, file, self._device, names).dump(call)
        return Serialized(file.getvalue())

    def _drop_idle_tensors(self) -> list[int]:
        idle_bytes = 0
        dropped = []
        for kept in sorted(self._tensors, key=lambda kept: -kept.last_use):
            idle_calls = self._uses - kept.last_use
            if idle_calls:
                idle_bytes += len(kept.data)
            if idle_calls > _IDLE_CALLS or idle_bytes > _IDLE_BYTES:
                dropped.append(kept.number)
        self._tensors = [kept for kept in self._tensors if kept.number not in dropped]
        return dropped

    def _drop_stale_objects(self) -> list[int]:
        """A wrapper in this process may change a patch between steps. It is then sent again."""
        stale = [
            key
            for key, kept in self._objects.items()
            if self._fingerprint(kept.label, kept.value) != kept.fingerprint
        ]
        if stale:
            self._restart_stream()
        return [self._objects.pop(key).number for key in stale]

    def _write_objects(self, objects: list[tuple[str, Any]]) -> bytes:
        for label, value in objects:
            kept = _KeptObject(next(self._numbers), label, value, self._fingerprint(label, value))
            with _naming_errors(label, value):
                self._writer.dump((kept.number, label, value))
            self._objects[id(value)] = kept
        data = self._stream.getvalue()
        self._stream.seek(0)
        self._stream.truncate()
        return data

    def _restart_stream(self) -> None:
        # One pickler for the run: patches that share state here then share it on the workers.
        self._stream = io.BytesIO()
        self._writer = serialize.Writer(self._stream, self._device, self._names)

    def _fingerprint(self, label: str, value: Any) -> bytes:
        with _naming_errors(label, value):
            return serialize.fingerprint(value, self._device, self._names)


class CacheReceiver:
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        self._device = device
        self._kept = dict(shared)
        self._names = {id(value): name for name, value in shared.items()}
        self._arrivals: dict[int, tuple[str, bytes]] = {}
        """Each object's label, and its fingerprint as it came."""
        self._restart_stream()

    def update(self, update: CacheUpdate) -> None:
        for number, data in update.tensors.items():
            self._kept["tensor", number] = data
        for number in update.dropped_tensors:
            del self._kept["tensor", number]
        for number in update.stale_objects:
            label, fingerprint = self._arrivals.pop(number)
            if self._fingerprint(self._kept.pop(("object", number))) != fingerprint:
                raise PatchError(
                    f"The state of {label} changes both in ComfyUI's process and on the workers, "
                    "so neither copy is right. Use the stock loader with that node."
                )
        if update.stale_objects:
            self._restart_stream()
        self._read_objects(update.objects)

    def open(self, call: Serialized[ModelCall]) -> ModelCall:
        return serialize.loads(call, self._device, self._kept)

    def _read_objects(self, data: bytes) -> None:
        self._stream.write(data)
        self._stream.seek(0)
        while self._stream.tell() < len(data):
            number, label, value = self._reader.load()
            self._kept["object", number] = value
            self._arrivals[number] = (label, self._fingerprint(value))
        self._stream.seek(0)
        self._stream.truncate()

    def _restart_stream(self) -> None:
        self._stream = io.BytesIO()
        self._reader = serialize.Reader(self._stream, self._device, self._kept)

    def _fingerprint(self, value: Any) -> bytes:
        return serialize.fingerprint(value, self._device, self._names)


class _CallWriter(serialize.Writer):
    def __init__(
        self,
        sender: CacheSender,
        file: io.BytesIO,
        device: torch.device,
        names: Mapping[int, Hashable],
    ) -> None:
        super().__init__(file, device, names)
        self._sender = sender

    def carry(self, data: bytes) -> object:
        return data if len(data) < _SMALLEST_KEPT else self._sender.keep(data)

    def persistent_id(self, obj: Any) -> Hashable | None:
        return ("tensor", obj.number) if type(obj) is _KeptTensor else super().persistent_id(obj)


def _objects_in(call: ModelCall) -> Iterator[tuple[str, Any]]:
    for name, value in call.arguments.items():
        yield from opaque_objects(value, name)
    yield from opaque_objects(call.objects, "object_patches")
    yield from opaque_objects(call.injections, "injections")
    yield from opaque_objects(call.weight_functions, "weight_wrapper_patches")


@contextlib.contextmanager
def _naming_errors(label: str, value: Any) -> Iterator[None]:
    try:
        yield
    except ShardweaveError:
        raise
    except Exception as error:  # pickling runs the object's own code, which may raise anything
        raise PatchError(
            f"{describe(value)} in {label} cannot be sent to the workers: {error}. "
            "Use the stock loader with that node."
        ) from error

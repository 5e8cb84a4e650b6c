"""Packs calls for the workers, sending each unchanged input and each patch once a sampling run.

The other end is `rank.inbox`.
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import PatchError, ShardweaveError
from ..model import wire
from ..model.call import Call
from ..protocol import Parcel
from .demands import describe
from .objects import node_code_by_value, opaque_objects

_SMALLEST_KEPT = 1 << 14
_IDLE_ROUNDS = 8
_IDLE_BYTES = 1 << 28
"""A kept tensor may go unused for a few rounds, as when the prompts take turns."""


@dataclass
class _KeptTensor:
    number: int
    data: bytes
    last_round: int


@dataclass(frozen=True)
class _KeptObject:
    number: int
    label: str
    value: Any
    fingerprint: bytes


class Outbox:
    """`names` maps the `id` of each object that workers have too to its name."""

    def __init__(self, device: torch.device, names: Mapping[int, Hashable]) -> None:
        self._device, self._names = device, names
        self._numbers = itertools.count()
        self._round = 0
        self._tensors: list[_KeptTensor] = []
        self._new_tensors: dict[int, bytes] = {}
        self._objects: dict[int, _KeptObject] = {}
        self._restart_stream()

    def pack(self, calls: Sequence[Call]) -> tuple[list[bytes], Parcel]:
        """If this raises, the outbox is out of step with the workers: end the run."""
        self._round += 1
        found = {id(value): (label, value) for call in calls for label, value in _objects_in(call)}
        with node_code_by_value() if found or self._objects else contextlib.nullcontext():
            stale = self._drop_stale_objects()
            objects = self._write_objects([v for k, v in found.items() if k not in self._objects])
        names = {**self._names, **{k: ("object", v.number) for k, v in self._objects.items()}}
        packed = [self._write_call(call, names) for call in calls]
        tensors, self._new_tensors = self._new_tensors, {}
        return packed, Parcel(tensors, self._drop_idle_tensors(), objects, stale)

    def keep(self, data: bytes) -> _KeptTensor:
        # By content, since ComfyUI joins the conditioning into new tensors at every step.
        kept = next((kept for kept in self._tensors if kept.data == data), None)
        if kept is None:
            kept = _KeptTensor(next(self._numbers), data, self._round)
            self._tensors.append(kept)
            self._new_tensors[kept.number] = data
        kept.last_round = self._round
        return kept

    def _write_call(self, call: Call, names: Mapping[int, Hashable]) -> bytes:
        file = io.BytesIO()
        _CallWriter(self, file, self._device, names).dump(call)
        return file.getvalue()

    def _drop_idle_tensors(self) -> list[int]:
        idle_bytes, dropped = 0, []
        for kept in sorted(self._tensors, key=lambda kept: -kept.last_round):
            idle_rounds = self._round - kept.last_round
            idle_bytes += len(kept.data) if idle_rounds else 0
            if idle_rounds > _IDLE_ROUNDS or idle_bytes > _IDLE_BYTES:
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
            with _naming(label, value):
                self._writer.dump((kept.number, label, value))
            self._objects[id(value)] = kept
        data = self._stream.getvalue()
        self._stream.seek(0)
        self._stream.truncate()
        return data

    def _restart_stream(self) -> None:
        # One pickler for the run: patches that share state here then share it on the workers.
        self._stream = io.BytesIO()
        self._writer = wire.Writer(self._stream, self._device, self._names)

    def _fingerprint(self, label: str, value: Any) -> bytes:
        with _naming(label, value):
            return wire.fingerprint(value, self._device, self._names)


class _CallWriter(wire.Writer):
    def __init__(self, outbox: Outbox, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._outbox = outbox

    def carry(self, data: bytes) -> object:
        return data if len(data) < _SMALLEST_KEPT else self._outbox.keep(data)

    def persistent_id(self, obj: Any) -> Hashable | None:
        return ("tensor", obj.number) if type(obj) is _KeptTensor else super().persistent_id(obj)


def _objects_in(call: Call) -> Iterator[tuple[str, Any]]:
    for name, value in call.arguments.items():
        yield from opaque_objects(value, name)
    yield from opaque_objects(call.objects, "object_patches")
    yield from opaque_objects(call.injections, "injections")
    yield from opaque_objects(call.weight_functions, "weight_wrapper_patches")


@contextlib.contextmanager
def _naming(label: str, value: Any) -> Iterator[None]:
    try:
        yield
    except ShardweaveError:
        raise
    except Exception as error:  # pickling runs the object's own code, which may raise anything
        raise PatchError(
            f"{describe(value)} in {label} cannot be sent to the workers: {error}. "
            "Use the stock loader with that node."
        ) from error

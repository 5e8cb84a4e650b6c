"""Watches one object for changes, and makes the changes that its copy has had."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Mapping
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...protocol.messages import Serialized
from ...split.tensor import whole
from ...tensors.views import as_bytes
from .. import serialize

SMALL_BYTES = 1 << 16
"""A larger tensor stays on the worker that has made it, or that has been sent it."""
_CPU_PIECE = 1 << 19
_DEVICE_PIECE = 1 << 25
"""The bytes that are added up at once: within a CPU's cache, and with few launches on a GPU."""


class NotMirrored(Exception):
    """A watch has found a change that cannot be made in place. ComfyUI's process then sends all
    anew, and a worker rejects its result. The message says what has changed."""


class Watch:
    """The base of all watches. By itself it serves for an object that never changes."""

    ram_bytes = 0
    """The bytes of large values in RAM that `change` has to read."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.reset()

    def reset(self) -> None:
        """Takes the object's present state as the one that its copy has."""

    def change(self) -> Any:
        """What has changed since `reset`, as `apply` takes it, or None."""
        return None

    def apply(self, change: Any) -> None:
        raise NotImplementedError

    def parts(self) -> Iterable[Any]:
        """The objects that it holds."""
        return ()


class Items(Watch):
    """A list, a deque, a set or a dict. A change is all of its contents."""

    def reset(self) -> None:
        self._seen = self.parts()

    def change(self) -> list[Any] | None:
        if not self._seen and not self.obj:  # each torch module has a dozen empty tables
            return None
        now = self.parts()
        is_same = len(now) == len(self._seen) and all(map(is_equal_value, self._seen, now))
        return None if is_same else now

    def apply(self, change: list[Any]) -> None:
        self.obj.clear()
        if isinstance(self.obj, dict):
            for key, value in zip(change[::2], change[1::2], strict=True):
                self.obj[key] = value
        elif isinstance(self.obj, set):
            self.obj.update(change)
        else:
            self.obj.extend(change)

    def parts(self) -> list[Any]:
        is_dict = isinstance(self.obj, dict)
        return list(itertools.chain.from_iterable(self.obj.items()) if is_dict else self.obj)


class Edit(NamedTuple):
    values: dict[str, Any]
    removed: list[str]


def edit_between(before: Mapping[str, Any], now: Mapping[str, Any]) -> Edit:
    values = {k: v for k, v in now.items() if k not in before or not is_equal_value(before[k], v)}
    return Edit(values, [name for name in before if name not in now])


class Attributes(Watch):
    """An instance or a class. A change is an `Edit`."""

    def reset(self) -> None:
        self._seen = dict(self._contents())

    def change(self) -> Edit | None:
        edit = edit_between(self._seen, self._contents())
        return edit if edit.values or edit.removed else None

    def apply(self, change: Edit) -> None:
        for name, value in change.values.items():
            self._set(name, value)
        for name in self._contents().keys() & change.removed:
            self._remove(name)

    def parts(self) -> Iterable[Any]:
        bases = self.obj.__bases__ if isinstance(self.obj, type) else [type(self.obj)]
        return (*self._contents().values(), *bases)

    def _contents(self) -> Mapping[str, Any]:
        obj = self.obj
        if isinstance(obj, type | ModuleType):
            return {k: v for k, v in vars(obj).items() if callable(v) or not k.startswith("__")}
        names = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
        slots = {name: getattr(obj, name) for name in names if hasattr(obj, name)}
        return {**getattr(obj, "__dict__", {}), **slots}

    def _set(self, name: str, value: Any) -> None:
        if isinstance(self.obj, type):
            setattr(self.obj, name, value)
        else:  # around its own `__setattr__`, which has run on the copy
            object.__setattr__(self.obj, name, value)

    def _remove(self, name: str) -> None:
        if isinstance(self.obj, type):
            delattr(self.obj, name)
        else:
            object.__delattr__(self.obj, name)


class ItemsAndAttributes(Watch):
    """An instance of a node's own kind of list, set or dict."""

    def reset(self) -> None:
        self._both = (Items(self.obj), Attributes(self.obj))

    def change(self) -> list[Any] | None:
        changes = [watch.change() for watch in self._both]
        return None if all(change is None for change in changes) else changes

    def apply(self, change: list[Any]) -> None:
        for watch, own in zip(self._both, change, strict=True):
            if own is not None:
                watch.apply(own)

    def parts(self) -> Iterable[Any]:
        return [part for watch in self._both for part in watch.parts()]


class Function(Attributes):
    def parts(self) -> Iterable[Any]:
        function = self.obj
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        return (*vars(function).values(), *defaults, function.__closure__, function.__globals__)


class Cell(Attributes):
    """A variable that closures share."""

    def _contents(self) -> Mapping[str, Any]:
        try:
            return {"cell_contents": self.obj.cell_contents}
        except ValueError:  # it is unset
            return {}


class Globals(Attributes):
    """The variables of a node's file."""

    def __init__(self, obj: dict[str, Any], only: set[str] | None = None) -> None:
        """`only` names the variables that the other copy has, where that is not all of them."""
        self.only = only
        super().__init__(obj)

    def _contents(self) -> Mapping[str, Any]:
        names = self.obj if self.only is None else sorted(self.only)
        return {k: self.obj[k] for k in names if k in self.obj and not k.startswith("__")}

    def _set(self, name: str, value: Any) -> None:
        self.obj[name] = value
        if self.only is not None:
            self.only.add(name)

    def _remove(self, name: str) -> None:
        del self.obj[name]


class _Written(NamedTuple):
    values: Serialized[Tensor] | None
    device: torch.device | None
    """Where it has moved to, as a parameter does with its module."""


class Values(Watch):
    """A tensor, compared by value. torch counts no write to an inference tensor, as all that nodes
    make are, and none through `data` or numpy."""

    def reset(self) -> None:
        self._seen = fingerprint(self.obj)
        self._device = self.obj.device
        self.ram_bytes = ram_bytes(self.obj)

    def change(self) -> _Written | None:
        is_same = fingerprint(self.obj) == self._seen
        has_moved = self.obj.device != self._device
        if is_same and not has_moved:
            return None
        tensor = whole(self.obj, "").detach()
        values = None if is_same else serialize.dumps(tensor, serialize.NO_DEVICE)
        return _Written(values, tensor.device if has_moved else None)

    def apply(self, change: _Written) -> None:
        tensor = whole(self.obj, "")
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            new = serialize.loads(change.values, serialize.NO_DEVICE) if change.values else tensor
            if not change.device and (new.dtype, new.shape) == (tensor.dtype, tensor.shape):
                tensor.copy_(new)
            else:
                tensor.data = new.to(change.device or tensor.device)


def fingerprint(tensor: Tensor) -> Hashable:
    """Changes whenever the tensor's values do. It is None if they are in no memory."""
    tensor = whole(tensor, "")
    if hasattr(tensor, "__tensor_flatten__"):
        return tensor.dtype, *map(fingerprint, _inner(tensor))
    if not _has_memory(tensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return checksum(Tensor.as_subclass(tensor, Tensor))


def ram_bytes(tensor: Tensor) -> int:
    """The bytes of RAM that its `fingerprint` reads, or 0 if they are few."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(map(ram_bytes, _inner(tensor)))
    is_in_ram = _has_memory(tensor) and tensor.device.type == "cpu"
    return tensor.nbytes if is_in_ram and tensor.nbytes > SMALL_BYTES else 0


def _has_memory(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and not tensor.is_meta and tensor.layout == torch.strided


def _contents(tensor: Tensor) -> bytes:
    return as_bytes(tensor.detach()).cpu().numpy().tobytes()


def checksum(tensor: Tensor) -> str:
    """A hash of a tensor's dtype, shape and values. It is the same on any device.

    Each 64 KiB is added up as integers, each with a factor for its place, so values that have only
    moved show too. Only those sums leave the tensor's device.
    """
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if hasattr(tensor, "__tensor_flatten__"):
        digest.update("".join(map(checksum, _inner(tensor))).encode())
        return digest.hexdigest()
    data = as_bytes(tensor.detach())
    end = len(data) - len(data) % SMALL_BYTES
    step = _CPU_PIECE if data.device.type == "cpu" else _DEVICE_PIECE
    if end:
        digest.update(_contents(_sums(data[:end], min(step, end))))
    digest.update(_contents(data[end:]))
    return digest.hexdigest()


def _inner(tensor: Any) -> list[Tensor]:
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def _sums(data: Tensor, step: int) -> Tensor:
    """All pieces use one scratch, or their small sums would keep the heap from reusing it."""
    scratch = data.new_empty(step).view(torch.int64).view(step // SMALL_BYTES, -1)
    sums = []
    for piece in data.split(step):
        aligned = piece.clone() if piece.storage_offset() % torch.int64.itemsize else piece
        rows = aligned.view(torch.int64).view(len(piece) // SMALL_BYTES, -1)
        # The high half is added to the low one, or two changes of sign would overflow and cancel.
        high = torch.bitwise_right_shift(rows, 32, out=scratch[: len(rows)])
        sums.append(high.add_(rows).mul_(_factors(rows.device)).sum(1))
    return torch.cat(sums)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    noise = bytearray(hashlib.shake_128().digest(SMALL_BYTES))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)


def is_equal_value(one: Any, other: Any) -> bool:
    """Whether a patch that sets `other` in place of `one` has changed nothing."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(is_equal_value, one, other))
    return isinstance(one, serialize.VALUES) and bool(one == other)


def holds_the_same(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """A quick test, for the thousands of layers that no patch touches."""
    return len(now) == len(before) and all(map(is_, now.values(), before.values()))

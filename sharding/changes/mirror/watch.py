"""Watches one object for changes, and makes the changes that its copy has had."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterable, Mapping
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...parallel.tokens.tensor import whole
from ...tensors.views import as_bytes
from .. import serialize

SMALL_BYTES = 1 << 16
"""Tensors up to this size are compared by their contents, and travel both ways."""
_CPU_PIECE = 1 << 19
_DEVICE_PIECE = 1 << 25
"""The bytes that are added up at once: within a CPU's cache, and with few launches on a GPU."""

_BLACK_BOXES = (
    random.Random, torch.Generator, numpy.ndarray, numpy.random.Generator,
    numpy.random.RandomState, itertools.count, bytearray,
)  # fmt: skip
"""Their state shows only in their pickle. When it changes, their holder gets a new copy."""
_MANAGED = ("comfy.model_patcher", "comfy.sd", "comfy.controlnet", "comfy.weight_adapter.bypass")
"""The files of ComfyUI's classes that load models. Each process loads its own copy."""


class Watch:
    """This one is for an object that does not change."""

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


class _Items(Watch):
    """A list, a deque, a set or a dict. A change is all of its contents."""

    def reset(self) -> None:
        self._seen = list(map(_marked, self.parts()))

    def change(self) -> list[Any] | None:
        now = self.parts()
        is_same = len(now) == len(self._seen) and all(map(_is_same, self._seen, now))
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


class Attributes(Watch):
    """An instance or a class. A change is an `Edit`."""

    def reset(self) -> None:
        self._seen = {name: _marked(value) for name, value in self._contents().items()}

    def change(self) -> Edit | None:
        now = self._contents()
        seen = self._seen
        values = {k: v for k, v in now.items() if k not in seen or not _is_same(seen[k], v)}
        removed = [name for name in seen if name not in now]
        return Edit(values, removed) if values or removed else None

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


class _Function(Attributes):
    def parts(self) -> Iterable[Any]:
        function = self.obj
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        return (*vars(function).values(), *defaults, function.__closure__, function.__globals__)


class _Cell(Attributes):
    """A variable that closures share."""

    def _contents(self) -> Mapping[str, Any]:
        try:
            return {"cell_contents": self.obj.cell_contents}
        except ValueError:  # it is unset
            return {}


class Globals(Attributes):
    """The variables of a node's file."""

    def __init__(self, obj: dict[str, Any], only: set[str] | None = None) -> None:
        """`only` are those that the copy has, where that is not all of them."""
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


class _Values(Watch):
    """A tensor that may be written in place. torch counts no writes to an inference tensor, as all
    that nodes make are, so a large one of those is compared by a checksum."""

    def reset(self) -> None:
        self._seen = self._mark()

    def change(self) -> Any:
        is_same = self._mark() == self._seen
        return None if is_same else serialize.dumps(self.obj.cpu(), serialize.NO_DEVICE)

    def apply(self, change: Any) -> None:
        with torch.inference_mode(self.obj.is_inference()), torch.no_grad():
            self.obj.copy_(serialize.loads(change, serialize.NO_DEVICE))

    def _mark(self) -> object:
        tensor = whole(self.obj, "")
        if type(tensor) is not Tensor:
            return None
        if tensor.nbytes <= SMALL_BYTES:
            return _contents(tensor)
        return checksum(tensor) if tensor.is_inference() else tensor._version


def _contents(tensor: Tensor) -> bytes:
    return as_bytes(tensor.detach()).cpu().numpy().tobytes()


def checksum(tensor: Tensor) -> str:
    """Names a tensor's dtype, shape and values, alike on any device, and is computed on its own.

    Each 64 KiB is added up as integers, each with a factor for its place, so values that have only
    moved show too. Only those sums leave the device.
    """
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if hasattr(tensor, "__tensor_flatten__"):
        digest.update("".join(map(checksum, _inner(tensor))).encode())
        return digest.hexdigest()
    data = as_bytes(tensor.detach())
    end = len(data) - len(data) % SMALL_BYTES
    step = _CPU_PIECE if data.device.type == "cpu" else _DEVICE_PIECE
    if sums := [_sums(data[start : min(start + step, end)]) for start in range(0, end, step)]:
        digest.update(_contents(torch.cat(sums)))
    digest.update(_contents(data[end:]))
    return digest.hexdigest()


def _inner(tensor: Any) -> list[Tensor]:
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def _sums(data: Tensor) -> Tensor:
    if data.storage_offset() % torch.int64.itemsize:
        data = data.clone()
    rows = data.view(torch.int64).view(len(data) // SMALL_BYTES, -1)
    # The high half is added to the low one, or two changes of sign would overflow and cancel.
    return (rows >> 32).add_(rows).mul_(_factors(rows.device)).sum(1)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    noise = bytearray(hashlib.shake_128().digest(SMALL_BYTES))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)


def watch_of(obj: Any, is_copied_code: bool) -> Watch:
    """`is_copied_code` is whether the object, if it is a function, a class or a module, or else its
    class, was pickled with its code. Any other code is imported at each end."""
    if isinstance(obj, Tensor):
        return _Values(obj)
    if isinstance(obj, list | deque | set | dict):
        return _Items(obj)
    if isinstance(obj, CellType):
        return _Cell(obj)
    if isinstance(obj, FunctionType):
        return _Function(obj) if is_copied_code else Watch(obj)
    if isinstance(obj, type | ModuleType | torch.nn.Module):
        return Attributes(obj) if is_copied_code else Watch(obj)
    is_managed = any(kind.__module__ in _MANAGED for kind in type(obj).__mro__)
    is_singleton = type(obj).__module__.partition(".")[0] in ("torch", "logging")
    return Watch(obj) if is_managed or is_singleton else Attributes(obj)


def fixed_parts(obj: Any) -> Iterable[Any] | None:
    """What an object holds if it needs no watch, being a plain value or a fixed wrapper."""
    if isinstance(obj, tuple | frozenset):
        return obj
    if isinstance(obj, MethodType):
        return obj.__func__, obj.__self__
    if isinstance(obj, functools.partial):
        return obj.func, *obj.args, *obj.keywords.values()
    if isinstance(obj, staticmethod | classmethod):
        return [obj.__func__]
    if isinstance(obj, property):
        return obj.fget, obj.fset
    if (inner := serialize.uncompiled(obj)) is not obj:
        return [inner]
    return () if isinstance(obj, (*serialize.VALUES, *_BLACK_BOXES)) else None


def _marked(value: Any) -> tuple[Any, bytes | None]:
    return value, pickle.dumps(value) if isinstance(value, _BLACK_BOXES) else None


def _is_same(seen: tuple[Any, bytes | None], value: Any) -> bool:
    before, state = seen
    if before is value:
        return state is None or state == pickle.dumps(value)
    return is_equal_value(before, value)


def is_equal_value(one: Any, other: Any) -> bool:
    """Whether a patch that sets `other` in place of `one` has changed nothing."""
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(is_equal_value, one, other))
    return one is other or (isinstance(one, serialize.VALUES) and bool(one == other))


def holds_the_same(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """A quick test, for the thousands of layers that no patch touches."""
    return len(now) == len(before) and all(map(is_, now.values(), before.values()))

"""Pickles what is new to the other end of the mirror, and notes what it has met on the way."""

from __future__ import annotations

import io
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ...split.tensor import whole
from ...tensors.views import as_bytes, from_bytes
from ...tensors.weights import Absent
from .. import serialize
from . import weak
from .hidden_state import array_from, bytes_of, is_large_array
from .kept import KeptTensor
from .store import Stored
from .watch import SMALL_BYTES, Globals, Watch, checksum

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MADE_ANEW = weakref.WeakSet[Any]()
"""New locks, GPU streams and events, in place of those that a patch made on a worker. They are
idle between two calls, so a new one is as good. A node's own locks may be in use by its threads."""


class Writer(serialize.Writer):
    def __init__(
        self,
        file: io.BytesIO,
        device: torch.device,
        names: Mapping[int, Hashable],
        watch_on: Callable[[Any], Watch | None],
    ) -> None:
        super().__init__(file, device, names)
        self._watch_on = watch_on
        self.met: dict[int, Any] = {}
        self.copied_code: set[int] = set()
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """By the `id` of a file's variables: what is written for them, and the names in use."""
        self.names_id = False
        """Whether the written code can call `id`."""

    def persistent_id(self, obj: Any) -> Hashable | None:
        self.names_id |= obj is id
        name = super().persistent_id(obj) or self._name_in_its_place(obj)
        if name is None:
            self.met[id(obj)] = obj
        return name

    def reduce_tensor(self, tensor: Tensor) -> Any:
        return super().reduce_tensor(whole(tensor, ""))

    def reducer_override(self, obj: Any) -> Any:
        if weak.is_weak(obj):
            return weak.reduce(obj)
        if (maker := _maker_of(obj)) and self._may_make_anew(obj):
            return _make_anew, (maker,)
        if type(obj) is FunctionType:
            known = (cell for cell in obj.__closure__ or () if id(cell) in self._names)
            self._cells.update({id(cell): (cell, cell) for cell in known})
        reduced = super().reducer_override(obj)
        if serialize.is_copied_code(obj, reduced):
            self.copied_code.add(id(obj))
            if type(obj) is FunctionType:
                return self._sharing_globals(obj.__globals__, reduced)
        return reduced

    def counterpart(self, obj: Any) -> Any:
        """What was written to become the other end's `obj`."""
        if type(obj) is CellType:
            return self._cells[id(obj)][1]
        return self.globals[id(obj)][0] if id(obj) in self.globals else obj

    def _name_in_its_place(self, obj: Any) -> Hashable | None:
        raise NotImplementedError

    def _may_make_anew(self, obj: Any) -> bool:
        raise NotImplementedError

    def _sharing_globals(self, variables: dict[str, Any], reduced: Any) -> Any:
        make, (code, written, *more), (attributes, slots), *rest = reduced
        used = slots["__globals__"]
        if _names_id(code):  # the two ends have one name for this, and each its own function
            used = {"id": id, **used}
        watch = self._watch_on(variables)
        if isinstance(watch, Globals):
            written = variables
            used = {k: v for k, v in used.items() if watch.only is not None and k not in watch.only}
        self.met[id(variables)] = variables
        self.globals.setdefault(id(variables), (written, set()))[1].update(used)
        return make, (code, written, *more), (attributes, {**slots, "__globals__": used}), *rest


class HostWriter(Writer):
    """Leaves the bytes of large values out, since the workers may have them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.large: dict[str, Tensor] = {}
        """Those bytes, by their checksum."""

    def reduce_tensor(self, tensor: Tensor) -> Any:
        if type(tensor) is not Tensor or tensor.nbytes <= SMALL_BYTES:
            return super().reduce_tensor(tensor)
        stored = self._stored(as_bytes(tensor.detach()), tensor.device == self._device)
        return from_bytes, (stored, tensor.dtype, tuple(tensor.shape))

    def reducer_override(self, obj: Any) -> Any:
        if not is_large_array(obj):
            return super().reducer_override(obj)
        stored = self._stored(bytes_of(obj), is_on_device=False)
        return array_from, (stored, obj.dtype, obj.shape, obj.flags.fnc)

    def _stored(self, data: Tensor, is_on_device: bool) -> Stored:
        stored = Stored(checksum(data), is_on_device)
        self.large[stored.checksum] = data
        return stored

    def _name_in_its_place(self, obj: Any) -> Hashable | None:
        return obj if type(obj) is Stored else None

    def _may_make_anew(self, obj: Any) -> bool:
        return any(obj is made for made in _MADE_ANEW)


class WorkerWriter(Writer):
    def __init__(self, *arguments: Any, keep: Callable[[Tensor], Hashable]) -> None:
        """`keep` names a large tensor, which is not written."""
        super().__init__(*arguments)
        self._keep = keep

    def _name_in_its_place(self, obj: Any) -> Hashable | None:
        is_tensor = issubclass(type(obj), Tensor) and not isinstance(obj, Absent | KeptTensor)
        is_large = is_tensor and obj.numel() * obj.element_size() > SMALL_BYTES
        return self._keep(obj) if is_large else None

    def _may_make_anew(self, obj: Any) -> bool:
        return not _is_held(obj)


def _names_id(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "id" in code.co_names or any(map(_names_id, inner))


def _maker_of(obj: Any) -> Callable[[], Any] | None:
    if type(obj) in _LOCKS:
        return threading.Lock if type(obj) is _LOCKS[0] else threading.RLock
    is_of_a_gpu = type(obj).__module__ in ("torch.cuda.streams", "torch.xpu.streams")
    return type(obj) if is_of_a_gpu and type(obj).__name__ in ("Stream", "Event") else None


def _is_held(obj: Any) -> bool:
    if type(obj) not in _LOCKS:
        return False
    return bool(obj.locked() if type(obj) is _LOCKS[0] else obj._is_owned())


def _make_anew(maker: Callable[[], Any]) -> Any:
    made = maker()
    _MADE_ANEW.add(made)
    return made

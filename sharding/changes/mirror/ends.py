"""The two ends of the mirror: ComfyUI's process, and a worker.

Each object that a patch holds is sent once, and gets the same number at both ends. After that,
only changes travel, and they are made in place. So objects that patches share stay shared, and
code at either end finds the state that code at the other has left.

The ends take turns, and so count in step: ComfyUI writes before a call, and a worker after it.
"""

from __future__ import annotations

import functools
import io
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...parallel.tokens.tensor import whole
from ...protocol.messages import Serialized
from ...tensors.weights import Absent
from .. import serialize
from .kept import KeptTensor
from .watch import SMALL_BYTES, Edit, Globals, Watch, fixed_parts, watch_of

Changes = list[tuple[Hashable, Any]]
"""For each object that has changed, its name and what its watch has found."""
Fetch = Callable[[Sequence[int]], list[Serialized[Tensor]]]
"""Gets the kept tensors of those numbers from a worker."""


class _Kept(NamedTuple):
    """A worker's name for a tensor that stays with it."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_device: bool


class _Writer(serialize.Writer):
    """Notes what it has written, and how."""

    def __init__(self, file: io.BytesIO, end: _End, keep: Callable[[Tensor], Hashable]) -> None:
        """`keep` names a large tensor, if that is not to be written."""
        super().__init__(file, end.device, end.names)
        self._end = end
        self._keep = keep
        self.met: dict[int, Any] = {}
        self.copied_code: set[int] = set()
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """By the `id` of a file's variables: what is written for them, and the names in use."""

    def persistent_id(self, obj: Any) -> Hashable | None:
        name = super().persistent_id(obj) or (self._keep(obj) if _is_large(obj) else None)
        if name is None:
            self.met[id(obj)] = obj
        return name

    def reduce_tensor(self, tensor: Tensor) -> Any:
        return super().reduce_tensor(whole(tensor, ""))

    def reducer_override(self, obj: Any) -> Any:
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
        if isinstance(obj, CellType):
            return self._cells[id(obj)][1]
        return self.globals[id(obj)][0] if id(obj) in self.globals else obj

    def _sharing_globals(self, variables: dict[str, Any], reduced: Any) -> Any:
        make, (code, written, *more), (attributes, slots), *rest = reduced
        used = slots["__globals__"]
        watch = self._end.watch_on(variables)
        if isinstance(watch, Globals):
            written = variables
            used = {k: v for k, v in used.items() if watch.only is not None and k not in watch.only}
        self.met[id(variables)] = variables
        self.globals.setdefault(id(variables), (written, set()))[1].update(used)
        return make, (code, written, *more), (attributes, {**slots, "__globals__": used}), *rest


class _End:
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        """`shared` is what both ends have of their own, by name."""
        self.device = device
        self.objects = dict(shared)
        self.names: dict[int, Hashable] = {id(obj): name for name, obj in shared.items()}
        self.count = 0
        """How many objects and kept tensors have been given a number."""
        self._watches: dict[Hashable, Watch] = {}

    def watch_on(self, obj: Any) -> Watch | None:
        return self._watches.get(self.names.get(id(obj)))

    def _keep(self, tensor: Tensor) -> Hashable:
        return None

    def _changes(self) -> Changes:
        found = ((name, watch.change()) for name, watch in self._watches.items())
        return [(name, change) for name, change in found if change is not None]

    def _write(self, changes: Changes, more: Any, roots: Iterable[Any]) -> tuple[bytes, _Writer]:
        """`roots` are the objects in `more`."""
        file = io.BytesIO()
        writer = _Writer(file, self, self._keep)
        writer.dump((changes, more))

        changed = [self._watches[name] for name, _ in changes]
        for key, (_, used) in writer.globals.items():
            watch = self._watches.get(self.names.get(key))
            if isinstance(watch, Globals) and watch.only is not None:
                watch.only |= used
                changed.append(watch)
        new: dict[int, Watch] = {}
        copied: list[bool] = []

        def adopt(obj: Any) -> Iterable[Any]:
            if id(obj) not in writer.met or id(obj) in self.names:
                return ()
            copied.append(self._is_copied(obj, writer))
            if id(obj) in writer.globals:
                new[id(obj)] = Globals(obj, only=writer.globals[id(obj)][1])
            else:
                new[id(obj)] = watch_of(obj, copied[-1])
            return new[id(obj)].parts()

        self._walk([*roots, *(part for watch in changed for part in watch.parts())], adopt)
        counterparts = [writer.counterpart(watch.obj) for watch in new.values()]
        are_globals = [key in writer.globals for key in new]
        writer.dump(list(zip(counterparts, copied, are_globals, strict=True)))
        for watch in changed:
            watch.reset()
        self._add(new.values())
        return file.getvalue(), writer

    def _read(self, reader: serialize.Reader) -> Any:
        """Returns what was written beside the changes."""
        # Not as inference tensors, so that torch counts the writes to them.
        with torch.inference_mode(False), torch.no_grad():
            changes, more = reader.load()
            new = reader.load()
        for name, change in changes:
            self._watches[name].apply(change)
            self._watches[name].reset()
        for watch in self._watches.values():
            if isinstance(watch, Globals):  # a new function brings the variables that it uses
                watch.reset()
        self._add(
            Globals(obj) if are_globals else watch_of(obj, is_copied)
            for obj, is_copied, are_globals in new
        )
        return more

    def _is_copied(self, obj: Any, writer: _Writer) -> bool:
        code = obj if isinstance(obj, FunctionType | type | ModuleType) else type(obj)
        watch = self.watch_on(code)
        return id(code) in writer.copied_code or (watch is not None and type(watch) is not Watch)

    def _add(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            name = ("object", self.count)
            self.count += 1
            self._watches[name] = watch
            self.objects[name] = watch.obj
            self.names[id(watch.obj)] = name

    def _drop(self, names: Iterable[Hashable]) -> None:
        for name in names:
            self._watches.pop(name, None)
            self.names.pop(id(self.objects.pop(name)), None)

    def _walk(self, roots: Iterable[Any], visit: Callable[[Any], Iterable[Any]]) -> None:
        """Visits once each object that needs a watch. `visit` gives the parts to go on with."""
        seen: dict[int, Any] = {}
        waiting = list(roots)
        while waiting:
            obj = waiting.pop()
            if id(obj) not in seen:
                seen[id(obj)] = obj
                parts = None if id(obj) in self.names else fixed_parts(obj)
                waiting.extend(visit(obj) if parts is None else parts)


class Update(NamedTuple):
    """What ComfyUI's process tells the workers before a call."""

    data: bytes = b""
    dropped: Sequence[Hashable] = ()
    libraries: Sequence[str] = ()
    """The modules that the new code imports."""


class HostEnd(_End):
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any], fetch: Fetch) -> None:
        super().__init__(device, shared)
        self._fetch = fetch
        self._kept = weakref.WeakValueDictionary[int, KeptTensor]()
        self._released: list[int] = []
        self._may_hold_garbage = False

    @property
    def has_kept_tensors(self) -> bool:
        return bool(self._kept)

    def write(self, roots: Sequence[Any]) -> Update:
        """`roots` are all the patches that the workers are to have. After an error, the ends are
        out of step."""
        new: list[Any] = []

        def note(obj: Any) -> Iterable[Any]:
            if id(obj) not in self.names:
                new.append(obj)
            return ()

        self._walk(roots, note)
        changes = self._changes()
        update = Update()
        if new or changes:
            with serialize.node_code_by_value():
                data, writer = self._write(changes, new, new)
            update = Update(data, libraries=serialize.modules_named(writer.met.values()))
        dropped = self._drop_unreachable(roots) if update.data or self._may_hold_garbage else []
        released = {self._released.pop() for _ in range(len(self._released))}
        dropped += [("kept", number) for number in released if number not in self._kept]
        return update._replace(dropped=dropped)

    def read(self, data: bytes) -> Mapping[Hashable, Edit]:
        """Makes a worker's changes to the patches. Returns those to the model."""
        self._may_hold_garbage = True
        edits: Mapping[Hashable, Edit] = self._read(_HostReader(data, self))
        return edits

    def close(self, can_fetch: bool) -> None:
        """Brings here the kept tensors that anything still refers to."""
        self._watches.clear()
        self.objects.clear()
        fetch = self._fetch
        del self._fetch  # a kept tensor's finalizer holds this end, and would hold the model
        kept = dict(self._kept)
        self._kept.clear()
        for tensor in kept.values():
            tensor.fetch = None
        if kept and can_fetch:
            for tensor, data in zip(kept.values(), fetch(list(kept)), strict=True):
                tensor.arrived = data

    def stand_in(self, kept: _Kept) -> KeptTensor:
        tensor = self._kept.get(kept.number)
        if tensor is None:
            device = self.device if kept.is_on_device else torch.device("cpu")
            tensor = KeptTensor(kept.shape, kept.dtype, device)
            tensor.fetch = functools.partial(self._fetch_one, kept.number)
            self.count = max(self.count, kept.number + 1)
            self._kept[kept.number] = tensor
            self.names[id(tensor)] = ("kept", kept.number)
            weakref.finalize(tensor, self._release, id(tensor), kept.number)
        return tensor

    def _fetch_one(self, number: int) -> Serialized[Tensor]:
        return self._fetch([number])[0]

    def _release(self, key: int, number: int) -> None:
        del self.names[key]
        self._released.append(number)

    def _drop_unreachable(self, roots: Sequence[Any]) -> list[Hashable]:
        """Whatever comes again later is sent again, with the state that it has here."""
        self._may_hold_garbage = False
        unreached = dict(self._watches)

        def reach(obj: Any) -> Iterable[Any]:
            watch = unreached.pop(self.names.get(id(obj)), None)
            return watch.parts() if watch else ()

        self._walk(roots, reach)
        self._drop(unreached)
        return list(unreached)


class _HostReader(serialize.Reader):
    def __init__(self, data: bytes, end: HostEnd) -> None:
        super().__init__(io.BytesIO(data), end.device, end.objects)
        self._end = end

    def persistent_load(self, name: Any) -> Any:
        is_kept = isinstance(name, _Kept)
        return self._end.stand_in(name) if is_kept else super().persistent_load(name)


class WorkerEnd(_End):
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        super().__init__(device, shared)
        self._kept: dict[int, _Kept] = {}
        """By the tensor's `id`."""

    def read(self, update: Update) -> None:
        if update.data:
            self._read(serialize.Reader(io.BytesIO(update.data), self.device, self.objects))
        for name in update.dropped:
            self._kept.pop(id(self.objects[name]), None)
        self._drop(update.dropped)

    def write(self, edits: Mapping[Hashable, Edit]) -> bytes:
        """The call's changes to the patches, and its `edits` to the model, if there are any."""
        changes = self._changes()
        if not changes and not edits:
            return b""
        sent = []
        for name, change in changes:
            if self.can_send(change):
                sent.append((name, change))
            else:  # a lock or a GPU's event, say, stays here until the run ends
                self._watches[name].reset()
        values = [value for edit in edits.values() for value in edit.values.values()]
        return self._write(sent, edits, values)[0]

    def can_send(self, value: Any) -> bool:
        try:
            _Writer(io.BytesIO(), self, keep=id).dump(value)
        except Exception:  # pickling runs the object's own code, which may raise anything
            return False
        return True

    def kept(self, numbers: Sequence[int]) -> list[Serialized[Tensor]]:
        tensors = (whole(self.objects["kept", number], "") for number in numbers)
        return [serialize.dumps(tensor, self.device) for tensor in tensors]

    def _keep(self, tensor: Tensor) -> Hashable:
        if id(tensor) not in self._kept:
            is_on_device = tensor.device == self.device
            self._kept[id(tensor)] = _Kept(self.count, (*tensor.shape,), tensor.dtype, is_on_device)
            self.objects["kept", self.count] = tensor
            self.count += 1
        return self._kept[id(tensor)]


def _is_large(obj: Any) -> bool:
    is_tensor = isinstance(obj, Tensor) and not isinstance(obj, Absent | KeptTensor)
    return is_tensor and obj.numel() * obj.element_size() > SMALL_BYTES

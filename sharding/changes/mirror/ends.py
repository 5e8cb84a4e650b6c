"""The two ends of the mirror: ComfyUI's process, and a worker.

Each object that a patch holds is sent once, and gets the same number at both ends. After that,
only changes travel, and they are made in place. So objects that patches share stay shared, and
code at either end finds the state that code at the other has left.

ComfyUI writes before a call, and a worker after it. Since they take turns, both give out the same
numbers. A large tensor that a patch makes on a worker is *kept* there: see `kept.py`.
"""

from __future__ import annotations

import functools
import gc
import io
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...errors import PatchError
from ...protocol import rejections
from ...protocol.messages import Serialized
from ...tensors.views import as_bytes
from .. import serialize
from .kept import KeptTensor, Piece, SentPiece, arrive, frozen, pieces_of
from .kinds import fixed_parts, watch_of
from .managed import ManagedModule, roots_of
from .store import Store, Stored
from .watch import Edit, Globals, NotMirrored, Values, Watch
from .weak import Weak, targets_of
from .writer import HostWriter, WorkerWriter, Writer

Changes = list[tuple[Hashable, Any]]
"""For each object that has changed, its name and what its watch has found."""


class Workers(Protocol):
    """What ComfyUI's end asks of the workers between two calls."""

    def kept(self, numbers: Sequence[int], undone_call: int | None) -> list[SentPiece]: ...

    def stored(self, checksums: Sequence[str]) -> Iterable[str]:
        """Returns the checksums of those values that every worker has already."""


class Update(NamedTuple):
    """What ComfyUI's process tells the workers before a call."""

    call: int
    data: bytes
    large: Mapping[str, Serialized[bytes]]
    """By their checksum, the values that `data` names and a worker lacks."""
    fetched: Sequence[int]
    """The kept tensors that ComfyUI's process now has too."""
    dropped: Sequence[Hashable]
    ids: Mapping[Hashable, int]
    """What `id` gives in ComfyUI's process, once a patch's code names it."""
    libraries: Sequence[str]
    """The modules that the new code imports."""

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(len(value.data) for value in self.large.values())


class _Kept(NamedTuple):
    """A worker's name for a tensor that stays with it."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_device: bool


class _End:
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        """`shared` names the objects that each end has built itself, such as the model's layers."""
        self.device = device
        self.objects = dict(shared)
        self.names: dict[int, Hashable] = {id(obj): name for name, obj in shared.items()}
        self.count = 0
        """How many objects and kept tensors have been given a number."""
        self._watches: dict[Hashable, Watch] = {}

    def watch_on(self, obj: Any) -> Watch | None:
        return self._watches.get(self.names.get(id(obj)))

    def _changes(self, is_quiet: bool = False) -> Changes:
        watches = [(k, w) for k, w in self._watches.items() if not (is_quiet and w.ram_bytes)]
        found = ((name, watch.change()) for name, watch in watches)
        return [(name, change) for name, change in found if change is not None]

    def _write(self, writer: Writer, changes: Changes, more: Any, roots: Iterable[Any]) -> None:
        """Pickles the changes and `more`, and starts to watch each object that is new in them.
        `roots` are the objects in `more`."""
        writer.dump((changes, more))

        changed = [self._watches[name] for name, _ in changes]
        for key, (_, used) in writer.globals.items():
            watch = self._watches.get(self.names.get(key))
            if isinstance(watch, Globals) and watch.only is not None:
                watch.only |= used
                changed.append(watch)
        managed = roots_of(writer.met.values())
        new: list[Watch] = []
        described = []

        def adopt(obj: Any) -> Iterable[Any]:
            if id(obj) not in writer.met or id(obj) in self.names:
                return ()
            only = writer.globals[id(obj)][1] if id(obj) in writer.globals else None
            kind = (self._is_copied(obj, writer), only is not None, managed.get(id(obj)))
            described.append((writer.counterpart(obj), *kind))
            new.append(self._watch(obj, *kind) if only is None else Globals(obj, only))
            return new[-1].parts()

        self._walk([*roots, *(part for watch in changed for part in watch.parts())], adopt)
        writer.dump(described)
        for watch in changed:
            watch.reset()
        self._add(new)
        self._require_targets([*new, *changed])

    def _read(self, reader: serialize.Reader) -> Any:
        """Makes the other end's changes here. Returns the `more` that it has written."""
        # Not as inference tensors, which could not be written to outside of that mode.
        with torch.inference_mode(False), torch.no_grad():
            changes, more = reader.load()
            described = reader.load()
        for name, change in changes:
            self._watches[name].apply(change)
            self._watches[name].reset()
        for watch in self._watches.values():
            if isinstance(watch, Globals):  # a new function brings the variables that it uses
                watch.reset()
        self._add(self._watch(*each) for each in described)
        return more

    def _watch(self, obj: Any, is_copied: bool, are_globals: bool, root: Any) -> Watch:
        """`root` is set for a module that ComfyUI loads."""
        if root is not None:
            return ManagedModule(obj, root, is_on_host=isinstance(self, HostEnd))
        return Globals(obj) if are_globals else watch_of(obj, is_copied)

    def _is_copied(self, obj: Any, writer: Writer) -> bool:
        is_code = issubclass(type(obj), FunctionType | type | ModuleType)
        return is_code and id(obj) in writer.copied_code

    def _has(self, obj: Any) -> bool:
        return id(obj) in self.names

    def _unshared_targets(self, watches: Iterable[Watch]) -> list[str]:
        """Describes the targets of weak references that would die at once at the other end."""
        references = [watch.obj for watch in watches if isinstance(watch, Weak)]
        targets = (target for reference in references for target in targets_of(reference))
        return [serialize.describe(target) for target in targets if not self._has(target)]

    def _require_targets(self, watches: Iterable[Watch]) -> None:
        if targets := self._unshared_targets(watches):
            raise PatchError(f"A patch has a weak reference to {targets[0]}, which no patch holds.")

    def _add(self, watches: Iterable[Watch]) -> None:
        for watch in watches:
            self._name(("object", self.count), watch)
            self.count += 1

    def _name(self, name: Hashable, watch: Watch) -> None:
        self._watches[name] = watch
        self.objects[name] = watch.obj
        self.names[id(watch.obj)] = name

    def _drop(self, names: Sequence[Hashable]) -> None:
        for name in names:
            self._watches.pop(name, None)
            self.names.pop(id(self.objects.pop(name)), None)
        if names and self._unshared_targets(self._watches.values()):
            gc.collect()  # so that such a reference is dead at both ends, if it is at either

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


class HostEnd(_End):
    def __init__(
        self, device: torch.device, shared: Mapping[Hashable, Any], workers: Workers
    ) -> None:
        super().__init__(device, {**shared, "id": id})
        self._workers = workers
        self._calls = 0
        self._open_call: int | None = None
        """The call whose changes have not been read. If they never are, it is undone."""
        self._kept = weakref.WeakValueDictionary[int, KeptTensor]()
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}
        self._released: list[int] = []
        self._fetched: list[int] = []
        self._told_ids: set[Hashable] | None = None
        self._may_hold_garbage = False
        self._count_when_collected = 0

    @property
    def has_kept_tensors(self) -> bool:
        return bool(self._kept)

    @property
    def ram_bytes(self) -> int:
        """The bytes of RAM that `write` reads to find changes, unless it `is_quiet`."""
        return sum(watch.ram_bytes for watch in self._watches.values())

    def write(self, roots: Sequence[Any], is_quiet: bool = False) -> Update:
        """`roots` are all the patches that the workers are to have. It `is_quiet` if nothing can
        have written to their large values. After an error, the ends are out of step."""
        self._open_call = None
        new: list[Any] = []

        def note(obj: Any) -> Iterable[Any]:
            if id(obj) not in self.names:
                new.append(obj)
            return ()

        self._walk(roots, note)
        changes = self._changes(is_quiet)
        self._may_hold_garbage |= bool(changes)
        data, large, libraries = self._write_new(changes, new) if new or changes else (b"", {}, [])
        del changes
        released = {self._released.pop() for _ in range(len(self._released))} - set(self._kept)
        dropped: list[Hashable] = [("kept", n) for n in released if ("kept", n) not in self.objects]
        # Each call brings a few new containers, which are not worth a walk through a whole model.
        has_grown = 8 * (self.count - self._count_when_collected) > len(self._watches)
        if has_grown or self._may_hold_garbage or large:
            dropped += self._drop_unreachable(roots)
        self._may_hold_garbage = bool(large)
        fetched = [self._fetched.pop() for _ in range(len(self._fetched))]
        update = Update(
            self._calls, data, self._missing(large), fetched, dropped, self._new_ids(), libraries
        )
        self._open_call = self._calls
        self._calls += 1
        return update

    def read(self, data: bytes) -> Mapping[Hashable, Edit]:
        """Makes a call's changes to the patches, if it has any. Returns those to the model."""
        edits: Mapping[Hashable, Edit] = self._read(_HostReader(data, self)) if data else {}
        self._may_hold_garbage |= bool(data)
        self._open_call = None
        return edits

    def close(self, can_fetch: bool, is_lazy: bool = False) -> None:
        """Brings here the kept tensors that anything still refers to. If it `is_lazy`, they rest in
        RAM until they are used."""
        self._watches.clear()
        self.objects.clear()
        kept = dict(self._kept)
        self._kept.clear()
        for finalizer in self._finalizers.values():
            finalizer.detach()
        for tensor in kept.values():
            tensor.fetch = None
        for sent in self._workers.kept(list(kept), self._open_call) if kept and can_fetch else ():
            tensors = weakref.WeakValueDictionary({n: kept[n] for n in sent.numbers if n in kept})
            fetch = functools.partial(arrive, sent, self.device, tensors)
            for tensor in tensors.values():
                tensor.fetch = fetch
            if not is_lazy:
                fetch()

    def stand_in(self, kept: _Kept) -> KeptTensor:
        number = kept.number
        tensor = self._kept.get(number)
        if tensor is None:
            device = self.device if kept.is_on_device else torch.device("cpu")
            tensor = KeptTensor(kept.shape, kept.dtype, device)
            tensor.fetch = functools.partial(self._fetch, number)
            self.count = max(self.count, number + 1)
            self._kept[number] = tensor
            self.names[id(tensor)] = ("kept", number)
            self._finalizers[number] = weakref.finalize(tensor, self._release, id(tensor), number)
        return tensor

    def _write_new(
        self, changes: Changes, new: list[Any]
    ) -> tuple[bytes, dict[str, Tensor], list[str]]:
        """Gives the pickle, the large values that it names, and its code's libraries."""
        file = io.BytesIO()
        writer = HostWriter(file, self.device, self.names, self.watch_on)
        with serialize.node_code_by_value():
            self._write(writer, changes, new, new)
        if writer.names_id and self._told_ids is None:
            self._told_ids = set()
        return file.getvalue(), writer.large, serialize.modules_named(writer.met.values())

    def _missing(self, large: Mapping[str, Tensor]) -> dict[str, Serialized[bytes]]:
        stored = set(self._workers.stored(list(large))) if large else set()
        missing = {k: as_bytes(v) for k, v in large.items() if k not in stored}
        return {k: Serialized(v.cpu().numpy().tobytes()) for k, v in missing.items()}

    def _new_ids(self) -> dict[Hashable, int]:
        told = self._told_ids
        if told is None:
            return {}
        objects = dict(self.objects)
        objects.update((("kept", number), tensor) for number, tensor in self._kept.items())
        self._told_ids = set(objects)
        return {name: id(obj) for name, obj in objects.items() if name not in told}

    def _fetch(self, number: int) -> None:
        """From here on both ends have the tensor, and watch it as any other."""
        for sent in self._workers.kept([number], self._open_call):
            tensors = {n: self._kept[n] for n in sent.numbers if n in self._kept}
            arrive(sent, self.device, tensors)
            for each, tensor in tensors.items():
                del self._kept[each]
                self._finalizers.pop(each).detach()
                self._name(("kept", each), Values(tensor))
                self._fetched.append(each)
        self._may_hold_garbage = True

    def _release(self, key: int, number: int) -> None:
        del self.names[key]
        del self._finalizers[number]
        self._released.append(number)

    def _drop_unreachable(self, roots: Sequence[Any]) -> list[Hashable]:
        """Forgets the objects that no patch holds any more. One that comes back is sent anew."""
        self._count_when_collected = self.count
        unreached = dict.fromkeys(self._watches)

        def reach(obj: Any) -> Iterable[Any]:
            name = self.names.get(id(obj))
            unreached.pop(name, None)
            return self._watches[name].parts() if name in self._watches else ()

        self._walk(roots, reach)
        self._drop(list(unreached))
        self._require_targets(self._watches.values())
        return list(unreached)


class _HostReader(serialize.Reader):
    def __init__(self, data: bytes, end: HostEnd) -> None:
        super().__init__(io.BytesIO(data), end.device, end.objects)
        self._end = end

    def persistent_load(self, name: Any) -> Any:
        is_kept = isinstance(name, _Kept)
        return self._end.stand_in(name) if is_kept else super().persistent_load(name)


class _WorkerReader(serialize.Reader):
    def __init__(self, update: Update, end: WorkerEnd, store: Store) -> None:
        super().__init__(io.BytesIO(update.data), end.device, end.objects)
        self._large = update.large
        self._store = store

    def persistent_load(self, name: Any) -> Any:
        if isinstance(name, Stored):
            sent = self._large.get(name.checksum)
            return self._store.take(name, sent.data if sent else None)
        return super().persistent_load(name)


class _IdAsInComfyUI:
    """A patch's `id` on a worker, so that a table which is keyed by it serves at both ends."""

    def __init__(self) -> None:
        self.known: dict[int, int] = {}
        self.given: set[int] = set()
        """The real ids that the present call has been given. Those objects must keep them."""

    def __call__(self, obj: object) -> int:
        # An object is hashed while it is unpickled, and `copy` keys its notes by the real `id`.
        if sys._getframe(1).f_code.co_name in ("__hash__", "__deepcopy__"):
            return id(obj)
        if id(obj) not in self.known:
            self.given.add(id(obj))
        return self.known.get(id(obj), id(obj))


class WorkerEnd(_End):
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any], store: Store) -> None:
        self._id = _IdAsInComfyUI()
        super().__init__(device, {**shared, "id": self._id})
        self._store = store
        self._kept: dict[int, _Kept] = {}
        """By the tensor's `id`."""
        self._before: dict[int, list[Piece]] = {}
        """Copies of the kept tensors from before the latest call, by its number, to undo it."""

    def read(self, update: Update) -> None:
        self._before = {}
        own = {self.names.get(key) for key in self._id.given}
        own |= {("kept", self._kept[key].number) for key in self._id.given & self._kept.keys()}
        self._id.given.clear()
        for number in update.fetched:
            del self._kept[id(self.objects["kept", number])]
            self._name(("kept", number), Values(self.objects["kept", number]))
        if update.data:
            self._read(_WorkerReader(update, self, self._store))
        for name in update.ids.keys() - own:
            self._id.known[id(self.objects[name])] = update.ids[name]
        for name in update.dropped:
            self._kept.pop(id(self.objects[name]), None)
            self._id.known.pop(id(self.objects[name]), None)
        self._drop(update.dropped)
        self._before = {update.call: list(map(frozen, self._pieces()))}

    def write(self, edits: Mapping[Hashable, Edit]) -> bytes:
        """The call's changes to the patches, and its `edits` to the model, if there are any. If one
        cannot be sent, the result is rejected, and the two copies are then out of step."""
        file = io.BytesIO()
        try:
            changes = self._changes()
            # A write to a kept tensor is not looked for, so a worker that has idled may miss one.
            if changes or edits or self._kept:
                writer = WorkerWriter(file, self.device, self.names, self.watch_on, keep=self._keep)
                values = [value for edit in edits.values() for value in edit.values.values()]
                self._write(writer, changes, edits, values)
        except NotMirrored as change:
            rejections.note(f"A patch changes {change}, which ComfyUI's process cannot be told.")
        except PatchError as error:
            rejections.note(str(error))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            rejections.note(
                f"A patch keeps a value that cannot be sent to ComfyUI's process: {error}."
            )
        else:
            return file.getvalue()
        return b""

    def kept(self, numbers: Sequence[int], undone_call: int | None) -> list[SentPiece]:
        """Pickles those kept tensors, as they were before `undone_call` if that has run here."""
        pieces = self._before[undone_call] if undone_call in self._before else self._pieces()
        wanted = (piece for piece in pieces if not piece.views.keys().isdisjoint(numbers))
        return [SentPiece(list(each.views), serialize.dumps(each, self.device)) for each in wanted]

    def _pieces(self) -> Iterable[Piece]:
        numbers = (kept.number for kept in self._kept.values())
        return pieces_of({number: self.objects["kept", number] for number in numbers})

    def _has(self, obj: Any) -> bool:
        return super()._has(obj) or id(obj) in self._kept

    def _keep(self, tensor: Tensor) -> Hashable:
        if id(tensor) not in self._kept:
            is_on_device = tensor.device == self.device
            self._kept[id(tensor)] = _Kept(self.count, (*tensor.shape,), tensor.dtype, is_on_device)
            self.objects["kept", self.count] = tensor
            self.count += 1
        return self._kept[id(tensor)]

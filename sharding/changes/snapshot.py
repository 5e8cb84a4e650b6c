"""Compares the modules of one of stock's models with how its loader left them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..monkeypatch import StandIn
from ..tensors.deferred import Deferred
from ..weights.dynamic_vram import AIMDO_STATE
from .bulk import BulkWatch, Mapped, unlike
from .mirror.watch import checksum, holds_the_same, is_equal_value
from .serialize import VALUES, uncompiled
from .verdict import Hook, NeedsStock

LOAD_STATE = re.compile(
    rf"{AIMDO_STATE.pattern}|(prev_)?comfy_(force_)?cast_weights|comfy_patched_weights|seed_key"
    r"|(weight|bias)_function"
)
"""What stock's patcher sets on the layers, anew at each load."""
PATCHERS_NOTES = re.compile(
    r"device|model_(l\w+|offload_buffer_memory)|lowvram_patch_counter|current_weight_patches_uuid"
    r"|dynamic_\w+|_select_base_\w+"
)
"""What the patcher notes on the model that it holds."""
TORCHS_TABLES = vars(Module()).keys() - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_WEIGHTS = ("_parameters", "_buffers")
_TABLES = ("_modules", *_HOOKS, *_WEIGHTS)
_DEEPEST = 4


@dataclass
class Differences:
    """What has changed since the model was loaded. All paths begin at the model."""

    values: dict[str, Any] = field(default_factory=dict)
    """Attributes, and parts of modules. A module comes before its parts."""
    hooks: list[Hook] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    compiled: list[Module] = field(default_factory=list)
    """The wrappers of `torch.compile` that have taken the place of modules."""

    def __bool__(self) -> bool:
        return bool(self.values or self.hooks or self.removed or self.compiled)

    def add(self, other: Differences) -> None:
        self.values.update(other.values)
        self.hooks += other.hooks
        self.removed += other.removed
        self.compiled += other.compiled


class _Mutable:
    """The containers and tensors inside one attribute, which a node may change in place."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.containers: list[Iterable[Any]] = []
        self.views: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._add(value, _DEEPEST)
        self._contents = [tuple(view) for view in self.views]
        self._marks = self.tensor_marks()

    def tensor_marks(self) -> list[object]:
        return [
            id(t.notes.writes) if isinstance(t, Deferred) else checksum(t) for t in self._tensors
        ]

    def has_changed(self) -> bool:
        contents = map(tuple, self.views)
        is_same = all(map(is_equal_value, contents, self._contents))
        return not is_same or self.tensor_marks() != self._marks

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors += [] if value.is_meta else [value]
        elif depth and not isinstance(value, VALUES) and not callable(value):
            parts: Any = value if isinstance(value, list | tuple | set | deque) else None
            table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
            if parts is None and type(value).__name__ != "module" and table is not None:
                parts = table.values()
            if parts is not None and not isinstance(value, tuple):
                is_dicts_view = type(table) is dict and parts is not value
                self.containers.append(table if is_dicts_view else parts)  # type: ignore[arg-type]
                self.views.append(parts)
            for part in parts or ():
                self._add(part, depth - 1)


class _Original:
    """One module as the loader has left it."""

    def __init__(self, module: Module, is_root: bool) -> None:
        self.module = module
        self.kind = type(module)
        self.attributes = dict(vars(module))
        self.tables = {name: dict(self.attributes[name]) for name in _TABLES}
        self.is_root = is_root
        values = ((k, v) for k, v in self.attributes.items() if not self.ignores(k))
        mutables = ((k, _Mutable(v)) for k, v in values if not isinstance(v, VALUES))
        self.mutables = {k: each for k, each in mutables if each.views or each.tensor_marks()}

    def ignores(self, name: str) -> bool:
        return name in TORCHS_TABLES or bool(self.is_root and PATCHERS_NOTES.fullmatch(name))


class _Survey:
    """Sorts out, with no Python call for each, the modules that are just as they were loaded."""

    def __init__(self, originals: dict[str, _Original], in_network: set[Module]) -> None:
        self._paths = list(originals)
        self._modules = [original.module for original in originals.values()]
        self._kinds = list(map(type, self._modules))
        self._attributes = [original.attributes for original in originals.values()]
        self._with_mutables = [path for path, original in originals.items() if original.mutables]
        self._weights: list[dict[str, Any]] = []
        """The network's tables of weights, of which only the names count."""
        self._table_paths: list[str] = []
        self._tables: list[dict[Any, Any]] = []
        for path, original in originals.items():
            for name in _TABLES:
                if name in _WEIGHTS and original.module in in_network:
                    self._weights.append(original.attributes[name])
                else:
                    self._table_paths.append(path)
                    self._tables.append(original.attributes[name])
        self._first_tables = list(map(dict, self._tables))
        self._first_weights = self._weight_names()

    def with_other_attributes(self) -> Iterator[str]:
        return compress(self._paths, unlike(list(map(vars, self._modules)), self._attributes))

    def to_compare(self) -> Iterable[str]:
        has_same_kinds = all(map(is_, map(type, self._modules), self._kinds))
        if not has_same_kinds or self._weight_names() != self._first_weights:
            return self._paths
        with_other_tables = compress(self._table_paths, unlike(self._tables, self._first_tables))
        return {*self.with_other_attributes(), *with_other_tables, *self._with_mutables}

    def _weight_names(self) -> tuple[list[list[str]], list[bool]]:
        weights = chain.from_iterable(map(dict.values, self._weights))
        return list(map(list, self._weights)), list(map(is_, weights, repeat(None)))


class Snapshot:
    def __init__(self, model: Module, network: Module) -> None:
        """The weights of the `network` are not compared here, beyond their names."""
        self._originals = {
            path: _Original(module, not path) for path, module in model.named_modules()
        }
        self.modules = {path: original.module for path, original in self._originals.items()}
        self._in_network = set(network.modules())
        for original in self._originals.values():
            for name in _WEIGHTS if original.module in self._in_network else ():
                original.tables[name] = {k: w is not None for k, w in original.tables[name].items()}
        # ComfyUI makes the classes of quantized layers for each model, so no name leads to them.
        kinds = {kind for original in self._originals.values() for kind in original.kind.__mro__}
        self._local_classes = {k: dict(vars(k)) for k in kinds if "<locals>" in k.__qualname__}
        self._order = {path: index for index, path in enumerate(self._originals)}
        self._watch = BulkWatch[str | None]()
        """Its keys are the modules' paths, and None for their classes."""
        self._watch.add(None, Mapped(type, list(self.modules.values())))
        for kind in self._local_classes:
            self._watch.add(None, vars(kind))
        self._with_tensors: list[tuple[str, _Mutable]] = []
        for path, original in self._originals.items():
            self._watch.add(path, vars(original.module))
            for name in _TABLES:
                self._watch.add(path, original.attributes[name])
            for inside in original.mutables.values():
                for container in inside.containers:
                    self._watch.add(path, container)
                self._with_tensors += [(path, inside)] if inside.tensor_marks() else []
        self._marks: list[object] = [None] * len(self._with_tensors)
        self._by_module: dict[str, Differences] = {}
        self._survey = _Survey(self._originals, self._in_network)
        self._latest = Differences()

    def differences(self) -> Differences:
        """Only the modules that have been touched since the last call are compared again."""
        touched = self._watch.changed()
        for index, (path, inside) in enumerate(self._with_tensors):
            if (marks := inside.tensor_marks()) != self._marks[index]:
                self._marks[index] = marks
                touched.add(path)
        if touched:
            try:
                self._compare(touched)
            except BaseException:
                self._watch.forget()  # so that the next call meets the same fault
                raise
        return self._latest

    def accept_own_changes(self) -> None:
        """Accepts all that has been set since the latest comparison, since we have set it."""
        self._watch.changed()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Encloses a run. What an earlier load of stock's has left on the layers is put aside,
        since the next load would set it anew."""
        aside = []
        for path in list(self._survey.with_other_attributes()):
            original = self._originals[path]
            now = vars(original.module)
            names = (k for k, _ in _set_since(now, original.attributes) if LOAD_STATE.fullmatch(k))
            taken = {k: now.pop(k) for k in list(names) if not original.ignores(k)}
            now.update({k: original.attributes[k] for k in taken.keys() & original.attributes})
            aside.append((now, taken))
        try:
            yield
        finally:
            self._by_module = {}
            self._latest = Differences()
            self._watch.forget()
            for now, taken in aside:
                now.update(taken)

    def _compare(self, touched: set[str | None]) -> None:
        if None in touched:
            self._require_stocks_classes()
            self._by_module = {}
        for path in self._survey.to_compare() if None in touched else touched:
            assert path is not None
            if found := self._compare_module(path):
                self._by_module[path] = found
            else:
                self._by_module.pop(path, None)
        self._latest = Differences()
        for path in sorted(self._by_module, key=self._order.__getitem__):
            self._latest.add(self._by_module[path])

    def _require_stocks_classes(self) -> None:
        for kind, before in self._local_classes.items():
            for name, value in _set_since(vars(kind), before):
                may_matter = callable(value) or not name.startswith("__")
                if may_matter and not _inherits(kind, name, value):
                    raise NeedsStock(f"A node has replaced {kind.__name__}.{name}.", value)

    def _compare_module(self, path: str) -> Differences:
        found = Differences()
        original = self._originals[path]
        prefix = f"{path}." if path else ""
        now = vars(original.module)
        if type(original.module) is not original.kind:
            found.values[f"{prefix}__class__"] = type(original.module)
        if not holds_the_same(now, original.attributes):
            _note_attributes(found, prefix, original)
        for name, inside in original.mutables.items():
            if now.get(name) is inside.value and inside.has_changed():
                found.values[prefix + name] = inside.value
        _note_tables(found, path, original, original.module in self._in_network)
        return found


def is_own_method(owner: object, name: str, value: Any) -> bool:
    """Undoing an object patch leaves the class's method behind on the instance."""
    is_bound = getattr(value, "__self__", None) is owner
    return is_bound and getattr(value, "__func__", None) is getattr(type(owner), name, None)


def is_set_by_loading(name: str, is_root: bool) -> bool:
    """Whether an attribute of a module is torch's or the patcher's, and so no node's change."""
    is_patchers = LOAD_STATE.fullmatch(name) or (is_root and PATCHERS_NOTES.fullmatch(name))
    return name in TORCHS_TABLES or bool(is_patchers)


def _inherits(kind: type, name: str, value: Any) -> bool:
    return any(vars(parent).get(name) is value for parent in kind.__mro__[1:])


def _set_since(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    return ((key, value) for key, value in now.items() if before.get(key, before) is not value)


def _note_attributes(found: Differences, prefix: str, original: _Original) -> None:
    now = vars(original.module)
    before = original.attributes
    found.removed += [prefix + name for name in before.keys() - now.keys()]
    for name, value in _set_since(now, before):
        if name in _TABLES:  # as after `pop` on a list of blocks
            found.removed.append(prefix.rstrip(".") or name)
        is_equal = name in before and is_equal_value(before[name], value)
        is_ours = isinstance(value, StandIn)
        if not (
            is_equal
            or is_ours
            or original.ignores(name)
            or is_own_method(original.module, name, value)
        ):
            found.values[prefix + name] = value


def _note_tables(found: Differences, path: str, original: _Original, is_in_network: bool) -> None:
    prefix = f"{path}." if path else ""
    attributes = vars(original.module)
    for table, before in original.tables.items():
        now = attributes[table]
        if not now and not before:
            continue
        if is_in_network and table in _WEIGHTS:
            found.removed += [prefix + k for k, had in before.items() if had and now.get(k) is None]
            new = ((k, w) for k, w in now.items() if w is not None and not before.get(k))
            found.values.update({prefix + name: weight for name, weight in new})
        elif not holds_the_same(now, before):
            found.removed += [f"{prefix}{name}" for name in before.keys() - now.keys()]
            for name, value in _set_since(now, before):
                if table in _HOOKS:
                    takes_kwargs = name in attributes[f"{table}_with_kwargs"]
                    found.hooks.append(Hook(path, value, table == _HOOKS[0], takes_kwargs))
                elif isinstance(value, torch.nn.Module) and uncompiled(value) is before.get(name):
                    found.compiled.append(value)
                else:
                    found.values[prefix + name] = value

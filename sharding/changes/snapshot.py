"""Compares the modules of one of stock's models with how its loader left them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..monkeypatch import StandIn
from ..tensors.deferred import Deferred
from ..weights.dynamic_vram import AIMDO_STATE
from .identities import Identities, Mapped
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
"""What it notes on the model that it holds."""
TORCHS_TABLES = vars(Module()).keys() - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_WEIGHTS = ("_parameters", "_buffers")
_TABLES = ("_modules", *_HOOKS, *_WEIGHTS)
_DEEPEST = 4


@dataclass
class Differences:
    """Paths lead from the model."""

    values: dict[str, Any] = field(default_factory=dict)
    """Attributes, and parts of modules. A module comes before its parts."""
    hooks: list[Hook] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    compiled: list[Module] = field(default_factory=list)
    """The wrappers of `torch.compile` that have taken the place of modules."""


class _Inside:
    """What one attribute holds that can be changed in place."""

    def __init__(self, value: Any) -> None:
        self.value = value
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
                self.views.append(parts)
            for part in parts or ():
                self._add(part, depth - 1)


class _Born:
    def __init__(self, module: Module, is_root: bool) -> None:
        self.module = module
        self.kind = type(module)
        self.attributes = dict(vars(module))
        self.tables = {name: dict(self.attributes[name]) for name in _TABLES}
        self.is_root = is_root
        values = ((k, v) for k, v in self.attributes.items() if not self.ignores(k))
        insides = ((k, _Inside(v)) for k, v in values if not isinstance(v, VALUES))
        self.insides = {k: each for k, each in insides if each.views or each.tensor_marks()}

    def ignores(self, name: str) -> bool:
        return name in TORCHS_TABLES or bool(self.is_root and PATCHERS_NOTES.fullmatch(name))


class Snapshot:
    def __init__(self, model: Module, network: Module) -> None:
        """The weights of the `network` are not compared here, beyond their names."""
        self._born = {path: _Born(module, not path) for path, module in model.named_modules()}
        self.modules = {path: born.module for path, born in self._born.items()}
        self._in_network = set(network.modules())
        for born in self._born.values():
            for name in _WEIGHTS if born.module in self._in_network else ():
                born.tables[name] = {k: w is not None for k, w in born.tables[name].items()}
        # ComfyUI makes the classes of quantized layers for each model, so no name leads to them.
        kinds = {kind for born in self._born.values() for kind in born.kind.__mro__}
        self._local_classes = {k: dict(vars(k)) for k in kinds if "<locals>" in k.__qualname__}
        self._identities = Identities()
        views = self._identities.views
        views.append(Mapped(type, list(self.modules.values())))
        views += [vars(kind).values() for kind in self._local_classes]
        self._with_tensors: list[_Inside] = []
        for born in self._born.values():
            views.append(vars(born.module).values())
            views += [born.attributes[name].values() for name in _TABLES]
            views += [view for inside in born.insides.values() for view in inside.views]
            self._with_tensors += [each for each in born.insides.values() if each.tensor_marks()]
        self._latest: tuple[Differences, list[object]] | None = None

    def differences(self) -> Differences:
        marks: list[object] = [inside.tensor_marks() for inside in self._with_tensors]
        if self._identities.have_changed() or not self._latest or marks != self._latest[1]:
            self._latest = None
            self._latest = (self._compare(), marks)
        return self._latest[0]

    def overlook(self) -> None:
        """All that has been set since the latest comparison is ours."""
        self._identities.have_changed()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Encloses a run. What an earlier load of stock's has left on the layers is put aside,
        since the next load would set it anew."""
        aside = []
        for born in self._born.values():
            now = vars(born.module)
            if not holds_the_same(now, born.attributes):
                names = (k for k, _ in _set_since(now, born.attributes) if LOAD_STATE.fullmatch(k))
                taken = {k: now.pop(k) for k in list(names) if not born.ignores(k)}
                now.update({k: born.attributes[k] for k in taken.keys() & born.attributes})
                aside.append((now, taken))
        try:
            yield
        finally:
            self._latest = None
            self._identities.forget()
            for now, taken in aside:
                now.update(taken)

    def _compare(self) -> Differences:
        for kind, before in self._local_classes.items():
            for name, value in _set_since(vars(kind), before):
                if (callable(value) or not name.startswith("__")) and not _inherits(
                    kind, name, value
                ):
                    raise NeedsStock(f"A node has replaced {kind.__name__}.{name}.", value)
        found = Differences()
        for path, born in self._born.items():
            prefix = f"{path}." if path else ""
            now = vars(born.module)
            if type(born.module) is not born.kind:
                found.values[f"{prefix}__class__"] = type(born.module)
            if not holds_the_same(now, born.attributes):
                _note_attributes(found, prefix, born)
            for name, inside in born.insides.items():
                if now.get(name) is inside.value and inside.has_changed():
                    found.values[prefix + name] = inside.value
            _note_tables(found, path, born, born.module in self._in_network)
        return found


def is_own_method(owner: object, name: str, value: Any) -> bool:
    """Undoing an object patch leaves the class's method behind on the instance."""
    is_bound = getattr(value, "__self__", None) is owner
    return is_bound and getattr(value, "__func__", None) is getattr(type(owner), name, None)


def _inherits(kind: type, name: str, value: Any) -> bool:
    return any(vars(parent).get(name) is value for parent in kind.__mro__[1:])


def _set_since(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    return ((key, value) for key, value in now.items() if before.get(key, before) is not value)


def _note_attributes(found: Differences, prefix: str, born: _Born) -> None:
    now = vars(born.module)
    before = born.attributes
    found.removed += [prefix + name for name in before.keys() - now.keys()]
    for name, value in _set_since(now, before):
        if name in _TABLES:  # as after `pop` on a list of blocks
            found.removed.append(prefix.rstrip(".") or name)
        is_equal = name in before and is_equal_value(before[name], value)
        is_ours = isinstance(value, StandIn)
        if not (
            is_equal or is_ours or born.ignores(name) or is_own_method(born.module, name, value)
        ):
            found.values[prefix + name] = value


def _note_tables(found: Differences, path: str, born: _Born, is_in_network: bool) -> None:
    prefix = f"{path}." if path else ""
    attributes = vars(born.module)
    for table, before in born.tables.items():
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

"""Notices changes that a node makes straight to this process's model, around ComfyUI's patcher.

The workers would not see them, so they are sent with each call. A diffusion model takes them all.
The other kinds take plain values, and refuse code by name.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher

from ..errors import PatchError
from ..weights.structure import code_owners
from .attributes import Hook, is_own_method
from .mirror.watch import Edit, holds_the_same
from .serialize import describe, is_node_code, opaque_objects, uncompiled

_TABLES = ("_modules", "_forward_pre_hooks", "_forward_hooks")
_FORWARDS = ("forward", "_forward", "forward_orig")


@dataclass
class Changes:
    values: dict[str, Any] = field(default_factory=dict)
    """The modules' attributes and parts, by path. A module comes before its parts."""
    hooks: list[Hook] = field(default_factory=list)
    code: dict[tuple[str, str], Any] = field(default_factory=dict)
    """By one of the `code_owners` and its attribute."""
    leftovers: dict[Any, Any] = field(default_factory=dict)
    """Further values and code, which patches have set on the workers, and which only they read."""


class Snapshot:
    def __init__(self, network: torch.nn.Module, name: str) -> None:
        """Paths begin with `name`."""
        self._root = name
        self._modules = {
            path: (module, type(module), dict(vars(module)), _tables(module))
            for path, module in network.named_modules(prefix=name)
        }
        # A pack may have replaced code as it was imported.
        self._owners = {
            key: (owner, {k: v for k, v in vars(owner).items() if not _is_from_a_node(v)})
            for key, owner in code_owners(network).items()
        }
        self._from_workers: dict[Any, Any] = {}

    def changes(self) -> Changes:
        """All that has been set since the snapshot, object patches included."""
        changes = Changes()
        for path, (module, kind, attributes, tables) in self._modules.items():
            now = vars(module)
            if type(module) is not kind:
                changes.values[f"{path}.__class__"] = type(module)
            if not holds_the_same(now, attributes):
                for name, value in _set_since(now, attributes):
                    if not is_own_method(module, name, value):
                        self._note(changes, changes.values, f"{path}.{name}", value)
            if any(now[table] != before for table, before in tables.items()):
                _note_tables(changes, path, module, tables)
        for key, (owner, attributes) in self._owners.items():
            if not holds_the_same(vars(owner), attributes):
                for name, value in _set_since(vars(owner), attributes):
                    if not _is_bookkeeping(name, value):
                        self._note(changes, changes.code, (key, name), value)
        return changes

    def plain_values(self) -> dict[str, Any]:
        """For a kind whose workers run no code of a node's. The root is called in this process, so
        its hooks do run."""
        changes = self.changes()
        for (owner, name), code in changes.code.items():
            if name in _FORWARDS:
                _refuse(f"replaced {owner.partition(':')[2]}.{name} for every model", code)
        for hook in changes.hooks:
            if hook.path != self._root:
                _refuse(f"registered a hook on {hook.path}", hook.function)
        for path, value in changes.values.items():
            if not isinstance(value, ModelPatcher) and any(opaque_objects(value, path)):
                _refuse(f"set {path} directly", value)
        return changes.values

    def apply(self, edits: Mapping[Hashable, Edit]) -> None:
        """Makes here the edits that patches have made to a worker's modules and their classes."""
        for key, edit in edits.items():
            is_module = key in self._modules
            owner = self._modules[str(key)][0] if is_module else pkgutil.resolve_name(str(key))
            for name, value in edit.values.items():
                setattr(owner, name, value)
                self._from_workers[f"{key}.{name}" if is_module else (key, name)] = value
            for name in vars(owner).keys() & edit.removed:
                delattr(owner, name)

    def forget_replaced(self) -> None:
        """Lets go of what the workers had set, where a node has removed that since."""
        self._from_workers = self.changes().leftovers

    def _note(self, changes: Changes, table: dict[Any, Any], key: Any, value: Any) -> None:
        is_leftover = self._from_workers.get(key, self) is value
        (changes.leftovers if is_leftover else table)[key] = value


def _tables(module: torch.nn.Module) -> dict[str, dict[Any, Any]]:
    return {name: dict(vars(module)[name]) for name in _TABLES}


def _set_since(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    return ((key, value) for key, value in now.items() if before.get(key, before) is not value)


def _note_tables(
    changes: Changes, path: str, module: torch.nn.Module, before: dict[str, dict[Any, Any]]
) -> None:
    for name, part in _set_since(module._modules, before["_modules"]):
        if uncompiled(part) is not before["_modules"].get(name):
            changes.values[f"{path}.{name}"] = part
    for table in _TABLES[1:]:
        for number, function in _set_since(vars(module)[table], before[table]):
            takes_kwargs = number in vars(module)[f"{table}_with_kwargs"]
            changes.hooks.append(Hook(path, function, table == _TABLES[1], takes_kwargs))


def _is_from_a_node(value: Any) -> bool:
    """By its file's variables, since `functools.wraps` gives it the name of what it replaces."""
    function = uncompiled(getattr(value, "__func__", value)) if callable(value) else None
    return inspect.isfunction(function) and is_node_code(function.__globals__.get("__name__", ""))


def _is_bookkeeping(name: str, value: Any) -> bool:
    """Python's own notes, and ComfyUI's function back in the place that a node had taken."""
    if inspect.isfunction(value):
        return value.__name__ == name and value.__globals__.get("__name__", "").startswith("comfy.")
    return name.startswith("__")


def _refuse(deed: str, code: Any) -> NoReturn:
    source = getattr(code, "__module__", type(code).__module__)
    raise PatchError(
        f"A node {deed}, with {describe(code)} from {source}. The workers cannot run a node's code "
        "in a text encoder or a VAE. Remove that node, or use the stock loader for that file."
    )

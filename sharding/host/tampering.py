"""Notices changes that a node makes straight to this process's model, around ComfyUI's patcher.

The workers would not see them. Plain values are sent along, and so is the patcher, which stock
hands to some networks. Code is refused by name: it tends to keep state on the model, which the node
then resets here, where the workers cannot tell.
"""

from __future__ import annotations

import inspect
from collections.abc import Container
from operator import is_
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher

from ..errors import PatchError
from ..model.serialize import describe, opaque_objects

_TABLES = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_NETWORKS = ("comfy.ldm.", "comfy.text_encoders.", "comfy.clip_model", "comfy.sd1_clip")
_FORWARDS = ("forward", "_forward", "forward_orig")


class Snapshot:
    def __init__(self, network: torch.nn.Module, name: str) -> None:
        """Paths begin with `name`."""
        self._modules = [
            (path, module, dict(vars(module)), [dict(getattr(module, name)) for name in _TABLES])
            for path, module in network.named_modules(prefix=name)
        ]
        classes = {type(module) for _, module, *_ in self._modules}
        self._classes = [kind for kind in classes if kind.__module__.startswith(_NETWORKS)]

    def changes(self, patched: Container[str] = ()) -> dict[str, Any]:
        """Plain values set since the snapshot, by path. `patched` are the known object patches."""
        for kind in self._classes:
            for name in _FORWARDS:
                code = inspect.unwrap(getattr(kind, name, torch.nn.Module.forward))
                if not str(getattr(code, "__module__", "")).startswith(("comfy.", "torch.")):
                    _refuse(f"replaced {kind.__name__}.{name} for every model", code)
        values = {}
        for path, module, attributes, tables in self._modules:
            for name, before in zip(_TABLES, tables, strict=True):
                if vars(module)[name] != before:
                    _check_table(path, name, vars(module)[name], before, patched)
            now = vars(module)
            if len(now) == len(attributes) and all(map(is_, now.values(), attributes.values())):
                continue
            for name, value in now.items():
                if attributes.get(name, self) is value or f"{path}.{name}" in patched:
                    continue
                if isinstance(value, ModelPatcher) or not any(opaque_objects(value, path)):
                    values[f"{path}.{name}"] = value
                elif not _is_own_method(module, name, value):
                    _refuse(f"set {path}.{name} directly", value)
        return values


def _check_table(
    path: str, table: str, now: dict[Any, Any], before: dict[Any, Any], patched: Container[str]
) -> None:
    for key, value in now.items():
        if before.get(key) is value:
            continue
        if table != "_modules":
            if "." in path:  # the root is called here, so its hooks do run
                _refuse(f"registered a hook on {path}", value)
        elif f"{path}.{key}" not in patched and not _only_compiles(value, before.get(key)):
            _refuse(f"set {path}.{key} directly", value)


def _is_own_method(module: torch.nn.Module, name: str, value: Any) -> bool:
    """Undoing an object patch leaves the class's method behind on the instance."""
    own = getattr(value, "__self__", None) is module
    return own and getattr(value, "__func__", None) is getattr(type(module), name, None)


def _only_compiles(value: Any, original: Any) -> bool:
    return original is not None and getattr(value, "_orig_mod", None) is original


def _refuse(deed: str, code: Any) -> NoReturn:
    source = getattr(code, "__module__", type(code).__module__)
    raise PatchError(
        f"A node {deed}, with {describe(code)} from {source}. The workers cannot honour a change "
        "that bypasses ComfyUI's model patcher. Remove that node, or use the stock loader."
    )

"""Tells plain data from objects that may hold code or state, and lets the latter be pickled."""

from __future__ import annotations

import enum
import numbers
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import folder_paths
import torch

_PLAIN = (
    *(type(None), numbers.Number, str, bytes, range, slice, enum.Enum, uuid.UUID),
    *(torch.Tensor, torch.dtype, torch.device),
)


def opaque_objects(value: Any, label: str) -> Iterator[tuple[str, Any]]:
    """Whatever is not plain data inside `value`, each with the path that leads to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from opaque_objects(inner, f"{label}[{key!r}]")
    elif isinstance(value, list | tuple | set | frozenset):
        for inner in value:
            yield from opaque_objects(inner, label)
    elif not isinstance(value, _PLAIN):
        yield label, value


@contextmanager
def node_code_by_value() -> Iterator[None]:
    """Workers cannot import ComfyUI's node modules, which it loads by path, so the code of their
    functions and classes is pickled along."""
    folders = [os.path.join(path, "") for path in folder_paths.get_folder_paths("custom_nodes")]
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is type(sys) and module.__name__ == name and name not in already
        if _is_node_code(name, vars(module).get("__file__") or "", tuple(folders))
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_node_code(name: str, file: str, folders: tuple[str, ...]) -> bool:
    package = name.partition(".")[0]
    return package != "shardweave" and (not package.isidentifier() or file.startswith(folders))

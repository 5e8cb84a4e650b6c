"""Gives a worker's modules, for one call, what ComfyUI's own have been given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Hook(NamedTuple):
    """One of torch's, on the module at `path`."""

    path: str
    function: Any
    is_before: bool
    takes_kwargs: bool


def is_own_method(owner: object, name: str, value: Any) -> bool:
    """Undoing an object patch leaves the class's method behind on the instance."""
    is_bound = getattr(value, "__self__", None) is owner
    return is_bound and getattr(value, "__func__", None) is getattr(type(owner), name, None)


@contextmanager
def assigned(root: torch.nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """The paths in `values` begin with a name for `root`."""
    before: dict[torch.nn.Module, dict[str, Any]] = {}
    for path, value in values.items():
        _, *modules, name = path.split(".")
        module = root.get_submodule(".".join(modules))
        before.setdefault(module, dict(vars(module)))
        vars(module)[name] = value
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)

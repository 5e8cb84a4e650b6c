"""Finds the node that has made a patch, so that a notice or an error can name it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from comfy_execution.utils import get_executing_context

from ...changes.serialize import describe, opaque_objects, uncompiled
from ...host.job import running_job
from ...parallel.tokens.call import Code

_TABLES = ("model_options", "object_patches", "injections", "wrappers", "callbacks")


def running_node() -> str:
    """Its title and its id, as the user sees them. Nodes clone a `MODEL` before they patch it."""
    context = get_executing_context()
    job = running_job()
    node = job.graph.get(context.node_id) if context and job else None
    if not node:
        return ""
    return f"{node.get('_meta', {}).get('title') or node['class_type']} (node {context.node_id})"


class Authors:
    def __init__(self, patcher: Any) -> None:
        """A patch, or a function, belongs to the first of the patcher's ancestors to hold it."""
        self._nodes: dict[Code, str] = {}
        self._by_id: dict[int, str] = {}
        while patcher:
            if node := getattr(patcher, "node", ""):
                for _, patch in opaque_objects([getattr(patcher, table) for table in _TABLES], ""):
                    self._by_id[id(patch)] = node
                    self._nodes.update(dict.fromkeys(_entries(patch), node))
            patcher = patcher.parent

    def of_patch(self, patch: Any) -> str:
        if node := self._by_id.get(id(patch)):
            return node
        code = next(_entries(patch), None)
        return self.of_code(code) if code else describe(patch)

    def of_code(self, code: Code) -> str:
        """A wrapper may put a function in place for each call. It is then in the same file."""
        in_its_file = (node for known, node in self._nodes.items() if known.module == code.module)
        unknown = f"{code.name} in {PurePath(code.module).name}"
        return self._nodes.get(code) or next(in_its_file, unknown)


def _entries(patch: Any) -> Iterator[Code]:
    """The functions by which a patch may be entered."""
    while isinstance(patch, functools.partial) or inspect.ismethod(patch):
        patch = patch.func if isinstance(patch, functools.partial) else patch.__func__
    patch = uncompiled(getattr(patch, "inject", patch))
    kind = patch if isinstance(patch, type) else type(patch)
    functions = [patch] if inspect.isfunction(patch) else vars(kind).values()
    return (Code.of(f.__code__, f.__globals__) for f in functions if inspect.isfunction(f))

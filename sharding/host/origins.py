"""Finds the node that has made a change, so that a notice can name it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import nodes  # ComfyUI's
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from ..changes.serialize import describe, opaque_objects, uncompiled
from ..split.running_patch import Code
from .queue import running_job

_TABLES = (
    "model_options", "object_patches", "injections", "wrappers", "callbacks",
    "weight_wrapper_patches",
)  # fmt: skip
_SOCKETS = {
    "diffusion": "MODEL", "text_encoder": "CLIP", "vae": "VAE", "upscale_model": "UPSCALE_MODEL",
}  # fmt: skip
_ATTACHMENT = "shardweave_made_by"


@dataclass(frozen=True)
class _MadeBy:
    """Nodes clone a patcher before they patch it, and ComfyUI tells each attachment of that."""

    node: str = ""

    def on_model_patcher_clone(self) -> _MadeBy:
        return _MadeBy(running_node())


def note_clones(patcher: Any) -> None:
    patcher.set_attachments(_ATTACHMENT, _MadeBy())


def is_made_by_running_node(patcher: Any) -> bool:
    return getattr(patcher, "attachments", {}).get(_ATTACHMENT) == _MadeBy(running_node())


def running_node() -> str:
    context = get_executing_context()
    job = running_job()
    return title_of(job.graph, context.node_id) if context and job else ""


def likely_nodes(kind_of_model: str, source: Any) -> str:
    """The nodes of other packs that the running job gives that kind of model. Where the
    `source` is one pack's code, they are those of that pack, whatever they are given."""
    job = running_job()
    graph = job.graph if job else {}
    kinds = {key: nodes.NODE_CLASS_MAPPINGS.get(node["class_type"]) for key, node in graph.items()}
    packs = {key: _pack_of(kind) for key, kind in kinds.items()}
    home = next((code.module for code in _entries(source)), "") if source is not None else ""

    def is_given_one(key: str) -> bool:
        links = filter(is_link, graph[key].get("inputs", {}).values())
        outputs = ((getattr(kinds.get(source), "RETURN_TYPES", ()), slot) for source, slot in links)
        return any(_SOCKETS[kind_of_model] in types[slot : slot + 1] for types, slot in outputs)

    of_its_pack = [key for key, pack in packs.items() if pack and home.split(".")[0] == pack]
    given_one = [key for key in of_its_pack or packs if packs[key] and is_given_one(key)]
    return " or ".join(title_of(graph, key) for key in given_one or of_its_pack)


class Origins:
    """Knows which node has added each of a patcher's patches."""

    def __init__(self, patcher: Any) -> None:
        """A patch, or a function, belongs to the first of the patcher's ancestors to hold it."""
        self._nodes: dict[Code, str] = {}
        self._by_id: dict[int, str] = {}
        while patcher:
            if node := patcher.attachments.get(_ATTACHMENT, _MadeBy()).node:
                for _, patch in opaque_objects([getattr(patcher, table) for table in _TABLES], ""):
                    self._by_id[id(patch)] = node
                    self._nodes.update(dict.fromkeys(_entries(patch), node))
                self._by_id.update(dict.fromkeys(map(id, patcher.object_patches.values()), node))
            patcher = patcher.parent

    def known(self, patch: Any) -> str:
        """Names the patch's node if a clone of the patcher shows it, and is otherwise empty."""
        codes = (self._nodes[code] for code in _entries(patch) if code in self._nodes)
        return self._by_id.get(id(patch)) or next(codes, "")

    def of_patch(self, patch: Any) -> str:
        code = next(_entries(patch), None)
        return self._by_id.get(id(patch)) or (self.of_code(code) if code else describe(patch))

    def of_code(self, code: Code) -> str:
        """A wrapper may put a function in place for each call. It is then in the same file."""
        in_its_file = (node for known, node in self._nodes.items() if known.module == code.module)
        unknown = f"{code.name} in {PurePath(code.module).name}"
        return self._nodes.get(code) or next(in_its_file, unknown)


def title_of(graph: dict[str, Any], key: str) -> str:
    """Gives a node's title and id, as the user sees them."""
    if not (node := graph.get(key)):
        return ""
    return f"{node.get('_meta', {}).get('title') or node['class_type']} (node {key})"


def _pack_of(kind: Any) -> str:
    """Names a node class's pack. The name is empty for stock's nodes and ours."""
    pack = str(getattr(kind, "__module__", "")).split(".")[0]
    is_custom = str(getattr(kind, "RELATIVE_PYTHON_MODULE", "")).startswith("custom_nodes")
    return pack if is_custom and pack != "shardweave" else ""


def _entries(patch: Any) -> Iterator[Code]:
    """The functions by which a patch may be entered."""
    while isinstance(patch, functools.partial) or inspect.ismethod(patch):
        patch = patch.func if isinstance(patch, functools.partial) else patch.__func__
    patch = uncompiled(getattr(patch, "inject", patch))
    kind = patch if isinstance(patch, type) else type(patch)
    functions = [patch] if inspect.isfunction(patch) else vars(kind).values()
    return (Code.of(f.__code__, f.__globals__) for f in functions if inspect.isfunction(f))

"""A job's graph, with a key for each node that is the same in any job which has that node."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from comfy_execution.graph_utils import is_link

from .node_rules import kind_of

Key = bytes

_MODELS = ("MODEL", "CLIP", "VAE")


class KeyedGraph:
    """It only reads `nodes`. An equal key is a guess, since a file or a pack's state may differ."""

    def __init__(self, job_id: str, nodes: dict[str, Any]) -> None:
        self.job_id = job_id
        self.nodes = nodes
        self._keys: dict[str, Key] = {}

    def key(self, node_id: str) -> Key:
        """It covers the node's type and values, and those of all nodes before it."""
        if node_id not in self._keys:
            self._keys[node_id] = b""  # ComfyUI allows a circle among nodes that no output needs
            node = self.nodes.get(node_id, {})
            inputs = [
                (name, (self.key(value[0]), value[1]) if is_link(value) else value)
                for name, value in sorted(node.get("inputs", {}).items())
            ]
            described = ascii((node.get("class_type"), inputs))
            self._keys[node_id] = hashlib.sha256(described.encode()).digest()
        return self._keys[node_id]

    def links(self, node_id: str) -> dict[str, list[Any]]:
        """Gives each linked input's source: a node's id, and the number of its output."""
        inputs = self.nodes.get(node_id, {}).get("inputs", {})
        return {name: value for name, value in inputs.items() if is_link(value)}

    def sources(self, node_id: str) -> list[str]:
        return [link[0] for link in self.links(node_id).values()]

    def upstream(
        self, node_ids: list[str], sources: Callable[[str], list[str]] | None = None
    ) -> list[str]:
        """Gives those nodes and all that they depend on, each after its `sources`."""
        seen: set[str] = set()
        found: list[str] = []

        def visit(node_id: str) -> None:
            if node_id in self.nodes and node_id not in seen:
                seen.add(node_id)
                for source in (sources or self.sources)(node_id):
                    visit(source)
                found.append(node_id)

        for node_id in node_ids:
            visit(node_id)
        return found

    @functools.cached_property
    def loaders(self) -> set[Key]:
        """The nodes that give a model, and come after no other that does."""
        givers = {node_id for node_id, node in self.nodes.items() if _gives_a_model(node)}
        first = (each for each in givers if givers.isdisjoint(self.upstream(self.sources(each))))
        return set(map(self.key, first))

    @functools.cached_property
    def lenders(self) -> dict[Key, str]:
        """Once the job runs, the nodes whose results the next job may find in ComfyUI's cache."""
        volatile: set[str] = set()
        for node_id in self.upstream(list(self.nodes)):
            if _always_runs(self.nodes[node_id]) or not volatile.isdisjoint(self.sources(node_id)):
                volatile.add(node_id)
        return {self.key(node_id): node_id for node_id in self.nodes.keys() - volatile}


def _gives_a_model(node: dict[str, Any]) -> bool:
    types = getattr(kind_of(node), "RETURN_TYPES", ())
    return any(isinstance(name, str) and str(name) in _MODELS for name in types)


def _always_runs(node: dict[str, Any]) -> bool:
    """The executor notes what `IS_CHANGED` has said. NaN is its word for "always"."""
    said = node.get("is_changed")
    answers = said if isinstance(said, list) else [said]
    return any(isinstance(answer, float) and answer != answer for answer in answers)

"""Reads the layout nodes of a workflow's graph, before they have run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..errors import LayoutError

Graph = dict[str, Any]
"""A workflow as ComfyUI queues it: each node's class and inputs, by the node's id."""

LAYOUT_NODE = "ShardweaveLayout"
_LOADER_NODE = re.compile(r"Shardweave\w+Loader\w*")
"""The ids of the loaders whose layouts must agree."""
_ON_WORKERS = re.compile(r"Shardweave(\w*Loader\w*|VAEDecode)")


def known_inputs(graph: Graph, node: dict[str, Any]) -> dict[str, Any]:
    """A node's inputs. One that only running another node would tell is None."""
    return {name: _known(graph, value) for name, value in node.get("inputs", {}).items()}


def devices_in(graph: Graph) -> list[str]:
    """The distinct `devices` of the connected layout nodes, as the user wrote them."""
    layouts = (node for node in _connected(graph) if node["class_type"] == LAYOUT_NODE)
    texts = (known_inputs(graph, node).get("devices") for node in layouts)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str)))


def layouts_must_agree(graph: Graph) -> bool:
    """Whether the workflow has a loader whose model shares the workers with other models."""
    return any(_LOADER_NODE.fullmatch(node["class_type"]) for node in _connected(graph))


def uses_workers(graph: Graph) -> bool:
    """Whether the workflow has a node of ours that takes a layout."""
    return any(_ON_WORKERS.fullmatch(node["class_type"]) for node in _connected(graph))


def require_same_devices(named: Iterable[tuple[str, ...]]) -> None:
    distinct = dict.fromkeys(named)
    if len(distinct) > 1:
        raise LayoutError(
            "This workflow's Shardweave Layout nodes name different devices: "
            f"{' and '.join(map(','.join, distinct))}. All models of a job share one set of "
            "workers. Give the layouts the same devices, or use one layout."
        )


def _source(value: Any) -> str | None:
    """The id of the node that an input is linked to. A link is that id and an output's index."""
    match value:
        case [str(node), int() | float()]:
            return node
    return None


def _connected(graph: Graph) -> list[dict[str, Any]]:
    """The nodes whose output another node takes."""
    values = (value for node in graph.values() for value in node.get("inputs", {}).values())
    sources = set(map(_source, values))
    return [node for key, node in graph.items() if key in sources]


def _known(graph: Graph, value: Any) -> Any:
    """A primitive node's value is known before it runs."""
    if (source := _source(value)) is None:
        return value
    inputs = graph.get(source, {}).get("inputs", {})
    return inputs["value"] if list(inputs) == ["value"] else None

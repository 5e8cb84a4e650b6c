"""Reads the nodes of a workflow's graph that name devices, before they have run."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

Node = dict[str, Any]
Graph = dict[str, Any]
"""A workflow as ComfyUI queues it: each node's class and inputs, by the node's id."""

LAYOUT_NODE = "ShardweaveLayout"
_LOADER_NODE = re.compile(r"Shardweave\w*Loader\w*")
_SIDE_NODE = re.compile(r"Shardweave\w*(CLIP|TextEncoder|VAE)\w*")
"""The ids of our nodes that take a layout only for a text encoder or a VAE."""
_ON_WORKERS = re.compile(r"Shardweave(\w*Loader\w*|VAEDecode)")
_SELECTING_NODE = re.compile(r"Select(Model|CLIP|VAE)Device")


def known_inputs(graph: Graph, node: Node) -> dict[str, Any]:
    """A node's inputs. One that only running another node would tell is None."""
    return {name: _known(graph, value) for name, value in node.get("inputs", {}).items()}


def devices_in(graph: Graph) -> list[str]:
    """The distinct `devices` of the connected layout nodes, as the user wrote them."""
    return _distinct(_layouts(graph, graph.values()))


def shared_devices(graph: Graph) -> list[str]:
    """Those that a loader with no layout follows. A text encoder's or a VAE's are for it alone."""
    takers = [node for node in graph.values() if not _SIDE_NODE.fullmatch(node["class_type"])]
    return _distinct(_layouts(graph, takers))


def needing_workers(graph: Graph, outputs: Iterable[str]) -> list[Node]:
    """The nodes that lead to those outputs, and use workers even with the switch off."""
    found: Graph = {}
    keys: list[str | None] = [*outputs]
    while keys:
        if (key := keys.pop()) and key in graph and key not in found:
            found[key] = graph[key]
            keys += map(_source, graph[key].get("inputs", {}).values())
    return [node for node in found.values() if _ON_WORKERS.fullmatch(node["class_type"])]


def has_unknown_layout(graph: Graph, node: Node) -> bool:
    """Whether the node gets a layout that only running the job would tell, and may refuse."""
    if (key := _source(node["inputs"].get("layout"))) is None:
        return False
    is_ours = graph[key]["class_type"] == LAYOUT_NODE
    return not is_ours or None in known_inputs(graph, graph[key]).values()


def uses_workers(graph: Graph) -> bool:
    """Whether the workflow has a node of ours that takes a layout."""
    return any(_ON_WORKERS.fullmatch(n["class_type"]) for n in _sources_of(graph, graph.values()))


def lacks_a_layout(graph: Graph) -> bool:
    """Whether one of our loaders has none."""
    connected = _sources_of(graph, graph.values())
    return any(_is_our_loader(node) and "layout" not in node["inputs"] for node in connected)


def selections_in(graph: Graph, of_any_loader: bool) -> list[str]:
    """The `device` of each node that selects one for a model of our loaders, or of any."""
    return _distinct(_selections(graph, of_any_loader))


def selection_of(graph: Graph, key: str) -> str | None:
    """That node's `device`, if it selects one."""
    node = graph.get(key, {})
    if not _SELECTING_NODE.fullmatch(node.get("class_type", "")):
        return None
    return next(iter(_distinct([known_inputs(graph, node).get("device")])), None)


def hides_devices(graph: Graph, of_any_loader: bool) -> bool:
    """Whether some models' devices are known only once a node has run, while others differ."""
    named = [*_layouts(graph, graph.values()), *_selections(graph, of_any_loader)]
    return None in named and (len(named) > 1 or of_any_loader or lacks_a_layout(graph))


def _layouts(graph: Graph, takers: Iterable[Node]) -> list[Any]:
    layouts = (node for node in _sources_of(graph, takers) if node["class_type"] == LAYOUT_NODE)
    return [known_inputs(graph, node).get("devices") for node in layouts]


def _selections(graph: Graph, of_any_loader: bool) -> list[Any]:
    return [
        known_inputs(graph, node).get("device")
        for node in _sources_of(graph, graph.values())
        if _SELECTING_NODE.fullmatch(node["class_type"])
        and (of_any_loader or _comes_after_our_loader(graph, node))
    ]


def _comes_after_our_loader(graph: Graph, node: Node) -> bool:
    above: list[Node] = []
    while len(more := _sources_of(graph, [node, *above])) > len(above):
        above = more
    return any(map(_is_our_loader, above))


def _is_our_loader(node: Node) -> bool:
    return bool(_LOADER_NODE.fullmatch(node["class_type"]))


def _distinct(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def has_our_nodes(graph: Graph) -> bool:
    return any(map(_is_ours, graph.values()))


def files_in(graph: Graph, in_any_node: bool) -> Counter[str]:
    """For each base name that a file may have, how many inputs of our nodes, or of any, give it."""
    nodes = (n for n in graph.values() if in_any_node or _is_ours(n))
    values = (value for node in nodes for value in known_inputs(graph, node).values())
    return Counter(re.split(r"[/\\]", value)[-1] for value in values if isinstance(value, str))


def _is_ours(node: Any) -> bool:
    """The node may be anything that a script has sent, before ComfyUI has checked it."""
    return isinstance(node, dict) and str(node.get("class_type")).startswith("Shardweave")


def _source(value: Any) -> str | None:
    """The id of the node that an input is linked to. A link is that id and an output's index."""
    match value:
        case [str(node), int() | float()]:
            return node
    return None


def _sources_of(graph: Graph, takers: Iterable[Node]) -> list[Node]:
    """The nodes whose output one of those takes."""
    values = (value for node in takers for value in node.get("inputs", {}).values())
    sources = set(map(_source, values))
    return [node for key, node in graph.items() if key in sources]


def _known(graph: Graph, value: Any) -> Any:
    """A primitive node's value is known before it runs."""
    if (source := _source(value)) is None:
        return value
    inputs = graph.get(source, {}).get("inputs", {})
    return inputs["value"] if list(inputs) == ["value"] else None

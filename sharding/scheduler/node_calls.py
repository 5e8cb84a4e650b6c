"""Calls a node outside of its turn, by the executor's own functions."""

from __future__ import annotations

import functools
from collections.abc import Coroutine, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import execution  # ComfyUI's
import nodes
from comfy.model_patcher import ModelPatcher
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import ExecutionBlocker

from .judge import is_stocks
from .keyed_graph import KeyedGraph
from .node_rules import OUR_SAMPLER, is_stock_node, kind_of
from .sampler import entries_of, jobs_of, join
from .tasks import Task

T = TypeVar("T")

Inputs = dict[str, list[Any]]
"""As in the executor, each input is a list, and the node is called for each entry."""
Outputs = list[list[Any]]


class NodeCall:
    def __init__(self, graph: KeyedGraph, node_id: str, sources: Mapping[str, Outputs]) -> None:
        """`sources` are the outputs of the nodes before it, as far as they are known."""
        node = graph.nodes[node_id]
        self.kind = kind_of(node)
        self._ids = (graph.job_id, node_id)
        known = SimpleNamespace(get_cache=lambda key, _: SimpleNamespace(outputs=sources.get(key)))
        self.inputs: Inputs
        # Given no id, a node shows no text on screen.
        self.inputs, _, self._v3_data = execution.get_input_data(
            node["inputs"], self.kind, None, known
        )

    def wanted_inputs(self) -> set[str]:
        """Asks a lazy node which inputs it needs."""
        answers = self._map(self.kind(), "check_lazy_status", create_dynamic_tuple=True)
        return {name for answer in answers if isinstance(answer, list) for name in answer}

    def run(self, instance: Any) -> list[Any]:
        """Gives what the node's function has returned for each entry."""
        return self._map(instance, self.kind.FUNCTION)

    def _map(self, instance: Any, method: str, **more: bool) -> list[Any]:
        v3_data = {**self._v3_data, **more}
        returns: list[Any] = _finish(
            execution._async_map_node_over_list(
                *self._ids, instance, self.inputs, method, v3_data=v3_data
            )
        )
        return returns


def outputs_of(returns: list[Any], kind: Any) -> Outputs | None:
    """Gives None where the node has added nodes to the graph, or has something to show."""
    outputs, shown, has_expanded = execution.get_output_from_returns(returns, kind)
    return None if shown or has_expanded else outputs


def sampler_tasks(kind: Any, inputs: Inputs, job_id: str, title: str) -> list[Task]:
    """Gives a task for each entry, or none if an entry is blocked or has another pack's code."""
    if not all(inputs.values()) or any(
        isinstance(value, ExecutionBlocker)
        or (name == "model" and not isinstance(value, ModelPatcher))
        or (name in ("guider", "noise") and not is_stocks(type(value)))
        for name, values in inputs.items()
        for value in values
    ):
        return []
    is_ours = kind.__name__ == OUR_SAMPLER
    if is_ours and not is_stock_node(kind := nodes.KSampler):
        return []
    entries = jobs_of(inputs) if is_ours else entries_of(inputs)
    function = getattr(kind(), kind.FUNCTION)
    return [
        Task(functools.partial(function, **entry), model_of(entry), job_id, title)
        for entry in entries
    ]


def sampler_returns(kind: Any, tasks: list[Task]) -> list[Any]:
    """Gives what the node's function would have returned, once those have finished."""
    returns = [task.result for task in tasks]
    return [(join([each[0] for each in returns]),)] if kind.__name__ == OUR_SAMPLER else returns


def model_of(entry: Mapping[str, Any]) -> Any:
    """Gives the patcher with which a sampler's call would sample."""
    return getattr(entry["guider"], "model_patcher", None) if "guider" in entry else entry["model"]


def cache_key(cache: Any, graph: KeyedGraph, node_id: str, running: KeyedGraph) -> Any:
    """Guesses the node's key in ComfyUI's cache. In place of calling a node's `IS_CHANGED`, it
    takes what that has said for the `running` job."""

    async def is_changed(each: str) -> Any:
        twin = running.lenders.get(graph.key(each))
        return running.nodes[twin].get("is_changed", False) if twin else False

    prompt = DynamicPrompt(graph.nodes)
    keys = cache.key_class(prompt, [], SimpleNamespace(get=is_changed))
    return _finish(keys.get_node_signature(prompt, node_id))


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """The executor's event loop is busy with the running node. These coroutines never wait."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("It waits for something.")

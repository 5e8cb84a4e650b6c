"""Gives a node, in its own turn, the result that it has had early.

ComfyUI's executor runs every node as ever. Only the call of the node's function is answered by the
early result, and only if the real inputs are the ones from which that was made. So the order of
nodes, the cache, the history and every side effect are stock's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from comfy_execution.utils import get_executing_context

from ..host.origins import title_of
from ..host.queue import prompt_server, waiting_jobs
from ..host.runtime import Runtime
from ..monkeypatch import comfyui
from . import node_rules as rules
from .fingerprints import is_plain_data
from .lookahead import EarlyResult, Lookahead
from .node_calls import Inputs, model_of, sampler_tasks
from .scheduler import Scheduler
from .tasks import Task

SparePlaces = Callable[[Any], int]
"""Gives the number of samplers that could run beside one of that `MODEL`."""


def install(runtime: Runtime, scheduler: Scheduler, spare_places: SparePlaces) -> None:
    turns = _turns(runtime, scheduler, spare_places)
    comfyui.wrap_node_turns(turns.begin_node, turns.call_node)
    comfyui.wrap_cache_reset(turns.free)
    if server := prompt_server():
        comfyui.wrap_queue_changes(type(server), turns.queue_changed)


class _Answering:
    """Takes the place of a node's object, with `answer` for its function."""

    FUNCTION = "answer"

    def __init__(self, node: Any, answer: Callable[[int, dict[str, Any]], Any]) -> None:
        self._node = node
        self._answer = answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def answer(self, **entry: Any) -> Any:
        return self._answer(get_executing_context().list_index, entry)


class _Turns:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, spare_places: SparePlaces) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._spare_places = spare_places
        self._ahead = Lookahead(runtime, scheduler)
        scheduler.sources.append(self._ahead.tasks)

    def begin_node(
        self,
        stock: Callable[..., Any],
        server: Any,
        prompt: Any,
        caches: Any,
        *args: Any,
        **more: Any,
    ) -> Any:
        self._ahead.begin_node(prompt.original_prompt, caches)
        return stock(server, prompt, caches, *args, **more)

    async def call_node(
        self,
        stock: Callable[..., Any],
        job_id: str,
        node_id: str,
        node: Any,
        inputs: Inputs,
        *args: Any,
        **more: Any,
    ) -> Any:
        call = functools.partial(stock, job_id, node_id)
        kind = type(node)
        is_sampler = rules.is_sampler(kind)
        has_list = is_sampler and any(len(values) > 1 for values in inputs.values())
        has_company = self._ahead.results or has_list or (is_sampler and waiting_jobs(1))
        if not has_company or kind is _Answering:  # we wrap it again if a pack has hidden ours
            return await call(node, inputs, *args, **more)
        if not self._scheduler.is_on:
            self._ahead.clear()
            return await call(node, inputs, *args, **more)
        early = self._claim(node_id, kind, inputs)
        if not is_sampler:
            node = _Answering(node, lambda index, _: early.returns[index]) if early else node
            return await call(node, inputs, *args, **more)
        tasks = early.tasks if early else []
        if kind.__name__ == rules.OUR_SAMPLER:  # it takes its tasks itself
            self._prepare(next(iter(inputs["model"]), None), tasks)
        else:
            title = title_of(self._ahead.running.nodes, node_id)
            tasks = tasks or sampler_tasks(kind, inputs, job_id, title)
            function = getattr(node, node.FUNCTION)
            node = _Answering(node, functools.partial(self._sample, function, tasks))
        with self._scheduler.running_beside(tasks):
            return await call(node, inputs, *args, **more)

    def queue_changed(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ahead.forget_deleted()
        return stock(*args, **kwargs)

    def free(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ahead.clear()
        return stock(*args, **kwargs)

    def _claim(self, node_id: str, kind: Any, inputs: Inputs) -> EarlyResult | None:
        results = self._ahead.results
        if not (rules.is_known(kind) or is_plain_data(inputs)):
            for key, result in list(results.items()):  # it may change an encoder in place
                if rules.computes_with_a_model(result.kind):
                    results.pop(key, None)
        if not (results and (early := results.pop(self._ahead.running.key(node_id), None))):
            return None
        is_kept = early.mark is not None and early.kind is kind and rules.is_known(kind)
        if not (is_kept and early.mark == self._ahead.mark(kind, inputs)):
            early.drop()
            return None
        for notice in early.notices:
            self._runtime.job.notify(notice)
        return early

    def _sample(
        self, function: Callable[..., Any], tasks: list[Task], index: int, entry: dict[str, Any]
    ) -> Any:
        own = tasks[index : index + 1]
        self._prepare(model_of(entry), own)
        return own[0].result if own and self._scheduler.take(own[0]) else function(**entry)

    def _prepare(self, patcher: Any, own: list[Task]) -> None:
        """Twice as many as there are places, since later jobs may be shorter than this one."""
        if not (own and all(task.is_finished for task in own)):
            self._ahead.prepare(patcher, 2 * self._spare_places(patcher))


_turns = functools.cache(_Turns)

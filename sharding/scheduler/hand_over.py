"""Gives a node, in its own turn, the result that it has had early.

ComfyUI's executor runs every node as ever. Only the call of the node's function is answered by the
early result, and only if the real inputs are the ones from which that was made. So the order of
nodes, the cache, the history and every side effect are stock's.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import execution  # ComfyUI's
from comfy_execution.graph import DynamicPrompt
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

_SPARE_SHARE = 0.03
"""So much of a sampler's time may go to encoding for jobs that have no place yet."""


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
        self._seconds = 0.0
        """What the latest sampler took that had jobs waiting."""
        scheduler.sources.append(self._ahead.tasks)

    def begin_node(self, stock: Callable[..., Any], *args: Any, **more: Any) -> Any:
        match args:
            case (_, DynamicPrompt() as prompt, execution.CacheSet() as caches, *_):
                self._ahead.begin_node(prompt.original_prompt, caches)
        return stock(*args, **more)

    async def call_node(self, stock: Callable[..., Any], *args: Any, **more: Any) -> Any:
        match args:
            case (job_id, str(node_id), node, dict(inputs), *rest):
                with self._in_its_turn(job_id, node_id, node, inputs) as answering:
                    return await stock(job_id, node_id, answering, inputs, *rest, **more)
        self._ahead.clear()  # a later ComfyUI's arguments, so nothing could be handed over
        return await stock(*args, **more)

    def queue_changed(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ahead.forget_deleted()
        return stock(*args, **kwargs)

    def free(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ahead.clear()
        return stock(*args, **kwargs)

    @contextlib.contextmanager
    def _in_its_turn(self, job_id: str, node_id: str, node: Any, inputs: Inputs) -> Iterator[Any]:
        """Yields the object whose function the executor is to call."""
        kind = type(node)
        is_sampler = rules.is_sampler(kind)
        has_list = is_sampler and any(len(values) > 1 for values in inputs.values())
        has_company = self._ahead.results or has_list or (is_sampler and waiting_jobs(1))
        if not has_company or kind is _Answering:  # we wrap it again if a pack has hidden ours
            yield node
        elif not self._scheduler.is_on:
            self._ahead.clear()
            yield node
        elif not is_sampler:
            early = self._claim(node_id, kind, inputs)
            returns = early.returns if early else []
            yield _Answering(node, lambda index, _: returns[index]) if returns else node
        else:
            early = self._claim(node_id, kind, inputs)
            is_ours = kind.__name__ == rules.OUR_SAMPLER
            tasks = early.tasks if early else []
            if not (early or is_ours):
                title = title_of(self._ahead.running.nodes, node_id)
                tasks = sampler_tasks(kind, inputs, job_id, title)
            sample = functools.partial(self._sample, getattr(node, node.FUNCTION), tasks)
            with self._scheduler.running_beside(tasks):
                if is_ours:  # it takes its tasks itself
                    with self._sampling(next(iter(inputs["model"]), None), tasks):
                        yield node
                else:
                    yield _Answering(node, sample)

    def _claim(self, node_id: str, kind: Any, inputs: Inputs) -> EarlyResult | None:
        if not (results := self._ahead.results):
            return None
        is_known = rules.is_known(kind)
        if not (is_known or is_plain_data(inputs)):
            for key, result in list(results.items()):  # it may change an encoder in place
                if rules.computes_with_a_model(result.kind):
                    results.pop(key, None)
        if not (early := results.pop(self._ahead.running.key(node_id), None)):
            return None
        is_kept = is_known and early.kind is kind and early.mark is not None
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
        with self._sampling(model_of(entry), own):
            return own[0].result if own and self._scheduler.take(own[0]) else function(**entry)

    @contextlib.contextmanager
    def _sampling(self, patcher: Any, own: list[Task]) -> Iterator[None]:
        """Readies company for a sampler, unless that has finished early."""
        if own and all(task.is_finished for task in own):
            yield
            return
        self._ahead.prepare(patcher, self._spare_places(patcher), _SPARE_SHARE * self._seconds)
        began = time.monotonic()
        yield
        self._seconds = time.monotonic() - began


_turns = functools.cache(_Turns)

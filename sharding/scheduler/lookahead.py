"""Runs the waiting jobs' nodes as far as their samplers, and keeps the results for their turn.

All of it is a guess. A node that the running job has too is taken to give the same result again.
`hand_over.py` checks each guess in the node's own turn, so a wrong one costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import folder_paths

from ..changes.ambient import read_flags, read_generators
from ..host.accounts import spare_ram
from ..host.job import Notice
from ..host.origins import title_of
from ..host.queue import Queued, queued_ids, waiting_jobs
from ..host.runtime import Runtime
from . import node_rules as rules
from .fingerprints import data_bytes, fingerprint
from .keyed_graph import Key, KeyedGraph
from .node_calls import (
    Inputs,
    NodeCall,
    Outputs,
    cache_key,
    outputs_of,
    sampler_returns,
    sampler_tasks,
)
from .scheduler import Scheduler
from .tasks import Task, apart

log = logging.getLogger("shardweave")

MOST_JOBS = 16
MOST_BYTES = 2**31
_LATENTS_IN_A_SAMPLER = 8
"""About so many does a paused sampler hold."""

_COST = "So queued jobs run in turn, not side by side."
_IN_TURN = (
    "A sampler needs its result, and it cannot run before its job's turn.",
    "They run side by side where this node's inputs stay the same from job to job, or without it.",
)
_PACKS_SAMPLER = (
    "It samples with another pack's code, which runs only in its job's turn.",
    "With ComfyUI's own samplers, guiders and noise, they run side by side.",
)
_CANNOT_READ = Notice(
    "Queue",
    f"Shardweave cannot read the waiting jobs in this ComfyUI. {_COST}",
    "Update Shardweave. The pictures are the same.",
)
_NO_CACHE = Notice(
    "--cache-none",
    f"ComfyUI keeps no model from one job to the next. {_COST}",
    "Start ComfyUI without --cache-none.",
)


@dataclass
class EarlyResult:
    """That of one node."""

    kind: Any
    mark: object
    """All that it has depended on, or None if the node is to run again in its turn."""
    nbytes: int
    returns: list[Any] = field(default_factory=list)
    """What its function has returned for each entry of its lists. A sampler has `tasks` instead."""
    tasks: list[Task] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    def drop(self) -> None:
        for task in self.tasks:
            task.drop()


@dataclass
class _Job:
    """A waiting job that has been looked at."""

    graph: KeyedGraph
    keys: set[Key]
    held: set[Key] = field(default_factory=set)
    """The loaders whose models its early results may hold."""


class _Waits(Exception):
    """The node cannot run now. It may once that `task` has finished, or beside a later sampler."""

    def __init__(self, task: Task | None = None, notice: Notice | None = None) -> None:
        self.task = task
        self.notice = notice


class Lookahead:
    """Only `forget_deleted` may be called from another thread than the executor's."""

    def __init__(self, runtime: Runtime, scheduler: Scheduler) -> None:
        self.results: dict[Key, EarlyResult] = {}
        """Jobs that have the same node share its result."""
        self.running = KeyedGraph("", {})
        self._runtime = runtime
        self._scheduler = scheduler
        self._caches: Any = None
        self._jobs: dict[str, _Job] = {}
        self._samplers: dict[KeyedGraph, list[str]] = {}
        self._cache_keys: dict[tuple[KeyedGraph, str], Any] = {}
        self._tried: dict[Key, Task | None] = {}
        """The samplers that have been tried beside the present one, each with what it waits for."""
        self._places = 0
        """Those for which `prepare` has yet to try a sampler."""
        self._deadline = 0.0

    def begin_node(self, nodes: dict[str, Any], caches: Any) -> None:
        self._caches = caches
        self._tried.clear()
        if nodes is not self.running.nodes:
            self.running = KeyedGraph("", nodes)
            self._samplers.clear()
            self._cache_keys.clear()
            # ComfyUI may drop the models that this job lacks, and we must not keep them alive.
            self._keep(lambda job: job.held <= self.running.loaders)

    def forget_deleted(self) -> None:
        if self._jobs or self.results:
            queued = queued_ids()
            self._keep(lambda job: job.graph.job_id in queued)

    def clear(self) -> None:
        self._caches = None
        self._tried.clear()
        self._keep(lambda _: False)

    def prepare(self, patcher: Any, places: int, spare_seconds: float) -> None:
        """Readies samplers for so many places, before one of that model starts. Within the spare
        time it readies as many again, for when those are shorter or their cards are faster.

        Only now are prompts and pictures encoded. In mid-run an encoder would take the sampler's
        memory, and a VAE that found too little would use tiles, which changes its result."""
        self._tried.clear()
        self._places = places
        self._deadline = time.monotonic() + spare_seconds
        try:
            with apart():
                for _ in itertools.islice(self._tasks(patcher), 2 * places):
                    self._places -= 1
                    if not self._may_compute:
                        break
        finally:
            self._places = self._deadline = 0

    def tasks(self, patcher: Any) -> Iterator[Task] | None:
        """It is the scheduler's source of the waiting jobs' samplers."""
        return self._tasks(patcher) if waiting_jobs(1) else None

    def mark(self, kind: Any, inputs: Inputs) -> object:
        """Stands for all that a node's result depends on. `take` checks a sampler's model."""
        if rules.is_sampler(kind):
            return fingerprint({k: [*map(self._scheduler.at_rest, v)] for k, v in inputs.items()})
        files = [(file.st_size, file.st_mtime_ns) for file in _lora_files(inputs)]
        return fingerprint(inputs), self._runtime.code.fingerprint(), read_flags(), *files

    @property
    def _may_compute(self) -> bool:
        return self._places > 0 or time.monotonic() < self._deadline

    def _keep(self, is_wanted: Callable[[_Job], bool]) -> None:
        for job_id, job in list(self._jobs.items()):
            if not is_wanted(job):
                self._jobs.pop(job_id, None)
        wanted = [job.keys for job in list(self._jobs.values())]
        for key in list(self.results):
            if not any(key in keys for keys in wanted) and (result := self.results.pop(key, None)):
                result.drop()

    def _tasks(self, patcher: Any) -> Iterator[Task]:
        try:
            for task in self._all_tasks(patcher):
                if task.model.model is patcher.model and not (task.is_finished or task.is_dropped):
                    yield task
        except Exception as error:  # whatever waits, it must not fail the running job
            self._runtime.job.notify(replace(_CANNOT_READ, details=repr(error)))

    def _all_tasks(self, patcher: Any) -> Iterator[Task]:
        seen: set[Key] = set()
        for job, outputs in self._jobs_ahead():
            for node_id in self._samplers_of(job.graph, outputs):
                key = job.graph.key(node_id)
                if key not in self.results and self._is_worth_a_try(key):
                    self._try(job, node_id, patcher)
                if key not in seen and (result := self.results.get(key)):
                    seen.add(key)
                    yield from result.tasks

    def _jobs_ahead(self) -> Iterator[tuple[_Job, list[str]]]:
        """Yields those that will find the running job's models still there, with their outputs."""
        if not self._caches:
            return self._runtime.job.notify(_CANNOT_READ)
        kept = None
        for job_id, nodes, outputs in waiting_jobs(MOST_JOBS):
            if not (job := self._jobs.get(job_id)) or job.graph.nodes is not nodes:
                graph = KeyedGraph(job_id, nodes)
                job = self._jobs[job_id] = _Job(graph, set(map(graph.key, nodes)))
            shared = job.graph.loaders & self.running.loaders
            kept = shared if kept is None else kept & shared
            if shared and shared == kept:
                if not hasattr(self._caches.outputs, "cache"):
                    return self._runtime.job.notify(_NO_CACHE)
                job.held |= shared
                yield job, outputs
        return None

    def _samplers_of(self, graph: KeyedGraph, outputs: list[str]) -> list[str]:
        """Gives those that the job will run. Only stock's switches are looked through."""

        def needed(node_id: str) -> list[str]:
            kind = rules.kind_of(graph.nodes[node_id])
            with contextlib.suppress(Exception):
                if not rules.is_lazy(kind) or rules.may_run_early(kind):
                    return self._needed(graph, node_id)
            return []

        if graph not in self._samplers:
            kinds = {n: rules.kind_of(graph.nodes[n]) for n in graph.upstream(outputs, needed)}
            self._samplers[graph] = [n for n, kind in kinds.items() if rules.may_sample(kind)]
        return self._samplers[graph]

    def _is_worth_a_try(self, key: Key) -> bool:
        return key not in self._tried or bool((task := self._tried[key]) and task.is_finished)

    def _try(self, job: _Job, node_id: str, patcher: Any) -> None:
        graph = job.graph
        key = graph.key(node_id)
        self._tried[key] = None
        try:
            if self._is_new_on(graph, node_id, patcher) and self._has_room_for(job):
                self.results[key] = self._sampler(graph, node_id)
        except _Waits as waits:
            self._tried[key] = waits.task
            self._places -= not waits.task
            if waits.notice:
                self._runtime.job.notify(waits.notice)
        else:
            self.forget_deleted()  # the user may have done so meanwhile

    def _has_room_for(self, job: _Job) -> bool:
        """One job always has room, since it would take that much in its turn too."""
        others = sum(each.nbytes for k, each in list(self.results.items()) if k not in job.keys)
        return not others or others < min(MOST_BYTES, spare_ram() // 4)

    def _is_new_on(self, graph: KeyedGraph, node_id: str, patcher: Any) -> bool:
        """Whether that sampler has yet to run, and on that model. It runs no node to find out."""
        model = node_id
        for name in ("guider", "model"):
            model = graph.links(model).get(name, [model])[0]
        if model == node_id:
            return False
        loaders = (
            each for each in graph.upstream([model]) if graph.key(each) in self.running.loaders
        )
        given = (
            value for each in loaders for out in self._cached(graph, each) or () for value in out
        )
        return (
            graph.key(node_id) not in self.running.lenders
            and any(getattr(value, "model", None) is patcher.model for value in given)
            and self._cached(graph, node_id) is None
        )

    def _sampler(self, graph: KeyedGraph, node_id: str) -> EarlyResult:
        if not rules.is_sampler(rules.kind_of(graph.nodes[node_id])):
            raise _Waits(notice=_notice(graph, node_id, *_PACKS_SAMPLER))
        call = self._call(graph, node_id)
        tasks = sampler_tasks(call.kind, call.inputs, graph.job_id, title_of(graph.nodes, node_id))
        if not tasks:
            raise _Waits(notice=_notice(graph, node_id, *_PACKS_SAMPLER))
        latent = max(map(data_bytes, call.inputs["latent_image"]))
        nbytes = _LATENTS_IN_A_SAMPLER * latent * len(tasks)
        return EarlyResult(call.kind, self.mark(call.kind, call.inputs), nbytes, tasks=tasks)

    def _outputs(self, graph: KeyedGraph, node_id: str) -> Outputs:
        if (cached := self._cached(graph, node_id)) is not None:
            return cached
        key = graph.key(node_id)
        kind = rules.kind_of(graph.nodes[node_id])
        if not (result := self.results.get(key)):
            if rules.may_run_early(kind):
                result = self.results[key] = self._run(graph, node_id)
            elif key in self.running.lenders or rules.is_sampler(kind):
                raise _Waits
            else:
                raise _Waits(notice=_notice(graph, node_id, *_IN_TURN))
        for task in result.tasks:
            if not task.is_finished:
                raise _Waits(task)
        return outputs_of(result.returns or sampler_returns(kind, result.tasks), kind) or []

    def _cached(self, graph: KeyedGraph, node_id: str) -> Outputs | None:
        cache = self._caches.outputs
        if twin := self.running.lenders.get(graph.key(node_id)):
            entry = cache.get_local(twin)
        else:
            if (graph, node_id) not in self._cache_keys:
                self._cache_keys[graph, node_id] = cache_key(cache, graph, node_id, self.running)
            entry = cache.cache.get(self._cache_keys[graph, node_id])
        return None if entry is None else entry.outputs

    def _needed(self, graph: KeyedGraph, node_id: str) -> list[str]:
        """Gives the nodes whose outputs it takes. A switch is asked."""
        kind = rules.kind_of(graph.nodes[node_id])
        if not rules.is_lazy(kind):
            return graph.sources(node_id)
        links = graph.links(node_id)
        eager = [link[0] for name, link in links.items() if name not in rules.lazy_inputs(kind)]
        call = NodeCall(graph, node_id, {each: self._outputs(graph, each) for each in eager})
        return [*eager, *(links[name][0] for name in call.wanted_inputs() & links.keys())]

    def _call(self, graph: KeyedGraph, node_id: str) -> NodeCall:
        sources = {each: self._outputs(graph, each) for each in self._needed(graph, node_id)}
        return NodeCall(graph, node_id, sources)

    def _run(self, graph: KeyedGraph, node_id: str) -> EarlyResult:
        kind = rules.kind_of(graph.nodes[node_id])
        if rules.computes_with_a_model(kind) and not self._may_compute:
            raise _Waits
        call = self._call(graph, node_id)
        mark = self.mark(kind, call.inputs) if rules.is_handed_over(kind) else None
        generators = functools.partial(read_generators, comfy.model_management.get_torch_device())
        before = generators()
        with self._runtime.working_for(Queued(graph.job_id, graph.nodes)) as job:
            try:
                returns = call.run(self._instance(kind, node_id))
            except Exception as error:  # stock raises it again, in the turn of its own job
                log.info("Shardweave: a later job will run in its turn, after %r.", error)
                raise _Waits from None
        if generators() != before or not (outputs := outputs_of(returns, kind)):
            raise _Waits(notice=_notice(graph, node_id, *_IN_TURN))
        nbytes = data_bytes(outputs) + sum(file.st_size for file in _lora_files(call.inputs))
        return EarlyResult(kind, mark, nbytes, returns, notices=job.notices)

    def _instance(self, kind: Any, node_id: str) -> Any:
        """As in its turn, it is the running job's if it can be. Load LoRA keeps its file there."""
        kept = node_id in self.running.nodes and self._caches.objects.get_local(node_id)
        return kept if type(kept) is kind else kind()


def _lora_files(inputs: Inputs) -> list[os.stat_result]:
    paths = (folder_paths.get_full_path("loras", name) for name in inputs.get("lora_name", ()))
    return [os.stat(path) for path in paths if path]


def _notice(graph: KeyedGraph, node_id: str, reason: str, remedy: str) -> Notice:
    return Notice(title_of(graph.nodes, node_id), f"{reason} {_COST}", remedy)

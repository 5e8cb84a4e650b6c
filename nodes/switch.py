"""*Use all GPUs for every workflow*. It replaces nothing in ComfyUI until it is first seen on."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from ..sharding import settings
from ..sharding.cluster.client import require_ray
from ..sharding.errors import ShardweaveError
from ..sharding.host import machine
from ..sharding.layout import workflow
from . import warm_up
from .runtime import RUNTIME

log = logging.getLogger("shardweave")


def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI calls this for each job that is queued."""
    graph = request.get("prompt")
    _watch_jobs(has_our_nodes=isinstance(graph, dict) and workflow.has_our_nodes(graph))
    return request


def on_change() -> None:
    """The settings have changed, also for the jobs that wait in the queue."""
    RUNTIME.switch.try_again()
    _watch_jobs()


def on_workers_started() -> None:
    if settings.current().all_workflows:
        _watch_jobs()
        warm_up.begin()


def _watch_jobs(has_our_nodes: bool = False) -> None:
    if has_our_nodes or settings.current().all_workflows:
        import execution  # ComfyUI's

        from ..sharding.monkeypatch import comfyui

        comfyui.wrap_jobs(execution.PromptExecutor, _run_job)


def _run_job(stock: Callable[..., Any], executor: Any, graph: Any, *args: Any, **more: Any) -> Any:
    warm_up.make_way()
    try:
        _begin_job(executor, graph)
    except Exception as error:  # it would end the thread that runs all of ComfyUI's jobs
        if not isinstance(error, ShardweaveError):
            log.exception("Shardweave could not prepare the job.")
        RUNTIME.switch.begin_job(False, graph)
        RUNTIME.switch.give_way(str(error))
    return stock(executor, graph, *args, **more)


def _begin_job(executor: Any, graph: workflow.Graph) -> None:
    chosen = settings.current()
    RUNTIME.keeper.trim(graph, takes_all=chosen.all_workflows)
    if chosen.all_workflows:
        machine.check_versions()
        require_ray()
    elif RUNTIME.switch.choices is None:
        return
    from ..sharding.loading import switching

    switching.begin_job(RUNTIME, chosen, graph, executor.caches.outputs)

"""What ComfyUI's queue and history know of a job. Any thread may ask."""

from __future__ import annotations

import heapq
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

_ENDINGS = {
    "execution_success": "finished",
    "execution_error": "failed",
    "execution_interrupted": "cancelled",
}


class Queued(NamedTuple):
    id: str
    graph: dict[str, Any]
    """The nodes by their ids, in ComfyUI's API format."""


class Waiting(NamedTuple):
    id: str
    graph: dict[str, Any]
    """The queue's own, which must not be changed."""
    outputs: list[str]


AHEAD_OF_TURN = ContextVar[Queued | None]("shardweave_ahead_of_turn", default=None)
"""While one of its nodes runs early, a waiting job counts as the running one."""


class Outcome(NamedTuple):
    state: str
    """`queued`, `running`, one of `_ENDINGS`, or `unknown` for a job that has been deleted."""
    began: float = 0
    ended: float = 0
    error: str = ""


def prompt_server() -> Any:
    """Gives ComfyUI's server, or None where a script runs nodes without one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_job() -> Queued | None:
    if early := AHEAD_OF_TURN.get():
        return early
    server = prompt_server()
    for _, prompt_id, graph, *_ in (
        server.prompt_queue.currently_running.copy().values() if server else ()
    ):
        return Queued(prompt_id, graph)
    return None


def waiting_jobs(count: int) -> list[Waiting]:
    """Gives the next so many, in their order."""
    if not (server := prompt_server()):
        return []
    with server.prompt_queue.mutex:
        items = heapq.nsmallest(count, server.prompt_queue.queue, key=lambda item: item[:2])
    return [Waiting(item[1], item[2], item[4]) for item in items]


def queued_ids() -> set[str]:
    """Gives those of the running job and of all that wait."""
    queue = prompt_server().prompt_queue
    with queue.mutex:
        return {item[1] for item in (*queue.currently_running.values(), *queue.queue)}


@contextmanager
def between_jobs() -> Iterator[bool]:
    """Gives whether no job runs or waits. If so, none begins while this lasts."""
    if server := prompt_server():
        with server.prompt_queue.mutex:
            yield not server.prompt_queue.get_tasks_remaining()
    else:
        yield False  # a script may be in the middle of its nodes


def latest_job_id() -> str:
    """Gives the running job's id, or else that of the last one in ComfyUI's history."""
    if running := running_job():
        return running.id
    server = prompt_server()
    return str(next(iter(server.prompt_queue.get_history(max_items=1)), "")) if server else ""


def places_in_queue() -> dict[str, int]:
    """By the jobs' ids. The running one has 0, and the next 1."""
    if not (server := prompt_server()):
        return {}
    running, waiting = server.prompt_queue.get_current_queue_volatile()
    in_order = sorted(item[:2] for item in waiting)
    places = {job_id: place for place, (_, job_id) in enumerate(in_order, 1)}
    return places | {item[1]: 0 for item in running}


def outcome_of(job_id: str) -> Outcome:
    if not (server := prompt_server()):
        return Outcome("unknown")
    queue = server.prompt_queue
    with queue.mutex:  # or the job could move between two looks
        for state, items in (
            ("running", queue.currently_running.values()),
            ("queued", queue.queue),
        ):
            if any(item[1] == job_id for item in items):
                return Outcome(state)
        status = queue.history.get(job_id, {}).get("status") or {}
    messages = dict(status.get("messages", ()))
    for event in _ENDINGS.keys() & messages.keys():
        began, ended = (messages[name]["timestamp"] / 1000 for name in ("execution_start", event))
        return Outcome(_ENDINGS[event], began, ended, messages[event].get("exception_message", ""))
    return Outcome("unknown")


def run_beside(graph: dict[str, Any], class_type: str, job_id: str, client: str | None) -> None:
    """Queues one output node, which is given the new job's id. No node of `graph` runs. They
    come along since ComfyUI's cache would forget their results otherwise."""
    server = prompt_server()
    graph = {**graph, job_id: {"class_type": class_type, "inputs": {"job": job_id}}}
    extra: dict[str, Any] = {"create_time": int(time.time() * 1000)}
    if client:
        extra["client_id"] = client
    server.number += 1
    server.prompt_queue.put((server.number - 1, job_id, graph, extra, [job_id], {}))

"""The job that is being queued. ComfyUI shows a node's validation only that node's own values."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

_GRAPH: ContextVar[dict[str, Any]] = ContextVar("shardweave_queued_graph")


def remember(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI calls this with the body of `POST /prompt`, in the task that then validates it."""
    _GRAPH.set(request.get("prompt", {}))
    return request


def graph() -> dict[str, Any]:
    """The nodes by their ids. It is empty for a job that another pack queues by itself."""
    return _GRAPH.get({})

"""Shows on the running node what the pool is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from comfy_execution.utils import get_executing_context

from .job import prompt_server


@contextmanager
def doing(what: str) -> Iterator[None]:
    _show(what)
    try:
        yield
    finally:
        _show("")


def _show(text: str) -> None:
    server = prompt_server()  # ours is an event of its own, since stock's text stays
    if server and (context := get_executing_context()):
        data = {"prompt_id": context.prompt_id, "node": context.node_id, "text": text}
        server.send_sync("shardweave.progress", data, server.client_id)

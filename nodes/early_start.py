"""Tells `Readiness` that ComfyUI has started, and of each job that it has accepted."""

from __future__ import annotations

import contextlib
import json

from aiohttp import web

from ..sharding.host.queue import prompt_server
from .runtime import READINESS


def register(app: web.Application) -> None:
    if not app.frozen:  # or the pack was loaded into a ComfyUI that already serves
        app.on_startup.append(_on_startup)
        app.on_response_prepare.append(_on_response)


async def _on_startup(_: web.Application) -> None:
    """All packs are imported by now, so the workers get the flags and variables that those set."""
    READINESS.prepare({}, [])


async def _on_response(request: web.Request, response: web.StreamResponse) -> None:
    """ComfyUI's own hook for new jobs comes before it has validated them."""
    if request.method != "POST" or request.path not in ("/prompt", "/api/prompt"):
        return
    # A refusal has no id, and another pack's middleware may have answered in any form.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        job_id = json.loads(response.text)["prompt_id"]  # type: ignore[attr-defined]
        running, waiting = prompt_server().prompt_queue.get_current_queue_volatile()
        for _, queued_id, graph, _, outputs, *_ in (*running, *waiting):
            if queued_id == job_id:
                READINESS.prepare(graph, outputs)

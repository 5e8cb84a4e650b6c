"""Shows on the running node what the pool is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import comfy.model_management
import comfy.utils
from comfy_execution.utils import get_executing_context

from ..protocol.messages import Steps
from .queue import AHEAD_OF_TURN, prompt_server


@contextmanager
def doing(what: str) -> Iterator[None]:
    _show(what)
    try:
        yield
    finally:
        _show("")


def show_steps(steps: Steps) -> None:
    try:
        comfy.utils.ProgressBar(steps.total).update_absolute(steps.done)
    except comfy.model_management.InterruptProcessingException:
        # The bar has taken the cancel, and the workers have yet to hear of it.
        comfy.model_management.interrupt_current_processing(True)


def _show(text: str) -> None:
    server = prompt_server()  # ours is an event of its own, since stock's text stays
    if server and not AHEAD_OF_TURN.get() and (context := get_executing_context()):
        data = {"prompt_id": context.prompt_id, "node": context.node_id, "text": text}
        server.send_sync("shardweave.progress", data, server.client_id)

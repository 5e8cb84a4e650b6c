"""Calls the pool on ComfyUI's terms: with its cancel button, and its out-of-memory error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import comfy.model_management
import torch

from ..cluster.pool import POOL
from ..errors import WorkerMemoryError
from . import machine
from .progress import doing

end_if_cancelled = comfy.model_management.throw_exception_if_processing_interrupted


class OutOfMemory(WorkerMemoryError, torch.OutOfMemoryError):
    """ComfyUI knows this error by torch's class, and then unloads its models."""


def start_pool(devices: tuple[str, ...]) -> None:
    with nullcontext() if POOL.devices == devices else doing(f"Starting {len(devices)} workers"):
        POOL.ensure(devices, machine.launch(), end_if_cancelled)


def call_pool(
    method: str, *arguments: object, advice: Callable[[], str], cancellable: bool = True
) -> list[Any]:
    """`advice` says what to change if a worker runs out of memory."""
    cancelled = comfy.model_management.processing_interrupted if cancellable else bool
    try:
        replies = POOL.call(method, *arguments, cancelled=cancelled)
    except WorkerMemoryError as error:
        raise OutOfMemory(f"A worker ran out of memory. {advice()}\n\n{error}") from None
    if cancellable and (cancelled() or None in replies):
        comfy.model_management.interrupt_current_processing(False)
        raise comfy.model_management.InterruptProcessingException
    return replies

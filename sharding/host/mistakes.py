"""Tells a mistake, such as a prompt from the wrong text encoder, from a fault of ours.

A worker's exception may be either, and even a plain forward there would share most of our faults.
So stock's own code repeats what has failed, in ComfyUI's process and on stock's objects. It only
borrows the weights that it reaches, block by block, and most mistakes end before the first block.
If it raises the same, that is stock's error, and the workers have kept all that they hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import comfy.lora
import comfy.model_management
import torch

from ..errors import WorkerInStepError
from ..protocol.in_step import wording

T = TypeVar("T")

_BLOCKS_AT_A_MERGE = 4
"""The room for one block's weights, and for the wider copies in which its LoRAs are merged."""


def ask_stock(run: Any, failure: WorkerInStepError, stock: Callable[[], T]) -> T:
    """Raises stock's error, or else leaves the `BorrowedRun` to stock and gives `stock()`."""
    with _raising_only_stocks(run, failure):
        if failure.weight:
            _merge(run, failure.weight)
        else:
            # A patch that keeps state must not see a step twice. So the result is used, and a
            # sampler that needs more weights leaves in mid-step. Other kinds begin again.
            layers = run.remote.layers
            staying = nullcontext() if run.takes_code else layers.without_leaving()
            with layers.for_stock(failure, with_blocks=_has_room(run)), staying:
                result = stock()
            run.leave(failure)
            return result
    run.leave(failure)
    return stock()


@contextmanager
def _raising_only_stocks(run: Any, failure: WorkerInStepError) -> Iterator[None]:
    """Another error may come of the borrowed weights, or of the workers' share of the card."""
    try:
        yield
    except Exception as error:
        is_cancel = isinstance(error, comfy.model_management.InterruptProcessingException)
        if is_cancel or not run.is_active or wording(error) == failure.wording:
            raise error from error.__cause__  # the log need not show the worker's too


def _merge(run: Any, key: str) -> None:
    """Whether patches fit a weight does not depend on its values."""
    name = run.skeleton.prefix + key
    weight = torch.zeros(run.skeleton.weights[key].recipe.shape, device=run.device)
    comfy.lora.calculate_weight(run.patcher.patches.get(name, []), weight, name)


def _has_room(run: Any) -> bool:
    """Whether ComfyUI's card can run a block unsplit, beside what a worker holds there."""
    work = run.weights.latest_work
    activations = work.piece_bytes * sum(work.pieces) if work else 0
    needed = activations + _BLOCKS_AT_A_MERGE * max(run.weights.sizes.blocks, default=0)
    return bool(needed < comfy.model_management.get_free_memory(run.device))

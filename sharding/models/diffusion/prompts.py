"""Runs the prompts of one step side by side, where stock cannot join them in a batch.

That is so for most models once the prompt and the negative prompt differ in length. Stock's own
function then runs once for each prompt, in step with the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import comfy.samplers
from comfy.patcher_extension import WrappersMP, get_all_wrappers
from torch import Tensor

from ...planner.search import most_replicas
from .forward import RemoteModel, submit
from .lockstep import run_in_step
from .state import StateChanged

Prompt = Sequence[dict[str, Any]]
"""The conditions of one prompt: several where it has areas or times."""

_AROUND_A_CALL = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)


def side_by_side(
    executor: Callable[..., list[Tensor]],
    model: Any,
    prompts: Sequence[Prompt | None],
    x: Tensor,
    timestep: Tensor,
    options: dict[str, Any],
) -> list[Tensor]:
    """A wrapper of stock's `calc_cond_batch`."""
    patcher = model.current_patcher
    remote: RemoteModel | None = getattr(patcher, "remote", None)
    given = [index for index, prompt in enumerate(prompts) if prompt]
    conditions = [condition for prompt in prompts for condition in prompt or ()]
    if (
        remote is None
        or submit.get()  # the parallel sampler's jobs have the replicas
        or min(len(given), most_replicas(remote.layout)) < 2
        or _keeps_state(patcher, conditions, options)
        or _are_batched(conditions, x, timestep)
        or not remote.may_run_side_by_side()
    ):
        return executor(model, prompts, x, timestep, options)

    def alone(index: int) -> list[Tensor]:
        only = [prompt if at == index else None for at, prompt in enumerate(prompts)]
        return executor(model, only, x, timestep, options)

    works = [functools.partial(alone, index) for index in given]
    try:
        results = run_in_step(patcher, works, remote.run_the_faster_way)
    except StateChanged:
        return executor(model, prompts, x, timestep, options)
    outputs: list[Tensor] = results[0]
    for index, result in zip(given, results, strict=True):
        outputs[index] = result[index]
    return outputs


def _keeps_state(patcher: Any, conditions: Prompt, options: dict[str, Any]) -> bool:
    """Whether code in this process might notice that a call begins before another has ended."""
    wrappers = (get_all_wrappers(kind, options, is_model_options=True) for kind in _AROUND_A_CALL)
    return bool(
        any(wrapper is not side_by_side for some in wrappers for wrapper in some)
        or "model_function_wrapper" in options
        or patcher.callbacks
        or any(condition.get("hooks") or condition.get("gligen") for condition in conditions)
    )


def _are_batched(conditions: Prompt, x: Tensor, timestep: Tensor) -> bool:
    inputs = (comfy.samplers.get_area_and_mult(each, x, timestep) for each in conditions)
    active = [each for each in inputs if each is not None]
    return all(comfy.samplers.can_concat_cond(active[0], other) for other in active[1:])

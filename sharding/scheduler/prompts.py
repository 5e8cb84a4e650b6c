"""Runs the prompts of one step side by side, where stock cannot join them in a batch.

That is so for most models once the prompt and the negative prompt differ in length. Stock's own
function then runs once for each prompt, in step with the others.
"""

from __future__ import annotations

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.samplers
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ..changes.ambient import apply_generators, read_generators
from ..errors import WorkerInStepError
from ..models.diffusion.forward import Describe, SamplingRun, hand_over
from ..models.diffusion.messages import PendingCall
from ..models.diffusion.state import StateChanged
from ..monkeypatch import StandIn
from ..planner.search import most_replicas
from ..split.attention_arguments import OPTIONS
from . import judge
from .coroutine import Coroutine

Prompt = Sequence[dict[str, Any]]
"""The conditions of one prompt: several where it has areas or times."""


@contextmanager
def side_by_side_in(model_options: dict[str, Any], run: SamplingRun) -> Iterator[None]:
    """Gives a sampler's own options a wrapper of stock's `calc_cond_batch`."""
    kind = WrappersMP.CALC_COND_BATCH
    key = f"shardweave {id(run)}"
    add_wrapper_with_key(kind, key, StandIn(_side_by_side, run), model_options, True)
    try:
        yield
    finally:
        model_options[OPTIONS]["wrappers"][kind].pop(key, None)


def _side_by_side(
    run: SamplingRun,
    executor: Callable[..., list[Tensor]],
    model: Any,
    prompts: Sequence[Prompt | None],
    x: Tensor,
    timestep: Tensor,
    options: dict[str, Any],
) -> list[Tensor]:
    given = [index for index, prompt in enumerate(prompts) if prompt]
    conditions = [condition for prompt in prompts for condition in prompt or ()]
    if (
        not (run.is_active and model is run.remote.detector.model)
        or min(len(given), most_replicas(run.layout)) < 2
        or not judge.prompts_may_overlap(run.patcher, conditions, plain := _uncompiled(options))
        or _are_batched(conditions, x, timestep)
        or hand_over.get()
        or (run.company and run.company.may_share())  # other samplers have the replicas
        or not run.may_run_side_by_side()
    ):
        return executor(model, prompts, x, timestep, options)

    def alone(index: int) -> list[Tensor]:
        only = [prompt if at == index else None for at, prompt in enumerate(prompts)]
        return executor(model, only, x, timestep, plain)

    try:
        results = _in_step(run, [functools.partial(alone, index) for index in given])
    except StateChanged:
        return executor(model, prompts, x, timestep, options)
    except WorkerInStepError as error:
        in_turn = executor(model, prompts, x, timestep, options)  # where a mistake is told as one
        run.leave(error)
        return in_turn
    except run.causes_to_leave as error:
        run.leave(error)
        return executor(model, prompts, x, timestep, options)
    outputs: list[Tensor] = results[0]
    for index, result in zip(given, results, strict=True):
        outputs[index] = result[index]
    return outputs


def _in_step(run: SamplingRun, works: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each of `works` runs to its next model call, and then those calls go to the workers."""
    coroutines = [_pausing_at_calls(work, run) for work in works]
    waiting = deque(coroutines)
    paused: dict[Coroutine, PendingCall] = {}
    try:
        while waiting or paused:
            while waiting and len(paused) < most_replicas(run.layout):
                if pending := (coroutine := waiting.popleft()).resume():
                    paused[coroutine] = pending
            answers = run.run_the_faster_way([*paused.values()]) if paused else []
            pairs = zip(paused, answers, strict=True)
            paused = {each: pending for each, answer in pairs if (pending := each.resume(answer))}
    finally:
        for coroutine in coroutines:
            coroutine.abandon()
    return [coroutine.result for coroutine in coroutines]


def _pausing_at_calls(work: Callable[[], Any], run: SamplingRun) -> Coroutine:
    def ask(called: SamplingRun, describe: Describe) -> Any:
        pending = describe(called, called.patcher)
        generators = read_generators(run.device)
        answer = coroutine.pause(pending)
        apply_generators(generators, run.device)
        return answer

    def with_own_calls() -> Any:
        token = hand_over.set(ask)
        try:
            return work()
        finally:
            hand_over.reset(token)

    # The context tells ComfyUI which node a progress report is from.
    coroutine = Coroutine(with_own_calls, run.device, contextvars.copy_context())
    return coroutine


def _uncompiled(options: dict[str, Any]) -> dict[str, Any]:
    wrappers = options[OPTIONS]["wrappers"]
    if (others := judge.without_compiling(wrappers)) is wrappers:
        return options
    return {**options, OPTIONS: {**options[OPTIONS], "wrappers": others}}


def _are_batched(conditions: Prompt, x: Tensor, timestep: Tensor) -> bool:
    inputs = (comfy.samplers.get_area_and_mult(each, x, timestep) for each in conditions)
    active = [each for each in inputs if each is not None]
    return all(comfy.samplers.can_concat_cond(active[0], other) for other in active[1:])

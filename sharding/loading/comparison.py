"""*Compare with one GPU*: keeps a job's model calls, and makes them again on stock and on the
workers. No node runs, so nothing is saved and nothing is paid for."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import comfy.model_management
import comfy.samplers
import comfy.utils
import torch
from comfy.nested_tensor import NestedTensor
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..changes.ambient import apply_generators, read_generators
from ..errors import ShardweaveError
from ..host.origins import is_made_by_running_node, running_node
from ..host.progress import doing
from ..host.queue import running_job
from ..host.repeats import Repeat
from ..host.runtime import Runtime
from ..host.status import ComparedCall
from ..scheduler.sampler import Job
from ..scheduler.tasks import Task
from .loan import loan_of

WARM_UP_STEPS = 2
"""The first loads the weights, and the second is the first that may be traced."""

_Call = Callable[[Any, Any, bool], Any]
_IS_INSIDE = ContextVar("shardweave_is_inside_a_kept_call", default=False)
_SAMPLE_ARGUMENTS = (
    "noise", "latent_image", "sampler", "sigmas", "denoise_mask", "callback", "disable_pbar",
    "seed",
)  # fmt: skip


class _Warm(Exception):
    """Ends a sampler that has warmed up, as a cancel would. Patches that count steps expect that,
    and may not expect a shorter schedule."""


@contextlib.contextmanager
def keeping(runtime: Runtime, owner: Any, inputs: Any, call: _Call) -> Iterator[None]:
    """Encloses a use of a `MODEL`, a `CLIP` or a `VAE`, and keeps it unless it is part of another.
    `call` takes that `owner`, a copy of the `inputs`, and whether it is only to warm up."""
    _keep(runtime, owner, inputs, call)
    token = _IS_INSIDE.set(True)
    try:
        yield
    finally:
        _IS_INSIDE.reset(token)


def _keep(runtime: Runtime, owner: Any, inputs: Any, call: _Call) -> None:
    def repeat(owner: Any, is_warming_up: bool) -> Any:
        return call(owner, tree_map_only(Tensor, Tensor.clone, inputs), is_warming_up)

    patcher = getattr(owner, "patcher", owner)
    if not _IS_INSIDE.get() and _uses_workers(runtime, patcher):
        runtime.job.repeats.keep(
            owner,
            Repeat(running_node(), repeat),
            nbytes=sum(tensor.nbytes for tensor in _tensors(inputs)),
            holds_owner=is_made_by_running_node(patcher),
        )


def keeping_sampling(
    runtime: Runtime, stock: Callable[..., Any], guider: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `CFGGuider.sample`."""
    with keeping(runtime, guider.model_patcher, *_sampling_again(stock, guider, args, kwargs)):
        return stock(guider, *args, **kwargs)


def keep_in_its_turn(
    runtime: Runtime, task: Task, stock: Callable[..., Any], guider: Any, *args: Any, **kwargs: Any
) -> None:
    """A sampler that runs early belongs to its own job, and not to the one that is running."""
    again = _sampling_again(stock, guider, args, kwargs)
    task.on_taken = functools.partial(_keep, runtime, task.model, *again)


def _sampling_again(
    stock: Callable[..., Any], guider: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, _Call]:
    """Gives the `inputs` and the `call` for `keeping`."""
    bare = copy.copy(guider)
    bare.model_patcher = None
    if guider.model_options is guider.model_patcher.model_options:  # a patch may hold the patcher
        bare.model_options = None

    def call(patcher: Any, inputs: dict[str, Any], is_warming_up: bool) -> Any:
        again = copy.copy(bare)
        again.model_patcher = patcher
        again.model_options = bare.model_options or patcher.model_options
        bar = comfy.utils.ProgressBar(1)

        def after_step(step: int, _: Any, __: Any, steps: int) -> None:
            bar.update_absolute(step + 1, steps)
            if is_warming_up and step + 1 >= WARM_UP_STEPS:
                raise _Warm

        with contextlib.suppress(_Warm):
            return stock(again, **inputs, callback=after_step)

    named = dict(zip(_SAMPLE_ARGUMENTS, args, strict=False)) | kwargs | {"disable_pbar": True}
    named.pop("callback", None)  # the node's own shows previews, and might do anything else
    return named, call


def keeping_jobs(runtime: Runtime, jobs: Sequence[Job], sample: Callable[[list[Job]], Any]) -> Any:
    """Calls `sample` for the parallel sampler. With one model, its jobs are kept as one call."""
    model = jobs[0]["model"]
    if any(job["model"] is not model for job in jobs):
        return sample(list(jobs))

    def call(model: Any, inputs: list[Job], is_warming_up: bool) -> Any:
        shorter = {"steps": WARM_UP_STEPS} if is_warming_up else {}
        return sample([job | shorter | {"model": model} for job in inputs])

    with keeping(runtime, model, [job | {"model": None} for job in jobs], call):
        return sample(list(jobs))


def _uses_workers(runtime: Runtime, patcher: Any) -> bool:
    """Whether the running job does. Its other models count too, or a gain would look larger."""
    running = running_job()
    loan = loan_of(patcher)
    is_lent = loan is not None and not loan.is_switched_off
    is_known = running is not None and running.id == runtime.last_job.id
    return (is_lent or is_known or runtime.switch.is_on) and runtime.job is runtime.last_job


def compare(runtime: Runtime, job_id: str) -> None:
    """Runs as the job with that id, and fills in the last job's `comparison`."""
    job = runtime.last_job
    comparison = job.comparison
    repeats = job.repeats.in_order()
    if not comparison or comparison.job.id != job_id or not repeats:
        raise ShardweaveError(
            "The job to compare is gone, or ComfyUI has dropped its models. Run it again, and then "
            "press Compare with one GPU."
        )
    comparison.left_out = job.repeats.made - len(repeats)
    device = comfy.model_management.get_torch_device()
    generators = read_generators(device)

    def timed(owner: Any, repeat: Repeat, side: str) -> tuple[float, list[Tensor]]:
        with doing(f"Timing {repeat.node} on {side}"):
            repeat.call(owner, True)
            apply_generators(generators, device)
            torch.get_device_module(device).synchronize(device)
            began = time.perf_counter()
            result = [tensor.cpu() for tensor in _tensors(repeat.call(owner, False))]
            return time.perf_counter() - began, result

    on_stock: dict[int, tuple[float, list[Tensor]]] = {}
    comfy.model_management.unload_all_models()  # each side has all of the memory
    comparison.is_on_stock = True
    try:
        for index, (owner, repeat) in enumerate(repeats):
            with contextlib.suppress(torch.OutOfMemoryError):
                on_stock[index] = timed(owner, repeat, "one GPU")
    finally:
        comparison.is_on_stock = False
        comfy.model_management.unload_all_models()
    for index, (owner, repeat) in enumerate(repeats):
        seconds, ours = timed(owner, repeat, "all GPUs")
        stocks_seconds, stocks = on_stock.pop(index, (None, None))
        distance = None if stocks is None else _distance(ours, stocks)
        comparison.calls.append(ComparedCall(repeat.node, stocks_seconds, seconds, distance))
    if not comparison.job.timeline.has_calls:
        raise ShardweaveError(
            "None of this job's models runs on several GPUs now. Turn on Use all GPUs for every "
            "workflow, or follow the job's notices."
        )


def _tensors(value: Any) -> Iterator[Tensor]:
    """*Generate Text* gives a list of tokens, and a model with sound two latents in one."""
    if isinstance(value, list) and value and all(type(token) is int for token in value):
        yield torch.tensor(value)
        return
    for leaf in tree_leaves(value):
        if isinstance(leaf, NestedTensor):
            yield from leaf.unbind()
        elif isinstance(leaf, Tensor):
            yield leaf


def _distance(ours: Sequence[Tensor], stocks: Sequence[Tensor]) -> float:
    """The largest of the tensors' relative L2 distances, up to 1, which means unrelated."""
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in stocks]:
        return 1.0
    distances = (
        (one.float() - stock.float()).norm() / stock.float().norm()
        for one, stock in zip(ours, stocks, strict=True)
        if not torch.equal(one, stock)
    )
    return max((float(each.nan_to_num(1.0).clamp(max=1)) for each in distances), default=0.0)

"""The places where ComfyUI begins to use a model or loads its weights, for all kinds of model.

Nothing here is in place until one of our loaders has run or the switch is on. A model with no loan
passes straight through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import comfy.controlnet
import comfy.model_management

from ..changes.verdict import NeedsStock
from ..host.origins import running_node
from ..host.queue import running_job
from ..host.resident import resident_entries
from ..host.runtime import Runtime
from ..models.diffusion.forward import RemoteModel, SamplingRun
from ..monkeypatch import comfyui, on_instance
from ..planner.search import most_replicas
from ..scheduler import hand_over
from ..scheduler.judge import Obstacle
from ..scheduler.scheduler import Scheduler
from ..scheduler.tasks import RUNNING
from . import comparison, selection, strangers, upcoming, upscaling
from .loan import keep_loan, loan_of
from .node_end import end_node

_SAMPLING: ContextVar[ExitStack | None] = ContextVar("shardweave_sampling", default=None)
"""Ends the runs that the present sampler has begun."""


def install(runtime: Runtime) -> None:
    """Each loader calls it, since a pack may have put its own function in the place of ours."""
    comfyui.wrap_samplers(functools.partial(_keep_sampling, runtime), _sample)
    comfyui.wrap_prepare_sampling(functools.partial(_prepare_sampling, runtime))
    comfyui.wrap_text_encoding(functools.partial(_keep, runtime, "cond_stage_model"))
    comfyui.wrap_vae_coding(functools.partial(_keep, runtime, "first_stage_model"))
    comfyui.wrap_tiled_scale(functools.partial(upscaling.tiled_scale, runtime))
    comfyui.wrap_load_models_gpu(_load_models)
    comfyui.wrap_unload_all_models(functools.partial(_unload_all, runtime))
    comfyui.wrap_patcher_load(_load_weights)
    comfyui.wrap_patcher_clone(_clone)
    comfyui.wrap_patcher_save(_save)
    comfyui.wrap_node_exit(end_node)
    comfyui.wrap_node_picker(functools.partial(upcoming.pick_node, runtime))
    comfyui.limit_allocation_graphs()
    hand_over.install(runtime, scheduler_of(runtime), _spare_places)


@functools.cache
def scheduler_of(runtime: Runtime) -> Scheduler:
    return Scheduler(runtime, sampling)


def _spare_places(patcher: Any) -> int:
    loan = loan_of(patcher)
    return most_replicas(loan.remote.weights.layout) - 1 if loan and not loan.is_switched_off else 0


@contextmanager
def sampling(patcher: Any) -> Iterator[Any]:
    """Encloses a run with no sampler of its own. Yields it, or None if stock has to compute."""
    if not (loan := loan_of(patcher)):
        yield None
        return
    with loan.borrowed(patcher, None):
        yield loan.run if loan.is_with_workers(patcher) else None


def _keep_sampling(
    runtime: Runtime, stock: Callable[..., Any], guider: Any, *args: Any, **kwargs: Any
) -> Any:
    sampler = args[2] if len(args) > 2 else kwargs.get("sampler")
    with scheduler_of(runtime).guiding(guider, sampler) as own:
        sample = functools.partial(_sample, stock)
        if task := RUNNING.get():
            comparison.keep_in_its_turn(runtime, task, sample, own, *args, **kwargs)
            return stock(own, *args, **kwargs)
        return comparison.keeping_sampling(runtime, sample, guider, *args, **kwargs)


def _sample(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as runs:
        runs.callback(_SAMPLING.reset, _SAMPLING.set(runs))
        return stock(*args, **kwargs)


def _prepare_sampling(
    runtime: Runtime,
    stock: Callable[..., Any],
    model: Any,
    noise_shape: Any,
    conds: Any,
    model_options: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if RUNNING.get():
        return stock(model, noise_shape, conds, model_options, *args, **kwargs)
    runs = _SAMPLING.get()
    strangers.meet(runtime, model)
    if runs is not None and (loan := loan_of(model)):
        obstacle = None
        if _is_forced(args, kwargs):
            reason = "A node trains it, or places its weights itself."
            obstacle = NeedsStock(reason, cause=running_node())
        elif _has_control_lora(conds):
            reason = "A Control-LoRA is built from its weights."
            remedy = "With a full ControlNet, it uses all devices."
            obstacle = NeedsStock(reason, cause=running_node(), remedy=remedy)
        runs.enter_context(loan.borrowed(model, model_options, obstacle))
        if isinstance(run := loan.run, SamplingRun) and run.is_active:
            runs.enter_context(scheduler_of(runtime).watching(run, model_options))
    return stock(model, noise_shape, conds, model_options, *args, **kwargs)


def _has_control_lora(conds: Any) -> bool:
    """A Control-LoRA copies the model's weights as stock's load leaves them, which under dynamic
    VRAM is with no LoRA. So stock must have loaded them first."""
    controls = [cond.get("control") for group in conds.values() for cond in group or ()]
    while controls := [control for control in controls if control is not None]:
        if any(isinstance(control, comfy.controlnet.ControlLora) for control in controls):
            return True
        controls = [getattr(control, "previous_controlnet", None) for control in controls]
    return False


def _is_forced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a load's further arguments ask for the weights themselves."""
    return any(a is True for a in args) or any(kwargs[k] for k in kwargs if k.startswith("force_"))


def _keep(
    runtime: Runtime, network: str, stock: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    def call(owner: Any, inputs: Any, _: bool = False) -> Any:
        return _compute(runtime, network, stock, owner, *inputs[0], **inputs[1])

    generates = getattr(stock, "__name__", "") == "generate"
    with (
        runtime.ahead.generating() if generates else nullcontext(),
        comparison.keeping(runtime, owner, (args, kwargs), call),
    ):
        return call(owner, (args, kwargs))


def _compute(
    runtime: Runtime, network: str, stock: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    """Makes a run of one call of a `CLIP` or a `VAE`. `network` names its model's attribute."""
    patcher: Any = getattr(owner, "patcher", None)
    strangers.meet(runtime, patcher)
    loan = loan_of(patcher)
    if not loan or loan.run or loan.is_switched_off:
        return stock(owner, *args, **kwargs)
    first = patcher
    while first and first.model is not getattr(owner, network):
        first = first.parent
    if first and first is not patcher and _serves_as_well(first, patcher):
        with on_instance(owner, patcher=first), selection.handed_on(patcher, to=first):
            return _compute(runtime, network, stock, owner, *args, **kwargs)
    obstacle = None if first is patcher else NeedsStock("A node has replaced it by another.")
    loan.choose_devices(patcher)
    by_choice = loan.remote.prefers_stock(patcher, getattr(stock, "__name__", ""), args)
    with loan.borrowed(patcher, owner, obstacle or by_choice):
        if first and obstacle and first.load_device == patcher.load_device:
            comfy.model_management.load_models_gpu([first])  # stock would have it loaded by now
        return stock(owner, *args, **kwargs)


def _serves_as_well(first: Any, second: Any) -> bool:
    """Select CLIP Device and Set CLIP Hooks give a `CLIP` the patcher of a second copy, and yet
    stock computes with the first. So stock never applies the second's patches."""
    tables = (second.patches, second.hook_patches, second.injections, second.weight_wrapper_patches)
    is_plain = not any(tables) and first.object_patches == second.object_patches
    return is_plain and second.load_device.type != "cpu"


def _load_models(
    stock: Callable[..., Any], models: Any, memory_required: float = 0, *args: Any, **kwargs: Any
) -> Any:
    """A borrowed model is loaded on the workers. Any other of ours gets its weights back."""
    if (task := RUNNING.get()) and task.own_patcher in models:  # the watched run has loaded it
        if len(models) > 1 or task.own_patcher.model_patches_models():
            raise Obstacle("A second model takes part, which serves one sampler at a time")
        return None
    models = [loan.to_load_for(each) if (loan := loan_of(each)) else each for each in models]
    loans = [(patcher, loan) for patcher in models if (loan := loan_of(patcher))]
    may_borrow = not _SAMPLING.get() and not _is_forced(args, kwargs)
    for patcher, loan in loans:
        if may_borrow and isinstance(loan.remote, RemoteModel):
            loan.begin_nodes_run(patcher)
        else:
            loan.end_nodes_use()
        if not loan.is_with_workers(patcher):
            loan.give_back(patcher)
    borrowed = {patcher: loan for patcher, loan in loans if loan.is_with_workers(patcher)}
    if not borrowed:
        return stock(models, memory_required, *args, **kwargs)

    residents = [borrowed[each].remote.resident if each in borrowed else each for each in models]
    with ExitStack() as stack:
        # ComfyUI makes room by its estimate for one card. Our other models give way to the planner
        # instead, unless ComfyUI has one of its own to load, such as a ControlNet.
        if len(borrowed) == len(models):
            stack.enter_context(comfyui.never_evicting(resident_entries()))
        is_sampling = any(loan.run and loan.run.takes_code for loan in borrowed.values())
        stock(residents, memory_required if is_sampling else 0, *args, **kwargs)
    reload = functools.partial(_load_models, stock, models, memory_required, *args, **kwargs)
    for loan in borrowed.values():
        loan.load_on_workers(reload)
    return None


def _unload_all(runtime: Runtime, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Between jobs the user has asked, and RAM is freed too. In a job, a node or
    `--disable-smart-memory` wants only the cards, and the weights rest in RAM."""
    if running_job():
        for weights in runtime.residents.loaded():
            weights.rest()
    else:
        for weights in runtime.residents.loaded():
            weights.unload()
        runtime.keeper.trim({}, takes_all=False)
    return stock(*args, **kwargs)


def _clone(stock: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
    clone = stock(patcher, *args, **kwargs)
    keep_loan(patcher, clone)
    selection.note(clone)
    return clone


def _save(stock: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
    if loan := loan_of(patcher):
        loan.leave_for_the_weights()
        loan.remote.file_weights.give_back(decodes=True)
    return stock(patcher, *args, **kwargs)


def _load_weights(stock: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
    if loan := loan_of(patcher):
        loan.give_back(patcher)
    return stock(patcher, *args, **kwargs)

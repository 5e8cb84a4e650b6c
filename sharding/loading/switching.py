"""Brings ComfyUI's cached models in line with the switch, as a job begins."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_base
import comfy.model_patcher
import comfy.sd
import torch

from ..host.runtime import Runtime
from ..layout import workflow
from ..settings import Settings
from . import loaders
from .loan import loan_of, loans_of_the_switch
from .strangers import is_unknown

_DEEPEST = 6
"""How far into a node's outputs a model is looked for. Some packs pass a dict of many."""


def begin_job(runtime: Runtime, settings: Settings, graph: workflow.Graph, cache: Any) -> None:
    """Has those loaders run again that ran unseen, or whose file has been written over. ComfyUI's
    own way would empty all of its `cache`, and so run paid nodes again too."""
    switch = runtime.switch
    choices = (settings.all_workflows, settings.devices, workflow.shared_devices(graph))
    wants_unknown = settings.all_workflows and choices != switch.choices
    if settings.all_workflows:
        loaders.install(runtime)
    elif switch.is_on:
        _turn_off(runtime, graph)
    switch.choices = choices
    switch.begin_job(settings.all_workflows, graph)
    stale = [loan for loan in loans_of_the_switch() if loan.has_lost_its_file()]

    def is_outdated(patcher: Any) -> bool:
        return loan_of(patcher) in stale or (wants_unknown and is_unknown(patcher))

    if (wants_unknown or stale) and _drop(cache, is_outdated):
        stale.clear()
        gc.collect()  # a patcher is part of cycles, and its weights must go before the next come


def _turn_off(runtime: Runtime, graph: workflow.Graph) -> None:
    """The models stay cached, and stock gets their weights back when it next loads them.
    Workers that nothing else needs are ended, since even an idle one takes some of its card."""
    for loan in loans_of_the_switch():
        loan.remote.weights.unload()
    if not workflow.has_our_nodes(graph) and not runtime.residents.loaded():
        runtime.pool.stop()


def _drop(cache: Any, is_outdated: Callable[[Any], bool]) -> int:
    """Removes the outputs that hold such a model, and counts them. `--cache-none` has no tables."""
    entries = getattr(cache, "cache", {})
    keys = [key for key in entries if any(map(is_outdated, _patchers(entries[key], {}, _DEEPEST)))]
    for key in keys:
        del entries[key]
    return len(keys) + sum(_drop(c, is_outdated) for c in getattr(cache, "subcaches", {}).values())


def _patchers(value: Any, seen: dict[int, int], depth: int) -> Iterator[Any]:
    """Yields those of the diffusion models, text encoders and VAEs in a value."""
    if seen.get(id(value), 0) >= depth or isinstance(value, torch.Tensor | torch.nn.Module):
        return
    seen[id(value)] = depth
    if isinstance(value, comfy.sd.CLIP | comfy.sd.VAE):
        yield from filter(None, [getattr(value, "patcher", None)])
    elif isinstance(value, comfy.model_patcher.ModelPatcher):
        yield from [value] if isinstance(value.model, comfy.model_base.BaseModel) else []
    elif not callable(value):
        table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else table.values():
            yield from _patchers(part, seen, depth - 1)

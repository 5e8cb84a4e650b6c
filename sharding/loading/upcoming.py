"""Finds the diffusion models that the running job is sure to sample with, and has yet to load.

ComfyUI's own list of pending nodes lacks all that is cached, bypassed, or behind a lazy input that
nobody has asked for. Text encoders come first in a job and VAEs are small, so neither would gain.
"""

from __future__ import annotations

import functools
import graphlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import comfy.model_base
import folder_paths
import nodes  # ComfyUI's
from comfy_execution.graph_utils import is_link

from ..host.queue import running_job
from ..host.runtime import Runtime
from ..layout.workflow import known_inputs
from ..models.diffusion.component import DiffusionModel
from ..protocol.messages import FilesAhead
from .loan import loan_of

_MADE_BY_SAMPLERS = {"LATENT", "IMAGE"}
_MAY_HOLD_A_MODEL = {"MODEL", "GUIDER", "*", "COMFY_MATCHTYPE_V3"}
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}
"""Where the files are that a loader's inputs name."""

_Model = tuple[str, ...]
"""A model's files. It has none where they are not known, or will not be read."""


def pick_node(runtime: Runtime, stock: Callable[..., Any], pending: Any) -> Any:
    """Wraps the method by which stock's `ExecutionList` picks the next node."""
    # The list holds the nodes' outputs, which must not outlive the job.
    runtime.ahead.begin_node(functools.partial(_files_ahead, runtime, weakref.ref(pending)))
    return stock(pending)


def _files_ahead(runtime: Runtime, reference: Callable[[], Any]) -> FilesAhead:
    pending = reference()
    if pending is None or not (job := running_job()):
        return FilesAhead()
    sources = {key: list(pending.execution_cache.get(key, ())) for key in pending.pendingNodes}
    in_order = filter(sources.__contains__, graphlib.TopologicalSorter(sources).static_order())
    samplers = (key for key in in_order if _MADE_BY_SAMPLERS.intersection(_outputs(pending, key)))
    paths = [path for key in samplers for model in _taken_by(pending, key) for path in model]
    loaded = {
        file.path
        for each in runtime.residents.loaded()
        if isinstance(each.component, DiffusionModel) and each.status
        for file in each.component.files
    }
    return FilesAhead(job.id, tuple(path for path in dict.fromkeys(paths) if path not in loaded))


def _taken_by(pending: Any, key: str) -> list[_Model]:
    """The models that a pending node will be given."""
    entries = pending.execution_cache.get(key, {})
    models: list[_Model] = []
    for source, slot in filter(is_link, pending.dynprompt.get_node(key)["inputs"].values()):
        if entry := entries.get(source):
            patchers = (getattr(value, "model_patcher", value) for value in entry.outputs[slot])
            models += map(_files_of, filter(_is_diffusion_model, patchers))
        elif source in entries and _outputs(pending, source)[slot] in _MAY_HOLD_A_MODEL:
            models += _given_by(pending, source)
    return models


def _given_by(pending: Any, key: str) -> list[_Model]:
    """The model that a pending node will pass on or load. Of several, it may choose any."""
    models = _taken_by(pending, key)
    if not models:
        graph = pending.dynprompt
        inputs = known_inputs(graph.get_original_prompt(), graph.get_node(key))
        named = ((folder, inputs.get(name)) for name, folder in _FOLDERS.items())
        paths = (folder_paths.get_full_path(*each) for each in named if isinstance(each[1], str))
        models = [(os.path.abspath(path),) for path in paths if path]
    return models if len(models) < 2 else [()]


def _outputs(pending: Any, key: str) -> list[str]:
    kind = nodes.NODE_CLASS_MAPPINGS[pending.dynprompt.get_node(key)["class_type"]]
    return list(map(str, kind.RETURN_TYPES))


def _is_diffusion_model(patcher: Any) -> bool:
    return isinstance(getattr(patcher, "model", None), comfy.model_base.BaseModel)


def _files_of(patcher: Any) -> _Model:
    loan = loan_of(patcher)
    if not loan or loan.is_switched_off or patcher.model.model_loaded_weight_memory:
        return ()
    return tuple(mapped.path for mapped in loan.remote.skeleton.files)

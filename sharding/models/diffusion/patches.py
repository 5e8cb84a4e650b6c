"""Works out what a call's patches allow, from where each is handed tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher

from ...changes.serialize import opaque_objects
from ...host.authors import Authors
from ...split.attention import OPTIONS, OVERRIDE
from ...split.constraints import PatchConstraints
from ...split.scales import scales_by_batch
from ...weights.skeleton import Skeleton
from .messages import PREFIX, ModelCall

_BEFORE_BLOCKS = {"post_input"}
_BETWEEN_BLOCKS = {"double_block", "noise_refiner"}

_TOKEN_BY_TOKEN = {("nodes_nag", "nag_attention_output_patch")}
"""Stock patches inside blocks that treat each token by itself, as (module, function)."""
_ROW_BY_ROW = {("bypass", "inject_all")}
"""Stock injections that treat each token of each row by itself."""


def constraints_of(call: ModelCall, skeleton: Skeleton, authors: Authors) -> PatchConstraints:
    constraints = PatchConstraints()
    if scales_by_batch(skeleton.network):
        constraints.scales_by_batch = skeleton.mapped.name
    name = authors.of_patch
    options = call.arguments.get(OPTIONS, {})
    for kind, patch in _patches(options.get("patches", {})):
        if kind in _BEFORE_BLOCKS or _origin(patch) in _TOKEN_BY_TOKEN:
            constraints.add(name(patch))
        else:
            inside = kind not in _BETWEEN_BLOCKS
            constraints.add(name(patch), between_blocks=True, inside_blocks=inside)
    for _, patch in _patches(options.get("patches_replace", {})):
        constraints.add(name(patch), between_blocks=True)
    if override := options.get(OVERRIDE):
        constraints.add(name(override))
    for key, value in options.items():
        # Workers that had other rows would hold other contents, once they came to share the tokens.
        for _, cache in opaque_objects(value, key) if "cache" in key else ():
            constraints.add(name(cache))
    for injections in call.injections.values():
        for injection in injections:
            if _origin(injection.inject) not in _ROW_BY_ROW:
                constraints.add(name(injection), inside_blocks=True)
    for _, function in opaque_objects(call.weight_functions, ""):
        constraints.add(name(function))  # it may keep state
    for hook in call.hooks:
        constraints.add(name(hook.function), inside_blocks=True)
    for code in _code_in(list(call.code.values())):
        constraints.add(name(code), inside_blocks=True)
    for path, value in call.objects.items():
        key = path.removeprefix(PREFIX)
        block = skeleton.unit_of(key)
        for code in _code_in(value):
            constraints.add(name(code), between_blocks=True, inside_blocks=bool(block))
    return constraints


def _code_in(value: Any) -> Iterator[Any]:
    return (inner for _, inner in opaque_objects(value, "") if not _holds_no_code(inner))


def _holds_no_code(value: Any) -> bool:
    """Stock gives some networks their patcher, and sets a layer's attention kernel by a module of
    ComfyUI's that computes nothing."""
    kind = type(value)
    is_setting = kind.__module__.startswith("comfy.") and isinstance(value, torch.nn.Module)
    return isinstance(value, ModelPatcher) or (
        is_setting and kind.forward is torch.nn.Module.forward
    )


def _origin(patch: Any) -> tuple[str, str]:
    # ComfyUI names its node modules by their paths.
    module = str(getattr(patch, "__module__", "")).replace("\\", "/").replace(".", "/")
    return module.rpartition("/")[2], getattr(patch, "__name__", "")


def _patches(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for kind, patches in table.items():
        for patch in patches.values() if isinstance(patches, dict) else patches:
            yield kind, patch

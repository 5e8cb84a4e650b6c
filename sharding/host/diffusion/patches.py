"""Works out what a call's patches allow, from where each is handed tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher

from ...components.diffusion.messages import PREFIX, ModelCall
from ...errors import PatchError
from ...model.serialize import describe, opaque_objects
from ...model.skeleton import Skeleton
from ...split.constraints import PatchConstraints

_BEFORE_BLOCKS = {"post_input"}
_BETWEEN_BLOCKS = {"double_block", "noise_refiner"}

_TOKEN_BY_TOKEN = {("nodes_nag", "nag_attention_output_patch")}
"""Stock patches inside blocks that treat each token by itself, as (module, function)."""
_ROW_BY_ROW = {("bypass", "inject_all")}
"""Stock injections that treat each token of each row by itself."""
_REPORTING_BACK = {("nodes_sag", "attn_and_record"): "Self-Attention Guidance"}
"""Stock patches that leave something for their node to read in ComfyUI's process."""


def constraints_of(call: ModelCall, skeleton: Skeleton) -> PatchConstraints:
    constraints = PatchConstraints()
    options = call.arguments.get("transformer_options", {})
    for kind, patch in _patches(options.get("patches", {})):
        name = f"the {kind} patch {describe(patch)}"
        if kind in _BEFORE_BLOCKS or _origin(patch) in _TOKEN_BY_TOKEN:
            constraints.add(name)
        elif kind in _BETWEEN_BLOCKS:
            constraints.add(name, between_blocks=True)
        else:
            constraints.add(name, inside_blocks=True)
    for _, patch in _patches(options.get("patches_replace", {})):
        if node := _REPORTING_BACK.get(_origin(patch)):
            raise PatchError(
                f"{node} reads attention maps in ComfyUI's process, but they are on the workers. "
                "Use the stock loader with that node."
            )
        constraints.add(f"the block replacement {describe(patch)}", between_blocks=True)
    if override := options.get("optimized_attention_override"):
        constraints.add(f"the attention override {describe(override)}", in_attention=True)
    for key, value in options.items():
        # Workers that had other rows would hold other contents, once they came to share the tokens.
        if "cache" in key and any(opaque_objects(value, key)):
            constraints.add(f"the cache {key}")
    for key, injections in call.injections.items():
        if any(_origin(injection.inject) not in _ROW_BY_ROW for injection in injections):
            constraints.add(f"the injection {key!r}", inside_blocks=True)
    for path, value in call.objects.items():
        if path.startswith(PREFIX):
            _add_object_patch(constraints, path, value, skeleton)
    return constraints


def _add_object_patch(
    constraints: PatchConstraints, path: str, value: Any, skeleton: Skeleton
) -> None:
    name = f"the object patch on {path}"
    key = path.removeprefix(PREFIX)
    block = skeleton.unit_of(key)
    if block and key in skeleton.slots:
        raise PatchError(
            f"Shardweave cannot honour {name}: that weight is sharded. Change it with a weight "
            "patch, as a LoRA does, or use the stock loader."
        )
    if all(_holds_no_code(inner) for _, inner in opaque_objects(value, path)):
        return
    constraints.add(name, between_blocks=True, inside_blocks=bool(block))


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

"""Merges weight patches such as LoRAs with ComfyUI's own code, one weight at a time.

The file is the backup: every merge starts from its bytes, so nothing drifts.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import comfy.hooks
import comfy.model_patcher
import torch

from ..parallel.weights import Weight
from .skeleton import PREFIX, Skeleton


@dataclass(frozen=True)
class WeightPatches:
    """ComfyUI's lists of patches, under its own keys."""

    fixed: dict[str, list[Any]] = field(default_factory=dict)
    hooked: dict[str, list[Any]] = field(default_factory=dict)
    """Those of the hooks that are active now. Stock merges them second, and rounds again."""

    def only(self, keys: list[str]) -> WeightPatches:
        names = [PREFIX + key for key in keys]
        return WeightPatches(
            {name: self.fixed[name] for name in names if name in self.fixed},
            {name: self.hooked[name] for name in names if name in self.hooked},
        )


def stock_merges(skeleton: Skeleton, name: str) -> bool:
    """Stock's loader patches only the parameters of modules with none below them. So it passes
    over Wan's `modulation`, for one, though it accepts a patch for it."""
    slot = skeleton.slots.get(name.removeprefix(PREFIX))
    if slot is None or not slot.is_parameter:
        return False
    return not any(True for child in slot.module.children() for _ in child.parameters())


def merged(skeleton: Skeleton, key: str, patches: WeightPatches, device: torch.device) -> Weight:
    """The weight as stock has it when fully loaded on `device`, whose generator rounds it."""
    pristine, slot, name = skeleton.weights[key], skeleton.slots[key], PREFIX + key
    if not slot.is_parameter or (name not in patches.fixed and name not in patches.hooked):
        return pristine
    patcher = comfy.model_patcher.ModelPatcher(skeleton.model, device, device, size=1)
    patcher.hook_mode = comfy.hooks.EnumHookMode.MinVram
    slot.set(slot.adopt(pristine.load(device)))
    try:
        patcher.patches = patches.fixed
        patcher.patch_weight_to_device(name, device_to=device)
        if name in patches.hooked and hasattr(slot.module, f"set_{slot.name}"):
            # Stock's merge for hooks writes in place, which its quantized layers refuse.
            patcher.patches = patches.hooked
            patcher.patch_weight_to_device(name, device_to=device)
        elif name in patches.hooked:
            original = {name: [(pristine.load(device), None)]}
            patcher.patch_hook_weight_to_device(None, patches.hooked, name, original, None)
        result = Weight.of(slot.get())
    finally:
        slot.clear()
    attributes = {**pristine.recipe.attributes, **result.recipe.attributes}
    return replace(result, recipe=replace(result.recipe, attributes=attributes))

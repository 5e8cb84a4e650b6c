"""Merges weight patches such as LoRAs with ComfyUI's own code, one weight at a time.

The file is the backup: every merge starts from its bytes, so nothing drifts.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor

from ..parallel.encoded import Encoded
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

    def same(self, other: WeightPatches) -> bool:
        def identity(table: dict[str, list[Any]]) -> dict[str, list[Any]]:
            # A patch is (strength, contents, the model's strength, offset, function).
            return {key: [(p[0], id(p[1]), *p[2:]) for p in table[key]] for key in table}

        pairs = ((self.fixed, other.fixed), (self.hooked, other.hooked))
        return all(identity(a) == identity(b) for a, b in pairs)

    def on(self, name: str) -> list[Any]:
        return [*self.fixed.get(name, ()), *self.hooked.get(name, ())]


def stock_merges(skeleton: Skeleton, name: str) -> bool:
    """Stock's loader patches only the parameters of modules with none below them. So it passes
    over Wan's `modulation`, for one, though it accepts a patch for it."""
    slot = skeleton.slots.get(name.removeprefix(PREFIX))
    if slot is None or not slot.is_parameter:
        return False
    return not any(True for child in slot.module.children() for _ in child.parameters())


def needs_merge(skeleton: Skeleton, key: str, patches: WeightPatches) -> bool:
    """GGUF cannot be encoded again, so it takes its patches after each decoding instead."""
    recipe, name = skeleton.weights[key].recipe, PREFIX + key
    if not skeleton.slots[key].is_parameter or not patches.on(name):
        return False
    if recipe.subclass is not Encoded or not recipe.context.format:
        return True
    # But a patch that changes the shape, as FLUX's control LoRAs do, makes it a plain weight.
    like = torch.empty(recipe.shape, device="meta")
    return tuple(comfy.lora.calculate_shape(patches.on(name), like, name)) != recipe.shape


def merged(skeleton: Skeleton, key: str, patches: WeightPatches, device: torch.device) -> Weight:
    """The weight as stock has it when fully loaded on `device`, whose generator rounds it."""
    pristine, slot, name = skeleton.weights[key], skeleton.slots[key], PREFIX + key
    if not needs_merge(skeleton, key, patches):
        if pristine.recipe.subclass is not Encoded or not patches.on(name):
            return pristine
        finish = functools.partial(_apply, patches.on(name), name)
        encoding = replace(pristine.recipe.context, finish=finish)
        return replace(pristine, recipe=replace(pristine.recipe, context=encoding))

    def load() -> Tensor:
        tensor = pristine.load(device)
        return tensor.decode() if isinstance(tensor, Encoded) else tensor

    patcher = comfy.model_patcher.ModelPatcher(skeleton.model, device, device, size=1)
    patcher.hook_mode = comfy.hooks.EnumHookMode.MinVram
    slot.set(slot.adopt(load()))
    try:
        patcher.patches = patches.fixed
        patcher.patch_weight_to_device(name, device_to=device)
        if name in patches.hooked and hasattr(slot.module, f"set_{slot.name}"):
            # Stock's merge for hooks writes in place, which its quantized layers refuse.
            patcher.patches = patches.hooked
            patcher.patch_weight_to_device(name, device_to=device)
        elif name in patches.hooked:
            original = {name: [(load(), None)]}
            patcher.patch_hook_weight_to_device(None, patches.hooked, name, original, None)
        result = Weight.of(slot.get())
    finally:
        slot.clear()
    return result.keeping(pristine.recipe.attributes)


def _apply(patches: list[Any], name: str, weight: Tensor) -> Tensor:
    wide = weight.to(comfy.model_management.lora_compute_dtype(weight.device))
    patched: Tensor = comfy.lora.calculate_weight(patches, wide, name)
    return patched.to(weight.dtype)

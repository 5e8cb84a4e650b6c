"""Merges weight patches such as LoRAs with ComfyUI's own code, one weight at a time.

The file is the backup: every merge starts from its bytes, so nothing drifts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor

from ..monkeypatch.comfyui import merging_with_originals
from ..parallel import collectives
from ..parallel.group import Group
from ..protocol.cancel import Cancelled
from ..protocol.in_step import StoppedInStep
from ..tensors.deferred import plain
from ..tensors.encoded import Encoded
from ..tensors.weights import Weight
from . import dynamic_vram
from .skeleton import Skeleton


@dataclass(frozen=True)
class WeightPatches:
    """ComfyUI's lists of patches, under its own keys."""

    fixed: dict[str, list[Any]] = field(default_factory=dict)
    hooked: dict[str, list[Any]] = field(default_factory=dict)
    """The patches of the hooks that are active now. Stock merges them second, and rounds again."""
    dynamic_dtype: torch.dtype | None = None
    """The compute dtype, where stock would load the model with dynamic VRAM."""

    @property
    def is_empty(self) -> bool:
        return not self.fixed and not self.hooked

    def only(self, names: Sequence[str]) -> WeightPatches:
        return WeightPatches(
            fixed={name: self.fixed[name] for name in names if name in self.fixed},
            hooked={name: self.hooked[name] for name in names if name in self.hooked},
            dynamic_dtype=self.dynamic_dtype,
        )

    def on(self, name: str) -> list[Any]:
        return [*self.fixed.get(name, ()), *self.hooked.get(name, ())]


def stock_merges(skeleton: Skeleton, name: str, dynamic: bool) -> bool:
    """Stock's loader patches only the parameters of modules with none below them. So it passes
    over Wan's `modulation`, for one, though it accepts a patch for it."""
    slot = skeleton.slots.get(name.removeprefix(skeleton.prefix))
    if slot is None or not slot.is_parameter:
        return False
    if dynamic and (slot.module in skeleton.read_directly or not dynamic_vram.casts(slot.module)):
        return False
    return not any(True for child in slot.module.children() for _ in child.parameters())


def needs_merge(skeleton: Skeleton, key: str, patches: WeightPatches) -> bool:
    """An encoded weight takes its patches after each decoding instead: GGUF cannot be encoded
    again, and FP8 that stock has widened would have to be rounded again, or stay wide."""
    if not skeleton.slots[key].is_parameter or not patches.on(skeleton.prefix + key):
        return False
    is_encoded = _pristine(skeleton, key, patches).recipe.subclass is Encoded
    return not is_encoded or _is_resized(skeleton, key, patches)


def merged(skeleton: Skeleton, key: str, patches: WeightPatches, device: torch.device) -> Weight:
    """The weight as stock has it when fully loaded on `device`, whose generator rounds it."""
    pristine = _pristine(skeleton, key, patches)
    slot = skeleton.slots[key]
    name = skeleton.prefix + key
    if not slot.is_parameter or not patches.on(name):
        return pristine
    dtype = None
    if patches.dynamic_dtype and not _is_preloaded(skeleton, key, patches):
        # A layer that the model builds in float32, as Wan does its first, is fed float32.
        is_wider = pristine.recipe.dtype == torch.float32 != skeleton.dtypes.compute
        compute = torch.float32 if is_wider else patches.dynamic_dtype
        dtype = dynamic_vram.merge_dtype(slot.module, compute)
    if not needs_merge(skeleton, key, patches):
        finish = functools.partial(_apply, patches.only([name]), name, dtype)
        encoding = replace(pristine.recipe.context, finish=finish)
        return replace(pristine, recipe=replace(pristine.recipe, context=encoding))
    if dtype:
        tensor = dynamic_vram.merge(
            pristine.load(device), slot.module, name, patches.on(name), dtype
        )
        result = Weight.of(tensor)
    else:
        result = _merge_by_patcher(skeleton, key, pristine, patches, device)
    return result.keeping(pristine.recipe.attributes)


def merged_in_group(
    skeleton: Skeleton,
    unit: str,
    patches: WeightPatches,
    group: Group,
    merging_ranks: Sequence[int],
) -> dict[str, Weight]:
    """A unit's weights. One of `merging_ranks` merges all of each, since its scale and rounding
    depend on all of it. They work at the same time, and then broadcast the results."""
    keys = skeleton.units[unit]
    shared = [key for key in keys if group.size > 1 and needs_merge(skeleton, key, patches)]
    owners = {}
    loads = dict.fromkeys(merging_ranks, 0)
    for key in sorted(shared, key=lambda key: -skeleton.weights[key].nbytes):
        owners[key] = min(loads, key=loads.__getitem__)
        loads[owners[key]] += skeleton.weights[key].nbytes
    own_keys = [key for key in keys if owners.get(key, group.rank) == group.rank]
    weights = {}
    try:
        for key in own_keys:
            weights[key] = merged(skeleton, key, patches, group.device)
    except Exception as error:  # see Note [Errors in step]
        if owners:
            group.any(True)
        raise StoppedInStep(weight=key) from error
    if owners and group.any(False):
        raise Cancelled
    for key, owner in owners.items():
        own = weights.pop(key).view() if owner == group.rank else None
        weights[key] = Weight.of(collectives.broadcast(own, owner, group))
    return {key: weights[key] for key in keys}


def _merge_by_patcher(
    skeleton: Skeleton, key: str, pristine: Weight, patches: WeightPatches, device: torch.device
) -> Weight:
    slot = skeleton.slots[key]
    name = skeleton.prefix + key
    patcher = comfy.model_patcher.ModelPatcher(skeleton.model, device, device, size=1)
    patcher.hook_mode = comfy.hooks.EnumHookMode.MinVram
    slot.set(slot.adopt(plain(pristine.load(device))))
    try:
        patcher.patches = patches.fixed
        patcher.patch_weight_to_device(name, device_to=device)
        if name in patches.hooked and hasattr(slot.module, f"set_{slot.name}"):
            patcher.patches = patches.hooked
            original = {name: [(pristine.load(device).dequantize(), None)]}
            with merging_with_originals(original):
                patcher.patch_weight_to_device(name, device_to=device)
        elif name in patches.hooked:
            original = {name: [(plain(pristine.load(device)), None)]}
            patcher.patch_hook_weight_to_device(None, patches.hooked, name, original, None)
        return Weight.of(slot.get())
    finally:
        slot.clear()


def _apply(
    patches: WeightPatches, name: str, dynamic_dtype: torch.dtype | None, weight: Tensor
) -> Tensor:
    """Patches a freshly decoded weight, in the dtypes in which stock would have merged."""
    own = weight.dtype
    calculate = comfy.lora.calculate_weight
    unpatched = weight.clone() if name in patches.hooked else None
    if name in patches.fixed:
        dtype = dynamic_dtype or comfy.model_management.lora_compute_dtype(weight.device)
        intermediate = dynamic_dtype or torch.float32
        weight = calculate(patches.fixed[name], weight.to(dtype), name, intermediate).to(own)
    if name in patches.hooked:
        original = {name: [(unpatched, None)]}
        weight = calculate(patches.hooked[name], weight.float(), name, torch.float32, original)
        weight = weight.to(own)
    return weight


def _pristine(skeleton: Skeleton, key: str, patches: WeightPatches) -> Weight:
    if patches.dynamic_dtype and key in skeleton.assigned and _is_preloaded(skeleton, key, patches):
        return skeleton.assigned[key]
    return skeleton.weights[key]


def _is_preloaded(skeleton: Skeleton, key: str, patches: WeightPatches) -> bool:
    """Whether dynamic VRAM leaves this weight in the file's dtype, and to the ordinary merge."""
    slot = skeleton.slots[key]
    is_as_in_file = slot.module in skeleton.preloaded or slot.module in skeleton.read_directly
    if is_as_in_file or slot.name not in ("weight", "bias"):
        return True
    siblings = (key.removesuffix(slot.name) + name for name in ("weight", "bias"))
    return any(_is_resized(skeleton, k, patches) for k in siblings if k in skeleton.weights)


def _is_resized(skeleton: Skeleton, key: str, patches: WeightPatches) -> bool:
    """Whether a patch changes the weight's shape, as FLUX's control LoRAs do."""
    shape = skeleton.weights[key].recipe.shape
    like = torch.empty(shape, device="meta")
    return (
        tuple(
            comfy.lora.calculate_shape(
                patches.on(skeleton.prefix + key), like, skeleton.prefix + key
            )
        )
        != shape
    )

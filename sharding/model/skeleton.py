"""Builds ComfyUI's own model from a checkpoint, with every weight still in the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.cli_args
import comfy.memory_management
import comfy.model_management
import comfy.sd
import torch

from ..checkpoint.dtypes import is_narrow, stored_dtype
from ..checkpoint.families import family_of
from ..checkpoint.header import refuse
from ..parallel.deferred import Deferred, DeferredAllocations
from ..parallel.encoded import Encoded, Encoding
from ..parallel.weights import Part, Weight, slots_of, take_apart
from ..plans import Blocks, Plan
from ..protocol import OUTSIDE, ModelFile
from . import dynamic_vram
from .mapped import MappedFile
from .overrides import overridden
from .structure import entry_of, find_blocks, misfit

PREFIX = "diffusion_model."
"""What ComfyUI's patch keys have in front of ours."""

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
"""The loader's `weight_dtype` choices, as options of ComfyUI's loader."""

_FP8_FLAGS = ("fp8_e4m3fn_unet", "fp8_e5m2_unet", "fp8_e8m0fnu_unet")


class Skeleton:
    """`model` is ComfyUI's `BaseModel` with all slots clear. `weights` says what belongs there."""

    def __init__(
        self,
        file: ModelFile,
        plan_for: Callable[[type], Plan | None],
        hosts_dtype: torch.dtype | None = None,
    ) -> None:
        """On a worker, `hosts_dtype` is the model's dtype in ComfyUI's process."""
        self.file = file
        self.mapped = MappedFile(file.path, file.stamp)
        # GGUF is decoded straight to the compute dtype. FP8 would round it again, and save nothing.
        self._is_gguf = self.mapped.container == "gguf"
        self.options = {} if self._is_gguf else dict(WEIGHT_DTYPES[file.weight_dtype])
        self.dynamic_vram = file.dynamic_vram and not self._is_gguf
        self._build()
        if hosts_dtype and is_narrow(hosts_dtype) != is_narrow(self.model.get_dtype()):
            # Stock widens a plain FP8 file or not by its own card's size, and ours may differ.
            wide = self.model.get_dtype_inference()
            self.options["dtype"] = hosts_dtype if is_narrow(hosts_dtype) else wide
            self._build()

        self.network = self.model.diffusion_model
        self.entry = entry_of(self.network)
        plan = plan_for(type(self.network))
        self.misfit = misfit(plan, self.network) if plan else ""
        self.plan = None if self.misfit else plan
        if self.plan:
            self.blocks = self.plan.schedule(self.network)
        else:
            self.blocks = {path: Blocks(path) for path in find_blocks(self.network)}
        self.modules = dict(self.model.named_modules())
        self.units: dict[str, list[str]] = {OUTSIDE: [], **{path: [] for path in self.blocks}}
        """The keys of the weights in each block, and of those outside."""
        for key in self.slots:
            self.units[self.unit_of(key)].append(key)

    def unit_of(self, key: str) -> str:
        """The block that holds a weight, module or attribute, or else `OUTSIDE`."""
        while key and key not in self.blocks:
            key = key.rpartition(".")[0]
        return key

    def unit_bytes(self, unit: str) -> int:
        return sum(self.weights[key].nbytes for key in self.units[unit])

    def _build(self) -> None:
        self.weights: dict[str, Weight] = {}
        self.assigned: dict[str, Weight] = {}
        """Under dynamic VRAM, the weights that stock's loader leaves in another dtype."""
        self.preloaded: set[torch.nn.Module] = set()
        """The layers that are small enough for dynamic VRAM to keep them so."""
        with torch.inference_mode(False), torch.no_grad(), self.mapped.reading():
            self.model = self._load()
            self.slots = slots_of(self.model.diffusion_model)
            if self.dynamic_vram:
                self._follow_dynamic_vram()
            for key, slot in self.slots.items():
                recipe, inner = take_apart(slot.get())
                self.weights[key] = _as_stored(Weight(recipe, tuple(map(_part, inner))))
                slot.clear()

    def _follow_dynamic_vram(self) -> None:
        """It assigns the file's tensors where our load has copied them, and casts at each use."""
        layers = filter(dynamic_vram.casts, self.model.diffusion_model.modules())
        sizes = {layer: comfy.model_management.module_size(layer) for layer in layers}
        for key, slot in self.slots.items():
            tensor = slot.get()
            source = tensor.filled_from() if isinstance(tensor, Deferred) else None
            if source is None or source.dtype == tensor.dtype:
                continue
            if slot.is_parameter and slot.module in sizes:
                recipe = replace(take_apart(tensor)[0], dtype=source.dtype)
                self.assigned[key] = Weight(recipe, (Part(source, source.dtype),))
                sizes[slot.module] += source.nbytes - tensor.nbytes
                if slot.name == "weight":
                    dynamic_vram.multiply_as_assigned(slot.module, source.dtype)
        for layer, size in sizes.items():
            vars(layer)["comfy_cast_weights"] = True
            if size <= dynamic_vram.PRELOADED_BYTES:
                self.preloaded.add(layer)

    def _load(self) -> Any:
        path, tensors = self.file.path, self.mapped.tensors
        state = {key: Deferred.of(tensor) for key, tensor in tensors.items()}
        options = {**self.options, "offload_device": torch.device("cpu")}
        flags = dict.fromkeys(_FP8_FLAGS if self._is_gguf else (), False)
        cause = "is not a diffusion model that ComfyUI knows"
        try:
            with (
                # With it, layers would keep the file's dtype until stock's patcher loads them.
                overridden(comfy.memory_management, aimdo_enabled=False),
                overridden(comfy.cli_args.args, **flags),
                DeferredAllocations(),
            ):
                patcher = comfy.sd.load_diffusion_model_state_dict(
                    state, options, self.mapped.metadata, disable_dynamic=True
                )
            if patcher:
                return patcher.model
        except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
            cause = f"does not fit the model that ComfyUI takes it for ({error!r:.400})"
        if (family := family_of(tensors)) and family.home:
            cause = f"is a {family.name}, not a diffusion model"
            refuse(path, cause, f"It belongs in {family.home}.")
        refuse(path, cause, "Pick another file, or update ComfyUI.")


def _part(tensor: torch.Tensor) -> Part:
    """Where the contents of a tensor that the loader made are to be read from."""
    return Part(tensor.origin() if isinstance(tensor, Deferred) else tensor, tensor.dtype)


def _as_stored(weight: Weight) -> Weight:
    """Where stock would widen a weight for good, ours stays as it is, and is widened for each use.
    The parts of a quantized weight are left to its own format."""
    source, wanted = weight.parts[0].source, weight.parts[0].dtype
    if isinstance(source, Encoded):
        encoded = source.but(dtype=wanted)
    elif weight.recipe.subclass or is_narrow(wanted):
        return weight
    elif stored_dtype(source.dtype, wanted) != wanted:
        encoded = Encoded(source, source.shape, Encoding(wanted))
    else:
        return weight
    return Weight.of(encoded).keeping(weight.recipe.attributes)

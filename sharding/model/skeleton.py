"""Builds ComfyUI's own model from a checkpoint, with every weight still in the file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import comfy.sd
import torch

from ..checkpoint.dtypes import is_narrow, stored_dtype
from ..checkpoint.families import family_of
from ..checkpoint.header import refuse, stamp
from ..parallel.encoded import Encoded, Encoding
from ..parallel.weights import Weight, slots_of, take_apart
from ..plans import Blocks, Plan
from ..protocol import OUTSIDE, ModelFile
from .deferred import DeferredCopies
from .mapped import MappedFile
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


class Skeleton:
    """`model` is ComfyUI's `BaseModel` with all slots clear. `weights` says what belongs there."""

    def __init__(self, file: ModelFile, plan_for: Callable[[type], Plan | None]) -> None:
        if file.stamp and stamp(file.path) != file.stamp:
            refuse(file.path, "changed on disk after it was opened", "Run the workflow again.")
        self.file = file
        self.mapped = MappedFile(file.path)
        self.options = dict(WEIGHT_DTYPES[file.weight_dtype])
        self._build()
        if "dtype" not in self.options and (narrow := self._widened_dtype()):
            # Stock widens a plain FP8 file where memory allows. We never do.
            self.options["dtype"] = narrow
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
        with torch.inference_mode(False), torch.no_grad():
            with DeferredCopies(self.mapped.tensors.values()) as deferred:
                self.model = self._load()
            self.slots = slots_of(self.model.diffusion_model)
            self.weights: dict[str, Weight] = {}
            for key, slot in self.slots.items():
                recipe, inner = take_apart(slot.get())
                self.weights[key] = _as_stored(Weight(recipe, tuple(map(deferred.part, inner))))
                slot.clear()

    def _load(self) -> Any:
        path, tensors = self.file.path, self.mapped.tensors
        options = {**self.options, "offload_device": torch.device("cpu")}
        cause = "is not a diffusion model that ComfyUI knows"
        try:
            if patcher := comfy.sd.load_diffusion_model_state_dict(
                dict(tensors), options, self.mapped.metadata, disable_dynamic=True
            ):
                return patcher.model
        except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
            cause = f"does not fit the model that ComfyUI takes it for ({error!r:.400})"
        if (family := family_of(tensors)) and family.home:
            cause = f"is a {family.name}, not a diffusion model"
            refuse(path, cause, f"It belongs in {family.home}.")
        refuse(path, cause, "Pick another file, or update ComfyUI.")

    def _widened_dtype(self) -> torch.dtype | None:
        """The file's main dtype, if it is narrow and the model would not keep it."""
        if self.model.model_config.quant_config is not None:
            return None
        sizes: Counter[torch.dtype] = Counter()
        for weight in self.weights.values():
            for part in weight.parts:
                sizes[part.source.dtype] += part.source.numel()
        [(dtype, _)] = sizes.most_common(1)
        return dtype if is_narrow(dtype) and not is_narrow(self.model.get_dtype()) else None


def _as_stored(weight: Weight) -> Weight:
    """Where stock would widen a weight for good, ours stays as it is, and is widened for each use.
    The parts of a quantized weight are left to its own format."""
    source, wanted = weight.parts[0].source, weight.parts[0].dtype
    if isinstance(source, Encoded):
        encoded = source.but(dtype=wanted)
    elif weight.recipe.subclass is None and stored_dtype(source.dtype, wanted) != wanted:
        encoded = Encoded(source, source.shape, Encoding(wanted))
    else:
        return weight
    return Weight.of(encoded).keeping(weight.recipe.attributes)

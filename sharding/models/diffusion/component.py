"""How stock's loader builds a diffusion model from a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import comfy.cli_args
import comfy.sd
import comfy.utils
import torch

from ...checkpoint.dtypes import is_narrow
from ...checkpoint.families import family_of
from ...checkpoint.header import refuse
from ...monkeypatch import overridden
from ...plans import Plan, plan_for
from ...protocol.messages import Dtypes
from ...weights.mapped import MappedFile
from ...weights.skeleton import LOADER_ERRORS, Skeleton, loading_without_weights
from ...weights.structure import plan_mismatch
from ...worker.component import Component
from ...worker.sharded import ShardedModel
from .messages import NETWORK, ForwardInputs, ForwardOutputs
from .runner import DiffusionRunner

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
"""The loader's `weight_dtype` choices, as options of ComfyUI's loader."""

_FP8_FLAGS = ("fp8_e4m3fn_unet", "fp8_e5m2_unet", "fp8_e8m0fnu_unet")


@dataclass(frozen=True)
class DiffusionModel(Component[ForwardInputs, ForwardOutputs]):
    kind = "diffusion"

    weight_dtype: str = "default"
    """The stock loader's input of that name."""
    dynamic_vram: bool = False
    """Whether the stock loader would use it."""
    find_plan: Callable[[type], Plan | None] = plan_for
    hosts_dtype: torch.dtype | None = None
    """On a worker, the weights' dtype in ComfyUI's process."""
    is_in_checkpoint: bool = False

    def build(self) -> Skeleton:
        mapped = MappedFile(self.file)
        # GGUF is decoded straight to the compute dtype. FP8 would round it again, and save nothing.
        is_gguf = mapped.container == "gguf"
        options = {} if is_gguf else WEIGHT_DTYPES[self.weight_dtype]
        model = self._load(mapped, options)
        if self.hosts_dtype and is_narrow(self.hosts_dtype) != is_narrow(model.get_dtype()):
            # Stock widens a plain FP8 file or not by its own card's size, and ours may differ.
            dtype = self.hosts_dtype if is_narrow(self.hosts_dtype) else model.get_dtype_inference()
            model = self._load(mapped, {**options, "dtype": dtype})

        plan = self.find_plan(type(model.diffusion_model))
        if plan and plan_mismatch(plan, model.diffusion_model):
            plan = None
        return Skeleton(
            mapped,
            model,
            dtypes=Dtypes(weights=model.get_dtype(), compute=model.get_dtype_inference()),
            network_path=NETWORK,
            plan=plan,
            follows_dynamic_vram=self.dynamic_vram and not is_gguf,
        )

    def runner(self, model: ShardedModel) -> DiffusionRunner:
        return DiffusionRunner(model)

    def for_workers(self, skeleton: Skeleton) -> DiffusionModel:
        plan = skeleton.plan  # it may be another pack's, which the workers have not loaded
        return replace(self, find_plan=lambda _: plan, hosts_dtype=skeleton.dtypes.weights)

    def load_stock(self, options: dict[str, Any]) -> Any:
        """Has ComfyUI load the `MODEL`. Gives None for a file that it does not know."""
        state, metadata = comfy.utils.load_torch_file(self.file.path, return_metadata=True)
        if not self.is_in_checkpoint:
            return comfy.sd.load_diffusion_model_state_dict(state, options, metadata)
        loaded = comfy.sd.load_state_dict_guess_config(
            state, output_vae=False, output_clip=False, model_options=options, metadata=metadata
        )
        return loaded and loaded[0]

    def _load(self, mapped: MappedFile, options: dict[str, Any]) -> Any:
        """Returns ComfyUI's `BaseModel`."""
        flags = dict.fromkeys(_FP8_FLAGS, False) if mapped.container == "gguf" else {}
        cause = "is not a diffusion model that ComfyUI knows"
        with loading_without_weights(mapped), overridden(comfy.cli_args.args, **flags):
            try:
                if patcher := self.load_stock({**options, "offload_device": torch.device("cpu")}):
                    return patcher.model
            except LOADER_ERRORS as error:
                mapped.explain_failure(error)
                cause = f"does not fit the model that ComfyUI takes it for ({error!r:.400})"
        family = family_of(mapped.tensors)
        if family and family.folder:
            cause = f"is {family.described}, not a diffusion model"
            refuse(mapped.path, cause, family.where_it_belongs)
        refuse(mapped.path, cause, "Pick another file, or update ComfyUI.")

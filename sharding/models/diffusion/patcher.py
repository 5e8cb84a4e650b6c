"""The `MODEL` that our loader gives: a `ModelPatcher` whose weights are on the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.sampler_helpers
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP

from ...host.patcher import WorkerPatcher
from ...host.remote import our_loaded_models
from ...host.runtime import Runtime
from ...layout import Layout
from ...monkeypatch import overridden
from ...weights import dynamic_vram
from ...weights.mapped import ModelFile
from .authors import running_node
from .component import DiffusionModel
from .forward import RemoteModel
from .messages import PREFIX
from .prompts import side_by_side
from .workload import batch_of_two

_BATCH_MARGIN = 1.5
"""The margin that stock's `calc_cond_batch` applies."""


def load_model(
    runtime: Runtime, path: str, weight_dtype: str, layout: Layout, is_in_checkpoint: bool = False
) -> ShardedPatcher:
    """Reads the file's header and no more. Workers start when ComfyUI first loads the model."""
    device = comfy.model_management.get_torch_device()
    component = DiffusionModel(
        file=ModelFile.as_it_is_now(path),
        weight_dtype=weight_dtype,
        dynamic_vram=dynamic_vram.is_on(device),
        is_in_checkpoint=is_in_checkpoint,
    )
    remote = RemoteModel(runtime, component, layout, device)
    patcher = ShardedPatcher(remote.skeleton.model, device, torch.device("cpu"))
    patcher.remote = remote
    for kind, wrapper in OUR_WRAPPERS.items():
        patcher.add_wrapper_with_key(kind, "shardweave", wrapper)
    if remote.skeleton.mapped.container == "gguf" and weight_dtype != "default":
        remote.say_once(f"weight_dtype={weight_dtype} has no effect on a GGUF file.")
    return patcher


def _sparing_our_models(
    prepare: Callable[..., Any], model: Any, shape: Any, conds: Any, *args: Any, **kwargs: Any
) -> Any:
    """ComfyUI makes room by its estimate for one card. Our other models give way to the planner
    instead, unless ComfyUI has one of its own to load, such as a ControlNet."""
    others, _ = comfy.sampler_helpers.get_additional_models(conds, model.model_dtype())
    if others or model.get_nested_additional_models():
        return prepare(model, shape, conds, *args, **kwargs)
    memory = comfy.model_management
    sparing = functools.partial(memory.free_memory, keep_loaded=our_loaded_models())
    with overridden(memory, free_memory=sparing):
        return prepare(model, shape, conds, *args, **kwargs)


OUR_WRAPPERS = {
    WrappersMP.CALC_COND_BATCH: side_by_side,
    WrappersMP.PREPARE_SAMPLING: _sparing_our_models,
}
"""Every sharded model has them. They keep no state."""


class ShardedPatcher(WorkerPatcher):
    remote: RemoteModel
    node = ""
    """The node that has made this clone."""

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        clone = super().clone(*args, **kwargs)
        clone.node = running_node()
        return clone

    def model_size(self) -> int:
        """The least that it needs there. Whole blocks take only room that is left over."""
        if self._worker is None:
            return 0
        return max(self.remote.weights.smallest.sampling_bytes(), self.loaded_size())

    def get_free_memory(self, device: torch.device) -> float:
        """Stock batches prompts if this exceeds its estimate for them, with a margin. So it is
        as much as has that happen wherever the planner has room for the batch."""
        self.remote.open()
        options = self.model_options["transformer_options"]
        is_patched = options.get("patches") or any(
            path.startswith(PREFIX) for path in self.object_patches
        )
        work = batch_of_two(
            self.remote.skeleton,
            stays_together=bool(is_patched) and "torch_compile_kwargs" in self.model_options,
            may_gather=bool(is_patched),
        )
        return _BATCH_MARGIN * self.remote.batch_bytes(work)

    def before_first_call(self) -> None:
        self.sync_weights(show_progress=True)

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        self.unpatch_model(unpatch_weights=False)
        self.remote.open()  # in between, since it sets a dtype that an object patch may replace
        return super().partially_load(device_to, *args, **kwargs)

"""Stands for a model's weights on the workers, among the models that ComfyUI's memory manager
knows, so that it can make room."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ..worker.component import Precedence
from .weight_manager import WeightManager


class OnTheWorkers(torch.nn.Module):
    """ComfyUI's log has this name."""


class Resident(comfy.model_patcher.ModelPatcher):  # type: ignore[misc]
    """Its sizes are those of the worker on ComfyUI's own device. Methods take unknown arguments,
    since ComfyUI adds some with most releases."""

    def __init__(self, weights: WeightManager[Any, Any], device: torch.device) -> None:
        super().__init__(OnTheWorkers(), device, torch.device("cpu"))
        self.weights = weights

    @property
    def _worker(self) -> int | None:
        devices = self.weights.layout.devices
        return devices.index(str(self.load_device)) if str(self.load_device) in devices else None

    def model_size(self) -> int:
        """A diffusion model asks for the least that it needs. The others ask for no more than they
        have, or ComfyUI would evict the diffusion model for a new prompt."""
        if self._worker is None or self.weights.component.precedence < Precedence.DIFFUSION:
            return self.loaded_size()
        return max(self.weights.smallest.sampling_bytes(), self.loaded_size())

    def loaded_size(self) -> int:
        if self._worker is None or not self.weights.is_loaded:
            return 0
        return self.weights.placement.resting_bytes(self._worker)

    def partially_unload(self, _: Any, memory_to_free: float = 0, *__: Any, **___: Any) -> int:
        """Where this frees too little, ComfyUI evicts the whole model."""
        before = self.loaded_size()
        workers = range(self.weights.layout.workers)
        self.weights.give_up([memory_to_free if w == self._worker else 0 for w in workers])
        return before - self.loaded_size()

    def partially_load(self, device_to: torch.device, *_: Any, **__: Any) -> int:
        """A run loads the weights, since it knows their patches."""
        self.model.device = device_to
        return 0

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            if self._worker is not None:  # weights on other cards would leave in vain
                self.weights.rest()
            self.model.device = self.offload_device


def resident_entries() -> list[Any]:
    """Gives the entries that ComfyUI's memory manager has for models on the workers."""
    loaded = comfy.model_management.current_loaded_models
    return [each for each in loaded if isinstance(each.model, Resident)]

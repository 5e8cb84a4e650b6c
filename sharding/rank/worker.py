"""One worker: the models that it holds, and the requests that it answers."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch

from ..model import wire
from ..model.torch_state import apply_flags
from ..parallel.mesh import Mesh
from ..protocol import Forward, ModelFile, Outcome, Stored
from . import heap
from .attention import try_kernels
from .model import ShardedModel


class Worker:
    """All workers get the same requests in the same order."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.device = mesh, mesh.device
        self.models: dict[int, ShardedModel] = {}
        self.foreign_rows = 0.0
        """What fills the other workers' rows between blocks. Tests make it NaN."""
        try_kernels(self.device)
        gc.freeze()  # or each unloading would walk all that torch and ComfyUI have imported
        gc.enable()

    def handle(self, method: str, arguments: Sequence[Any]) -> Any:
        if self.device.type != "cpu":  # both this and inference mode belong to the thread
            torch.get_device_module(self.device).set_device(self.device)
        with torch.inference_mode():
            return getattr(self, method)(*arguments)

    def open(self, model: int, file: ModelFile, shard: int) -> tuple[Any, Any]:
        """Builds a model without weights. Returns the dtypes that stock picks for this device."""
        self.models[model] = ShardedModel(file, self.mesh, shard)
        base = self.models[model].skeleton.model
        return base.get_dtype(), base.manual_cast_dtype

    def store(self, model: int, unit: str, patches: bytes, offloaded: bool, last: bool) -> Stored:
        """Reads one block's range from the file, merging patches if there are any."""
        shapes = self.models[model].store(unit, wire.loads(patches, self.device), offloaded)
        return self._stored(shapes, tidy=last)

    def place(self, model: int, offloaded: set[str]) -> Stored:
        """Moves blocks between the device and RAM, so that these are the ones in RAM."""
        self.models[model].place(offloaded)
        return self._stored({}, tidy=True)

    def room(self, model: int) -> int:
        """What a model could have on this device, counting what it has."""
        return self.free_bytes() + self.models[model].device_bytes

    def free_bytes(self) -> int:
        sharing = self.mesh.workers if self.device.type == "cpu" else 1
        return int(comfy.model_management.get_free_memory(self.device)) // sharing

    def forward(self, request: Forward) -> Outcome:
        apply_flags(request.torch_flags)
        groups = self.mesh.token_groups(request.degrees)
        replica = self.mesh.rank // request.degrees.tokens
        return self.models[request.model].forward(request, replica, groups, self.foreign_rows)

    def rest(self, model: int) -> Stored:
        """Ends a sampling run: only the weights stay, and the VAE gets the room."""
        self.models[model].rest()
        return self._stored({}, tidy=True)

    def unload(self, models: list[int]) -> Stored:
        for model in models:
            self.models.pop(model, None)
        gc.collect()  # a model and its hooks refer to each other
        return self._stored({}, tidy=True)

    def inspect(self, function: bytes) -> Any:
        """Runs a pickled function on this worker, for diagnosis and tests."""
        return pickle.loads(function)(self)

    def _stored(self, shapes: dict[str, tuple[int, ...]], tidy: bool) -> Stored:
        if tidy:
            comfy.model_management.soft_empty_cache()
            heap.trim()
        models = self.models.values()
        kept, offloaded = (sum(m.held_bytes(where) for m in models) for where in (False, True))
        return Stored(kept + offloaded, offloaded, self.free_bytes(), shapes)

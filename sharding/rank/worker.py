"""One worker: the models that it holds, and the requests that it answers."""

from __future__ import annotations

import contextlib
import gc
import pickle
from collections.abc import Sequence
from typing import Any
from unittest import mock

import comfy.model_management
import torch

from ..brake import Brake
from ..checkpoint.header import digest
from ..model import wire
from ..model.torch_state import apply_flags
from ..parallel.mesh import Mesh
from ..protocol import Forward, ModelFile, Outcome, Stored
from . import heap
from .attention import try_kernels
from .model import ShardedModel

_FAST_FORMATS = ("fp8", "nvfp4", "mxfp8")


class Worker:
    """All workers get the same requests in the same order."""

    def __init__(self, mesh: Mesh, brake: Brake) -> None:
        self.mesh, self.device, self._brake = mesh, mesh.device, brake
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

    def shake(self) -> int:
        """Connects to all other workers, and sends them something. Returns the free memory."""
        self.mesh.shard_group(self.mesh.workers)
        return self.free_bytes()

    def abilities(self) -> list[str]:
        """The narrow formats in which ComfyUI would multiply on this device."""
        tests = {n: getattr(comfy.model_management, f"supports_{n}_compute") for n in _FAST_FORMATS}
        return [name for name, supports in tests.items() if supports(self.device)]

    def digest(self, path: str) -> str:
        return digest(path)

    def open(self, model: int, file: ModelFile, shard: int, able: list[str]) -> tuple[Any, Any]:
        """Builds a model without weights, which uses only the `able` abilities. Returns the dtypes
        that stock picks for this device."""
        with contextlib.ExitStack() as stack:
            for name in set(self.abilities()) - set(able):
                target = f"supports_{name}_compute"
                stack.enter_context(
                    mock.patch.object(comfy.model_management, target, lambda *_: False)
                )
            self.models[model] = ShardedModel(file, self.mesh, shard, self._brake)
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

"""One worker: the models that it holds, and the requests that it answers."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch

from ..brake import Brake
from ..checkpoint.header import digest
from ..model import vae, wire
from ..model.overrides import overridden
from ..model.skeleton import Skeleton
from ..model.torch_state import apply_flags
from ..parallel.mesh import Mesh
from ..parallel.pinned import PinnedRam
from ..parallel.stopwatch import Stopwatch
from ..placement import Home
from ..protocol import Forward, Mergers, ModelFile, Outcome, Spent, Stored, Survey
from . import heap, survey, xfuser
from .attention import try_kernels
from .model import ShardedModel
from .tiles import TileDecoder

_FAST_FORMATS = ("fp8", "nvfp4", "mxfp8")


class Worker:
    """All workers get the same requests in the same order."""

    def __init__(self, mesh: Mesh, brake: Brake) -> None:
        self.mesh, self.device, self._brake = mesh, mesh.device, brake
        self.models: dict[int, ShardedModel] = {}
        self.foreign_rows: float | None = None
        """What fills the other workers' rows between blocks. Tests make it NaN in every call."""
        self._ram = PinnedRam(self.device)
        self._decoder: TileDecoder | None = None
        try_kernels(self.device)
        gc.freeze()  # or each unloading would walk all that torch and ComfyUI have imported
        gc.enable()

    def handle(self, method: str, arguments: Sequence[Any]) -> Any:
        if self.device.type != "cpu":  # both this and inference mode belong to the thread
            torch.get_device_module(self.device).set_device(self.device)
        with torch.inference_mode():
            return getattr(self, method)(*arguments)

    def survey(self) -> Survey:
        """Connects to all other workers, and measures the links and the device."""
        speed = survey.speed(self.device)  # first, since an idle card slows its PCIe link too
        ram_speed = survey.ram_speed(self.device, comfy.model_management.MAX_PINNED_MEMORY)
        links = survey.links(self.mesh)
        name = "CPU"
        if self.device.type != "cpu":
            name = torch.get_device_module(self.device).get_device_name(self.device)
        total = int(comfy.model_management.get_total_memory(self.device)) // self._sharing
        return Survey(name, total, self._stored({}, tidy=True).free_bytes, speed, links, ram_speed)

    def abilities(self) -> list[str]:
        """The narrow formats in which ComfyUI would multiply on this device."""
        tests = {n: getattr(comfy.model_management, f"supports_{n}_compute") for n in _FAST_FORMATS}
        return [name for name, supports in tests.items() if supports(self.device)]

    def digest(self, path: str) -> str:
        return digest(path)

    def why_no_kernel(self, name: str, dtype: torch.dtype) -> str:
        return xfuser.why_not(name, self.device, dtype)

    def open(
        self, model: int, file: ModelFile, plan: bytes, able: list[str], hosts_dtype: torch.dtype
    ) -> tuple[Any, Any]:
        """Builds a model without weights, which uses only the `able` abilities. Returns the dtypes
        that stock picks for this device."""
        unused = {f"supports_{name}_compute": _never for name in _FAST_FORMATS if name not in able}
        with overridden(comfy.model_management, **unused):
            skeleton = Skeleton(file, lambda _: pickle.loads(plan), hosts_dtype)
        self.models[model] = ShardedModel(skeleton, self.mesh, self._brake, self._ram)
        return skeleton.model.get_dtype(), skeleton.model.manual_cast_dtype

    def store(
        self, model: int, unit: str, patches: bytes, home: Home, mergers: Mergers, last: bool
    ) -> Stored:
        """Reads one block's range from the file, merging patches if there are any."""
        shapes = self.models[model].store(unit, wire.loads(patches, self.device), home, mergers)
        return self._stored(shapes, tidy=last)

    def limit_pinning(self, limits: Sequence[float]) -> None:
        """To that many bytes in all, for each worker."""
        self._ram.limit = limits[self.mesh.rank]

    def place(self, model: int, homes: dict[str, Home]) -> Stored:
        self.models[model].place(homes)
        return self._stored({}, tidy=True)

    def room(self, model: int) -> int:
        """What a model could have on this device, counting what it has."""
        return self.free_bytes() + self.models[model].device_bytes

    def free_bytes(self) -> int:
        return int(comfy.model_management.get_free_memory(self.device)) // self._sharing

    def forward(self, request: Forward) -> Outcome:
        apply_flags(request.torch_flags)
        mesh, whole = self.mesh, Stopwatch(self.device)
        groups = mesh.token_groups(request.degrees, request.shares, request.wire == "fp8")
        mesh.exchanging.take(), mesh.gathering.take()
        before = self._sent()
        with whole:
            computed = self.models[request.model].forward(request, groups, self.foreign_rows)
        exchange, weights = mesh.exchanging.take(), mesh.gathering.take()
        sent = (now - then for now, then in zip(self._sent(), before, strict=True))
        return Outcome(
            *computed, Spent(whole.take() - exchange - weights, exchange, weights, *sent)
        )

    def open_vae(self, recipe: bytes, dtype: torch.dtype) -> str:
        """Returns its digest."""
        model = vae.build(pickle.loads(recipe), dtype)
        digest = vae.digest(model, dtype)
        self._decoder = TileDecoder(model, self.device, self._brake, self.mesh.rank)
        return digest

    def decode(self, tiles: list[bytes], torch_flags: dict[str, Any]) -> bytes:
        """`tiles` has each worker's list of them."""
        assert self._decoder
        apply_flags(torch_flags)
        decoded = self._decoder.decode(wire.loads(tiles[self.mesh.rank], self.device))
        return wire.dumps(decoded, torch.device("meta"))

    def close_vae(self) -> None:
        self._decoder = None
        self._stored({}, tidy=True)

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

    @property
    def _sharing(self) -> int:
        """How many workers share this one's memory."""
        return self.mesh.workers if self.device.type == "cpu" else 1

    def _sent(self) -> tuple[int, int, int]:
        return self.mesh.sent("ulysses", "ring"), self.mesh.sent("tokens"), self.mesh.sent("shard")

    def _stored(self, shapes: dict[str, tuple[int, ...]], tidy: bool) -> Stored:
        if tidy:
            comfy.model_management.soft_empty_cache()
            heap.trim()
        models = self.models.values()
        kept, offloaded = (sum(m.held_bytes(where) for m in models) for where in (False, True))
        return Stored(
            weight_bytes=kept + offloaded,
            offloaded_bytes=offloaded,
            pinned_bytes=self._ram.pinned,
            free_bytes=self.free_bytes(),
            shapes=shapes,
        )


def _never(*_: object) -> bool:
    return False

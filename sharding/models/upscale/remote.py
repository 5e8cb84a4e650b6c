"""What is kept of an upscale model from job to job, and how its tiles reach the workers."""

from __future__ import annotations

import contextvars
import math
import time
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...cluster.view import PoolView
from ...host.job import Notice
from ...host.resident import Resident
from ...host.run import Run
from ...host.runtime import Runtime
from ...host.weight_manager import WeightManager
from ...layout import Layout
from ...monkeypatch.comfyui import never_evicting
from ...weights.merge import WeightPatches
from .. import dealing
from ..vae.messages import Way
from ..vae.schedule import VAEWorkload
from .component import Upscale, Upscaled, UpscaleModel, pack_tiles

_CROSSING_SPEED = 4e8
"""The bytes a second at which upscaled tiles, or a model, pass from one process to another."""
_RUN_SECONDS = 0.1
_START_SECONDS = 30
_ACTIVATIONS = 384
"""Stock's node makes room for this many times a tile's bytes, times the model's scale."""


class RemoteUpscaler:
    """It must not hold stock's model, whose end is its own."""

    def __init__(self, runtime: Runtime, scale: float, model_bytes: int) -> None:
        self.refusal: tuple[Hashable, Notice] | None = None
        """The replaced code under which the workers have rejected their result, and the notice."""
        self._runtime = runtime
        self._scale = scale
        self._model_bytes = model_bytes
        self._resident: Resident | None = None
        self._warm_shapes: set[torch.Size] = set()
        self._seconds_per_byte = math.inf

    def time_on_stock(self, upscale: Upscale, tile: Tensor) -> Tensor:
        """Models of one size differ tenfold in speed, so only a clock tells what a tile costs.
        The first tile of each shape does not count, since torch chooses its kernels then."""
        began = time.perf_counter()
        output = upscale(tile)
        torch.get_device_module(output.device).synchronize(output.device)
        if tile.shape in self._warm_shapes:
            pace = (time.perf_counter() - began) / tile.nbytes
            self._seconds_per_byte = min(self._seconds_per_byte, pace)
        self._warm_shapes.add(tile.shape)
        return output

    def gains(self, devices: tuple[str, ...], tile_bytes: int, all_bytes: int) -> bool:
        """Whether the workers would end sooner than stock, with their start if they need one."""
        pool = PoolView(self._runtime.pool, devices)
        is_ready = bool(pool.ranks)
        speeds = pool.machine.speeds if is_ready else [1.0] * len(devices)
        spared = all_bytes - max(tile_bytes, all_bytes * max(speeds) / sum(speeds))
        crossing = all_bytes * (1 + self._scale**2) + self._model_bytes
        cost = crossing / _CROSSING_SPEED + _RUN_SECONDS + (0 if is_ready else _START_SECONDS)
        return spared > 0 and cost < spared * self._seconds_per_byte < math.inf

    def compute(
        self, component: UpscaleModel, devices: tuple[str, ...], tiles: Sequence[Tensor]
    ) -> Generator[Tensor, None, None]:
        """Yields the upscaled tiles in order. The workers compute one call while stock blends the
        call before, so only those two are in RAM."""
        weights = self._weights_for(component, Layout(devices, shard=1, offload="off"))
        activations = _ACTIVATIONS * max(self._scale, 1) * max(tile.nbytes for tile in tiles)
        work = VAEWorkload(way=Way.APART, piece_bytes=activations)
        run = Run(weights)

        def call(by_worker: list[list[int]]) -> list[Upscaled]:
            inputs = [pack_tiles([tiles[index] for index in own]) for own in by_worker]
            results = run.call(schedule, inputs, stage="upscaling")
            upscaled: dict[int, Upscaled] = {}
            for own, result in zip(by_worker, results, strict=True):
                upscaled.update(zip(own, result.outputs, strict=True))
            return [upscaled[index] for index in sorted(upscaled, reverse=True)]

        def begin_next() -> Future[list[Upscaled]] | None:
            by_worker = next(calls, None)
            context = contextvars.copy_context()
            return thread.submit(context.run, call, by_worker) if by_worker else None

        thread = ThreadPoolExecutor(1)
        ahead = None
        try:
            weights.open()
            weights.latest_work = work
            weights.store(WeightPatches())
            schedule = run.reserve(work).schedule
            sizes = [tile.nbytes * self._scale**2 for tile in tiles]
            calls = dealing.assign(sizes, weights.pool.machine.speeds, range(len(tiles)))
            ahead = begin_next()
            while ahead:
                upscaled = ahead.result()
                ahead = begin_next()
                while upscaled:
                    yield upscaled.pop().view()
        finally:
            if ahead:
                _cancel(ahead)
            thread.shutdown()
            run.end()

    def _weights_for(self, component: UpscaleModel, layout: Layout) -> WeightManager[Any, Any]:
        """The workers keep the model until a node changes any byte of it."""
        resident = self._resident
        if not resident or resident.weights.component != component:
            if resident:
                resident.weights.unload()
            device = comfy.model_management.get_torch_device()
            weights = WeightManager(self._runtime, component, component.build(), layout, device)
            resident = self._resident = Resident(weights, device)
        resident.weights.move_to(layout)
        with never_evicting(comfy.model_management.current_loaded_models[:]):
            comfy.model_management.load_models_gpu([resident])  # so that Unload Models reaches it
        return resident.weights


def _cancel(call: Future[list[Upscaled]]) -> None:
    """Stock's progress bar has taken the cancel, and the workers have yet to hear of it."""
    if not call.done():
        comfy.model_management.interrupt_current_processing(True)
        wait([call])
        comfy.model_management.interrupt_current_processing(False)

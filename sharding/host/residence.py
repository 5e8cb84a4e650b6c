"""Keeps the workers' copy of one model loaded, in the room that there is, and in step with its
patches."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

from ..cluster.pool import POOL
from ..cluster.sites import cluster_address
from ..errors import WorkerError, WorkerMemoryError
from ..layout import Layout
from ..model import wire
from ..model.merge import WeightPatches
from ..model.skeleton import Skeleton
from ..placement import Placement
from ..protocol import OUTSIDE, Stored
from . import agreement, machine
from .layers import HostLayers
from .objects import node_code_by_value

log = logging.getLogger("shardweave")

_MERGE_BYTES = 12
"""For each element of the layer being merged: about three copies in fp32."""

_end_if_cancelled = comfy.model_management.throw_exception_if_processing_interrupted
_numbers = itertools.count()
_abandoned: list[int] = []
_residences: weakref.WeakSet[Residence] = weakref.WeakSet()


class OutOfMemory(WorkerMemoryError, torch.OutOfMemoryError):
    """ComfyUI knows this error by torch's class, and then unloads its models."""


class Residence:
    def __init__(self, skeleton: Skeleton, layout: Layout, device: torch.device) -> None:
        self.number = next(_numbers)
        self._skeleton, self._layout, self._device = skeleton, layout, device
        self._layers = HostLayers(skeleton, device)
        self._generation: int | None = None
        self._stored: dict[str, WeightPatches] = {}
        self.state: object = None
        """The caller's token for the patches that were stored last, in full."""
        blocks = tuple(skeleton.unit_bytes(path) for path in skeleton.blocks)
        everything = Placement(blocks, skeleton.unit_bytes(OUTSIDE), layout.shard_size)
        self.placement = self.preferred = next(everything.ladder(layout.offload))
        self._reserved: float | None = None
        """During a sampling run, the room that has been made for activations."""
        self._last_use = 0.0
        _residences.add(self)
        weakref.finalize(self, _abandon, self.number).atexit = False

    @property
    def loaded(self) -> bool:
        return self._generation == POOL.generation

    def call(
        self, method: str, *arguments: object, cancelled: Callable[[], bool] = bool
    ) -> list[Any]:
        try:
            return POOL.call(method, *arguments, cancelled=cancelled)
        except WorkerMemoryError as error:
            raise OutOfMemory(f"A worker ran out of memory. {self._advice()}\n\n{error}") from None

    def open(self) -> bool:
        """Starts the workers and has them build the model, if need be. Returns whether so."""
        POOL.ensure(self._layout.devices, machine.launch(), _end_if_cancelled)
        if self.loaded:
            return False
        _unload_abandoned()
        file = self._skeleton.file
        if cluster_address():
            agreement.check_copies(file.path)
            file = replace(file, stamp=None)
            self._keep_shards_on_one_machine()
        dtypes = self.call(
            "open", self.number, file, self.preferred.shard, agreement.common_abilities()
        )
        self._generation, self._stored, self.state = POOL.generation, {}, None
        self.placement, self._reserved = self.preferred, None
        if len(set(dtypes)) > 1:
            self.unload()
            agreement.refuse_dtypes(dtypes)
        # Inputs are cast here, and this process's device need not be among the workers'.
        dtype, cast = dtypes[0]
        if (cast or dtype) != self._skeleton.model.get_dtype_inference():
            self._skeleton.model.manual_cast_dtype = cast or dtype
        return True

    def store(
        self, patches: WeightPatches, state: object, progress: Callable[[int, int], None]
    ) -> None:
        """Loads, or merges again, each block whose patches are not the ones that it holds."""
        wanted = {unit: patches.only(keys) for unit, keys in self._skeleton.units.items()}
        todo = [u for u in wanted if u not in self._stored or not wanted[u].same(self._stored[u])]
        self.state = None
        if todo and self._reserved is None:
            largest = max(
                torch.Size(w.recipe.shape).numel() for w in self._skeleton.weights.values()
            )
            self._fit(_MERGE_BYTES * largest if patches.fixed or patches.hooked else 0)
        offloaded = self._offloaded_paths()
        with node_code_by_value():
            for done, unit in enumerate(todo, 1):
                _end_if_cancelled()
                data = wire.dumps(wanted[unit], self._device)
                arguments = (self.number, unit, data, unit in offloaded, done == len(todo))
                stored = _record(self.call("store", *arguments))
                self._stored[unit] = wanted[unit]
                if unit == OUTSIDE:
                    self._layers.reset(wanted[unit], stored.shapes)
                progress(done, len(todo))
        self.state = state

    def reserve(self, activations: float) -> None:
        """Makes room for a call. Until `rest`, no other model evicts this one."""
        if self._reserved is None or activations > self._reserved:
            self._fit(activations)
            self._reserved = activations

    def rest(self) -> None:
        running, self._reserved = self._reserved is not None, None
        if running:
            self._tidy("rest", self.number)

    def give_up(self, size: float) -> int:
        """Frees at least `size` on each device by offloading. Returns 0 if it cannot."""
        before = self.placement.resting_bytes
        for rung in self.placement.ladder(self._layout.offload) if self.loaded else ():
            if before - rung.resting_bytes >= size:
                with contextlib.suppress(WorkerError):  # see _tidy
                    self._place(rung)
                    return before - rung.resting_bytes
                break
        return 0

    def unload(self) -> None:
        self._tidy("unload", [self.number])
        self._generation = None
        self._stored = {}
        self._layers.reset(WeightPatches(), {})

    def _tidy(self, method: str, argument: object) -> None:
        """ComfyUI asks for this outside of jobs too, where an error would end its worker thread.
        Workers that fail here have let go of everything anyway."""
        if self.loaded:  # without the lock first, which a pool that is starting holds
            with POOL.lock, contextlib.suppress(WorkerError):
                if self.loaded:
                    _record(self.call(method, argument))

    def _keep_shards_on_one_machine(self) -> None:
        """If `shard` is left to us and the model then still fits."""
        inside = replace(self.preferred, shard=POOL.together)
        room = min(w.free_bytes + w.weight_bytes - w.offloaded_bytes for w in POOL.workers)
        fits = inside.sampling_bytes <= room - comfy.model_management.minimum_inference_memory()
        shard = self._layout.shard or (POOL.together if fits else self._layout.workers)
        self.preferred = replace(self.preferred, shard=shard)

    def _fit(self, working: float) -> None:
        """ComfyUI makes room on its own device only. On all, idle models go first, the one unused
        for longest leading. Only then are blocks offloaded."""
        memory = comfy.model_management
        memory.soft_empty_cache()  # what this process has cached is not free for a worker
        working = max(working + memory.extra_reserved_memory(), memory.minimum_inference_memory())
        self._last_use = time.monotonic()
        idle = [r for r in _residences if r is not self and r.loaded and r._reserved is None]
        idle.sort(key=lambda other: -other._last_use)
        while True:
            room = min(self.call("room", self.number)) - working
            if room >= self.preferred.sampling_bytes or not idle:
                break
            idle.pop().unload()
        self._place(self.preferred.within(room, self._layout.offload))

    def _place(self, placement: Placement) -> None:
        if placement != self.placement:
            self.placement = placement
            _record(self.call("place", self.number, self._offloaded_paths()))
            counts = (len(placement.offloaded), len(placement.blocks))
            log.info("Shardweave: %d of %d blocks do not fit, and rest in RAM.", *counts)

    def _offloaded_paths(self) -> set[str]:
        return {p for i, p in enumerate(self._skeleton.blocks) if i in self.placement.offloaded}

    def _advice(self) -> str:
        layout = self._layout
        changes = ["offload=cpu"] * (layout.offload != "cpu")
        changes += [f"shard={layout.workers}"] * (self.preferred.shard < layout.workers)
        changes += ["replicas=1"] * (layout.workers > 1 and layout.replicas != 1)
        on_layout = f"Set {' or '.join(changes)} on a Shardweave Layout node. " * bool(changes)
        return f"{on_layout}Fewer pixels, frames or images at once need less, too."


def _record(replies: list[Stored]) -> Stored:
    for worker, stored in zip(POOL.workers, replies, strict=True):
        worker.weight_bytes, worker.offloaded_bytes = stored.weight_bytes, stored.offloaded_bytes
        worker.free_bytes = stored.free_bytes
    return replies[0]


def _abandon(number: int) -> None:
    # The garbage collector may call this in the middle of another request to the pool.
    _abandoned.append(number)
    threading.Thread(target=_unload_abandoned, daemon=True).start()


def _unload_abandoned() -> None:
    with POOL.lock, contextlib.suppress(WorkerError):
        numbers = [_abandoned.pop() for _ in range(len(_abandoned))]
        if numbers and POOL.workers:
            _record(POOL.call("unload", numbers))

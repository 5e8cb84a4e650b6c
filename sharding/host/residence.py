"""Keeps the workers' copy of one model loaded, and its weights in step with its patches."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint.dtypes import dtype_name
from ..cluster.pool import POOL
from ..errors import LayoutError
from ..layout import Layout
from ..model import wire
from ..model.merge import WeightPatches
from ..model.skeleton import Skeleton
from ..protocol import OUTSIDE, Stored
from . import machine
from .layers import HostLayers
from .objects import node_code_by_value

_numbers = itertools.count()
_abandoned: list[int] = []


class Residence:
    def __init__(self, skeleton: Skeleton, layout: Layout, device: torch.device) -> None:
        self.number = next(_numbers)
        self._skeleton, self._layout, self._device = skeleton, layout, device
        self._layers = HostLayers(skeleton, device)
        self._generation: int | None = None
        self._stored: dict[str, WeightPatches] = {}
        self.state: object = None
        """The caller's token for the patches that were stored last, in full."""
        blocks = [skeleton.unit_bytes(path) for path in skeleton.blocks]
        buffers = 2 * max(blocks) if layout.shard_size > 1 else 0
        self.worker_bytes = (
            sum(blocks) // layout.shard_size + buffers + skeleton.unit_bytes(OUTSIDE)
        )
        """What each worker needs for weights while it samples."""
        weakref.finalize(self, _abandon, self.number).atexit = False

    @property
    def loaded(self) -> bool:
        return self._generation == POOL.generation

    def open(self) -> bool:
        """Starts the workers and has them build the model, if need be. Returns whether so."""
        POOL.ensure(self._layout.devices, machine.launch())
        if self.loaded:
            return False
        _unload_abandoned()
        dtypes = POOL.call("open", self.number, self._skeleton.file, self._layout.shard_size)
        self._generation, self._stored, self.state = POOL.generation, {}, None
        if len(set(dtypes)) > 1:
            self.unload()
            found = ", ".join(
                f"{device}: {dtype_name(cast or dtype)}"
                for device, (dtype, cast) in zip(self._layout.devices, dtypes, strict=True)
            )
            raise LayoutError(
                f"ComfyUI picks different dtypes on these devices ({found}). Name devices of one "
                "generation, or start ComfyUI with --fp16-unet or --bf16-unet."
            )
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
        todo = [u for u in wanted if u not in self._stored or not _same(wanted[u], self._stored[u])]
        self.state = None
        with node_code_by_value():
            for done, unit in enumerate(todo, 1):
                data = wire.dumps(wanted[unit], self._device)
                stored = _record(POOL.call("store", self.number, unit, data, done == len(todo)))
                self._stored[unit] = wanted[unit]
                if unit == OUTSIDE:
                    self._layers.reset(wanted[unit], stored.shapes)
                progress(done, len(todo))
        self.state = state

    def rest(self) -> None:
        with POOL.lock:
            if self.loaded:
                _record(POOL.call("rest", self.number))

    def unload(self) -> None:
        with POOL.lock:
            if self.loaded:
                self._generation = None
                _record(POOL.call("unload", [self.number]))
        self._stored = {}
        self._layers.reset(WeightPatches(), {})


def _same(one: WeightPatches, other: WeightPatches) -> bool:
    def identity(table: dict[str, list[Any]]) -> dict[str, list[Any]]:
        # A patch is (strength, contents, the model's strength, offset, function).
        return {key: [(p[0], id(p[1]), *p[2:]) for p in table[key]] for key in table}

    pairs = ((one.fixed, other.fixed), (one.hooked, other.hooked))
    return all(identity(a) == identity(b) for a, b in pairs)


def _record(replies: list[Stored]) -> Stored:
    for worker, stored in zip(POOL.workers, replies, strict=True):
        worker.weight_bytes, worker.free_bytes = stored.weight_bytes, stored.free_bytes
    return replies[0]


def _abandon(number: int) -> None:
    # The garbage collector may call this in the middle of another request to the pool.
    _abandoned.append(number)
    threading.Thread(target=_unload_abandoned, daemon=True).start()


def _unload_abandoned() -> None:
    with POOL.lock:
        numbers = [_abandoned.pop() for _ in range(len(_abandoned))]
        if numbers and POOL.workers:
            _record(POOL.call("unload", numbers))

"""Keeps the workers' copy of one model loaded, in the room that there is, and in step with its
patches."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from .. import planner
from ..cluster.pool import POOL
from ..cluster.sites import cluster_address
from ..costs import Round, Work
from ..errors import WorkerError
from ..layout import Layout
from ..model import wire
from ..model.merge import WeightPatches
from ..model.skeleton import Skeleton
from ..placement import Home, Placement
from ..protocol import OUTSIDE, Stored
from ..reasons import explain
from . import agreement
from .layers import HostLayers
from .objects import node_code_by_value
from .pooling import call_pool, end_if_cancelled, start_pool
from .progress import doing
from .workload import sizes_of

_MERGE_BYTES = 12
"""For each element of the layer being merged: about three copies in fp32."""

_numbers = itertools.count()
_abandoned: list[int] = []
_residences: weakref.WeakSet[Residence] = weakref.WeakSet()


class Residence:
    def __init__(self, skeleton: Skeleton, layout: Layout, device: torch.device) -> None:
        self.number = next(_numbers)
        self._skeleton, self._layout, self._device = skeleton, layout, device
        self._layers = HostLayers(skeleton, device)
        self._generation: int | None = None
        self._stored: dict[str, WeightPatches] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        """Of the layers outside the blocks, where a patch changed them."""
        self.state: object = None
        """The caller's token for the patches that were stored last, in full."""
        self._sizes = sizes = sizes_of(skeleton, layout)
        sharded = Placement(sizes.blocks, sizes.outside, layout.shard_size)
        self.smallest = sharded.with_offloaded(len(sizes.blocks) * (layout.offload == "cpu"))
        """Without offloading more than the layout asks for."""
        self.placement = self.smallest
        self._work = Work(rows=(1,), tokens=4096)
        """The latest, by which weights are placed before the next is known."""
        self._running = False
        self._rounds: dict[Work, tuple[Round, str]] = {}
        """Those of this sampling run that were planned for the present placement."""
        self._last_use = 0.0
        _residences.add(self)
        weakref.finalize(self, _abandon, self.number).atexit = False

    @property
    def loaded(self) -> bool:
        return self._generation == POOL.generation

    def open(self) -> bool:
        """Starts the workers and has them build the model, if need be. Returns whether so."""
        if self.loaded and self._running:  # in a run, the next call finds any fault
            return False
        start_pool(self._layout.devices)
        if self.loaded:
            return False
        _unload_abandoned()
        file, model = self._skeleton.file, self._skeleton.model
        self._skeleton.mapped.check_path()
        if cluster_address():
            agreement.check_copies(file.path)
            file = replace(file, stamp=None)
        with node_code_by_value():
            plan = wire.dumps(self._skeleton.plan, self._device)
        abilities = agreement.common_abilities()
        dtypes = self._call("open", self.number, file, plan, abilities, model.get_dtype())
        self._generation, self._stored, self.state = POOL.generation, {}, None
        self.placement, self._rounds, self._running = self.smallest, {}, False
        dtype = dtypes[0][1] or dtypes[0][0]
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.unload)
            if len(set(dtypes)) > 1:
                agreement.refuse_dtypes(dtypes)
            agreement.check_kernel(self._layout.attention, dtype)
            on_error.pop_all()
        # Inputs are cast here, and this process's device need not be among the workers'.
        if dtype != model.get_dtype_inference():
            model.manual_cast_dtype = dtype
        return True

    def store(self, patches: WeightPatches, state: object, show_progress: bool) -> None:
        """Loads, or merges again, each block whose patches are not the ones that it holds."""
        wanted = {unit: patches.only(keys) for unit, keys in self._skeleton.units.items()}
        todo = [u for u in wanted if u not in self._stored or not wanted[u].same(self._stored[u])]
        self.state, merging = None, bool(patches.fixed or patches.hooked)
        if todo and not self._running:
            shapes = (weight.recipe.shape for weight in self._skeleton.weights.values())
            self._fit(
                self._work, _MERGE_BYTES * merging * max(torch.Size(s).numel() for s in shapes)
            )
        homes = {OUTSIDE: Home(), **self._homes()}
        bar = comfy.utils.ProgressBar(len(todo)) if show_progress else None
        title = "Loading weights and merging LoRAs" if merging else "Loading weights"
        with node_code_by_value(), doing(title) if todo and bar else contextlib.nullcontext():
            for done, unit in enumerate(todo, 1):
                end_if_cancelled()
                data, home = wire.dumps(wanted[unit], self._device), homes[unit]
                mergers = max(home.shard, self._layout.shard or POOL.machine.together)
                arguments = (self.number, unit, data, home, mergers, done == len(todo))
                with self._skeleton.mapped.reading():  # it names the file that a worker died of
                    stored = _record(self._call("store", *arguments))
                self._stored[unit] = wanted[unit]
                if unit == OUTSIDE:
                    self._shapes = stored.shapes
                if bar:
                    bar.update_absolute(done)
        self._layers.reset(patches, self._shapes)
        self.state = state
        self._announce()

    def reserve(self, work: Work) -> tuple[Round, str]:
        """Plans a round and makes room for it. Until `rest`, no other model evicts this one.
        Returns the planner's reason too."""
        if work not in self._rounds:
            self._work, decision, self._running = work, self._fit(work), True
            self._rounds[work] = decision.round, explain(decision, POOL.machine, self._layout, work)
        return self._rounds[work]

    def rest(self) -> None:
        running, self._running, self._rounds = self._running, False, {}
        if running:
            self._tidy("rest", self.number)

    def give_up(self, sizes: Mapping[int, float]) -> bool:
        """Frees that much on each of these workers, if sharding and then offloading can."""
        before = self.placement
        for rung in before.ladder(self._layout.offload) if self.loaded else ():
            if all(before.resting_bytes(w) - rung.resting_bytes(w) >= n for w, n in sizes.items()):
                with contextlib.suppress(WorkerError):  # see _tidy
                    self._place(rung)
                    return True
                break
        return False

    def unload(self) -> None:
        self._tidy("unload", [self.number])
        self._generation, self._stored = None, {}
        self._layers.reset(WeightPatches(), {})
        POOL.models.pop(self.number, None)

    def advice(self) -> str:
        layout = self._layout
        changes = ["offload=cpu"] * (layout.offload != "cpu")
        changes += [f"shard={layout.workers}"] * (1 < layout.workers != layout.shard)
        changes += ["replicas=1"] * (layout.workers > 1 and layout.replicas != 1)
        on_layout = f"Set {' or '.join(changes)} on a Shardweave Layout node. " * bool(changes)
        return f"{on_layout}Fewer pixels, frames or images at once need less, too."

    def _call(self, method: str, *arguments: object) -> list[Any]:
        return call_pool(method, *arguments, advice=self.advice, cancellable=False)

    def _tidy(self, method: str, argument: object) -> None:
        """ComfyUI asks for this outside of jobs too, where an error would end its worker thread.
        Workers that fail here have let go of everything anyway."""
        if self.loaded:  # without the lock first, which a pool that is starting holds
            with POOL.lock, contextlib.suppress(WorkerError):
                if self.loaded:
                    _record(self._call(method, argument))

    def _fit(self, work: Work, merging: float = 0) -> planner.Decision:
        """ComfyUI makes room on its own device only. On all, idle models are sharded so that this
        one's blocks can stay whole, and unloaded so that none need be offloaded."""
        memory = comfy.model_management
        memory.soft_empty_cache()  # what this process has cached is not free for a worker
        aside = max(merging + memory.extra_reserved_memory(), memory.minimum_inference_memory())
        self._last_use = time.monotonic()
        present = self.placement if self._stored else None
        while True:
            free = tuple(room - aside for room in self._call("room", self.number))
            room = planner.Room(free, aside - memory.extra_reserved_memory())
            situation = (POOL.machine, self._sizes, self._layout, work, room)
            decision = planner.plan(*situation, present, settled=self._running)
            placement, idle = decision.placement, [r for r in _idle() if r is not self]
            short = decision.lacking or placement.offloaded > self.smallest.offloaded
            spacious = [
                other for other in idle if other.placement.whole and other.placement.shard > 1
            ]
            if spacious and (short or (placement.sharded and not self._layout.shard)):
                spacious[0]._place(spacious[0].placement.with_whole(0))
            elif idle and short:
                idle[0].unload()
            else:
                self._place(placement)
                return decision

    def _place(self, placement: Placement) -> None:
        if placement != self.placement:
            self.placement, self._rounds = placement, {}
            _record(self._call("place", self.number, self._homes()))
            self._announce()

    def _homes(self) -> dict[str, Home]:
        homes = self.placement.homes(self._layout.workers)
        return dict(zip(self._skeleton.blocks, homes, strict=True))

    def _announce(self) -> None:
        placement = self.placement
        sharded, offloaded = len(placement.sharded), len(placement.offloaded)
        POOL.models[self.number] = {
            "file": Path(self._skeleton.file.path).name,
            "whole_blocks": len(placement.blocks) - sharded - offloaded,
            "sharded_blocks": sharded,
            "offloaded_blocks": offloaded,
            "device_bytes": [*map(placement.resting_bytes, range(self._layout.workers))],
        }


def make_room(size: float) -> None:
    """On every worker, for something other than a model, as far as idle models can give it."""
    for residence in _idle():
        lacking = {w: size - free for w, free in enumerate(POOL.call("free_bytes")) if free < size}
        if lacking and not residence.give_up(lacking):
            residence.unload()


def _idle() -> list[Residence]:
    """The one that has gone unused for longest comes first."""
    idle = (other for other in _residences if other.loaded and not other._running)
    return sorted(idle, key=lambda other: other._last_use)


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
        for number in numbers:
            POOL.models.pop(number, None)
        if numbers and POOL.workers:
            _record(POOL.call("unload", numbers))

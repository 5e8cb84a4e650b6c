"""Keeps the workers' copy of one model loaded, in the room that there is, and in step with its
patches."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from .. import costs, planner
from ..cluster.pool import POOL
from ..cluster.sites import cluster_address
from ..costs import Round, Work
from ..errors import WorkerError
from ..layout import Layout
from ..model import wire
from ..model.merge import WeightPatches, needs_merge
from ..model.skeleton import PREFIX, Skeleton
from ..placement import Home, Placement
from ..protocol import OUTSIDE, Stored
from ..reasons import explain
from . import accounts, agreement
from .layers import HostLayers
from .objects import node_code_by_value
from .pooling import call_pool, end_if_cancelled, start_pool
from .progress import doing
from .workload import sizes_of

_MERGE_BYTES = 18
"""For each element of the layer being merged. Stock's stochastic rounding to FP8 takes most of
them, where comfy-kitchen has no kernel for it."""
_TOKENS = range(64, 1 << 21, 64)
"""The lengths of call that `batch_bytes` considers."""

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
        self._merges_patches = False
        """See `Work.merges_patches`."""
        self._running = False
        self._rounds: dict[Work, tuple[Round, str]] = {}
        """Those of this sampling run that were planned for the present placement."""
        self._batch_bytes: dict[Work, float] = {}
        """What `batch_bytes` has answered in this sampling run."""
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
        accounts.show_workers_to_comfyui()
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
        self._merges_patches = any(
            patches.on(PREFIX + key) and not needs_merge(self._skeleton, key, patches)
            for key in self._skeleton.weights
        )
        if todo and not self._running:
            self._fit(self._work, _MERGE_BYTES * self._sizes.largest_layer if merging else 0)
        homes = {OUTSIDE: Home(), **self._homes()}
        if todo:
            accounts.allow_pinning(self._ram_bytes())
        bar = comfy.utils.ProgressBar(len(todo)) if show_progress else None
        title = "Loading weights and merging LoRAs" if merging else "Loading weights"
        with doing(title) if todo and bar else contextlib.nullcontext():
            for done, unit in enumerate(todo, 1):
                end_if_cancelled()
                self._store_unit(unit, wanted[unit], homes[unit], last=done == len(todo))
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

    def batch_bytes(self, unit: Work) -> float:
        """The most activations, by ComfyUI's estimate, for which the planner has room in a call
        like `unit`, with any number of tokens."""
        unit = replace(unit, merges_patches=self._merges_patches)
        if unit not in self._batch_bytes:
            room = self._room()
            for other in _idle():  # `_fit` would unload them
                if other is not self:
                    held = map(other.placement.resting_bytes, itertools.count())
                    room = replace(room, free=tuple(map(operator.add, room.free, held)))

            def is_too_large(tokens: int) -> bool:
                work = replace(unit, tokens=tokens, row_bytes=unit.row_bytes * tokens / unit.tokens)
                return not planner.fits(POOL.machine, self._sizes, self._layout, work, room)

            tokens = _TOKENS.step * bisect.bisect_left(_TOKENS, True, key=is_too_large)
            self._batch_bytes[unit] = sum(unit.rows) * unit.row_bytes * tokens / unit.tokens
        return self._batch_bytes[unit]

    def rest(self) -> None:
        running, self._running, self._rounds = self._running, False, {}
        self._batch_bytes = {}
        if running:
            self._tidy("rest", self.number)

    def give_up(self, sizes: Sequence[float]) -> bool:
        """Frees that much on each worker, if it can. Each moves only its own bytes to RAM, so that
        nothing crosses a link, now or when they come back. Failing that, blocks are sharded."""
        if not self.loaded:
            return False
        may_evict = self._layout.offload != "off" and sum(sizes) <= accounts.spare_ram()
        evicting = self.placement.evicting(sizes) if may_evict else None
        if smaller := evicting or self.placement.sharding(sizes):
            with contextlib.suppress(WorkerError):  # see _tidy
                self._place(smaller)
                return True
        return False

    def unload(self) -> None:
        self._tidy("unload", [self.number])
        if not POOL.workers:
            accounts.record([])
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

    def _store_unit(self, unit: str, patches: WeightPatches, home: Home, last: bool) -> None:
        self._stored.pop(unit, None)
        with node_code_by_value() if patches.fixed or patches.hooked else contextlib.nullcontext():
            data = wire.dumps(patches, self._device)
        together = max(home.shard, self._layout.shard or POOL.machine.together)
        mergers = agreement.mergers(together, self._device)
        with self._skeleton.mapped.reading():  # it names the file that a worker died of
            stored = _record(self._call("store", self.number, unit, data, home, mergers, last))
        self._stored[unit] = patches
        if unit == OUTSIDE:
            self._shapes = stored.shapes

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
        self._last_use = time.monotonic()
        work = replace(work, merges_patches=self._merges_patches)
        present = replace(self.placement, evicted=()) if self._stored else None
        while True:
            room = self._room(merging)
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

    def _room(self, merging: float = 0) -> planner.Room:
        """What this model could have, counting what it has."""
        memory = comfy.model_management
        memory.soft_empty_cache()  # what this process has cached is not free for a worker
        aside = max(merging + memory.extra_reserved_memory(), memory.minimum_inference_memory())
        rooms = zip(self._call("room", self.number), accounts.unseen_by_workers(), strict=True)
        return planner.Room(
            free=tuple(room - unseen - aside for room, unseen in rooms),
            reserve=aside - memory.extra_reserved_memory(),
            ram=accounts.spare_ram() + (sum(self._ram_bytes()) if self._stored else 0),
        )

    def _ram_bytes(self) -> list[int]:
        workers = self._layout.workers
        return [self.placement.ram_bytes(worker, workers) for worker in range(workers)]

    def _place(self, placement: Placement) -> None:
        if placement == self.placement:
            return
        before = self._homes()
        self.placement, self._rounds = placement, {}
        homes = self._homes()
        read_again = {
            unit: homes.pop(unit)
            for unit in self._stored.keys() & before.keys()
            if costs.reading_again_pays(POOL.machine, before[unit], homes[unit])
        }
        accounts.allow_pinning(self._ram_bytes())
        _record(self._call("place", self.number, homes))
        # Those that free a device's memory go first.
        units = sorted(read_again, key=lambda unit: (not read_again[unit].offloaded, unit))
        for unit in units:
            self._store_unit(unit, self._stored[unit], read_again[unit], last=unit == units[-1])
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
        pairs = zip(POOL.call("free_bytes"), accounts.unseen_by_workers(), strict=True)
        lacking = [max(size - free + unseen, 0) for free, unseen in pairs]
        if any(lacking) and not residence.give_up(lacking):
            residence.unload()


def _idle() -> list[Residence]:
    """The one that has gone unused for longest comes first."""
    idle = (other for other in _residences if other.loaded and not other._running)
    return sorted(idle, key=lambda other: other._last_use)


def _record(replies: list[Stored]) -> Stored:
    accounts.record(replies)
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

"""One component's weights on the workers: loaded, moved, and in step with its patches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ..changes import serialize
from ..changes.weight_patches import mark_of_patches, serialize_patches, sketch_of_patches
from ..cluster.tickets import Ticket
from ..errors import PatchError, WorkerError
from ..layout import Layout
from ..planner import activations, costs
from ..planner.inputs import Workload
from ..planner.placement import BlockPlacement, Placement
from ..protocol.messages import (
    OUTSIDE,
    Dtypes,
    MemoryReport,
    MergeGroup,
    ProcessState,
    StoreResult,
)
from ..protocol.request import Request
from ..settings import cluster_address
from ..weights.mapped import ModelFile
from ..weights.merge import WeightPatches, needs_merge
from ..weights.skeleton import Skeleton
from ..worker.component import Component, Inputs, Outputs
from ..worker.interface import WorkerApi
from . import agreement
from .apart import MergedApart
from .placed_weights import GUESSED_WORK, PlacedWeights
from .progress import doing
from .runtime import Runtime
from .status import ComponentStatus

_HANDED_OVER = (
    "id", "placement", "apart", "block_order", "outside_shapes", "last_use",
    "_generation", "_stored", "_moved_bytes", "_read_bytes",
)  # fmt: skip
"""The attributes of a manager that describe what the workers hold."""

_Marked = tuple[WeightPatches, object]
"""Patches, and a mark of all that their merge has depended on."""


class WeightManager(PlacedWeights[Inputs, Outputs]):
    """Each loader's model has one, and each use of the model is a `Run`. The weights belong to
    the file: a manager that has none takes over those of a like one that is not in use."""

    def __init__(
        self,
        runtime: Runtime,
        component: Component[Inputs, Outputs],
        skeleton: Skeleton,
        layout: Layout,
        device: torch.device,
        is_transient: bool = False,
    ) -> None:
        super().__init__(runtime, component, skeleton, layout, device, is_transient)
        self._code_when_loaded = runtime.code.changed()
        self.patches_version: object = None
        """The caller's token for the patches that were stored last, in full."""
        self._generation: int | None = None
        """The pool's generation when the workers built the component."""
        self._stored: dict[str, _Marked] = {}
        """The units that the workers hold, each with the patches that are merged into it."""
        self.apart = MergedApart()
        self.outside_shapes: dict[str, tuple[int, ...]] = {}
        """The shapes of layers outside the blocks, where a patch changed them."""
        self._moved_bytes = 0
        self._read_bytes = 0
        self.epoch = 0
        """Grows whenever the weights move, which ends what runs have decided."""
        self.block_order = tuple(skeleton.blocks)
        self._postponed: WeightPatches | None = None
        """The patches for blocks that are to be loaded once the first workload is known."""
        self._loras: object = None
        """A sketch of the latest run's patches."""
        self._latest_job = ""

    def move_to(self, layout: Layout) -> None:
        """Call it between runs."""
        if layout != self.layout:
            self.unload()
            self._take(layout)

    @property
    def is_loaded(self) -> bool:
        return self._generation == self.pool.generation

    @property
    def holds_weights(self) -> bool:
        return self.is_loaded and bool(self._stored)

    @property
    def holds_blocks(self) -> bool:
        return any(unit != OUTSIDE for unit in self._stored)

    def begin_use(self, patches: dict[str, list[Any]]) -> None:
        """A run begins with a patcher's `patches`. Until its end, no manager takes the weights."""
        self._loras = sketch_of_patches(patches)
        self._latest_job = self.runtime.job.id
        self.is_in_use = True
        if not (self.is_loaded or self.is_transient) and (donor := self._donor()):
            self._take_over(donor)

    def open(self) -> bool:
        """Starts the workers and has them build the component, if need be. Returns whether so."""
        if self.is_loaded and self.is_running:  # in a run, the next call finds any fault
            return False
        self.runtime.start_workers(self.layout.devices)
        if self.is_loaded:
            return False
        self.runtime.accounts.show_workers_to_comfyui()
        self.runtime.residents.unload_abandoned()
        files = [mapped.for_workers() for mapped in self.skeleton.files]
        component = self.component.for_workers(self.skeleton).with_files(files)
        if cluster_address() and self.skeleton.mapped.path:
            for mapped in self.skeleton.files:
                mapped.check_path()
                agreement.check_copies(self.pool, mapped.path)
            component = component.with_files([ModelFile(file.path) for file in component.files])
        with serialize.node_code_by_value():
            description = serialize.dumps(component, self._device)
        formats = agreement.common_fast_formats(self.pool, self.skeleton.has_narrow_weights())

        def request(process_state: ProcessState) -> Request[WorkerApi, Dtypes]:
            ranks = self.pool.ranks
            return Request(WorkerApi.open, self.id, ranks, description, formats, process_state)

        try:
            dtypes = self.requests.send_with_code(request, self._code_when_loaded)
        except PatchError:
            if self.pool.workers:  # they have ended if the cause is an update
                self.requests.send(Request(WorkerApi.unload, [self.id]))
            raise

        self._forget_weights()
        self._generation = self.pool.generation
        self.runtime.residents.add(self)
        try:
            self.skeleton.dtypes = agreement.common_dtypes(self.pool, dtypes)
            agreement.check_kernel(self.pool, self.layout.attention, self.skeleton.dtypes.compute)
        except BaseException:
            self.unload()
            raise
        return True

    def store(
        self, patches: WeightPatches, version: object = None, show_progress: bool = False
    ) -> None:
        """Loads, or merges again, each unit whose patches are not the ones that it holds."""
        wanted = self._by_unit(patches)
        held = {unit: mark for unit, (_, mark) in self._stored.items() if unit not in self.apart}
        stale = [u for u, (_, mark) in wanted.items() if u not in held or held[u] != mark]
        self.apart.versions.clear()
        # Equal patches take the place of those of a node that has run again, which are then freed.
        self._stored |= {unit: wanted[unit] for unit in wanted.keys() - stale}
        self.patches_version = None
        self._postponed = None
        self.merges_patches = self.merges_at_each_use(patches)
        if stale:
            if not self.is_running:
                merging = 0 if patches.is_empty else activations.storing_bytes(self.sizes)
                self.fit(self.latest_work or GUESSED_WORK, merging)
            if self._would_read_twice():
                self._postponed = patches
                stale = [OUTSIDE]
            title = "Loading weights" if patches.is_empty else "Loading weights and merging LoRAs"
            with doing(title) if show_progress else contextlib.nullcontext():
                self._store_units({unit: wanted[unit] for unit in stale}, show_progress)
        self.patches_version = version
        self._update_status()

    def merges_at_each_use(self, patches: WeightPatches) -> bool:
        skeleton = self.skeleton
        return any(
            patches.on(skeleton.prefix + key) and not needs_merge(skeleton, key, patches)
            for key in skeleton.weights
        )

    def store_apart(
        self, patches: WeightPatches, version: object, ranks: Sequence[int]
    ) -> Iterator[Ticket[StoreResult]]:
        """Merges other patches on some workers, while the rest compute. It yields each request, and
        goes on once that is done. Each worker merges for itself."""
        apart = self.apart
        apart.versions.update(dict.fromkeys(ranks))
        placements = self._unit_placements()
        alone = MergeGroup(size=1, merging_ranks=(0,))
        for unit, (own, mark) in self._by_unit(patches).items():
            usual = self._stored[unit][1]
            if not apart.holds(unit, ranks, mark, usual):
                apart.note(unit, ranks, None, object(), usual)  # in case it fails
                described = (serialize_patches(own, self._device), placements[unit], alone)
                state = self.requests.for_merging()
                request = Request(WorkerApi.store, self.id, unit, *described, False, state)
                with self.runtime.ahead.loading():
                    yield (ticket := self.pool.send(request, ranks))
                shapes = ticket.results()[0].changed_shapes
                if unit == OUTSIDE and shapes != self.outside_shapes:
                    raise PatchError("Its LoRA changes the shape of a layer.")
                apart.note(unit, ranks, own, mark, usual)
                self._moved_bytes += self.skeleton.unit_bytes(unit)
                self._read_bytes += self.skeleton.unit_bytes(unit)
        apart.versions.update(dict.fromkeys(ranks, version))
        self._update_status()

    def store_postponed(self, work: Workload) -> None:
        """Loads the blocks that have waited for the first workload."""
        if self._postponed is not None:
            self.latest_work = work
            self.store(self._postponed, self.patches_version, show_progress=True)

    def place(self, placement: Placement) -> None:
        """Moves each block over the link, or reads it again where that is faster."""
        if placement == self.placement:
            return
        before = self._unit_placements()
        self.placement = placement
        self.epoch += 1
        moving = self._unit_placements()
        changed = (path for path in self._stored.keys() & moving if before[path] != moving[path])
        self._moved_bytes += sum(map(self.skeleton.unit_bytes, changed))
        read_again = {
            path: moving.pop(path)
            for path in self._stored.keys() & before.keys()
            if costs.reading_again_pays(self.pool.machine, before[path], moving[path])
            or (path in self.apart and before[path] != moving[path])
        }
        if placement.all_evicted:  # pins are for the blocks that are fetched at each step
            self.runtime.accounts.forbid_pinning()
        else:
            self.runtime.accounts.allow_pinning(self.ram_bytes(), self.layout.devices)
        self.runtime.accounts.record(self.requests.send(Request(WorkerApi.place, self.id, moving)))
        # The blocks that free a device's memory go first.
        paths = sorted(read_again, key=lambda path: (not read_again[path].offloaded, path))
        for path in paths:
            self._store_unit(path, self._stored[path], read_again[path], is_last=path == paths[-1])
        self._update_status()

    def unload(self) -> None:
        self.clean_up(Request(WorkerApi.unload, [self.id]))
        self.runtime.accounts.record([])
        self.runtime.residents.remove(self.id)
        self._forget_weights()

    def _take_over(self, donor: WeightManager[Any, Any]) -> None:
        """The weights stay where they are until the next `fit`, which follows this layout."""
        agreement.check_kernel(self.pool, self.layout.attention, donor.skeleton.dtypes.compute)
        residents = self.runtime.residents
        residents.remove(donor.id)
        residents.remove(self.id)
        self._forget_weights()
        for name in _HANDED_OVER:
            own = getattr(self, name)
            setattr(self, name, getattr(donor, name))
            setattr(donor, name, own)
        self.skeleton.dtypes = donor.skeleton.dtypes
        self.latest_work = self.latest_work or donor.latest_work
        donor._forget_weights()
        residents.add(self)
        self._update_status()

    def _donor(self) -> WeightManager[Any, Any] | None:
        """Two loaders with unlike LoRAs in one job get a copy each, as under stock. Otherwise
        they would merge anew for each sampler."""
        job = self.runtime.job.id
        donors = [
            other
            for other in self.runtime.residents.loaded()
            if isinstance(other, WeightManager)
            and not (other.is_in_use or other.is_running or other.is_transient)
            and self.is_like(other)
            and (other._loras == self._loras or other._latest_job != job)
        ]
        return max(donors, key=lambda d: (d._loras == self._loras, d.last_use), default=None)

    def _would_read_twice(self) -> bool:
        """Whether blocks that are placed by a guess may have to be read again at the first call.
        ComfyUI loads a model before it tells the size of the picture, or whether there is CFG."""
        if self.latest_work or self.layout.shard:
            return False
        sizes = {block.shard for block in self._unit_placements().values()} - {1}
        return any(costs.is_slower_than_file(self.pool.machine.links[size]) for size in sizes)

    def _forget_weights(self) -> None:
        self._generation = None
        self._stored = {}
        self.apart = MergedApart()
        self._postponed = None
        self.epoch += 1
        self.placement = self.smallest
        self.patches_version = None
        self.status = None
        self.holders.clear()

    def _by_unit(self, patches: WeightPatches) -> dict[str, _Marked]:
        prefix = self.skeleton.prefix
        code = self.runtime.code.fingerprint()
        units = self.skeleton.units.items()
        own = {unit: patches.only([prefix + key for key in keys]) for unit, keys in units}
        return {unit: (some, mark_of_patches(some, code)) for unit, some in own.items()}

    def _store_units(self, units: dict[str, _Marked], show_progress: bool) -> None:
        self.runtime.accounts.allow_pinning(self.ram_bytes(), self.layout.devices)
        placements = self._unit_placements()
        bar = comfy.utils.ProgressBar(len(units)) if show_progress else None
        for done, (unit, marked) in enumerate(units.items(), 1):
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._store_unit(unit, marked, placements[unit], is_last=done == len(units))
            self._moved_bytes += self.skeleton.unit_bytes(unit)
            if bar:
                bar.update_absolute(done)

    def _store_unit(
        self, unit: str, marked: _Marked, placement: BlockPlacement, is_last: bool
    ) -> None:
        self._stored.pop(unit, None)
        self.apart.forget(unit)
        serialized = serialize_patches(marked[0], self._device)
        neighbours = max(placement.shard, self.layout.shard or self.pool.machine.workers_per_host)
        group = agreement.merge_group(self.pool, neighbours, self._device)

        def request(process_state: ProcessState) -> Request[WorkerApi, StoreResult]:
            return Request(
                WorkerApi.store, self.id, unit, serialized, placement, group, is_last, process_state
            )

        with self.skeleton.reading():  # it names the file that a worker died of
            results = self.requests.send_with_code(request, self.runtime.code.changed())
        self.runtime.accounts.record([result.memory for result in results])
        self._stored[unit] = marked
        self._read_bytes += self.skeleton.unit_bytes(unit)
        if unit == OUTSIDE:
            self.outside_shapes = results[0].changed_shapes

    def clean_up(self, request: Request[WorkerApi, MemoryReport]) -> None:
        """Sends a request that frees memory, and raises no error: ComfyUI asks outside of jobs too,
        where one would end its thread. Workers that fail here have let go of everything anyway."""
        if self.is_loaded:  # without the lock first, which a pool that is starting holds
            with self.pool.lock, contextlib.suppress(WorkerError):
                if self.is_loaded:
                    self.runtime.accounts.record(self.requests.send(request))

    def _update_status(self) -> None:
        placement = self.placement
        blocks = len(placement.blocks)
        sharded = 0 if placement.all_evicted else len(placement.sharded)
        in_ram = blocks if placement.all_evicted else len(placement.offloaded)
        self.status = ComponentStatus(
            file=", ".join(mapped.name for mapped in self.skeleton.files),
            whole_blocks=blocks - sharded - in_ram,
            sharded_blocks=sharded,
            offloaded_blocks=in_ram,
            device_bytes=[placement.resting_bytes(w) for w in range(self.layout.workers)],
            kind=self.component.kind,
            moved_bytes=self._moved_bytes,
            read_bytes=self._read_bytes,
        )

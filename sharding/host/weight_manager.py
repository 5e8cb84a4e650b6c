"""One component, as ComfyUI's process sees it: keeps it loaded on the workers, in the room that
there is and in step with its patches, and calls it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

import comfy.model_management
import comfy.utils
import torch

from ..changes import serialize
from ..changes.ambient import read_flags
from ..cluster.sites import cluster_address
from ..errors import WorkerError, WorkerMemoryError
from ..layout import Degrees, Layout
from ..planner import costs, search
from ..planner.explain import explain
from ..planner.inputs import Room, Workload
from ..planner.placement import BlockPlacement, Placement
from ..planner.schedule import Schedule
from ..protocol.api import WorkerApi
from ..protocol.cancel import Cancelled
from ..protocol.messages import OUTSIDE, CallResult, ComponentCall, MemoryReport, Onlooker
from ..protocol.request import Request, Result
from ..weights.mapped import ModelFile
from ..weights.merge import WeightPatches, needs_merge
from ..weights.skeleton import Skeleton
from ..worker.component import Component, Inputs, Outputs
from . import agreement
from .accounts import spare_ram
from .eviction import Eviction
from .job import Notice
from .layers import HostLayers
from .progress import doing, show_steps
from .runtime import Runtime
from .status import ComponentStatus

_MERGE_BYTES = 18
"""The bytes for each element of the layer being merged. Stock's stochastic rounding to FP8 takes
most of them, where comfy-kitchen has no kernel for it."""
_GUESSED_WORK = Workload(rows=(1,), tokens=4096)


class OutOfMemory(WorkerMemoryError, torch.OutOfMemoryError):
    """ComfyUI knows this error by torch's class, and then unloads its models."""


class WeightManager(Generic[Inputs, Outputs]):
    """A run is `open`, `store`, `reserve`, any number of `call`s, and `end_run`. `running` does all
    but the calls."""

    def __init__(
        self,
        runtime: Runtime,
        component: Component[Inputs, Outputs],
        skeleton: Skeleton,
        layout: Layout,
        device: torch.device,
        is_transient: bool = False,
    ) -> None:
        """`skeleton` is what the component has built in this process. `device` is ComfyUI's own.
        A component that `is_transient` is unloaded after each run."""
        self.id = runtime.residents.register(self)
        self.is_transient = is_transient
        self.component = component
        self.skeleton = skeleton
        self.layout = layout
        self._runtime = runtime
        self._pool = runtime.pool
        self._device = device
        self._sizes = skeleton.sizes(layout)
        self.layers = HostLayers(skeleton, device, lambda notice: runtime.job.notify(notice))

        self.smallest = Placement(self._sizes.blocks, self._sizes.outside, layout.shard_size)
        """The placement with the least on the devices, offloading no more than the layout asks."""
        if layout.offload == "cpu":
            self.smallest = self.smallest.with_offloaded(len(self._sizes.blocks))
        self.placement = self.smallest
        self.status: ComponentStatus | None = None
        self.patches_version: object = None
        """The caller's token for the patches that were stored last, in full."""
        self._generation: int | None = None
        """The pool's generation when the workers built the component."""
        self._stored: dict[str, WeightPatches] = {}
        """The units that the workers hold, each with the patches that are merged into it."""
        self._outside_shapes: dict[str, tuple[int, ...]] = {}
        """The shapes of layers outside the blocks, where a patch changed them."""
        self._moved_bytes = 0
        self._merges_patches = False
        """See `Workload.merges_patches`."""

        self.is_running = False
        self._has_called = False
        """Whether the workers keep anything for the present run."""
        self.last_use = 0.0
        self._block_order = tuple(skeleton.blocks)
        self._latest_work: Workload | None = None
        """Weights are placed by this until the next workload is known."""
        self._postponed: WeightPatches | None = None
        """The patches for blocks that are to be loaded once the first workload is known."""
        self._decisions: dict[Workload, tuple[search.Decision, str]] = {}
        """The choices of this run that hold for the present placement, with their reasons."""

    @property
    def is_loaded(self) -> bool:
        return self._generation == self._pool.generation

    @contextlib.contextmanager
    def running(
        self,
        work: Workload,
        patches: WeightPatches | None = None,
        store: Callable[[], None] | None = None,
    ) -> Iterator[Schedule]:
        """Encloses a run whose calls all have the same workload and patches. A patcher gives its
        own way to `store` them."""
        self.open()
        try:
            self._latest_work = work
            if store:
                store()
            else:
                self.store(patches or WeightPatches())
            yield self.reserve(work)[0].schedule
        finally:
            if self.is_transient:
                self.unload()
            else:
                self.end_run()

    def open(self) -> bool:
        """Starts the workers and has them build the component, if need be. Returns whether so."""
        if self.is_loaded and self.is_running:  # in a run, the next call finds any fault
            return False
        self._runtime.start_workers(self.layout.devices)
        if self.is_loaded:
            return False
        self._runtime.accounts.show_workers_to_comfyui()
        self._runtime.residents.unload_abandoned()
        files = [mapped.for_workers() for mapped in self.skeleton.files]
        component = self.component.for_workers(self.skeleton).with_files(files)
        if cluster_address():
            for mapped in self.skeleton.files:
                mapped.check_path()
                agreement.check_copies(self._pool, mapped.path)
            component = component.with_files([ModelFile(file.path) for file in component.files])
        with serialize.node_code_by_value():
            description = serialize.dumps(component, self._device)
        formats = agreement.common_fast_formats(self._pool, self.skeleton.has_narrow_weights())
        dtypes = self._request(Request(WorkerApi.open, self.id, description, formats))

        self._forget_weights()
        self._generation = self._pool.generation
        self._runtime.residents.add(self)
        try:
            self.skeleton.dtypes = agreement.common_dtypes(self._pool, dtypes)
            agreement.check_kernel(self._pool, self.layout.attention, self.skeleton.dtypes.compute)
        except BaseException:
            self.unload()
            raise
        return True

    def store(
        self, patches: WeightPatches, version: object = None, show_progress: bool = False
    ) -> None:
        """Loads, or merges again, each unit whose patches are not the ones that it holds."""
        skeleton = self.skeleton
        wanted = {
            unit: patches.only([skeleton.prefix + key for key in keys])
            for unit, keys in skeleton.units.items()
        }
        stale = [u for u in wanted if u not in self._stored or not wanted[u].same(self._stored[u])]
        self.patches_version = None
        self._postponed = None
        self._merges_patches = any(
            patches.on(skeleton.prefix + key) and not needs_merge(skeleton, key, patches)
            for key in skeleton.weights
        )
        if stale:
            if not self.is_running:
                merging = 0 if patches.is_empty else _MERGE_BYTES * self._sizes.largest_layer
                self._fit(self._latest_work or _GUESSED_WORK, merging)
            if self._would_read_twice():
                self._postponed = patches
                stale = [OUTSIDE]
            title = "Loading weights" if patches.is_empty else "Loading weights and merging LoRAs"
            with doing(title) if show_progress else contextlib.nullcontext():
                self._store_units({unit: wanted[unit] for unit in stale}, show_progress)
        self.layers.reset(patches, self._outside_shapes)
        self.patches_version = version
        self._update_status()

    def reserve(self, work: Workload, may_move: bool = False) -> tuple[search.Decision, str]:
        """Has the planner choose, and makes room for its choice. Returns the reason too.
        Until `end_run`, no other component evicts this one, and after the first choice its weights
        stay where they are, unless they do not fit or `may_move`."""
        if self._postponed is not None:
            self._latest_work = work
            self.store(self._postponed, self.patches_version, show_progress=True)
        if work not in self._decisions:
            self.is_running = self.is_running and not may_move
            if formats := ", ".join(self.skeleton.slow_formats):
                slowdown = f"Its {formats} weights are decoded on the CPU for each use."
                remedy = "Use a variant in Q8_0, IQ4_XS or a K format."
                file = self.skeleton.mapped.name
                self._runtime.job.notify(Notice(file, slowdown, remedy, file))
            decision = self._fit(work)
            self._latest_work = work
            self.is_running = True
            reason = explain(decision, self._pool.machine, self.layout, work)
            self._decisions[work] = (decision, reason)
        return self._decisions[work]

    def reserve_aside(self) -> Schedule:
        """For a small call on one worker before a run's own, whose workload is to decide where
        the weights are. So this moves none."""
        if self._postponed is not None:
            self._latest_work = _GUESSED_WORK
            self.store(self._postponed, self.patches_version, show_progress=True)
        workers = self.layout.workers
        holders = (w for w in range(workers) if self.placement.holds_all(w, workers))
        return Schedule(
            degrees=Degrees(replicas=workers, ring=1, ulysses=1),
            parts=(1,),
            busy_replicas=(next(holders, 0),),
            shares=(1,) * workers,
        )

    def call(
        self,
        schedule: Schedule,
        inputs: Inputs,
        keeps_order: bool = False,
        stage: str = "",
        is_one_program: bool = False,
    ) -> list[CallResult[Outputs]]:
        """Runs the component's runner on every worker. With `keeps_order`, the caller is sure that
        the blocks run in the plan's order. `stage` names the time in the job's record."""
        call = ComponentCall(
            component=self.id,
            inputs=inputs,
            schedule=schedule,
            has_lone_worker=schedule.has_lone_worker(self.placement),
            block_order=self._block_order,
            keeps_order=keeps_order,
            fp8_wire=self.layout.wire == "fp8",
            torch_flags=read_flags(),
            is_one_program=is_one_program,
        )
        self._has_called = True
        results = self._request(Request(WorkerApi.call, call), stage or self.component.kind)
        if observed := max(result.block_order for result in results):
            self._block_order = tuple(dict.fromkeys((*observed, *self._block_order)))
        return results

    def kept(self, rank: int, question: Any) -> list[Any]:
        """What one worker's runner has kept in this run."""
        return self._request(Request(WorkerApi.kept, self.id, rank, question))[rank]

    def end_run(self) -> None:
        was_running = self.is_running or self._has_called
        self.is_running = False
        self._has_called = False
        self._decisions = {}
        if was_running:
            self._tidy(Request(WorkerApi.end_run, self.id))

    def room_test(self) -> Callable[[Workload], bool]:
        """Measures the room that there would be without the idle components. Returns a function
        that tells whether a workload fits in it."""
        room = self._room_without_idle()

        def fits(work: Workload) -> bool:
            work = replace(work, merges_patches=self._merges_patches)
            return search.fits(self._pool.machine, self._sizes, self.layout, work, room)

        return fits

    def side_by_side_pays(self, work: Workload) -> bool:
        """Whether the calls of `work` end sooner at once than in turn."""
        work = replace(work, merges_patches=self._merges_patches)
        room = self._room_without_idle()
        return search.side_by_side_pays(self._pool.machine, self._sizes, self.layout, work, room)

    def missing_bytes(self) -> float:
        """What a worker lacks of its share of the weights, on average."""
        workers = self.layout.workers
        share = self._sizes.outside + sum(self._sizes.blocks) / workers
        resting = sum(map(self.placement.resting_bytes, range(workers))) / workers
        return max(share - resting, 0) if self.is_loaded and self._stored else share

    def peak_bytes(self) -> float:
        """The activations of its latest run, for a kind that gives them by worker."""
        return self._latest_work.row_bytes if self._latest_work else 0

    def plan_again(self) -> bool:
        """Takes the placement that the planner would choose with what it knows by now of the
        job's other components, if that frees memory. Returns whether it did."""
        if not self._latest_work:
            return False
        placement = self._choose(self._latest_work, self._room(), present=None).placement
        workers = range(self.layout.workers)
        freed = [self.placement.resting_bytes(w) - placement.resting_bytes(w) for w in workers]
        if min(freed) <= 0 or placement.offloaded > self.placement.offloaded:
            return False
        self.place(placement)
        return True

    def give_up(self, sizes: Sequence[float]) -> bool:
        """Frees that much on each worker, if it can. Each moves only its own bytes to RAM, so that
        nothing crosses a link, now or when they come back. Failing that, blocks are sharded."""
        if not self.is_loaded:
            return False
        may_evict = self.layout.offload != "off" and sum(sizes) <= spare_ram()
        evicting = self.placement.evicting(sizes) if may_evict else None
        if smaller := evicting or self.placement.sharding(sizes):
            with contextlib.suppress(WorkerError):  # see _tidy
                self.place(smaller)
                return True
        return False

    def place(self, placement: Placement) -> None:
        """Moves each block over the link, or reads it again where that is faster."""
        if placement == self.placement:
            return
        before = self._block_placements()
        self.placement = placement
        self._decisions = {}
        moving = self._block_placements()
        changed = (path for path in self._stored.keys() & moving if before[path] != moving[path])
        self._moved_bytes += sum(map(self.skeleton.unit_bytes, changed))
        read_again = {
            path: moving.pop(path)
            for path in self._stored.keys() & before.keys()
            if costs.reading_again_pays(self._pool.machine, before[path], moving[path])
        }
        self._runtime.accounts.allow_pinning(self._ram_bytes())
        self._runtime.accounts.record(self._request(Request(WorkerApi.place, self.id, moving)))
        # The blocks that free a device's memory go first.
        paths = sorted(read_again, key=lambda path: (not read_again[path].offloaded, path))
        for path in paths:
            self._store_unit(path, self._stored[path], read_again[path], is_last=path == paths[-1])
        self._update_status()

    def unload(self) -> None:
        self._tidy(Request(WorkerApi.unload, [self.id]))
        if not self._pool.workers:
            self._runtime.accounts.record([])
        self._runtime.residents.remove(self.id)
        self._forget_weights()
        self.layers.reset(WeightPatches(), {})

    @property
    def _holds_blocks(self) -> bool:
        return any(unit != OUTSIDE for unit in self._stored)

    def _would_read_twice(self) -> bool:
        """Whether blocks that are placed by a guess may have to be read again at the first call.
        ComfyUI loads a model before it tells the size of the picture, or whether there is CFG."""
        if self._latest_work or self.layout.shard:
            return False
        sizes = {block.shard for block in self._block_placements().values()} - {1}
        return any(costs.is_slower_than_file(self._pool.machine.links[size]) for size in sizes)

    def _forget_weights(self) -> None:
        self._generation = None
        self._stored = {}
        self._postponed = None
        self._decisions = {}
        self.placement = self.smallest
        self.patches_version = None
        self.status = None
        self.is_running = False

    def _store_units(self, units: dict[str, WeightPatches], show_progress: bool) -> None:
        self._runtime.accounts.allow_pinning(self._ram_bytes())
        placements = {OUTSIDE: BlockPlacement(), **self._block_placements()}
        bar = comfy.utils.ProgressBar(len(units)) if show_progress else None
        for done, (unit, patches) in enumerate(units.items(), 1):
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._store_unit(unit, patches, placements[unit], is_last=done == len(units))
            self._moved_bytes += self.skeleton.unit_bytes(unit)
            if bar:
                bar.update_absolute(done)

    def _store_unit(
        self, unit: str, patches: WeightPatches, placement: BlockPlacement, is_last: bool
    ) -> None:
        self._stored.pop(unit, None)
        with contextlib.nullcontext() if patches.is_empty else serialize.node_code_by_value():
            serialized = serialize.dumps(patches, self._device)
        neighbours = max(placement.shard, self.layout.shard or self._pool.machine.workers_per_host)
        request = Request(
            WorkerApi.store,
            component=self.id,
            unit=unit,
            patches=serialized,
            placement=placement,
            merge_group=agreement.merge_group(self._pool, neighbours, self._device),
            is_last=is_last,
        )
        with self.skeleton.reading():  # it names the file that a worker died of
            results = self._request(request)
        self._runtime.accounts.record([result.memory for result in results])
        self._stored[unit] = patches
        if unit == OUTSIDE:
            self._outside_shapes = results[0].changed_shapes

    def _fit(self, work: Workload, merging_bytes: float = 0) -> search.Decision:
        """Places the weights as the planner chooses, once idle components have given way."""
        self.last_use = time.monotonic()
        eviction = Eviction(self._runtime.residents, claimant=self)
        while True:
            present = replace(self.placement, evicted=()) if self._holds_blocks else None
            decision = self._choose(work, self._room(merging_bytes), present)
            if not eviction.free_more(decision):
                self.place(decision.placement)
                return decision

    def _choose(self, work: Workload, room: Room, present: Placement | None) -> search.Decision:
        problem = search.Problem(
            machine=self._pool.machine,
            sizes=self._sizes,
            layout=self.layout,
            work=replace(work, merges_patches=self._merges_patches),
            room=room,
            present=present,
            settled=self.is_running,
        )
        return self.component.choose(problem)

    def _room(self, merging_bytes: float = 0) -> Room:
        """What this component could have, counting what it has."""
        memory = comfy.model_management
        memory.soft_empty_cache()  # what this process has cached is not free for a worker
        extra = memory.extra_reserved_memory()
        aside = max(merging_bytes + extra, memory.minimum_inference_memory())
        rooms = self._request(Request(WorkerApi.room, self.id))
        unseen = self._runtime.accounts.unseen_by_workers()
        others = self._runtime.residents.rest_of_job(self)
        return Room(
            wanted=sum(other.missing_bytes() for other in others),
            others_peak=max((other.peak_bytes() for other in others), default=0),
            free=tuple(room - ours - aside for room, ours in zip(rooms, unseen, strict=True)),
            reserve=aside - extra,
            ram=spare_ram() + (sum(self._ram_bytes()) if self._holds_blocks else 0),
        )

    def _room_without_idle(self) -> Room:
        room = self._room()
        for other in self._runtime.residents.idle(besides=self):
            free = (size + other.placement.resting_bytes(w) for w, size in enumerate(room.free))
            room = replace(room, free=tuple(free))
        return room

    def _request(self, request: Request[WorkerApi, Result], stage: str = "") -> list[Result]:
        """Calls the pool on ComfyUI's terms: with its cancel button and its out-of-memory error.
        Only a request with a `stage`, which computes, can be cancelled."""
        memory = comfy.model_management
        onlooker = Onlooker(memory.processing_interrupted, show_steps) if stage else Onlooker()
        try:
            with self._runtime.job.timing(stage or "placing weights"):
                return self._pool.call(request, onlooker)
        except WorkerMemoryError as error:
            advice = self.component.memory_advice(self.layout)
            raise OutOfMemory(f"A worker ran out of memory. {advice}\n\n{error}") from None
        except Cancelled:
            memory.interrupt_current_processing(False)
            raise memory.InterruptProcessingException from None

    def _tidy(self, request: Request[WorkerApi, MemoryReport]) -> None:
        """ComfyUI asks for this outside of jobs too, where an error would end its worker thread.
        Workers that fail here have let go of everything anyway."""
        if self.is_loaded:  # without the lock first, which a pool that is starting holds
            with self._pool.lock, contextlib.suppress(WorkerError):
                if self.is_loaded:
                    self._runtime.accounts.record(self._request(request))

    def _ram_bytes(self) -> list[int]:
        workers = self.layout.workers
        return [self.placement.ram_bytes(worker, workers) for worker in range(workers)]

    def _block_placements(self) -> dict[str, BlockPlacement]:
        by_block = self.placement.by_block(self.layout.workers)
        return dict(zip(self.skeleton.blocks, by_block, strict=True))

    def _update_status(self) -> None:
        placement = self.placement
        self.status = ComponentStatus(
            file=", ".join(mapped.name for mapped in self.skeleton.files),
            whole_blocks=len(placement.blocks) - len(placement.sharded) - len(placement.offloaded),
            sharded_blocks=len(placement.sharded),
            offloaded_blocks=len(placement.offloaded),
            device_bytes=[placement.resting_bytes(w) for w in range(self.layout.workers)],
            kind=self.component.kind,
            moved_bytes=self._moved_bytes,
        )

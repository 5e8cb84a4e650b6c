"""Decides where one component's weights rest, by the room that there is and that others need."""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

import comfy.model_management
import torch

from ..changes.weight_patches import mark_of
from ..cluster.view import PoolView
from ..errors import WorkerError
from ..layout import Layout
from ..layout.seats import carried_over
from ..planner import costs, search
from ..planner.decision import BaseDecision
from ..planner.inputs import Room, Workload
from ..planner.placement import BlockPlacement, Placement
from ..protocol.messages import OUTSIDE
from ..protocol.request import Request
from ..weights.loader_call import InFile, LoaderCall
from ..weights.provenance import is_setting
from ..weights.skeleton import Skeleton
from ..worker.component import Component, Inputs, Outputs
from ..worker.interface import WorkerApi
from .accounts import ram_for_idle_models, spare_ram
from .eviction import Eviction
from .job import Notice
from .requests import Requests
from .runtime import Runtime
from .status import ComponentStatus

GUESSED_WORK = Workload(pieces=(1,), tokens=4096)


class PlacedWeights(ABC, Generic[Inputs, Outputs]):
    """It only chooses. Its subclass, `WeightManager`, has the workers load and move the bytes."""

    def __init__(
        self,
        runtime: Runtime,
        component: Component[Inputs, Outputs],
        skeleton: Skeleton,
        layout: Layout,
        device: torch.device,
        is_transient: bool,
    ) -> None:
        """`skeleton` is what the component has built in this process. `device` is ComfyUI's own.
        A component that `is_transient` is unloaded after each run."""
        self.id = runtime.residents.register(self)
        self.is_transient = is_transient
        self.is_with_stock = False
        """Whether ComfyUI runs it by our choice, so that the workers need keep no room for it."""
        self.is_in_use = False
        """Whether a run has begun with it, even one that has not reserved room yet."""
        self.component = component
        self.skeleton = skeleton
        self.runtime = runtime
        self._device = device
        self._source = (
            replace(component, call=LoaderCall()),
            _mark_of_call(component.call, skeleton),
            skeleton.dtypes,
            skeleton.plan,
            runtime.code.fingerprint(),
        )
        """All that the workers build it from."""
        self._take(layout)
        self.status: ComponentStatus | None = None
        self.merges_patches = False
        """See `Workload.merges_patches`."""
        self.holders: set[int] = set()
        """The runs for which the weights stay where they are, by their `id`."""
        self.last_use = 0.0

    @property
    @abstractmethod
    def is_loaded(self) -> bool:
        """Whether the running workers have built the component."""

    @property
    @abstractmethod
    def holds_weights(self) -> bool: ...

    @property
    @abstractmethod
    def holds_blocks(self) -> bool: ...

    @abstractmethod
    def place(self, placement: Placement) -> None: ...

    @abstractmethod
    def unload(self) -> None: ...

    @property
    def is_running(self) -> bool:
        return bool(self.holders)

    def is_like(self, other: PlacedWeights[Any, Any]) -> bool:
        """Whether the workers would hold the same for both, but for LoRAs and placement."""
        return self.layout.devices == other.layout.devices and self._source == other._source

    def under_patches(self, work: Workload) -> Workload:
        return replace(work, merges_patches=True) if self.merges_patches else work

    def fit(self, work: Workload, merging_bytes: float = 0) -> BaseDecision:
        """Places the weights as the planner chooses, once idle components have given way."""
        self.last_use = time.monotonic()
        eviction = Eviction(self.runtime.residents, claimant=self)
        restored = replace(self.placement, evicted=(), all_evicted=False)
        present = restored if self.holds_blocks else None
        while True:
            decision = self._choose(work, self._room(merging_bytes), present)
            if not eviction.free_more(decision):
                self._make_room_in_ram(decision.placement)
                self.place(decision.placement)
                return decision

    def rest(self) -> None:
        """Leaves the devices. As stock's do, the weights wait in RAM with their LoRAs merged."""
        placement = self.placement
        if placement.all_evicted:
            return
        if self.holds_weights:
            link = self.pool.machine.links.get(placement.shard)
            if placement.whole and link and not costs.is_slower_than_file(link):
                placement = placement.with_whole(0)  # one copy in RAM serves all workers
            placement = replace(placement, all_evicted=True)
            if self._more_ram_for(placement) > ram_for_idle_models():
                self.unload_for_lack_of_ram()
                return
            with contextlib.suppress(WorkerError):  # see `clean_up`
                self.place(placement)
                return
        self.unload()

    def wake(self) -> None:
        """Comes back from `rest`, for a call that has no workload of its own to fit."""
        if self.placement.all_evicted:
            self.fit(self.latest_work or GUESSED_WORK)

    def unload_for_lack_of_ram(self) -> None:
        file = self.skeleton.mapped.name
        slowdown = (
            "It had to leave the GPUs, and too little RAM is free for it to wait there. So it is "
            "read from its file again for its next use, and its LoRAs are merged again."
        )
        remedy = "Close other programs, or use a smaller file of this model."
        self.runtime.job.notify(Notice(file, slowdown, remedy, file))
        self.unload()

    def room_without_idle(self) -> Room:
        """The memory that it would have if all idle components gave way."""
        room = self._room()
        for other in self.runtime.residents.idle(besides=self):
            resting = [*map(other.placement.resting_bytes, range(other.layout.workers))]
            freed = carried_over(resting, other.layout.devices, self.layout.devices)
            room = replace(room, free=tuple(map(sum, zip(room.free, freed, strict=True))))
        return room

    def missing_bytes(self) -> float:
        """What a worker lacks of its share of the weights, on average."""
        workers = self.layout.workers
        share = self.sizes.outside + sum(self.sizes.blocks) / workers
        resting = sum(map(self.placement.resting_bytes, range(workers))) / workers
        return max(share - resting, 0) if self.holds_weights else share

    def peak_bytes(self) -> float:
        """The activations of its latest run, for a kind that gives them by worker."""
        return self.latest_work.piece_bytes if self.latest_work else 0

    def plan_again(self) -> bool:
        """Takes the placement that the planner would choose with what it knows by now of the
        job's other components, if that frees memory. Returns whether it did."""
        if not self.latest_work:
            return False
        placement = self._choose(self.latest_work, self._room(), present=None).placement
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
            with contextlib.suppress(WorkerError):  # see `clean_up`
                self.place(smaller)
                return True
        return False

    def ram_bytes(self) -> list[int]:
        workers = self.layout.workers
        return [self.placement.ram_bytes(worker, workers) for worker in range(workers)]

    def _take(self, layout: Layout) -> None:
        self.layout = layout
        self.sizes = self.skeleton.sizes(layout)
        self.pool = PoolView(self.runtime.pool, layout.devices)
        advice = self.component.memory_advice(layout)
        self.requests = Requests(self.runtime, self.pool, advice, self._device)
        self.smallest = Placement(self.sizes.blocks, self.sizes.outside, layout.shard_size)
        """The placement with the least on the devices, offloading no more than the layout asks."""
        if layout.offload == "cpu":
            self.smallest = self.smallest.with_offloaded(len(self.sizes.blocks))
        self.placement = self.smallest
        self.latest_work: Workload | None = None
        """Weights are placed by this until the next workload is known."""

    def _room(self, merging_bytes: float = 0) -> Room:
        """Measures the memory that it could have on each worker, counting what it has already."""
        memory = comfy.model_management
        memory.soft_empty_cache()  # what this process has cached is not free for a worker
        extra = memory.extra_reserved_memory()
        aside = max(merging_bytes + extra, memory.minimum_inference_memory())
        rooms = self.requests.send(Request(WorkerApi.room, self.id))
        unseen = map(self.runtime.accounts.unseen_by_workers().__getitem__, self.pool.ranks)
        others = self.runtime.residents.rest_of_job(self)
        in_ram = sum(sum(other.ram_bytes()) for other in self.runtime.residents.in_ram(self))
        return Room(
            wanted=sum(other.missing_bytes() for other in others),
            others_peak=max((other.peak_bytes() for other in others), default=0),
            free=tuple(room - ours - aside for room, ours in zip(rooms, unseen, strict=True)),
            reserve=aside - extra,
            ram=spare_ram() + in_ram + self._held_in_ram(),
        )

    def _held_in_ram(self) -> int:
        return sum(self.ram_bytes()) if self.holds_blocks else 0

    def _more_ram_for(self, placement: Placement) -> int:
        workers = self.layout.workers
        return sum(placement.ram_bytes(w, workers) for w in range(workers)) - self._held_in_ram()

    def _make_room_in_ram(self, placement: Placement) -> None:
        """Blocks that are fetched at each step come before models that only wait there."""
        for other in self.runtime.residents.in_ram(besides=self):
            if self._more_ram_for(placement) > spare_ram():
                other.unload_for_lack_of_ram()

    def _choose(self, work: Workload, room: Room, present: Placement | None) -> BaseDecision:
        problem = search.Problem(
            machine=self.pool.machine,
            sizes=self.sizes,
            layout=self.layout,
            work=self.under_patches(work),
            room=room,
            present=present,
            settled=self.is_running,
        )
        return self.component.choose(problem)

    def _unit_placements(self) -> dict[str, BlockPlacement]:
        places = [BlockPlacement(), *self.placement.by_block(self.layout.workers)]
        if self.placement.all_evicted:
            everyone = frozenset(range(self.layout.workers))
            places = [p if p.offloaded else replace(p, evicted=everyone) for p in places]
        return dict(zip((OUTSIDE, *self.skeleton.blocks), places, strict=True))


def _mark_of_call(call: LoaderCall, skeleton: Skeleton) -> object:
    """Scales and tokenizers count by their values. Our loaders give their place in the file, while
    under the switch they travel with the call."""

    def resolved(value: Any) -> Any:
        if not isinstance(value, InFile):
            return value
        tensor = skeleton.files[value.file].tensors[value.name]
        return tensor if is_setting(tensor) else value

    states = [{key: resolved(value) for key, value in state.items()} for state in call.states or ()]
    with skeleton.reading():
        return mark_of([call.function, call.arguments, states])

"""The components that the workers hold, and which of them gives way when another needs room.

ComfyUI makes room on its own device only. This does it on all.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from ..cluster.pool import Pool
from ..cluster.view import PoolView
from ..errors import WorkerError
from ..layout import Layout
from ..layout.seats import carried_over, overlap
from ..planner.decision import BaseDecision
from ..planner.placement import Placement
from ..protocol.messages import ComponentId
from ..protocol.request import Request
from ..worker.component import Component, Precedence
from ..worker.interface import WorkerApi
from .accounts import MemoryAccounts
from .status import ComponentStatus


class Evictable(Protocol):
    """What eviction needs of a `WeightManager`, which says what each of these means."""

    id: ComponentId
    component: Component[Any, Any]
    layout: Layout
    pool: PoolView
    is_transient: bool
    is_with_stock: bool
    is_in_use: bool
    placement: Placement
    smallest: Placement
    status: ComponentStatus | None
    last_use: float

    @property
    def is_loaded(self) -> bool: ...
    @property
    def is_running(self) -> bool: ...
    def is_like(self, other: Any) -> bool: ...
    def missing_bytes(self) -> float: ...
    def peak_bytes(self) -> float: ...
    def plan_again(self) -> bool: ...
    def give_up(self, sizes: Sequence[float]) -> bool: ...
    def place(self, placement: Placement) -> None: ...
    def ram_bytes(self) -> list[int]: ...
    def rest(self) -> None: ...
    def unload_for_lack_of_ram(self) -> None: ...
    def unload(self) -> None: ...


class Residents:
    def __init__(self, pool: Pool, accounts: MemoryAccounts) -> None:
        self._pool = pool
        self.accounts = accounts
        self._ids = itertools.count()
        self._known: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self._managers: dict[ComponentId, weakref.ref[Evictable]] = {}
        self._abandoned: list[ComponentId] = []
        """Components whose managers the garbage collector has taken."""

    def register(self, manager: Evictable) -> ComponentId:
        self._known.add(manager)
        return ComponentId(next(self._ids))

    def rest_of_job(self, planning: Evictable) -> list[Evictable]:
        """The text encoders and VAEs for which a diffusion model leaves room, loaded or not.
        ComfyUI drops a loader's output when a job no longer has that loader. One that would take
        over another's weights needs no room of its own."""
        found: list[Evictable] = []
        for manager in sorted(self._known, key=lambda manager: not manager.is_loaded):
            if (
                manager.component.precedence < planning.component.precedence
                and overlap(manager.layout.devices, planning.layout.devices)
                and not (manager.is_transient or manager.is_with_stock)
                and (manager.is_loaded or not any(map(manager.is_like, found)))
            ):
                found.append(manager)
        return found

    def add(self, manager: Evictable) -> None:
        """Until `remove`, its component is unloaded as soon as nothing refers to the manager."""
        component = manager.id
        self._managers[component] = weakref.ref(manager, lambda _: self._abandon(component))

    def remove(self, component: ComponentId) -> None:
        self._managers.pop(component, None)

    def loaded(self) -> list[Evictable]:
        managers = (reference() for reference in self._managers.copy().values())
        return [manager for manager in managers if manager and manager.is_loaded]

    def idle(self, besides: Evictable) -> list[Evictable]:
        """Gives those on any of its devices, in the order of their eviction: by kind, and then the
        longest unused."""
        others = (m for m in self._unused(besides) if not m.placement.all_evicted)
        others = (m for m in others if overlap(m.layout.devices, besides.layout.devices))
        return sorted(others, key=lambda manager: (manager.component.precedence, manager.last_use))

    def in_ram(self, besides: Evictable) -> list[Evictable]:
        """Those that have left the devices, with the longest unused first."""
        others = (m for m in self._unused(besides) if m.placement.all_evicted)
        return sorted(others, key=lambda manager: manager.last_use)

    def statuses(self) -> list[ComponentStatus]:
        """Their bytes are given for each of the pool's workers."""
        everyone = self._pool.devices
        return [
            replace(own, device_bytes=carried_over(own.device_bytes, m.layout.devices, everyone))
            for m in self.loaded()
            if (own := m.status)
        ]

    def unload_abandoned(self) -> None:
        with self._pool.lock, contextlib.suppress(WorkerError):
            components = [self._abandoned.pop() for _ in range(len(self._abandoned))]
            if components and self._pool.workers:
                self.accounts.record(self._pool.call(Request(WorkerApi.unload, components)))

    def _unused(self, besides: Evictable) -> list[Evictable]:
        return [m for m in self.loaded() if m is not besides and not m.is_running]

    def _abandon(self, component: ComponentId) -> None:
        # The garbage collector may call this in the middle of another request to the pool.
        self.remove(component)
        if self._pool.workers:
            self._abandoned.append(component)
            threading.Thread(target=self.unload_abandoned, daemon=True).start()


class Eviction:
    """One component's search for room among the idle ones."""

    def __init__(self, residents: Residents, claimant: Evictable) -> None:
        self._residents = residents
        self._claimant = claimant
        self._have_lent: set[ComponentId] = set()
        self._have_planned_again = claimant.is_transient

    def free_more(self, decision: BaseDecision) -> bool:
        """Has one idle component give way, if `decision` would gain. Returns whether one did."""
        idle = self._residents.idle(besides=self._claimant)
        if decision.lacking:  # one on another of its cards would give way in vain
            idle = [other for other in idle if any(self._asked_of(other, decision.shortfall))]
        if self._claimant.component.precedence < Precedence.DIFFUSION:
            return self._borrow(idle, decision)
        return self._displace(idle, decision)

    def _borrow(self, idle: list[Evictable], decision: BaseDecision) -> bool:
        """A diffusion model first gives up the whole blocks that gain it little. Beyond that, idle
        components move to RAM only what is lacking, since the room soon comes back."""
        if self._is_short(decision) and not self._have_planned_again:
            self._have_planned_again = True
            models = (m for m in idle if m.component.precedence is Precedence.DIFFUSION)
            if sum(model.plan_again() for model in models):
                return True
        lender = next((other for other in idle if other.id not in self._have_lent), None)
        if lender is None or not decision.lacking:
            return False
        self._have_lent.add(lender.id)
        if not lender.give_up(self._asked_of(lender, decision.shortfall)):
            lender.rest()
        return True

    def _displace(self, idle: list[Evictable], decision: BaseDecision) -> bool:
        """Idle components are sharded so that the claimant's blocks can stay whole. So that none
        need be offloaded, a text encoder moves to RAM in part, and the others in full."""
        placement = decision.placement
        is_short = self._is_short(decision)
        could_be_whole = placement.sharded and not self._claimant.layout.shard
        shardable = [m for m in idle if m.placement.whole and m.placement.shard > 1]
        if shardable and (is_short or could_be_whole):
            shardable[0].place(shardable[0].placement.with_whole(0))
            return True
        if is_short and self._residents.accounts.evict_stocks_encoders(self._claimant.pool.ranks):
            return True
        if not (idle and is_short):
            return False
        lender = idle[0]
        if lender.component.precedence is Precedence.TEXT_ENCODER:
            # A block's worth at least, since offloading hides how much is lacking.
            block = max(placement.blocks, default=0) / len(decision.shortfall)
            sizes = [max(size, block) for size in decision.shortfall]
            if lender.give_up(self._asked_of(lender, sizes)):
                return True
        lender.rest()
        return True

    def _asked_of(self, lender: Evictable, sizes: Sequence[float]) -> list[float]:
        return carried_over(sizes, self._claimant.layout.devices, lender.layout.devices)

    def _is_short(self, decision: BaseDecision) -> bool:
        offloads_more = decision.placement.offloaded > self._claimant.smallest.offloaded
        return bool(decision.lacking) or offloads_more

"""The components that the workers hold, and which of them gives way when another needs room.

ComfyUI makes room on its own device only. This does it on all.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from typing import TYPE_CHECKING, Any

from ..cluster.pool import Pool
from ..errors import WorkerError
from ..planner.search import Decision
from ..protocol.api import WorkerApi
from ..protocol.messages import ComponentId
from ..protocol.request import Request
from ..worker.component import Precedence
from .accounts import MemoryAccounts
from .status import ComponentStatus

if TYPE_CHECKING:
    from .weight_manager import WeightManager


class Residents:
    def __init__(self, pool: Pool, accounts: MemoryAccounts) -> None:
        self._pool = pool
        self._accounts = accounts
        self._ids = itertools.count()
        self._known: weakref.WeakSet[WeightManager[Any, Any]] = weakref.WeakSet()
        self._managers: dict[ComponentId, weakref.ref[WeightManager[Any, Any]]] = {}
        self._abandoned: list[ComponentId] = []
        """Components whose managers the garbage collector has taken."""

    def register(self, manager: WeightManager[Any, Any]) -> ComponentId:
        self._known.add(manager)
        return ComponentId(next(self._ids))

    def rest_of_job(self, planning: WeightManager[Any, Any]) -> list[WeightManager[Any, Any]]:
        """The text encoders and VAEs for which a diffusion model leaves room, loaded or not.
        ComfyUI drops a loader's output when a job no longer has that loader."""
        return [
            manager
            for manager in self._known
            if manager.component.precedence < planning.component.precedence
            and manager.layout.devices == planning.layout.devices
            and not manager.is_transient
        ]

    def add(self, manager: WeightManager[Any, Any]) -> None:
        """Until `remove`, its component is unloaded as soon as nothing refers to the manager."""
        component = manager.id
        self._managers[component] = weakref.ref(manager, lambda _: self._abandon(component))

    def remove(self, component: ComponentId) -> None:
        self._managers.pop(component, None)

    def loaded(self) -> list[WeightManager[Any, Any]]:
        managers = (reference() for reference in self._managers.copy().values())
        return [manager for manager in managers if manager and manager.is_loaded]

    def idle(self, besides: WeightManager[Any, Any]) -> list[WeightManager[Any, Any]]:
        """In the order in which they give way: by kind, then the longest unused."""
        others = (m for m in self.loaded() if m is not besides and not m.is_running)
        return sorted(others, key=lambda manager: (manager.component.precedence, manager.last_use))

    def statuses(self) -> list[ComponentStatus]:
        return [manager.status for manager in self.loaded() if manager.status]

    def unload_abandoned(self) -> None:
        with self._pool.lock, contextlib.suppress(WorkerError):
            components = [self._abandoned.pop() for _ in range(len(self._abandoned))]
            if components and self._pool.workers:
                self._accounts.record(self._pool.call(Request(WorkerApi.unload, components)))

    def _abandon(self, component: ComponentId) -> None:
        # The garbage collector may call this in the middle of another request to the pool.
        self.remove(component)
        if self._pool.workers:
            self._abandoned.append(component)
            threading.Thread(target=self.unload_abandoned, daemon=True).start()


class Eviction:
    """One component's search for room among the idle ones."""

    def __init__(self, residents: Residents, claimant: WeightManager[Any, Any]) -> None:
        self._residents = residents
        self._claimant = claimant
        self._have_lent: set[ComponentId] = set()
        self._have_planned_again = claimant.is_transient

    def free_more(self, decision: Decision) -> bool:
        """Has one idle component give way, if `decision` would gain. Returns whether one did."""
        idle = self._residents.idle(besides=self._claimant)
        if self._claimant.component.precedence < Precedence.DIFFUSION:
            return self._borrow(idle, decision)
        return self._displace(idle, decision)

    def _borrow(self, idle: list[WeightManager[Any, Any]], decision: Decision) -> bool:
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
        if not lender.give_up(decision.shortfall):
            lender.unload()
        return True

    def _displace(self, idle: list[WeightManager[Any, Any]], decision: Decision) -> bool:
        """Idle components are sharded so that the claimant's blocks can stay whole. So that none
        need be offloaded, a text encoder moves to RAM, and the others are unloaded."""
        placement = decision.placement
        is_short = self._is_short(decision)
        could_be_whole = placement.sharded and not self._claimant.layout.shard
        shardable = [m for m in idle if m.placement.whole and m.placement.shard > 1]
        if shardable and (is_short or could_be_whole):
            shardable[0].place(shardable[0].placement.with_whole(0))
            return True
        if not (idle and is_short):
            return False
        lender = idle[0]
        if lender.component.precedence is Precedence.TEXT_ENCODER:
            # A block's worth at least, since offloading hides how much is lacking.
            block = max(placement.blocks, default=0) / len(decision.shortfall)
            if lender.give_up([max(size, block) for size in decision.shortfall]):
                return True
        lender.unload()
        return True

    def _is_short(self, decision: Decision) -> bool:
        offloads_more = decision.placement.offloaded > self._claimant.smallest.offloaded
        return bool(decision.lacking) or offloads_more

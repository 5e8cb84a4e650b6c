"""Measures the memory that a component could have on each worker."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import comfy.model_management

from ..planner.inputs import Room
from ..protocol.api import WorkerApi
from ..protocol.request import Request
from .accounts import spare_ram

if TYPE_CHECKING:
    from .weight_manager import WeightManager


def room_of(weights: WeightManager[Any, Any], merging_bytes: float = 0) -> Room:
    """It counts what the component has already."""
    memory = comfy.model_management
    memory.soft_empty_cache()  # what this process has cached is not free for a worker
    extra = memory.extra_reserved_memory()
    aside = max(merging_bytes + extra, memory.minimum_inference_memory())
    rooms = weights.requests.send(Request(WorkerApi.room, weights.id))
    unseen = weights.runtime.accounts.unseen_by_workers()
    others = weights.runtime.residents.rest_of_job(weights)
    return Room(
        wanted=sum(other.missing_bytes() for other in others),
        others_peak=max((other.peak_bytes() for other in others), default=0),
        free=tuple(room - ours - aside for room, ours in zip(rooms, unseen, strict=True)),
        reserve=aside - extra,
        ram=spare_ram() + (sum(weights.ram_bytes()) if weights.holds_blocks else 0),
    )


def room_without_idle(weights: WeightManager[Any, Any]) -> Room:
    """What it would have if all idle components gave way."""
    room = room_of(weights)
    for other in weights.runtime.residents.idle(besides=weights):
        free = (size + other.placement.resting_bytes(w) for w, size in enumerate(room.free))
        room = replace(room, free=tuple(free))
    return room

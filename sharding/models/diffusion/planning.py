"""What a sampling run asks the planner, beside the schedule of each step."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...host.placed_weights import GUESSED_WORK
from ...host.weight_manager import WeightManager
from ...layout import Degrees
from ...planner import search, teams
from ...planner.inputs import Room, Workload
from ...planner.schedule import Schedule
from .messages import ForwardInputs, ForwardOutputs

_TOKEN_COUNTS = range(64, 1 << 21, 64)
"""The lengths of call that `most_activations` considers."""


class Planning:
    """It keeps its answers for one run. They count on the room that idle models would give up."""

    def __init__(self, weights: WeightManager[ForwardInputs, ForwardOutputs]) -> None:
        self._weights = weights
        self._most_activations: dict[Workload, float] = {}
        self._side_by_side_pays: dict[Workload, bool] = {}
        self._how_many: dict[Hashable, int] = {}

    @functools.cached_property
    def _room(self) -> Room:
        """It is measured once, since that waits for all workers."""
        return self._weights.room_without_idle()

    def on_one_worker(self) -> Schedule:
        """Schedules a small call, such as one that prepares a prompt. It moves no weights that are
        on the devices, since the run's first step is to decide where they rest."""
        weights = self._weights
        weights.store_postponed(GUESSED_WORK)
        weights.wake()
        workers = weights.layout.workers
        holders = (w for w in range(workers) if weights.placement.holds_all(w, workers))
        return Schedule(
            degrees=Degrees(replicas=workers, ring=1, ulysses=1),
            parts=(1,),
            busy_replicas=(next(holders, 0),),
            shares=(1,) * workers,
        )

    def side_by_side_pays(self, work: Workload) -> bool:
        """Whether the calls of `work` end sooner at once than in turn."""
        if work not in self._side_by_side_pays:
            weights = self._weights
            self._side_by_side_pays[work] = search.side_by_side_pays(
                weights.pool.machine,
                weights.sizes,
                weights.layout,
                weights.under_patches(work),
                self._room,
            )
        return self._side_by_side_pays[work]

    def how_many(self, works: Sequence[Workload], merged: Sequence[Hashable]) -> int:
        """How many of these samplers are to run side by side. See `teams.how_many`."""
        key = (*works, *merged)
        if key not in self._how_many:
            weights = self._weights
            self._how_many[key] = teams.how_many(
                weights.pool.machine,
                weights.sizes,
                weights.layout,
                [*map(weights.under_patches, works)],
                merged,
                self._room,
            )
        return self._how_many[key]

    def most_activations(self, like: Workload) -> float:
        """The most activations, by ComfyUI's estimate, for which there is room in a call `like`
        this one, with any number of tokens."""
        if like not in self._most_activations:
            weights = self._weights
            machine = weights.pool.machine
            room = self._room
            merging = weights.under_patches(like)
            bytes_per_token = like.piece_bytes / like.tokens

            def is_too_large(tokens: int) -> bool:
                work = replace(merging, tokens=tokens, piece_bytes=bytes_per_token * tokens)
                return not search.fits(machine, weights.sizes, weights.layout, work, room)

            tokens = _TOKEN_COUNTS.step * bisect.bisect_left(_TOKEN_COUNTS, True, key=is_too_large)
            self._most_activations[like] = sum(like.pieces) * bytes_per_token * tokens
        return self._most_activations[like]

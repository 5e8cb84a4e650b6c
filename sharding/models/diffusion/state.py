"""The patches' state during one sampling run: which workers have it, and what they change.

ComfyUI's process always has all of it but the large tensors. So a worker that has missed a change
needs no special care: the cache is begun anew, with the state as it is by then.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...changes.snapshot import Snapshot
from ...errors import WorkerError
from ...host.weight_manager import WeightManager
from ...protocol.messages import Serialized
from .cache import CacheSender
from .messages import CacheUpdate, ForwardOutputs, ModelCall, Prediction

_MOST_DISCARDED = 2
"""The steps of a run that may be computed in vain, before its prompts run in turn for good."""


class StateChanged(Exception):
    """A patch has changed its state in calls that ran out of stock's order. Their results and
    their changes have been dropped, so that they can be run again in turn."""

    def __init__(self, patch: str) -> None:
        super().__init__(patch)
        self.patch = patch


class RunState:
    def __init__(
        self,
        weights: WeightManager[Any, Any],
        snapshot: Snapshot,
        device: torch.device,
        shared: Mapping[Hashable, Any],
        aliases: Mapping[int, Hashable],
    ) -> None:
        self._weights = weights
        self._snapshot = snapshot
        self._arguments = (device, shared, aliases)
        self._cache: CacheSender | None = None
        self._holder = 0
        """The rank of a worker that has every kept tensor."""
        self.stale_ranks = frozenset[int]()
        self._has_changed = False
        self._discarded = 0
        self.steps_in_turn = 0
        """How many steps on end, with this one, have run their prompts in turn for a patch."""

    def begin_step(self) -> bool:
        """Returns whether its prompts may run side by side. A kept tensor might change unseen."""
        keeps_tensors = self._cache is not None and self._cache.mirror.has_kept_tensors
        must_wait = self._has_changed or keeps_tensors or self._discarded >= _MOST_DISCARDED
        self.steps_in_turn = self.steps_in_turn + 1 if must_wait else 0
        return not must_wait

    def pack(
        self, calls: Sequence[ModelCall], ranks: Sequence[int]
    ) -> tuple[list[Serialized[ModelCall]], CacheUpdate]:
        """`ranks` are the workers that are to compute."""
        if self.stale_ranks.intersection(ranks):
            self.close()
        if self._cache is None:
            self._cache = CacheSender(*self._arguments, fetch=self._fetch)
        return self._cache.pack(calls)

    def take_changes(self, outputs: Sequence[ForwardOutputs], rank: int) -> None:
        """`outputs` are every worker's, and that of `rank` has the changes."""
        assert self._cache
        first = outputs[rank]
        self._has_changed = bool(first.state)
        self.stale_ranks |= {r for r, o in enumerate(outputs) if o.state_count != first.state_count}
        if first.state:
            self._holder = rank
            self._snapshot.apply(self._cache.mirror.read(first.state))

    def require_unchanged(
        self,
        calls: Sequence[ModelCall],
        predictions: Sequence[Prediction],
        outputs: Sequence[ForwardOutputs],
        patch: str,
    ) -> None:
        """If this raises `StateChanged`, the next call finds the state as these calls did."""
        pairs = zip(calls, predictions, strict=True)
        has_drawn = any(call.generators != prediction.generators for call, prediction in pairs)
        if has_drawn or any(output.state_count is not None for output in outputs):
            self._discarded += 1
            self.steps_in_turn = self._discarded
            self.close()
            raise StateChanged(patch)

    def close(self) -> None:
        cache = self._cache
        self._cache = None
        self.stale_ranks = frozenset()
        if cache:
            if cache.mirror.has_kept_tensors:
                self._snapshot.forget_replaced()
            # Workers that fail here have lost the tensors, which is said if they are ever read.
            with contextlib.suppress(WorkerError):
                cache.close(can_fetch=self._weights.is_loaded)

    def abandon(self) -> None:
        """For workers that have been started anew."""
        if self._cache:
            self._cache.close(can_fetch=False)
        self._cache = None
        self.stale_ranks = frozenset()

    def _fetch(self, numbers: Sequence[int]) -> list[Serialized[Tensor]]:
        return self._weights.kept(self._holder, numbers)

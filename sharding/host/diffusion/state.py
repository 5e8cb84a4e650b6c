"""The patches' state during one sampling run: which workers have it, and what they change.

ComfyUI's process always has all of it but the large tensors. So a worker that has missed a change
needs no special care: the cache is begun anew, with the state as it is by then.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...components.diffusion.cache import CacheSender
from ...components.diffusion.messages import CacheUpdate, ForwardOutputs, ModelCall
from ...errors import WorkerError
from ...protocol.messages import Serialized
from ..tampering import Snapshot
from ..weight_manager import WeightManager


class RunState:
    def __init__(
        self,
        weights: WeightManager[Any, Any],
        snapshot: Snapshot,
        device: Any,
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

    @property
    def may_be_changing(self) -> bool:
        """Whether the latest call has changed it, or the next might do so unseen."""
        return self._has_changed or bool(self._cache and self._cache.mirror.has_kept_tensors)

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

    def discard_changes(self) -> None:
        """The next call then finds the state as it was before the last."""
        self._has_changed = True
        self.close()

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

"""The patches' state during one sampling run: which workers have it, and what they change.

ComfyUI's process always has all of it but the large tensors. So a worker that has missed a change
needs no special care: the cache is begun anew, with the state as it is by then.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ...changes.detector import Detector
from ...changes.mirror.kept import SentPiece
from ...changes.mirror.quiet import NodeCodeWatcher
from ...changes.mirror.watch import NotMirrored
from ...errors import PatchError, WorkerError
from ...host.run import Run
from ...protocol.messages import Serialized
from ...split.attention import OPTIONS
from . import options
from .cache import CacheSender
from .messages import (
    CacheUpdate,
    ForwardOutputs,
    KeptQuestion,
    ModelCall,
    StoredQuestion,
)

_MOST_DISCARDED = 2
"""The steps of a run that may be computed in vain, before its prompts run in turn for good."""
_QUICKLY_READ = 1 << 26
"""Up to this many bytes, a checksum of what the patches hold costs less than watching for nodes."""


class StateChanged(Exception):
    """A patch has changed its state in calls that ran out of stock's order. Their results and
    their changes have been dropped, so that they can be run again in turn."""

    def __init__(self, patch: str) -> None:
        super().__init__(patch)
        self.patch = patch


class RunState:
    def __init__(
        self,
        run: Run[Any, Any],
        detector: Detector,
        device: torch.device,
        shared: Mapping[Hashable, Any],
        aliases: Mapping[int, Hashable],
    ) -> None:
        self._run = run
        self._detector = detector
        self._arguments = (device, shared, aliases)
        self._cache: CacheSender | None = None
        self._watcher: NodeCodeWatcher | None = None
        self._given_options: dict[str, Any] = {}
        self._awaits_changes = False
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
        self, calls: Sequence[ModelCall], ranks: Sequence[int], is_patched: bool
    ) -> tuple[list[Serialized[ModelCall]], CacheUpdate]:
        """`ranks` are the workers that are to compute, and `is_patched` is whether a node's code
        runs there. Unless `take_changes` follows, the calls leave the state as it was."""
        is_quiet = self._remove_watcher()
        self._given_options = calls[0].given_options
        is_in_step = not (self._awaits_changes or self.stale_ranks.intersection(ranks))
        self._awaits_changes = is_patched
        if self._cache and is_in_step:
            with contextlib.suppress(NotMirrored):
                return self._cache.pack(calls, is_patched, is_quiet)
        self.close()
        self._cache = CacheSender(*self._arguments, workers=self)
        return self._cache.pack(calls, is_patched, is_quiet=False)

    def take_changes(self, outputs: Sequence[ForwardOutputs], rank: int) -> None:
        """`outputs` are every worker's, and that of `rank` has the changes."""
        assert self._cache
        first = outputs[rank]
        try:
            edits = dict(self._cache.mirror.read(first.state))
        except Exception as error:  # unpickling runs the object's own code
            message = f"A patch keeps a value that ComfyUI's process cannot take: {error}."
            raise PatchError(message) from error
        if self._awaits_changes:
            self._has_changed = bool(first.state)
        self._awaits_changes = False
        self.stale_ranks |= {r for r, o in enumerate(outputs) if o.state_count != first.state_count}
        for edit in filter(None, (first.options, edits.pop(OPTIONS, None))):
            options.apply(edit, self._given_options)
        self._given_options = {}
        if first.state:
            self._holder = rank
            self._detector.apply(edits)
        if self._cache.mirror.ram_bytes > _QUICKLY_READ:
            self._watcher = NodeCodeWatcher()

    def require_unchanged(
        self,
        calls: Sequence[ModelCall],
        generators: Sequence[dict[str, bytes] | None],
        outputs: Sequence[ForwardOutputs],
        patch: str,
    ) -> None:
        """`generators` are those after each call. If this raises `StateChanged`, the next call
        finds the state as these calls did."""
        has_drawn = [call.generators for call in calls] != list(generators)
        if has_drawn or any(output.state_count is not None for output in outputs):
            self._discarded += 1
            self.steps_in_turn = self._discarded
            self.close()
            raise StateChanged(patch)

    def close(self, is_lazy: bool = False) -> None:
        """Afterwards the patches can run here: their kept tensors are ordinary ones. If it
        `is_lazy`, each becomes one at its first use, and takes no memory on a device until then."""
        self._remove_watcher()
        cache = self._cache
        self._cache = None
        self.stale_ranks = frozenset()
        if cache:
            if cache.mirror.has_kept_tensors:
                self._detector.forget_replaced()
            # Workers that fail here have lost the tensors, which is said if they are ever read.
            with contextlib.suppress(WorkerError):
                cache.close(self._run.is_loaded, is_lazy)

    def abandon(self) -> None:
        """For workers that have been started anew."""
        self._remove_watcher()
        if self._cache:
            self._cache.close(can_fetch=False)
        self._cache = None
        self.stale_ranks = frozenset()

    def kept(self, numbers: Sequence[int], undone_call: int | None) -> list[SentPiece]:
        return self._run.kept(self._holder, KeptQuestion(numbers, undone_call))

    def stored(self, checksums: Sequence[str]) -> Iterable[str]:
        for rank in range(self._run.layout.workers):
            checksums = checksums and self._run.kept(rank, StoredQuestion(checksums))
        return checksums

    def _remove_watcher(self) -> bool:
        """Returns whether no node's code has run here since the last call."""
        watcher = self._watcher
        self._watcher = None
        return watcher is not None and watcher.remove()

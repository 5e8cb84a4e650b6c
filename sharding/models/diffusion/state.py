"""Pickles a sampling run's calls in ComfyUI's process, and tracks what the workers keep of them.

A prompt or a patch is sent once, and `changes.mirror` keeps a patch's state the same at both ends.
ComfyUI's process always has all of it but the large tensors. So a worker that has missed a change
needs no special care: the cache is begun anew, with the state as it is by then.
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.detector import Detector
from ...changes.mirror.ends import HostEnd, Update, Workers
from ...changes.mirror.kept import SentPiece
from ...changes.mirror.quiet import NodeCodeWatcher
from ...changes.mirror.store import IDLE_BYTES, IDLE_CALLS
from ...changes.mirror.watch import NotMirrored, ram_bytes
from ...changes.serialize import describe, node_code_by_value, opaque_objects
from ...changes.verdict import NeedsStock
from ...errors import PatchError, ShardweaveError, WorkerError
from ...host.run import Run
from ...protocol.messages import Serialized
from ...split.attention_arguments import OPTIONS
from . import options
from .messages import (
    CacheUpdate,
    ForwardOutputs,
    KeptQuestion,
    ModelCall,
    StoredQuestion,
)

_SMALLEST_KEPT = 1 << 14
"""A smaller tensor is simply sent with each call."""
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
        self._cache: _CacheSender | None = None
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

    @property
    def is_steady(self) -> bool:
        """Whether the latest call has left the patches as they were. A kept tensor might change
        unseen."""
        return not (self._has_changed or (self._cache and self._cache.mirror.has_kept_tensors))

    def begin_step(self) -> bool:
        """Returns whether its prompts may run side by side."""
        must_wait = not self.is_steady or self._discarded >= _MOST_DISCARDED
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
        self._cache = _CacheSender(*self._arguments, workers=self)
        return self._cache.pack(calls, is_patched, is_quiet=False)

    def take_changes(self, outputs: Mapping[int, ForwardOutputs], rank: int) -> None:
        """`outputs` are the workers' by rank, and that of `rank` has the changes."""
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
        self.stale_ranks |= {r for r, o in outputs.items() if o.state_count != first.state_count}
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
        outputs: Iterable[ForwardOutputs],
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
        """Forgets what the workers kept, since they have been started anew."""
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


@dataclass
class _KeptTensor:
    number: int
    data: bytes
    last_use: int


@dataclass
class _Patch:
    label: str
    value: Any
    last_use: int


class _CacheSender:
    def __init__(
        self,
        device: torch.device,
        shared: Mapping[Hashable, Any],
        aliases: Mapping[int, Hashable],
        workers: Workers,
    ) -> None:
        """`aliases` name further objects by their `id`, as one of the `shared_objects`."""
        self._device = device
        self._numbers = itertools.count()
        self._uses = 0
        self._tensors: list[_KeptTensor] = []
        self._new_tensors: dict[int, Serialized[bytes]] = {}
        self._patches: dict[int, _Patch] = {}
        self.mirror = HostEnd(device, shared, workers)
        self.mirror.names.update(aliases)
        self._shared_names = dict(self.mirror.names)

    def pack(
        self, calls: Sequence[ModelCall], is_patched: bool, is_quiet: bool
    ) -> tuple[list[Serialized[ModelCall]], CacheUpdate]:
        """`is_patched` says that a node's code runs on the workers, and `is_quiet` that none has
        run here since the last call. After an error, the sender is out of step."""
        self._uses += 1
        writable = [each for call in calls if is_patched for each in options.writable_in(call)]
        for label, value in (*itertools.chain(*map(_patches_in, calls)), *writable):
            self._patches[id(value)] = _Patch(label, value, self._uses)
        self._patches = {k: p for k, p in self._patches.items() if self._is_in_use(p)}
        if is_quiet:  # stock's own samplers write to what they put in the options
            is_quiet = not any(
                isinstance(v, Tensor) and ram_bytes(v) for v in tree_leaves(writable)
            )
        patches = self._write_patches(is_quiet)
        mirrors = is_patched and options.has_reader()
        calls = [replace(call, given_options={}, mirrors_options=mirrors) for call in calls]
        packed = [self._write_call(call, self.mirror.names) for call in calls]
        update = CacheUpdate(
            is_first=self._uses == 1,
            tensors=self._new_tensors,
            dropped_tensors=self._drop_idle_tensors(),
            patches=patches,
            is_step=not calls[0].method,
        )
        self._new_tensors = {}
        return packed, update

    def close(self, can_fetch: bool, is_lazy: bool = False) -> None:
        self._patches.clear()
        self.mirror.close(can_fetch, is_lazy)

    def keep(self, data: bytes) -> _KeptTensor:
        # By content, since ComfyUI joins the conditioning into new tensors at every step.
        kept = next((kept for kept in self._tensors if kept.data == data), None)
        if kept is None:
            kept = _KeptTensor(next(self._numbers), data, self._uses)
            self._tensors.append(kept)
            self._new_tensors[kept.number] = Serialized(data)
        kept.last_use = self._uses
        return kept

    def _write_call(self, call: ModelCall, names: Mapping[int, Hashable]) -> Serialized[ModelCall]:
        file = io.BytesIO()
        _CallWriter(self, file, self._device, names).dump(call)
        return Serialized(file.getvalue())

    def _drop_idle_tensors(self) -> list[int]:
        idle_bytes = 0
        dropped = []
        for kept in sorted(self._tensors, key=lambda kept: -kept.last_use):
            idle_calls = self._uses - kept.last_use
            if idle_calls:
                idle_bytes += len(kept.data)
            if idle_calls > IDLE_CALLS or idle_bytes > IDLE_BYTES:
                dropped.append(kept.number)
        self._tensors = [kept for kept in self._tensors if kept.number not in dropped]
        return dropped

    def _is_in_use(self, patch: _Patch) -> bool:
        """Code may come again. Data that a patch has replaced will not, and may be large."""
        return self._uses - patch.last_use <= (IDLE_CALLS if callable(patch.value) else 0)

    def _write_patches(self, is_quiet: bool) -> Update:
        try:
            return self.mirror.write([patch.value for patch in self._patches.values()], is_quiet)
        except (ShardweaveError, NotMirrored):
            raise
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            failing = next((p for p in self._patches.values() if not self._pickles(p.value)), None)
            name = f"{describe(failing.value)} in {failing.label}" if failing else "A patch"
            reason = f"{name} cannot be sent to the workers ({error})."
            raise NeedsStock(reason, failing and failing.value) from error

    def _pickles(self, value: Any) -> bool:
        try:
            with node_code_by_value():
                serialize.dumps(value, self._device, self._shared_names)
        except Exception:
            return False
        return True


class _CallWriter(serialize.Writer):
    def __init__(
        self,
        sender: _CacheSender,
        file: io.BytesIO,
        device: torch.device,
        names: Mapping[int, Hashable],
    ) -> None:
        super().__init__(file, device, names)
        self._sender = sender

    def carry(self, data: bytes) -> object:
        if len(data) < _SMALLEST_KEPT:
            return data
        return serialize.Reference(("tensor", self._sender.keep(data).number))


def _patches_in(call: ModelCall) -> Iterator[tuple[str, Any]]:
    for name, value in call.arguments.items():
        yield from opaque_objects(value, name)
    yield from call.objects.items()
    yield from ((f"a hook on {hook.path}", hook.function) for hook in call.hooks)
    yield from ((".".join(place), value) for place, value in call.code.items())
    yield from opaque_objects(call.injections, "injections")
    yield from opaque_objects(call.weight_functions, "weight_wrapper_patches")

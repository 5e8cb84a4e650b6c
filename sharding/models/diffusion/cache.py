"""What the workers keep during a sampling run: unchanged inputs, and patches with their state.

`CacheSender`, in ComfyUI's process, sends each of them once, and later calls name it by a number.
`CacheReceiver` is the other end. `changes.mirror` keeps the patches' state the same at both.
"""

from __future__ import annotations

import gc
import io
import itertools
import random
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.mirror.ends import HostEnd, Update, WorkerEnd, Workers
from ...changes.mirror.store import IDLE_BYTES, IDLE_CALLS, Store
from ...changes.mirror.watch import Edit, NotMirrored, edit_between, ram_bytes
from ...changes.serialize import describe, node_code_by_value, opaque_objects
from ...changes.verdict import NeedsStock
from ...errors import ShardweaveError
from ...protocol.messages import Serialized
from ...split.attention import OPTIONS
from . import options
from .messages import CacheUpdate, KeptQuestion, ModelCall, StoredQuestion

_SMALLEST_KEPT = 1 << 14


def shared_objects(modules: Mapping[str, Any], patcher: Any, entry: Any) -> dict[Hashable, Any]:
    """What a patch may hold on to that means each process's own, by a name common to all.
    `entry` is the network's method that the workers compute."""
    shared: dict[Hashable, Any] = {("module", k): m for k, m in modules.items()}
    shared["patcher"] = patcher
    shared["forward"] = entry
    # The global generators, whose state travels with each call. `from random import gauss` is a
    # method of one.
    shared["torch"] = torch.default_generator
    shared["random"] = vars(random)["_inst"]
    shared["numpy"] = vars(numpy.random.mtrand)["_rand"]
    return shared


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


class CacheSender:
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


class CacheReceiver:
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        self._device = device
        self._shared = shared
        self._tensors: dict[Hashable, Any] = {}
        self.store = Store(device)
        self.mirror = WorkerEnd(device, shared, self.store)
        self.plain_options: Edit | None = None
        """See `noting_options`."""

    def update(self, update: CacheUpdate) -> None:
        if update.is_first:
            self._forget()
        for number, sent in update.tensors.items():
            self._tensors["tensor", number] = sent.data
        for number in update.dropped_tensors:
            del self._tensors["tensor", number]
        self.mirror.read(update.patches)
        if update.is_step:
            self.store.note_call()

    def end_run(self) -> None:
        self.store.end_run()
        self._forget()

    def answer(self, question: KeptQuestion | StoredQuestion) -> list[Any]:
        if isinstance(question, StoredQuestion):
            return self.store.intact(question.checksums)
        return self.mirror.kept(question.numbers, question.undone_call)

    @contextmanager
    def noting_options(self, call: ModelCall, edits: dict[Hashable, Edit]) -> Iterator[None]:
        """What is set inside on the call's options goes to `plain_options`, or else to `edits`."""
        before = dict(call.arguments[OPTIONS])
        yield
        edit = edit_between(before, call.arguments[OPTIONS])
        self.plain_options, rest = options.divided(edit, call.mirrors_options)
        if rest.values:
            edits[OPTIONS] = rest

    def open(self, call: Serialized[ModelCall]) -> ModelCall:
        return serialize.loads(call, self._device, ChainMap(self._tensors, self.mirror.objects))

    def _forget(self) -> None:
        had_patches = self.mirror.count > 0
        self._tensors = {}
        self.mirror = WorkerEnd(self._device, self._shared, self.store)
        if had_patches:
            # Their code has cycles. Left alive, it would hold the stored values, and cloudpickle
            # would take an old class, with its old attributes, for one that is sent again.
            gc.collect()


class _CallWriter(serialize.Writer):
    def __init__(
        self,
        sender: CacheSender,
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

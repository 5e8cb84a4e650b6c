"""What a worker keeps during a sampling run: unchanged inputs, and patches with their state.

ComfyUI's process sends each of them once, from `state.py`, and later calls name it by a number.
"""

from __future__ import annotations

import gc
import random
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from ...changes import serialize
from ...changes.mirror.ends import WorkerEnd
from ...changes.mirror.store import Store
from ...changes.mirror.watch import Edit, edit_between
from ...protocol.messages import Serialized
from ...split.attention_arguments import OPTIONS
from . import options
from .messages import CacheUpdate, KeptQuestion, ModelCall, StoredQuestion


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

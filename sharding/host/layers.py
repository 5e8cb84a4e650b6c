"""Keeps a borrowed model's layers usable in ComfyUI's process, for the length of a run.

Stock calls some there to prepare a prompt, and nodes call or read others. Such a weight is read
and merged when it is first used. A block's weights are too large for that: stock takes over.
Only while stock repeats a failed call are they read too, one block at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..changes.bulk import BulkWatch
from ..changes.mirror.watch import checksum
from ..changes.verdict import NeedsStock
from ..errors import AbsentWeightError
from ..monkeypatch import StandIn, on_each, on_instance
from ..protocol.messages import OUTSIDE
from ..tensors import packed
from ..tensors.deferred import plain
from ..tensors.weights import Absent, Slot
from ..weights.merge import WeightPatches, merged
from ..weights.skeleton import Skeleton


class HostLayers:
    """Between `lending`s, an `Absent` that a node has kept stands for the model's own weight."""

    def __init__(self, skeleton: Skeleton, slots: dict[str, Slot]) -> None:
        """`slots` are those of stock's model, and `skeleton` is the workers' copy of it."""
        self._skeleton = skeleton
        self._slots = slots
        self._keys: dict[Module, list[str]] = defaultdict(list)
        for key, slot in slots.items():
            self._keys[slot.module].append(key)
        self._tables = BulkWatch[Module]()
        for slot in {id(slot.table): slot for slot in slots.values()}.values():
            self._tables.add(slot.module, slot.table)
        self._replaced: dict[str, Tensor] = {}
        """The weights that nodes have put in the slots during the run."""
        self._source = _Source(slots)
        self._absent: dict[str, Tensor] = {}
        self._device: torch.device | None = None
        self.lent: dict[str, Tensor] = {}
        """What the slots held when the run began, but for the weights that nodes had edited."""
        self._ours: dict[str, Tensor] = {}
        """What those slots hold now, unless a node has replaced it."""
        self._read: dict[str, tuple[Tensor, object]] = {}
        """The weights that have been used here, each with a checksum, which shows a write."""
        self._patches = WeightPatches()
        self._may_leave = True
        self._failure: Exception | None = None
        """The workers' error in the call that stock is repeating."""
        self._unread_blocks: set[str] = set()
        self._block = OUTSIDE
        """The one block whose weights that call may read."""

    @property
    def are_for_stock(self) -> bool:
        return self._failure is not None

    @property
    def modules(self) -> Iterable[Module]:
        """The modules that have weights of their own."""
        return self._keys.keys()

    @property
    def used(self) -> Iterable[str]:
        """The keys of the weights that this process has read in the present run."""
        return self._read.keys()

    @contextmanager
    def lending(self, run: Any, edited: dict[str, Tensor]) -> Iterator[None]:
        """`run` is the `BorrowedRun`."""
        if run.device != self._device:
            self._device = run.device
            self._absent = {key: self._stand_in(key) for key in self._slots}
        # A call of a `Slot`'s method for each weight would cost a short run more than its model.
        self.lent = {
            key: slot.table[slot.name]
            for key, slot in self._slots.items()
            if key not in edited and slot.name in slot.table and slot.table[slot.name] is not None
        }
        self._ours = {key: self._absent[key] for key in self.lent}
        self._source.fetch = StandIn(self._fetch, run)
        self._source.first = self.lent
        for key, absent in self._ours.items():
            slot = self._slots[key]
            slot.table[slot.name] = absent
        self._tables.changed()  # none of that is a node's
        calls = {module: StandIn(self._call, run, module) for module in self._keys}
        with ExitStack() as self._undo, on_each("_call_impl", calls):
            try:
                yield
            finally:
                for key, ours in self._ours.items():
                    slot = self._slots[key]
                    if slot.name in slot.table and slot.table[slot.name] is ours:
                        slot.table[slot.name] = self.lent[key]
                self._source.fetch = None
                self._source.first = {k: t for k, t in self.lent.items() if type(t) is not Absent}
                self._ours = {}
                self._replaced = {}
                self._read = {}
                self._patches = WeightPatches()

    def reset(self, patches: WeightPatches, shapes: dict[str, tuple[int, ...]]) -> None:
        """Frees the layers. `shapes` are those that `patches` change: FLUX's control LoRAs widen
        the input layer, and ComfyUI reads that to decide what to feed it."""
        self._patches = patches
        written = self._written()
        self._read = {key: self._read[key] for key in written}
        for key, ours in self._ours.items():
            is_free = ours is self._absent[key] and key not in shapes
            if not is_free and key not in written and self._slots[key].peek() is ours:
                self._put(
                    key, self._stand_in(key, shapes[key]) if key in shapes else self._absent[key]
                )

    def changed(self) -> dict[str, Tensor]:
        """The weights that nodes have written to or replaced during the run, by key."""
        for module in self._tables.changed():
            for key in self._ours.keys() & self._keys[module]:
                tensor = self._slots[key].peek()
                known = (self._ours[key], self._absent[key], self.lent[key])
                self._replaced.pop(key, None)
                if tensor is not None and id(tensor) not in map(id, known):
                    self._replaced[key] = tensor
        return {**self._written(), **self._replaced}

    @contextmanager
    def without_leaving(self) -> Iterator[None]:
        """Inside, what only stock could compute here raises `AbsentWeightError`."""
        self._may_leave = False
        try:
            yield
        finally:
            self._may_leave = True

    @contextmanager
    def for_stock(self, failure: Exception, with_blocks: bool) -> Iterator[None]:
        """Encloses stock's repeat of a failed call. Each block may be read once, if `with_blocks`.
        Where the call needs more, the run leaves, and its notice names the `failure`."""
        self._failure = failure
        self._unread_blocks = set(self._skeleton.blocks if with_blocks else ())
        try:
            yield
        finally:
            self._failure = None
            self._unread_blocks = set()
            self._turn_to(OUTSIDE)

    def _may_read(self, key: str) -> bool:
        unit = self._skeleton.unit_of(key)
        if unit in self._unread_blocks:
            self._unread_blocks.remove(unit)
            self._turn_to(unit)
        return unit in (OUTSIDE, self._block)

    def _turn_to(self, block: str) -> None:
        """Frees the weights of the block before."""
        keys = self._skeleton.units[self._block] if self._block != OUTSIDE else ()
        for key in self._read.keys() & keys:
            del self._read[key]
            if self._slots[key].peek() is self._ours[key]:
                self._put(key, self._absent[key])
        self._block = block

    def _stand_in(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        recipe = self._skeleton.weights[key].recipe
        assert self._device
        absent = Absent(key, shape or recipe.shape, recipe.dtype, self._device)
        vars(absent)["fetch"] = self._source.get
        return self._slots[key].adopt(absent)

    def _put(self, key: str, tensor: Tensor) -> None:
        self._ours[key] = tensor
        self._slots[key].set(tensor)

    def _call(self, run: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
        """torch's `Module.__call__` arrives here, for each module that has weights of its own."""
        if run.is_active:
            self._load(run, module)
        return type(module)._call_impl(module, *args, **kwargs)

    def _load(self, run: Any, module: Module) -> None:
        skeleton = self._skeleton
        keys = [key for key in self._keys[module] if key in self._ours]
        patcher = run.patcher
        for key in keys:
            twin = skeleton.slots[key].module
            if not self._may_read(key):
                return self._leave(run, "Its blocks are called directly, in ComfyUI's process.")
            has_function = (
                patcher.injections or skeleton.prefix + key in patcher.weight_wrapper_patches
            )
            kind = type(module).__qualname__
            is_alike = kind == type(twin).__qualname__ or kind.startswith(f"{packed.OPERATIONS}.")
            if has_function or not is_alike:
                return self._leave(run, f"The layer of {key} is called in ComfyUI's process.")
        for key in keys:
            weight = self._fetch(run, key)
            if run.is_active and self._slots[key].peek() is self._ours[key]:
                self._put(key, weight)
        casts = patcher.force_cast_weights or patcher.is_dynamic()
        if run.is_active and casts and not getattr(module, "comfy_cast_weights", True):
            self._undo.enter_context(on_instance(module, comfy_cast_weights=True))
        return None

    def _fetch(self, run: Any, key: str) -> Tensor:
        if not self._may_read(key):
            self._leave(run, f"A node uses the weight {key} in ComfyUI's process.")
        run.or_stock(run.sync_weights, lambda: None)  # which hooks are active may have changed
        if not run.is_active:
            return self._source.get(key)
        if key not in self._read:
            with self._skeleton.reading(), torch.no_grad():
                weight = merged(self._skeleton, key, self._patches, run.device)
                tensor = self._slots[key].adopt(plain(weight.load(run.device)))
            self._read[key] = (tensor, checksum(tensor))
        return self._read[key][0]

    def _leave(self, run: Any, reason: str) -> None:
        if not self._may_leave:
            raise AbsentWeightError(reason)
        run.leave(self._failure or NeedsStock(reason))

    def _written(self) -> dict[str, Tensor]:
        return {k: tensor for k, (tensor, mark) in self._read.items() if checksum(tensor) != mark}


class _Source:
    """What the `Absent`s hold. It is apart from `HostLayers`, since a cycle through them would
    delay the model's unloading."""

    def __init__(self, slots: dict[str, Slot]) -> None:
        self._slots = slots
        self.fetch: Callable[[str], Tensor] | None = None
        self.first: dict[str, Tensor] = {}

    def get(self, key: str) -> Tensor:
        if self.fetch:
            return self.fetch(key)
        now = self._slots[key].peek()
        return self.first[key] if now is None or isinstance(now, Absent) else now

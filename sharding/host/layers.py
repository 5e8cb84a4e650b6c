"""Keeps a model's layers usable in ComfyUI's process.

Some nodes move one to a device and call it there, as NAG does with the text embedding for its
negative prompt. Others read a weight outside the blocks, as RES4LYF's patchers do. Each stays in
the file until then.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import AbsentWeightError, PatchError
from ..protocol.messages import OUTSIDE
from ..tensors.views import as_bytes
from ..tensors.weights import take_apart
from ..weights.merge import WeightPatches, merged
from ..weights.skeleton import Skeleton
from ..weights.structure import enclose_other_entries
from .job import Notice


class HostLayers:
    def __init__(
        self, skeleton: Skeleton, device: torch.device, notify: Callable[[Notice], None]
    ) -> None:
        self._notify = notify
        self._skeleton = skeleton
        self._device = device
        self._patches = WeightPatches()
        self._keys: dict[torch.nn.Module, list[str]] = defaultdict(list)
        self._loaded: set[torch.nn.Module] = set()
        self._loads_blocks = True
        self._places: dict[torch.nn.Module, torch.device] = {}
        """Where nodes have moved layers to."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._read: dict[str, tuple[Tensor, list[Tensor]]] = {}
        """The weights that nodes have read, each with a copy of its bytes, to show a write."""
        self._ours = {key: slot.get() for key, slot in skeleton.slots.items()}
        """What each slot holds, unless a node has replaced it."""
        for key, slot in skeleton.slots.items():
            self._keys[slot.module].append(key)
        owner = weakref.ref(self)  # a cycle through the model would delay its unloading

        def before_call(module: torch.nn.Module, _: Any) -> None:
            if layers := owner():
                layers._load(module)

        def read(key: str) -> Tensor:
            if layers := owner():
                return layers._read_weight(key)
            raise AbsentWeightError(f"The model of {key} is gone.")

        self._fetch = read
        for key in skeleton.units[OUTSIDE]:
            vars(self._ours[key])["fetch"] = read

        def around_method(module: torch.nn.Module, method: Any, *args: Any, **kwargs: Any) -> Any:
            before_call(module, args)
            return method(*args, **kwargs)

        def apply(reference: Callable[[], Any], convert: Any, recurse: bool = True) -> Any:
            """Stands in for torch's method behind `to`, `cuda`, `half` and the like."""
            module = reference()
            for part in module.children() if recurse else ():
                part._apply(convert)
            if layers := owner():
                layers._move(module, convert)
            return module

        for module in self._keys:
            module.register_forward_pre_hook(before_call)
            vars(module)["_apply"] = functools.partial(apply, weakref.ref(module))
            # A table of statistics, such as LTX's latent upsampler reads, has no `forward`.
            if type(module).forward is torch.nn.Module.forward and module is not skeleton.network:
                enclose_other_entries(module, functools.partial(around_method, module))

    def reset(self, patches: WeightPatches, shapes: dict[str, tuple[int, ...]]) -> None:
        """Frees the layers. `shapes` are those that `patches` change: FLUX's control LoRAs widen
        the input layer, and ComfyUI reads that to decide what to feed it."""
        self._patches = patches
        keys = {
            *self._shapes,
            *shapes,
            *(k for module in self._loaded for k in self._keys[module]),
        }
        self._loaded.clear()
        self._places.clear()
        self._read = {key: self._read[key] for key in self._written()}
        self._shapes = shapes
        for key in keys:
            recipe = self._skeleton.weights[key].recipe
            slot = self._skeleton.slots[key]
            slot.reshape(shapes.get(key, recipe.shape), recipe.dtype)
            self._clear(key)

    def move_back(self) -> None:
        """As loading a model does, this undoes the moves that nodes have made."""
        if self._places:
            self.reset(self._patches, self._shapes)

    def replaced(self) -> dict[str, Tensor]:
        """The weights that nodes have written to, or put in the place of the file's, by key."""
        slots = self._skeleton.slots
        put = {k: slots[k].get() for k, ours in self._ours.items() if slots[k].get() is not ours}
        return {**self._written(), **put}

    @contextmanager
    def without_blocks(self) -> Iterator[None]:
        """Inside, a layer of a block raises `AbsentWeightError`, and is not loaded."""
        self._loads_blocks = False
        try:
            yield
        finally:
            self._loads_blocks = True

    def _clear(self, key: str) -> None:
        slot = self._skeleton.slots[key]
        if slot.get() is self._ours[key]:
            slot.clear()
            self._ours[key] = slot.get()
            if self._skeleton.unit_of(key) == OUTSIDE:
                vars(slot.get())["fetch"] = self._fetch

    def _read_weight(self, key: str) -> Tensor:
        if key not in self._read:
            with self._skeleton.reading(), torch.inference_mode(False), torch.no_grad():
                weight = merged(self._skeleton, key, self._patches, self._device)
                tensor = self._skeleton.slots[key].adopt(weight.load(torch.device("cpu")))
            self._read[key] = (tensor, [part.clone() for part in _bytes_of(tensor)])
        return self._read[key][0]

    def _written(self) -> dict[str, Tensor]:
        return {
            key: tensor
            for key, (tensor, before) in self._read.items()
            if not all(map(torch.equal, _bytes_of(tensor), before))
        }

    def _move(self, module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
        for key in self._keys[module]:
            slot = self._skeleton.slots[key]
            dtype = slot.get().dtype
            place = self._places.get(module, self._device)
            converted = convert(torch.empty(0, dtype=dtype, device=place))
            if converted.dtype != dtype:
                raise PatchError(
                    f"A node converts the weight {key} to {converted.dtype} in place, which the "
                    "workers cannot honour. Use the stock loader with that node."
                )
            if converted.device != place:
                self._places[module] = converted.device
                self._loaded.discard(module)
                for other in self._keys[module]:
                    self._clear(other)

    def _load(self, module: torch.nn.Module) -> None:
        if module in self._loaded:
            return
        key = self._keys[module][0]
        if self._skeleton.unit_of(key) != OUTSIDE:
            if not self._loads_blocks:
                raise AbsentWeightError(f"{key} is on the workers.")
            file = self._skeleton.mapped.name
            slowdown = "A node runs layers of its blocks in ComfyUI's process, on one device."
            self._notify(Notice(file, slowdown, "Remove that node to save their memory.", file))
        with self._skeleton.reading():
            for key in self._keys[module]:
                slot = self._skeleton.slots[key]
                if slot.get() is self._ours[key]:
                    weight = merged(self._skeleton, key, self._patches, self._device)
                    slot.set(slot.adopt(weight.load(self._places.get(module, self._device))))
                    self._ours[key] = slot.get()
        self._loaded.add(module)


def _bytes_of(weight: Tensor) -> list[Tensor]:
    return [as_bytes(part) for part in take_apart(weight)[1]]

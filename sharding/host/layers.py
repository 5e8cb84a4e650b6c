"""Keeps the small layers outside the blocks usable in ComfyUI's process.

Some nodes call them there, such as a text embedding for a negative prompt. They stay in the file
until then.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import AbsentWeightError
from ..model.merge import WeightPatches, merged
from ..model.skeleton import Skeleton
from ..model.structure import enclose_other_entries
from ..protocol.messages import OUTSIDE


class HostLayers:
    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self._skeleton = skeleton
        self._device = device
        self._patches = WeightPatches()
        self._keys: dict[torch.nn.Module, list[str]] = defaultdict(list)
        self._loaded: set[torch.nn.Module] = set()
        self._loads_blocks = True
        # Nothing says that a model with no plan calls none of its blocks here.
        self._all_keys = skeleton.units[OUTSIDE] if skeleton.plan else list(skeleton.slots)
        for key in self._all_keys:
            self._keys[skeleton.slots[key].module].append(key)
        owner = weakref.ref(self)  # a cycle through the model would delay its unloading

        def before_call(module: torch.nn.Module, _: Any) -> None:
            if layers := owner():
                layers._load(module)

        def around_method(module: torch.nn.Module, method: Any, *args: Any, **kwargs: Any) -> Any:
            before_call(module, args)
            return method(*args, **kwargs)

        for module in self._keys:
            module.register_forward_pre_hook(before_call)
            # A table of statistics, such as LTX's latent upsampler reads, has no `forward`.
            if type(module).forward is torch.nn.Module.forward and module is not skeleton.network:
                enclose_other_entries(module, functools.partial(around_method, module))

    def reset(self, patches: WeightPatches, shapes: dict[str, tuple[int, ...]]) -> None:
        """Frees the layers. `shapes` are those that `patches` change: FLUX's control LoRAs widen
        the input layer, and ComfyUI reads that to decide what to feed it."""
        self._patches = patches
        self._loaded.clear()
        for key in self._all_keys:
            recipe = self._skeleton.weights[key].recipe
            slot = self._skeleton.slots[key]
            slot.reshape(shapes.get(key, recipe.shape), recipe.dtype)
            slot.clear()

    @contextmanager
    def without_blocks(self) -> Iterator[None]:
        """Inside, a layer of a block raises `AbsentWeightError`, and is not loaded."""
        self._loads_blocks = False
        try:
            yield
        finally:
            self._loads_blocks = True

    def _load(self, module: torch.nn.Module) -> None:
        if module in self._loaded:
            return
        key = self._keys[module][0]
        if not self._loads_blocks and self._skeleton.unit_of(key) != OUTSIDE:
            raise AbsentWeightError(f"{key} is on the workers.")
        with self._skeleton.reading():
            for key in self._keys[module]:
                weight = merged(self._skeleton, key, self._patches, self._device)
                slot = self._skeleton.slots[key]
                slot.set(slot.adopt(weight.load(self._device)))
        self._loaded.add(module)

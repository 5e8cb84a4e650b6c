"""Watches the models that ComfyUI loads and unloads, such as a VAE that a patch holds.

Each process loads its own copy, so what loading sets is not mirrored. Loading also moves weights
and merges LoRAs into them. The two copies then differ with good reason, and no write to a weight
can be repeated on the other one.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ..snapshot import LOAD_STATE
from .watch import Attributes, Edit, NotMirrored, fingerprint, ram_bytes

_ON_MODULES = (
    rf"{LOAD_STATE.pattern}|_parameters|_buffers|.*_comfy_model_dtype|device|lowvram_patch_counter"
    r"|current_(patcher|weight_patches_uuid)"
    r"|model_(lowvram|loaded_weight_memory|offload_buffer_memory)"
)
_ON_HOLDERS = {
    "comfy.model_patcher": (
        r"_.*|size|parent|pinned|(hook_)?backup|backup_buffers|cached_hook_patches|current_hooks"
        r"|non_dynamic_delegate_model"
    ),
    "comfy.sd": "size",
    "comfy.weight_adapter.base": "weights",
    "comfy.weight_adapter.bypass": "original_forward",
}
"""By the file of a class of ComfyUI's, the attributes that loading sets on its instances."""
_LOADED = ("current_weight_patches_uuid", "model_loaded_weight_memory")
"""Every load or unload changes one of these, on the module that the patcher holds."""


class Holder(Attributes):
    """Watches all attributes but those that loading sets, which match the pattern `left_out`."""

    def __init__(self, obj: Any, left_out: str) -> None:
        self._left_out = left_out
        super().__init__(obj)

    def _contents(self) -> Mapping[str, Any]:
        return {k: v for k, v in vars(self.obj).items() if not _matches(self._left_out, k)}


class _Weight(NamedTuple):
    values: Hashable
    identity: Hashable
    is_in_ram: bool = False


class ManagedModule(Holder):
    def __init__(self, obj: torch.nn.Module, root: torch.nn.Module, is_on_host: bool) -> None:
        super().__init__(obj, _ON_MODULES)
        self._root = root
        self._is_on_host = is_on_host
        self._loaded = self._loading()
        self._weights = self._read_weights()

    def change(self) -> Edit | None:
        now = self._read_weights()
        has_loaded = self._loading() != self._loaded
        for name in sorted(now.keys() | self._weights.keys()):
            if not self._is_as_before(self._weights.get(name), now.get(name), has_loaded):
                raise NotMirrored(f"the {name} of a layer in {type(self._root).__name__}")
        if not self._is_on_host:
            self._loaded = self._loading()
            self._weights = now
        return super().change()

    def _is_as_before(self, before: _Weight | None, now: _Weight | None, has_loaded: bool) -> bool:
        if before is None or now is None:
            return False
        if self._is_on_host:  # the patch counts on what was loaded here, and may load nothing
            return before.values == now.values and (now.is_in_ram or not before.is_in_ram)
        # A merge puts a new parameter in the old one's place.
        return before.values == now.values or (has_loaded and before.identity != now.identity)

    def _loading(self) -> list[Any]:
        return [vars(self._root).get(name) for name in _LOADED]

    def _read_weights(self) -> dict[str, _Weight]:
        module = self.obj
        both = {**module._parameters, **module._buffers}
        tensors = {name: tensor for name, tensor in both.items() if tensor is not None}
        self.ram_bytes = sum(map(ram_bytes, tensors.values()))
        weights = {
            k: _Weight(fingerprint(v), id(v), v.device.type == "cpu") for k, v in tensors.items()
        }
        functions = (
            *vars(module).get("weight_function", ()),
            *vars(module).get("bias_function", ()),
        )
        of_nodes = tuple(id(each) for each in functions if type(each).__name__ != "LowVramPatch")
        return {**weights, "weight functions": _Weight(of_nodes, of_nodes)}


def roots_of(objects: Iterable[Any]) -> dict[int, torch.nn.Module]:
    """Maps the `id` of each module that ComfyUI loads to the whole model that its patcher holds.
    A layer that a patch holds without its model maps to itself."""
    modules = [obj for obj in objects if issubclass(type(obj), torch.nn.Module)]
    traces = {"comfy_patched_weights", "prev_comfy_cast_weights", "_pin_state"}
    roots = {id(module): module for module in modules if not traces.isdisjoint(vars(module))}
    for root in modules:
        if _LOADED[0] in vars(root):
            roots.update(dict.fromkeys(map(id, root.modules()), root))
    return roots


def holder_watch(obj: Any) -> Holder | None:
    files = (kind.__module__ for kind in type(obj).__mro__)
    left_out = next((_ON_HOLDERS[file] for file in files if file in _ON_HOLDERS), None)
    return Holder(obj, left_out) if left_out else None


@functools.cache
def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None

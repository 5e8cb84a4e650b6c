"""Tells whether a node's real inputs are the ones with which it has run early."""

from __future__ import annotations

import hashlib
import uuid
from operator import attrgetter
from typing import Any

import comfy.model_patcher
import comfy.samplers
import torch
from comfy.nested_tensor import NestedTensor
from torch.utils._pytree import tree_leaves

from .judge import is_stocks

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_OF_A_PATCHER = attrgetter(
    "model", "patches_uuid.int", "model_options", "object_patches", "weight_wrapper_patches",
    "force_cast_weights", "wrappers", "callbacks", "injections", "hook_patches", "forced_hooks",
)  # fmt: skip
_LEFT_BY_A_CANCEL = ("conds", "inner_model", "loaded_models")
"""They stay on a guider, and its next run sets them anew."""
_DEEPEST = 16


class _Same:
    """Equals only that of the same object, and keeps it alive, so that no other gets its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(value: Any) -> object:
    """Stands for a value as it is now. Tensors, plain data and ComfyUI's small objects, such as a
    guider, count by their contents. Models and other packs' objects must be the very same."""
    return _Reader().describe(value, 0)


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def describe(self, value: Any, depth: int) -> object:
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, uuid.UUID):  # a guider labels each of its prompts anew
            return uuid.UUID
        if isinstance(value, list | tuple | dict) and depth < _DEEPEST:
            items = value.items() if isinstance(value, dict) else value
            return type(value), *(self.describe(item, depth + 1) for item in items)
        if id(value) not in self._seen:
            self._seen[id(value)] = _Same(value)  # it may hold itself
            if depth < _DEEPEST:
                self._seen[id(value)] = self._describe_object(value, depth + 1)
        return self._seen[id(value)]

    def _describe_object(self, value: Any, depth: int) -> object:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().reshape(-1).cpu().clone(memory_format=torch.contiguous_format)
            digest = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
            return value.shape, value.dtype, value.device, digest
        if isinstance(value, comfy.model_patcher.ModelPatcher):
            return _Same(value), self.describe(_OF_A_PATCHER(value), depth)
        is_code = callable(value) and not isinstance(value, comfy.samplers.CFGGuider)
        if is_code or not (is_stocks(type(value)) and hasattr(value, "__dict__")):
            return _Same(value)
        if hasattr(value, "patcher"):  # a `CLIP` or a `VAE`, whose tokenizer is large
            kinds = (*_PLAIN, dict, comfy.model_patcher.ModelPatcher)
            settings = {name: each for name, each in vars(value).items() if isinstance(each, kinds)}
            return _Same(value), self.describe(settings, depth)
        fields = {name: each for name, each in vars(value).items() if name not in _LEFT_BY_A_CANCEL}
        return type(value), self.describe(fields, depth)


def is_plain_data(value: Any, depth: int = 0) -> bool:
    """Whether it holds no model, nor any object that might. A pack's dict may hold itself."""
    if isinstance(value, list | tuple | dict) and depth < _DEEPEST:
        items = value.values() if isinstance(value, dict) else value
        return all(is_plain_data(item, depth + 1) for item in items)
    return isinstance(value, (*_PLAIN, torch.Tensor))


def data_bytes(value: Any) -> int:
    leaves = tree_leaves(value)
    leaves += [each for leaf in leaves if isinstance(leaf, NestedTensor) for each in leaf.unbind()]
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))

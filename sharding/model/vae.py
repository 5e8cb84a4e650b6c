"""How a worker gets its own copy of a stock VAE, and how that is known to be the same."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from ..parallel.views import as_bytes

_SAMPLES = 64


def build(recipe: tuple[Any, ...], dtype: torch.dtype) -> Any:
    """`recipe` is a patcher's `cached_patcher_init`, by which stock too copies to another GPU."""
    load, arguments, *_ = recipe
    return load(*arguments).model.to(dtype)


def digest(model: Any, dtype: torch.dtype) -> str:
    """Of its layers' classes, code that a node has hung on them, and samples of each weight."""
    hashed = hashlib.sha256()
    for path, module in model.named_modules():
        replaced = [name for name in ("forward", "decode") if name in vars(module)]
        hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
        hashed.update(repr((path, type(module).__name__, replaced, hooks)).encode())
    for key, tensor in model.state_dict().items():
        if key.startswith(("encoder.", "quant_conv.")):  # some files leave these out
            continue
        sample = tensor.reshape(-1)[:: max(1, tensor.numel() // _SAMPLES)].cpu()
        hashed.update(as_bytes(sample.to(dtype)).numpy().tobytes())
    return hashed.hexdigest()

"""VAE Decode (Shardweave) with a VAE from another loader: the workers borrow a second copy of it,
once that is known to equal the first."""

from __future__ import annotations

import copy
import functools
from typing import Any

import nodes  # ComfyUI's
import torch
from torch.nn import Module

from ..changes.mirror.watch import edit_between
from ..changes.serialize import opaque_objects
from ..changes.snapshot import is_set_by_loading
from ..changes.sweep import is_from_a_node
from ..changes.verdict import NeedsStock
from ..host.job import Notice
from ..host.runtime import Runtime
from ..layout import Layout
from ..monkeypatch.comfyui import without_dynamic_vram
from ..tensors.deferred import plain
from ..tensors.views import as_bytes
from .loaders import load
from .loan import loan_of

_CHANGED = "differs from its file, as after a node has changed it"


def decode(
    runtime: Runtime,
    vae: Any,
    samples: dict[str, Any],
    settings: dict[str, int],
    devices: tuple[str, ...],
) -> Any:
    vae.throw_exception_if_invalid()
    if not loan_of(vae.patcher):
        try:
            vae = _second_copy(runtime, vae, devices)
        except NeedsStock as obstacle:
            slowdown = f"This VAE {obstacle}, so ComfyUI decodes on one device."
            remedy = "Load it with Load VAE (Shardweave), where no node changes it."
            runtime.job.notify(
                Notice("VAE Decode (Shardweave)", slowdown, remedy, left_to_stock=True)
            )
    return nodes.VAEDecodeTiled().decode(vae, samples, **settings)[0]


def _second_copy(runtime: Runtime, vae: Any, devices: tuple[str, ...]) -> Any:
    patcher = vae.patcher
    if getattr(vae, "handles_tiling", False) or vae.latent_dim < 2 or vae.extra_1d_channel:
        raise NeedsStock("has a tiling of its own")
    if not getattr(patcher, "cached_patcher_init", None):
        raise NeedsStock("does not come from one file")
    if patcher.patches or patcher.object_patches or patcher.injections:
        raise NeedsStock("has patches")
    loader, arguments, *_ = patcher.cached_patcher_init
    try:
        with without_dynamic_vram():
            again = load(runtime, functools.partial(loader, *arguments), Layout(devices), True)
    except Exception as error:  # the loader may be another pack's, and raise anything
        raise NeedsStock(f"cannot be read again from its file ({error})") from error
    if not (loan := loan_of(again)):
        raise NeedsStock("does not come from one file")
    if loan.remote.skeleton.dtypes.weights != vae.vae_dtype:
        raise NeedsStock("has another dtype than its loader gives")
    _make_alike(vae.first_stage_model, again.model, loan.remote.skeleton.missing)
    second = copy.copy(vae)
    second.patcher = again
    second.first_stage_model = again.model
    return second


def _make_alike(given: Module, fresh: Module, missing: list[str]) -> None:
    """Copies to `fresh` the attributes that nodes have set on `given`. They are then judged as on
    any model of ours. Raises for any other difference."""
    modules = dict(given.named_modules())
    if list(modules) != [path for path, _ in fresh.named_modules()]:
        raise NeedsStock(_CHANGED)
    for path, module in modules.items():
        twin = fresh.get_submodule(path)
        is_alike = type(module).__qualname__ == type(twin).__qualname__
        if not is_alike or module._forward_hooks or module._forward_pre_hooks:
            raise NeedsStock(_CHANGED)
        edit = edit_between(vars(twin), vars(module))
        if not all(is_set_by_loading(name, not path) for name in edit.removed):
            raise NeedsStock(_CHANGED)
        for name, value in edit.values.items():
            if not is_set_by_loading(name, not path) and not _is_built_anew(twin, name, value):
                vars(twin)[name] = value
    weights = fresh.state_dict()
    for key, weight in given.state_dict().items():
        if key not in weights or not (key in missing or _is_equal(weight, plain(weights[key]))):
            raise NeedsStock(_CHANGED)


def _is_built_anew(twin: Module, name: str, value: Any) -> bool:
    """Whether the two copies differ there only because each load makes its own function."""
    is_same_kind = name in vars(twin) and type(vars(twin)[name]) is type(value)
    return is_same_kind and any(opaque_objects(value, name)) and not is_from_a_node(value)


def _is_equal(weight: torch.Tensor, other: torch.Tensor) -> bool:
    """Under dynamic VRAM a weight has the file's dtype, and is cast for each use."""
    return torch.equal(as_bytes(weight.cpu().to(other.dtype)), as_bytes(other))

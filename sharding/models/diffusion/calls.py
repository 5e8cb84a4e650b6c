"""Describes a call of the network: its arguments, what nodes have changed, and what their patches
allow the workers to split."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...changes.serialize import opaque_objects
from ...changes.sweep import is_from_a_node
from ...changes.verdict import Changes, NeedsStock
from ...host.origins import Origins, running_node
from ...monkeypatch import StandIn
from ...split.attention_arguments import OPTIONS, OVERRIDE
from ...split.constraints import PatchConstraints
from ...split.scales import scales_by_batch
from ...weights.skeleton import Skeleton
from ...weights.structure import entry_of
from .messages import NETWORK, PREFIX, ModelCall

HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""

_BEFORE_BLOCKS = {"post_input"}
_BETWEEN_BLOCKS = {"double_block", "noise_refiner"}

_TOKEN_BY_TOKEN = {("nodes_nag", "nag_attention_output_patch")}
"""Stock patches inside blocks that treat each token by itself, as (module, function)."""
_ROW_BY_ROW = {("bypass", "inject_all")}
"""Stock injections that treat each token of each row by itself."""


class CallWriter:
    def __init__(self, network: torch.nn.Module) -> None:
        """Make it before any node has seen the network."""
        self._network = network
        self.entry = entry_of(network)
        parameters = inspect.signature(getattr(network, self.entry)).parameters
        self._parameters = list(parameters)
        self._is_detector = sum(p.kind is not p.VAR_KEYWORD for p in parameters.values()) < 2
        forward = type(network).forward
        self._stocks_forward = None if is_from_a_node(forward) else forward

    def is_forward_replaced(self, stand_in: StandIn) -> bool:
        """Whether a call of the network would run a node's code, and not reach the stand-in."""
        network = self._network
        if vars(network).get(self.entry) is not stand_in:
            return True
        forward = network.forward
        is_stocks = inspect.ismethod(forward) and forward.__func__ is self._stocks_forward
        return forward is not stand_in and not is_stocks

    def step(
        self, patcher: Any, changes: Changes, args: Any, kwargs: Any, replaces_forward: bool
    ) -> ModelCall:
        if self._is_detector:
            raise NeedsStock("It is no diffusion model.", cause=running_node())
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        options = arguments.get(OPTIONS) or {}
        arguments[OPTIONS] = {k: v for k, v in options.items() if k not in HOST_ONLY}
        if replaces_forward:
            arguments[OPTIONS].update(_inside_forward(options))
        call = _call(changes, arguments, replaces_forward)
        call.given_options = options
        call.compile = _compile_settings(patcher.model_options.get("torch_compile_kwargs"))
        return call


def method_call(changes: Changes, name: str, arguments: dict[str, Any]) -> ModelCall:
    return replace(_call(changes, arguments, replaces_forward=False), method=name)


def constraints_of(call: ModelCall, skeleton: Skeleton, origins: Origins) -> PatchConstraints:
    """What a patch allows depends on where it is handed tokens."""
    constraints = PatchConstraints()
    if scales_by_batch(skeleton.network):
        constraints.scales_by_batch = skeleton.mapped.name
    name = origins.of_patch
    options = call.arguments.get(OPTIONS, {})
    for kind, patch in _patches(options.get("patches", {})):
        if kind in _BEFORE_BLOCKS or _module_and_name(patch) in _TOKEN_BY_TOKEN:
            constraints.add(name(patch))
        else:
            inside = kind not in _BETWEEN_BLOCKS
            constraints.add(name(patch), between_blocks=True, inside_blocks=inside)
    for _, patch in _patches(options.get("patches_replace", {})):
        constraints.add(name(patch), between_blocks=True)
    if override := options.get(OVERRIDE):
        constraints.add(name(override))
    for key, value in options.items():
        # Replicas would fill this cache differently, so it counts as a patch.
        for _, cache in opaque_objects(value, key) if "cache" in key else ():
            constraints.add(name(cache))
    for injections in call.injections.values():
        for injection in injections:
            if _module_and_name(injection.inject) not in _ROW_BY_ROW:
                constraints.add(name(injection), inside_blocks=True)
    for _, function in opaque_objects(call.weight_functions, ""):
        constraints.add(name(function))  # it may keep state
    for hook in call.hooks:
        constraints.add(name(hook.function), inside_blocks=True)
    for code in _code_in(list(call.code.values())):
        constraints.add(name(code), inside_blocks=True)
    for path, value in call.objects.items():
        key = path.removeprefix(PREFIX)
        block = skeleton.unit_of(key)
        for code in _code_in(value):
            constraints.add(name(code), between_blocks=True, inside_blocks=bool(block))
    return constraints


def _call(changes: Changes, arguments: dict[str, Any], replaces_forward: bool) -> ModelCall:
    call = ModelCall(**vars(changes), arguments=arguments, replaces_forward=replaces_forward)
    if not replaces_forward:  # the network's own hooks have run in this process
        call.hooks = [hook for hook in call.hooks if hook.path != NETWORK]
    return call


def _inside_forward(options: dict[str, Any]) -> dict[str, Any]:
    """What stock's `forward` would run here. A replacement may call that, on the workers."""
    wrappers = options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)
    if not wrappers:
        return {}
    cache = {"easycache": options["easycache"]} if "easycache" in options else {}
    return {"wrappers": {WrappersMP.DIFFUSION_MODEL: wrappers}, **cache}


def _compile_settings(stock: dict[str, Any] | None) -> dict[str, Any] | None:
    """Attention breaks the graph. And stock's filter on guards is left out: it would let a block
    that was compiled without a patch run again as if there were none."""
    if stock is None:
        return None
    options = {k: v for k, v in (stock.get("options") or {}).items() if k != "guard_filter_fn"}
    return {**stock, "options": options or None, "fullgraph": False}


def _code_in(value: Any) -> Iterator[Any]:
    return (inner for _, inner in opaque_objects(value, "") if not _holds_no_code(inner))


def _holds_no_code(value: Any) -> bool:
    """Stock gives some networks their patcher, and sets a layer's attention kernel by a module of
    ComfyUI's that computes nothing."""
    kind = type(value)
    is_setting = kind.__module__.startswith("comfy.") and isinstance(value, torch.nn.Module)
    return isinstance(value, ModelPatcher) or (
        is_setting and kind.forward is torch.nn.Module.forward
    )


def _module_and_name(patch: Any) -> tuple[str, str]:
    # ComfyUI names its node modules by their paths.
    module = str(getattr(patch, "__module__", "")).replace("\\", "/").replace(".", "/")
    return module.rpartition("/")[2], getattr(patch, "__name__", "")


def _patches(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for kind, patches in table.items():
        for patch in patches.values() if isinstance(patches, dict) else patches:
            yield kind, patch

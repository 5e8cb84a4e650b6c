"""Describes a call of the network, with all that the detector has found."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...changes.sweep import is_from_a_node
from ...changes.verdict import Changes, NeedsStock
from ...host.authors import running_node
from ...monkeypatch import StandIn
from ...split.attention import OPTIONS
from ...weights.structure import entry_of
from .messages import NETWORK, ModelCall

HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""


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

"""Describes a call of the network, with all that nodes have done to it."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...changes.serialize import is_node_code, uncompiled
from ...changes.snapshot import Snapshot
from ...split.attention import OPTIONS
from ...weights.structure import entry_of
from .messages import NETWORK, PREFIX, ModelCall

HOST_ONLY = ("wrappers", "callbacks", "easycache")
"""Entries of `transformer_options` that belong to code which has already run in this process."""


class CallWriter:
    def __init__(self, network: torch.nn.Module, parameters: list[str]) -> None:
        """Make it once the stand-ins are in place. `parameters` are those of the entry."""
        self._network = network
        self._parameters = parameters
        self._entry = entry_of(network)
        self.stand_in = getattr(network, self._entry)
        self.snapshot = Snapshot(network, NETWORK)
        forward = type(network).forward
        is_stocks = not is_node_code(uncompiled(forward).__globals__["__name__"])
        self._stocks_forward = forward if is_stocks else None

    def is_forward_replaced(self) -> bool:
        """Whether a call of the network would run a node's code, and not reach the stand-in."""
        network = self._network
        if vars(network).get(self._entry) is not self.stand_in:
            return True
        forward = network.forward
        is_stocks = inspect.ismethod(forward) and forward.__func__ is self._stocks_forward
        return forward is not self.stand_in and not is_stocks

    def step(
        self, patcher: Any, args: Any, kwargs: dict[str, Any], replaces_forward: bool
    ) -> tuple[ModelCall, ModelCall]:
        """The call without `Changes.leftovers`, by which it is judged, and the call with them."""
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        options = arguments.get(OPTIONS) or {}
        arguments[OPTIONS] = {k: v for k, v in options.items() if k not in HOST_ONLY}
        if replaces_forward:
            arguments[OPTIONS].update(_inside_forward(options))
        call, with_leftovers = self._calls(patcher, arguments, replaces_forward)
        call.given_options = with_leftovers.given_options = options
        return call, with_leftovers

    def method(self, patcher: Any, name: str, arguments: dict[str, Any]) -> ModelCall:
        return replace(self._calls(patcher, arguments, False)[0], method=name, compile=None)

    def compiled_part(self, patcher: Any) -> Any:
        """An object patch that only compiles a module here, and so does not reach the workers."""
        patches = patcher.object_patches.items()
        return next((part for path, part in patches if _only_compiles(patcher, path, part)), None)

    def _calls(
        self, patcher: Any, arguments: dict[str, Any], replaces_forward: bool
    ) -> tuple[ModelCall, ModelCall]:
        changes = self.snapshot.changes()
        weights = patcher.remote.weights.layers.replaced()
        changes.values.update({PREFIX + key: weight for key, weight in weights.items()})
        # A patch's code may have set the same path since.
        patches = {
            path: changes.values.pop(path, value)
            for path, value in patcher.object_patches.items()
            if path.startswith(PREFIX) and not _only_compiles(patcher, path, value)
        }
        call = ModelCall(
            arguments=arguments,
            objects={
                **dict(reversed(changes.values.items())),
                **patches,
            },  # a part, then its module
            hooks=[hook for hook in changes.hooks if replaces_forward or hook.path != NETWORK],
            code=changes.code,
            replaces_forward=replaces_forward,
            injections=patcher.injections,
            weight_functions=patcher.weight_wrapper_patches,
            force_cast=patcher.force_cast_weights and not patcher.follows_dynamic_vram,  # as stock
            compile=_compile_settings(patcher.model_options.get("torch_compile_kwargs")),
        )
        values = {key: value for key, value in changes.leftovers.items() if isinstance(key, str)}
        code = {key: value for key, value in changes.leftovers.items() if key not in values}
        return call, replace(call, objects={**call.objects, **values}, code={**call.code, **code})


def _inside_forward(options: dict[str, Any]) -> dict[str, Any]:
    """What stock's `forward` would run here. A replacement may call that, on the workers."""
    wrappers = options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)
    if not wrappers:
        return {}
    cache = {"easycache": options["easycache"]} if "easycache" in options else {}
    return {"wrappers": {WrappersMP.DIFFUSION_MODEL: wrappers}, **cache}


def _only_compiles(patcher: Any, path: str, value: Any) -> bool:
    original = uncompiled(value)
    is_module = original is not value and isinstance(original, torch.nn.Module)
    return is_module and original is patcher.remote.skeleton.modules.get(path)


def _compile_settings(stock: dict[str, Any] | None) -> dict[str, Any] | None:
    """Attention breaks the graph. And stock's filter on guards is left out: it would let a block
    that was compiled without a patch run again as if there were none."""
    if stock is None:
        return None
    options = {k: v for k, v in (stock.get("options") or {}).items() if k != "guard_filter_fn"}
    return {**stock, "options": options or None, "fullgraph": False}

"""On a worker: puts in place what ComfyUI's process has, for the length of one request."""

from __future__ import annotations

import functools
import os
import pkgutil
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import comfy.utils
import torch

from ..monkeypatch import on_each
from ..protocol.messages import ProcessState, Serialized
from ..protocol.rejections import Place
from . import ambient, serialize, tripwires
from .verdict import Changes

UNSET = object()

_CASTING_LAYERS = weakref.WeakKeyDictionary[Any, list[Any]]()
_KNOWN_OF_THE_PATCHER = {
    "model",
    "load_device",
    "offload_device",
    "get_model_object",
    "model_dtype",
}


@contextmanager
def in_process_state(process_state: ProcessState, device: torch.device) -> Iterator[None]:
    """Takes on ComfyUI's torch switches, environment variables, settings and replaced code."""
    ambient.apply_flags(process_state.torch_flags)
    with ExitStack() as undo:
        if variables := process_state.variables:
            undo.callback(_set_variables, {name: os.environ.get(name) for name in variables})
            _set_variables(variables)
        for owner, name, value in assignments(
            process_state.values, process_state.tripwires, device
        ):
            _set(undo, owner, name, value)
        yield


@functools.lru_cache(maxsize=1)
def assignments(
    values: Serialized[dict[Place, Any]] | None, wired: tuple[Place, ...], device: torch.device
) -> list[tuple[Any, str, Any]]:
    """Gives what to set, and where. A run's steps share the answer. The worker clears it for any
    other request, since a tripwire holds the function that it has found in its place."""
    found = [w for place in wired for w in tripwires.wires(pkgutil.resolve_name(place[0]), place)]
    sent = serialize.loads(values, device) if values else {}
    return found + [(pkgutil.resolve_name(owner), name, v) for (owner, name), v in sent.items()]


@contextmanager
def applied(model: Any, changes: Changes, patcher: Any = None) -> Iterator[None]:
    """Applies one model's changes. Patches that run inside may hold the `patcher` and its model."""
    with ExitStack() as undo:
        for (owner, name), value in changes.code.items():
            _set(undo, pkgutil.resolve_name(owner), name, value)
        for path, value in changes.objects.items():
            _set(undo, model, path, value)
        for hook in changes.hooks:
            module = model.get_submodule(hook.path)
            register = getattr(
                module, f"register_forward_{'pre_hook' if hook.is_before else 'hook'}"
            )
            undo.enter_context(register(hook.function, with_kwargs=hook.takes_kwargs))
        for key, functions in changes.weight_functions.items():
            _set(undo, model, f"{key}_function", functions)
        if changes.force_cast:
            layers = _casting_layers(model, is_patched=bool(changes.objects))
            for name in ("comfy_force_cast_weights", "comfy_cast_weights"):
                undo.enter_context(on_each(name, dict.fromkeys(layers, True)))
        if patcher:
            undo.enter_context(tripwires.watching(model, changes.only_in_comfyui.__contains__))
            undo.enter_context(
                tripwires.watching(patcher, lambda n: n not in _KNOWN_OF_THE_PATCHER)
            )
        for injections in changes.injections.values():
            for injection in injections:
                injection.inject(patcher)
                undo.callback(injection.eject, patcher)
        yield


def restore(owner: Any, name: str, value: Any) -> None:
    if value is not UNSET:
        setattr(owner, name, value)
    else:
        with suppress(AttributeError):  # a patch has removed it
            delattr(owner, name)


def _set(undo: ExitStack, root: Any, path: str, value: Any) -> None:
    """Unlike stock's undoing, this leaves no method of the class behind on an instance, where it
    would hide a later patch of the class."""
    parent, _, name = path.rpartition(".")
    owner = comfy.utils.get_attr(root, parent) if parent else root
    own = getattr(owner, "__dict__", {})
    before = own[name] if name in own else getattr(owner, name, UNSET)
    was_own = name in own
    setattr(owner, name, value)
    undo.callback(restore, owner, name, UNSET if name in own and not was_own else before)


def _casting_layers(model: Any, is_patched: bool) -> list[Any]:
    """The search is made once for a model, unless an object patch may have added a layer."""
    if is_patched or model not in _CASTING_LAYERS:
        layers = [layer for layer in model.modules() if hasattr(layer, "comfy_cast_weights")]
        return layers if is_patched else _CASTING_LAYERS.setdefault(model, layers)
    return _CASTING_LAYERS[model]


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

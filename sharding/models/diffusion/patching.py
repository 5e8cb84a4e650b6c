"""Puts a call's patches on a worker's model, and finds what they have set on it in turn."""

from __future__ import annotations

import pkgutil
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.utils

from ...changes.attributes import is_own_method
from ...changes.mirror.watch import Edit, holds_the_same, is_equal_value
from ...errors import PatchError
from ...weights.skeleton import Skeleton
from ...weights.structure import code_owners
from .compiling import CompiledBlocks
from .messages import NETWORK, ModelCall

_UNSET = object()


class Patching:
    def __init__(self, skeleton: Skeleton, patcher: Any) -> None:
        network = skeleton.network
        self._model = skeleton.model
        self._patcher = patcher
        self._compiled = CompiledBlocks([network.get_submodule(path) for path in skeleton.blocks])
        classes = {k: v for k, v in code_owners(network).items() if isinstance(v, type)}
        self._editable: dict[str, Any] = {**dict(network.named_modules(prefix=NETWORK)), **classes}

    @contextmanager
    def applied(self, call: ModelCall, compiles: bool) -> Iterator[None]:
        model = self._model
        with ExitStack() as undo:
            for (owner, name), value in call.code.items():
                _set(undo, pkgutil.resolve_name(owner), name, value)
            for path, value in call.objects.items():
                _set(undo, model, path, value)
            for block, forward in self._compiled.forwards(call.compile if compiles else None):
                _set(undo, block, "forward", forward)
            for hook in call.hooks:
                module = model.get_submodule(hook.path)
                kind = "pre_hook" if hook.is_before else "hook"
                register = getattr(module, f"register_forward_{kind}")
                undo.enter_context(register(hook.function, with_kwargs=hook.takes_kwargs))
            for key, functions in call.weight_functions.items():
                _set(undo, model, f"{key}_function", functions)
            if call.force_cast:
                for module in model.modules():
                    if hasattr(module, "comfy_cast_weights"):
                        _set(undo, module, "comfy_force_cast_weights", True)
                        _set(undo, module, "comfy_cast_weights", True)
            for name, injections in call.injections.items():
                self._inject(undo, name, injections)
            yield

    @contextmanager
    def taking_edits(self, edits: dict[Hashable, Edit]) -> Iterator[None]:
        """Moves into `edits` what is set inside on the modules and their classes. ComfyUI's model
        then holds it, where the patch's node may look for it, and sends it with the next call."""
        before = [dict(vars(owner)) for owner in self._editable.values()]
        try:
            yield
        finally:
            for (key, owner), attributes in zip(self._editable.items(), before, strict=True):
                if not holds_the_same(vars(owner), attributes):
                    edit = _take_edit(owner, attributes)
                    if edit.values or edit.removed:
                        edits[key] = edit

    def _inject(self, undo: ExitStack, name: str, injections: list[Any]) -> None:
        before = dict(vars(self._model))
        for injection in injections:
            injection.inject(self._patcher)
            undo.callback(injection.eject, self._patcher)
        if any(before.get(key) is not value for key, value in vars(self._model).items()):
            raise PatchError(
                f"The injection {name!r} changes the model outside its diffusion model, where "
                "the workers cannot honour it. Use the stock loader with that node."
            )


def _take_edit(owner: Any, before: dict[str, Any]) -> Edit:
    now = dict(vars(owner))
    values = {
        name: value
        for name, value in now.items()
        if not name.startswith("__") and not is_equal_value(before.get(name, _UNSET), value)
        if not is_own_method(owner, name, value)
    }
    removed = [name for name in before if name not in now]
    for name in (*values, *removed):
        _restore(owner, name, before.get(name, _UNSET))
    return Edit(values, removed)


def _set(undo: ExitStack, root: Any, path: str, value: Any) -> None:
    """Unlike stock's undoing, this leaves no method of the class behind on an instance, where it
    would hide a later patch of the class."""
    parent, _, name = path.rpartition(".")
    owner = comfy.utils.get_attr(root, parent) if parent else root
    own = getattr(owner, "__dict__", {})
    before = own[name] if name in own else getattr(owner, name, _UNSET)
    was_own = name in own
    setattr(owner, name, value)
    undo.callback(_restore, owner, name, _UNSET if name in own and not was_own else before)


def _restore(owner: Any, name: str, value: Any) -> None:
    if value is _UNSET:
        delattr(owner, name)
    else:
        setattr(owner, name, value)

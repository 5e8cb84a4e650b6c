"""Puts a call's object patches, injections and weight functions in place while it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.utils

from ..errors import PatchError
from ..model.call import Call


@contextmanager
def patched(patcher: Any, call: Call, compiled: Mapping[Any, Any]) -> Iterator[None]:
    """`compiled` has a `forward` for some blocks."""
    model = patcher.model
    with ExitStack() as undo:
        for block, forward in compiled.items():
            _set(undo, block, "forward", forward)
        for path, value in call.objects.items():
            _set(undo, model, path, value)
        for key, functions in call.weight_functions.items():
            _set(undo, model, f"{key}_function", functions)
        if call.force_cast:
            for module in model.modules():
                if hasattr(module, "comfy_cast_weights"):
                    _set(undo, module, "comfy_force_cast_weights", True)
                    _set(undo, module, "comfy_cast_weights", True)
        for name, injections in call.injections.items():
            before = dict(vars(model))
            for injection in injections:
                injection.inject(patcher)
                undo.callback(injection.eject, patcher)
            if any(before.get(key) is not value for key, value in vars(model).items()):
                raise PatchError(
                    f"The injection {name!r} changes the model outside its diffusion model, where "
                    "the workers cannot honour it. Use the stock loader with that node."
                )
        yield


def _set(undo: ExitStack, root: Any, path: str, value: Any) -> None:
    undo.callback(comfy.utils.set_attr, root, path, comfy.utils.set_attr(root, path, value))

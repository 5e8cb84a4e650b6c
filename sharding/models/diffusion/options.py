"""Carries back what a call writes to its `transformer_options`, and to what those hold."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from ...changes.mirror.watch import Edit
from ...changes.serialize import VALUES, is_node_code
from ...split.attention_arguments import OPTIONS
from .messages import ModelCall

_PLAIN = (type(None), bool, int, float, str)


def writable_in(call: ModelCall) -> Iterator[tuple[str, Any]]:
    """What a patch may fill for a later call, and so must keep its identity. Stock makes the other
    arguments anew for each call, and a ControlNet's residuals are used up by it."""
    for key, value in call.arguments.get(OPTIONS, {}).items():
        if not isinstance(value, VALUES):
            yield f"{OPTIONS}[{key!r}]", value
    for name, value in call.arguments.items():
        if isinstance(value, dict | set) and name not in (OPTIONS, "control"):
            yield name, value


def has_reader() -> bool:
    """Whether a node's code encloses the present call, and may so look at its options afterwards.
    Stock's sampler makes those, and has no more use for them."""
    frame = inspect.currentframe()
    while frame and (file := frame.f_globals.get("__name__", "")) != "comfy.samplers":
        if is_node_code(file):
            return True
        frame = frame.f_back
    return False


def divided(edit: Edit, is_mirrored: bool) -> tuple[Edit, Edit]:
    """Gives the plain values, such as stock's `block_index`, and the rest. Only the rest counts as
    a patch's state, and so it is dropped unless it `is_mirrored`."""
    sequences = (tuple,) if is_mirrored else (tuple, list)

    def is_plain(value: Any) -> bool:
        if isinstance(value, sequences) and type(value).__module__ in ("builtins", "torch"):
            return all(map(is_plain, value))
        return type(value) in _PLAIN

    plain = {k: v for k, v in edit.values.items() if type(k) is str and is_plain(v)}
    rest = {k: v for k, v in edit.values.items() if is_mirrored and k not in plain}
    return Edit(plain, edit.removed), Edit(rest, [])


def apply(edit: Edit, options: dict[str, Any]) -> None:
    options.update(edit.values)
    for key in edit.removed:
        options.pop(key, None)

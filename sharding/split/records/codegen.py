"""Writes a record's steps as one Python function, with no decision left in it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .recorder import Geometry, Step, Value, values_in

aten = torch.ops.aten

_NAME = re.compile(r"\bv\d+\b")
_BINDINGS = {
    **{getattr(aten, n).Tensor: getattr(torch, n) for n in ("add", "sub", "mul", "div")},
    **{getattr(aten, n).Tensor: getattr(Tensor, n) for n in ("add_", "mul_")},
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in ("cat", "addcmul", "sigmoid", "layer_norm", "rms_norm", "clone")
    },
    aten.copy_.default: Tensor.copy_,
    aten.addcmul_.default: Tensor.addcmul_,
    aten.view.dtype: Tensor.view,
    aten.cat.out: torch.cat,
}
"""torch's Python functions take a third of the time of its operators to read their arguments."""


def needed(steps: Sequence[Step], result: Any) -> list[Step]:
    """Drops the steps whose results nothing uses."""
    wanted = set(roots_in(result))
    kept = []
    for step in reversed(steps):
        if step.has_effect or wanted.intersection(values_in(step.outputs)):
            wanted.update(roots_in([step.function, step.args, step.kwargs]))
            kept.append(step)
    return kept[::-1]


def roots_in(argument: Any) -> Iterable[Value]:
    """The values that must exist for the views among these to be made."""
    for value in values_in(argument):
        yield from roots_in([value.view.args, value.view.kwargs]) if value.view else [value]


class Writer:
    """This one keeps each operation as it was recorded, for a compiler to read."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        """Values are numbered afresh, so that equal steps give equal text."""
        return self._names.setdefault(value, f"v{len(self._names)}")

    def assign(self, value: Value, expression: str) -> None:
        self._lines.append(f"{self.name(value)} = {expression}")

    def write(self, step: Step) -> None:
        arguments = [*map(self.text, step.args)]
        arguments += [f"{name}={self.text(inner)}" for name, inner in step.kwargs.items()]
        call = f"{self.text(self.function_for(step.function))}({', '.join(arguments)})"
        names = [*map(self.name, values_in(step.outputs))]
        targets = f"[{', '.join(names)}]" if type(step.outputs) is list else "".join(names)
        self._lines.append(f"{targets} = {call}" if targets else call)

    def text(self, argument: Any) -> str:
        kind = type(argument)
        if kind is Value:
            if argument.view and argument not in self._names:
                self.write_view(argument)
            return self.name(argument)
        if kind in (int, bool, type(None)):
            return repr(argument)
        if kind in (list, tuple):
            inner = "".join(f"{self.text(each)}, " for each in argument)
            return f"[{inner}]" if kind is list else f"({inner})"
        if kind is dict:
            pairs = (f"{self.text(key)}: {self.text(each)}" for key, each in argument.items())
            return f"{{{', '.join(pairs)}}}"
        name = f"c{len(self.constants)}"
        self.constants[name] = argument
        return name

    def function_for(self, function: Any) -> Any:
        return function

    def write_view(self, value: Value) -> None:
        assert value.view
        self.write(value.view)

    def source(self, parameters: Iterable[str], result: str) -> str:
        """Each tensor is deleted after its last use, or all would be alive at once."""
        lines = [f"return {result}"]
        used_later = set(_NAME.findall(result))
        for line in reversed(self._lines):
            if last_uses := sorted(set(_NAME.findall(line)) - used_later):
                lines += [f"del {', '.join(last_uses)}"] if len(lines) > 1 else []
                used_later.update(last_uses)
            lines.append(line)
        return f"def replay({', '.join(parameters)}):\n    " + "\n    ".join(reversed(lines))


class _QuickWriter(Writer):
    """This one writes for Python to run."""

    def function_for(self, function: Any) -> Any:
        is_operator = isinstance(function, torch._ops.OpOverload)
        return _BINDINGS.get(function, function._op) if is_operator else function

    def write_view(self, value: Value) -> None:
        """A chain of views is one `as_strided`."""
        base = value
        while base.view and _keeps_elements(base):
            base = base.view.args[0]
        if base is value:
            return super().write_view(value)
        assert value.geometry
        name = self.text(base)
        shift = value.offset - base.offset
        if value.geometry == base.geometry and not shift:
            return self.assign(value, name)
        arguments = f"{value.geometry.shape}, {value.geometry.strides}"
        if shift:
            offset = value.offset if base.is_allocated else f"{name}.storage_offset() + {shift}"
            arguments += f", {offset}"
        return self.assign(value, f"{name}.as_strided({arguments})")

    def check(self, value: Value) -> None:
        """All later steps rely on the layout that a kernel's result had when it was recorded."""
        if value.geometry:
            name = self.name(value)
            shape, strides, dtype, _ = value.geometry
            self._lines.append(
                f"if {name}.stride() != {strides} or {name}.shape != {shape} "
                f"or {name}.dtype is not {self.text(dtype)}: "
                f"{name} = {self.text(_laid_out_as)}({name}, {self.text(value.geometry)})"
            )


def function_of(
    parameters: Sequence[str], inputs: Mapping[Value, str], steps: Sequence[Step], result: Any
) -> Callable[..., Any]:
    """`inputs` has the expression for each in terms of the `parameters`."""
    writer = _QuickWriter()
    used = set(roots_in([result, *([s.function, s.args, s.kwargs] for s in steps)]))
    for value, expression in inputs.items():
        if value in used:
            writer.assign(value, expression)
    for step in steps:
        writer.write(step)
        for value in values_in(step.outputs):
            if step.has_effect and not value.is_allocated:
                writer.check(value)
    return defined(writer.source(parameters, writer.text(result)), writer.constants, "<record>")


def defined(source: str, constants: Mapping[str, Any], file: str) -> Callable[..., Any]:
    variables = {**constants, "__name__": __name__}
    exec(compile(source, file, "exec"), variables)  # noqa: S102 (only names and numbers are in it)
    function: Callable[..., Any] = variables.pop("replay")
    return function


def _keeps_elements(view: Value) -> bool:
    """Whether it only picks and orders them, as a view with another dtype does not."""
    assert view.view and view.geometry
    changes_signs = "conj" in view.view.function.__name__ or "neg" in view.view.function.__name__
    is_complex = view.geometry.dtype.is_complex
    has_dtype = view.geometry.dtype == view.view.args[0].geometry.dtype
    return has_dtype and not (changes_signs or is_complex)


def _laid_out_as(tensor: Tensor, geometry: Geometry) -> Tensor:
    shape, strides, dtype, _ = geometry
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"A layer or a kernel gave {tuple(tensor.shape)} in {tensor.dtype}, where for the same "
            f"inputs it has given {shape} in {dtype}."
        )
    return tensor.new_empty_strided(shape, strides).copy_(tensor)

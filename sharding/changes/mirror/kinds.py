"""Chooses the watch for each kind of object."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor

from .. import serialize
from .hidden_state import hidden_state_watch
from .managed import holder_watch
from .watch import Attributes, Cell, Function, Items, ItemsAndAttributes, Values, Watch
from .weak import Weak, is_weak


def watch_of(obj: Any, is_copied_code: bool) -> Watch:
    """`is_copied_code` is whether the object, if it is a function, a class or a module, was pickled
    with its code. Any other code is imported at each end."""
    if is_weak(obj):
        return Weak(obj)
    if isinstance(obj, Tensor):
        return Values(obj)
    if isinstance(obj, list | deque | set | dict):
        is_pythons = type(obj).__module__ in ("builtins", "collections")
        return Items(obj) if is_pythons else ItemsAndAttributes(obj)
    if isinstance(obj, CellType):
        return Cell(obj)
    if isinstance(obj, FunctionType):
        return Function(obj) if is_copied_code else Watch(obj)
    if isinstance(obj, type | ModuleType):
        return Attributes(obj) if is_copied_code else Watch(obj)
    if isinstance(obj, torch.nn.Module):
        return Attributes(obj)
    is_singleton = type(obj).__module__.partition(".")[0] in ("torch", "logging")
    return (
        hidden_state_watch(obj) or holder_watch(obj) or (Watch if is_singleton else Attributes)(obj)
    )


def fixed_parts(obj: Any) -> Iterable[Any] | None:
    """What an object holds if it needs no watch, being a plain value or a fixed wrapper."""
    if is_weak(obj):
        return None
    if isinstance(obj, tuple | frozenset):
        return obj
    if isinstance(obj, MethodType):
        return obj.__func__, obj.__self__
    if isinstance(obj, BuiltinMethodType | MethodWrapperType):
        return () if isinstance(obj.__self__, ModuleType) else [obj.__self__]
    if isinstance(obj, functools.partial):
        return obj.func, *obj.args, *obj.keywords.values()
    if isinstance(obj, staticmethod | classmethod):
        return [obj.__func__]
    if isinstance(obj, property):
        return obj.fget, obj.fset
    if (inner := serialize.uncompiled(obj)) is not obj:
        return [inner]
    return () if isinstance(obj, serialize.VALUES) else None

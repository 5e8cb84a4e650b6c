"""Rejects a worker's result when its code uses something that differs in ComfyUI's process.

Most of what packs replace is never called here, and so costs no speed.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..protocol import rejections
from ..protocol.rejections import Place

_IS_UNKNOWN = "_shardweave_is_unknown"


def wires(owner: Any, place: Place) -> Iterator[tuple[Any, str, Any]]:
    """What to set, and where, so that a use of the owner's attribute is noted."""
    name = place[1]
    own = inspect.getattr_static(owner, name, None)
    if isinstance(own, type):  # ComfyUI's sets of layers are classes that hold classes
        inner = (kind for kind in vars(own).values() if isinstance(kind, type))
        for kind in (own, *inner):
            if inspect.isfunction(kind.__init__):  # type: ignore[misc]
                yield kind, "__init__", _wire(place, kind.__init__)  # type: ignore[misc]
    elif isinstance(own, staticmethod | classmethod):
        yield owner, name, type(own)(_wire(place, own.__func__))
    elif isinstance(own, property):
        yield owner, name, own.getter(_wire(place, own.__get__))
    elif callable(own):
        is_method = isinstance(owner, type) and hasattr(type(own), "__get__")
        wire = _wire(place, own)
        yield owner, name, wire if is_method or not isinstance(owner, type) else staticmethod(wire)
    elif own is None and not name.startswith("__"):
        yield owner, name, _wire(place, None)


def _wire(place: Place, original: Any) -> Callable[..., Any]:
    label = ".".join(place).replace(":", ".")

    def wire(*args: Any, **kwargs: Any) -> Any:
        rejections.note(f"A node has replaced {label}.", place)
        return original(*args, **kwargs)

    return functools.wraps(original)(wire) if inspect.isroutine(original) else wire


@contextmanager
def watching(obj: Any, is_unknown: Callable[[str], bool]) -> Iterator[None]:
    """Notes each read of an attribute that `is_unknown`, and each write, which is then undone."""
    kind: Any = type(obj)
    attributes = vars(obj)
    before = dict(attributes)
    attributes[_IS_UNKNOWN] = is_unknown
    obj.__class__ = _watched(kind)
    try:
        yield
    finally:
        object.__setattr__(obj, "__class__", kind)
        attributes.clear()
        attributes.update(before)


@functools.cache
def _watched(kind: Any) -> type:
    def read(self: Any, name: str) -> Any:
        if not name.startswith("__") and vars(self)[_IS_UNKNOWN](name):
            rejections.note(f"A patch reads {name} of the {kind.__name__}, which only ComfyUI has.")
        return kind.__getattribute__(self, name)

    def write(self: Any, name: str, value: Any) -> None:
        rejections.note(f"A patch sets {name} on the {kind.__name__}, which ComfyUI would not see.")
        kind.__setattr__(self, name, value)

    members = {"__getattribute__": read, "__setattr__": write, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)

"""Weak references, and tables of them. One can be mirrored only while its targets are: anything
else would die at the other end, and live on at this one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from .watch import Watch, is_equal_value

_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_KINDS: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes, *_TABLES)


class _Gone:
    """The target of a reference that has died."""


class Weak(Watch):
    """It keeps no target alive. A table's change is all of its contents."""

    def reset(self) -> None:
        self._seen = self._fingerprint()

    def change(self) -> list[tuple[Any, Any]] | None:
        return None if is_equal_value(self._seen, self._fingerprint()) else _entries(self.obj)

    def apply(self, change: list[tuple[Any, Any]]) -> None:
        _fill(self.obj, change)

    def parts(self) -> Iterable[Any]:
        return [held for _, held in _entries(self.obj)]

    def _fingerprint(self) -> tuple[Any, ...]:
        entries = _entries(self.obj) if issubclass(type(self.obj), _TABLES) else ()
        return tuple(itertools.chain.from_iterable((id(target), held) for target, held in entries))


def is_weak(obj: Any) -> bool:
    return issubclass(type(obj), _KINDS)  # a proxy tells `isinstance` its target's class


def targets_of(obj: Any) -> list[Any]:
    return [target for target, _ in _entries(obj)]


def reduce(obj: Any) -> Any:
    """A callback is left behind, so that it runs once."""
    kind = type(obj)
    if issubclass(kind, _TABLES):
        return kind, (), _entries(obj), None, None, _fill
    make = weakref.proxy if kind in weakref.ProxyTypes else weakref.ref
    targets = targets_of(obj)
    if not targets:
        return _dead, (make,)
    return (kind, (obj(),)) if issubclass(kind, weakref.WeakMethod) else (make, (*targets,))


def _entries(obj: Any) -> list[tuple[Any, Any]]:
    """Each living target, with what is held strongly beside it."""
    if type(obj) in weakref.ProxyTypes:
        try:
            return [(obj.__repr__.__self__, None)]  # a proxy has no other way to its target
        except ReferenceError:
            return []
    if isinstance(obj, weakref.WeakKeyDictionary):
        return list(obj.items())
    if isinstance(obj, weakref.WeakValueDictionary):
        return [(value, key) for key, value in obj.items()]
    targets = obj if isinstance(obj, weakref.WeakSet) else [weakref.ref.__call__(obj)]
    return [(target, None) for target in targets if target is not None]


def _fill(table: Any, entries: list[tuple[Any, Any]]) -> None:
    table.clear()
    if isinstance(table, weakref.WeakSet):
        table.update(target for target, _ in entries)
    elif isinstance(table, weakref.WeakValueDictionary):
        table.update((key, value) for value, key in entries)
    else:
        table.update(entries)


def _dead(make: Any) -> Any:
    return make(_Gone())

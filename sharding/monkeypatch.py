"""Changes another package's objects, where its code takes no parameter for that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_UNSET = object()


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Calls of that function or method become `around(original, ...)`. Returns the undoing."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return functools.partial(setattr, owner, name, original)


class StandIn(functools.partial[Any]):
    """A function of ours on one of stock's objects. It is never taken for a node's change."""


@contextmanager
def on_instance(instance: Any, **values: Any) -> Iterator[None]:
    """Sets attributes, around any `__setattr__`. One that a node sets again inside stays."""
    attributes = vars(instance)
    before = {name: attributes.get(name, _UNSET) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if attributes.get(name) is values[name]:
                attributes[name] = value
                if value is _UNSET:
                    del attributes[name]

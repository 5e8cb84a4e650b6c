"""Tells which of thousands of containers have changed, with no Python call for each of them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import is_, is_not, methodcaller, ne, or_
from types import MappingProxyType, ModuleType
from typing import Any, Generic, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Mapped:
    """A live view of one property of each of many objects."""

    read: Callable[[Any], Any]
    objects: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, self.objects)

    def __len__(self) -> int:
        return len(self.objects)


class BulkWatch(Generic[Key]):
    """A dict is judged by its count of writes. Any other container is compared item by item, by
    identity, since `==` would run a tensor's or a node's code."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._dict_keys: list[Key] = []
        self._versions: list[int] = []
        self._lengths: list[int] = []
        self._views: list[Any] = []
        self._view_keys: list[Key] = []
        self._seen: list[tuple[Any, ...]] = []

    def add(self, key: Key, container: Iterable[Any]) -> None:
        """Of a mapping, the values are watched. Several containers may share a key."""
        if _version and isinstance(table := _behind_proxy(container), dict):
            self._dicts.append(table)
            self._dict_keys.append(key)
        else:
            self._views.append(container.values() if isinstance(container, Mapping) else container)
            self._view_keys.append(key)

    def changed(self) -> set[Key]:
        """The keys of all that may have changed, or has been added, since this was last asked."""
        return {*self._written_dicts(), *self._changed_views()}

    def forget(self) -> None:
        """Lets go of the items. All containers then count as changed."""
        self._versions = []
        self._lengths = []
        self._seen = []

    def _written_dicts(self) -> Iterable[Key]:
        versions = self._versions
        lengths = self._lengths
        self._versions = list(map(_version, self._dicts)) if _version else []
        # From Python 3.12 on, torch counts no write for the `update` of an empty dict.
        self._lengths = list(map(len, self._dicts))
        if versions == self._versions and lengths == self._lengths:
            return ()
        keys = self._dict_keys
        written = compress(keys, map(ne, versions, self._versions))
        return chain(written, compress(keys, map(ne, lengths, self._lengths)), keys[len(lengths) :])

    def _changed_views(self) -> Iterable[Key]:
        seen = self._seen
        is_as_long = list(map(len, seen)) == list(map(len, self._views))
        items = chain.from_iterable(self._views)
        if is_as_long and all(map(is_, chain.from_iterable(seen), items)):
            return ()
        now = self._seen = list(map(tuple, self._views))
        keys = self._view_keys
        return chain(compress(keys, map(_differ, seen, now)), keys[len(seen) :])


def unlike(now: Sequence[Mapping[Any, Any]], before: Sequence[Mapping[Any, Any]]) -> Iterator[bool]:
    """For each pair of mappings, whether they hold other objects."""
    values = methodcaller("values")
    replaced = map(any, map(map, repeat(is_not), map(values, now), map(values, before)))
    return map(or_, map(ne, map(len, now), map(len, before)), replaced)


def _differ(before: Sequence[Any], now: Sequence[Any]) -> bool:
    return len(before) != len(now) or not all(map(is_, before, now))


def _behind_proxy(container: Any) -> Any:
    """`vars` of a class gives only a read-only view of its dict."""
    return gc.get_referents(container)[0] if type(container) is MappingProxyType else container


def _write_counter() -> Callable[[dict[Any, Any]], int] | None:
    """The function by which Dynamo's guards tell that a dict has been written to. It is private,
    and rests on Python's internals, so it is used only if it sees each kind of write here."""
    version: Any = getattr(getattr(torch._C._dynamo, "guards", None), "dict_version", None)
    if version is None:
        return None
    for owner in (torch.nn.Module(), type("Class", (), {}), ModuleType("module")):
        table = _behind_proxy(vars(owner))
        for value in range(3):
            before = version(table)
            setattr(owner, "attribute", value)  # noqa: B010 (the owners' types have none)
            if version(table) == before:
                return None
    return version  # type: ignore[no-any-return]


_version = _write_counter()

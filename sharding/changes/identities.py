"""Tells in about a millisecond whether anything in thousands of containers has been replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any


@dataclass(frozen=True)
class Mapped:
    """A live view of one property of each of many objects."""

    read: Callable[[Any], Any]
    objects: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, self.objects)


class Identities:
    def __init__(self) -> None:
        self.views: list[Iterable[Any]] = []
        """Each shows its container's present contents, as a list or a dict's values do."""
        self._seen: list[Any] = []

    def have_changed(self) -> bool:
        """Since this was last asked."""
        seen = self._seen
        self._seen = list(chain.from_iterable(self.views))
        return len(seen) != len(self._seen) or not all(map(is_, seen, self._seen))

    def forget(self) -> None:
        """Lets go of the contents. The next answer is yes."""
        self._seen = []

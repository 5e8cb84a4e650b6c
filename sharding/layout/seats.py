"""Where the devices of a layout are among those of the pool."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from .degrees import divisors

T = TypeVar("T", int, float)
W = TypeVar("W")

Seat = tuple[str, int]
"""A worker's device, and how many before it have the same one, as only the CPU's do."""


def seats(devices: Sequence[str]) -> list[Seat]:
    return [(device, devices[:rank].count(device)) for rank, device in enumerate(devices)]


def ranks_among(devices: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """For each of `devices`, the rank of the same worker among `others`, if it is there."""
    ranks = {seat: rank for rank, seat in enumerate(seats(others))}
    return [ranks.get(seat) for seat in seats(devices)]


def carried_over(sizes: Sequence[T], devices: Sequence[str], to: Sequence[str]) -> list[T]:
    """Takes a size for each of `devices`, and gives one for each of `to`, or 0."""
    return [0 if rank is None else sizes[rank] for rank in ranks_among(to, devices)]


def regrouped(present: Sequence[W], former: Sequence[int | None], new: Iterator[W]) -> list[W]:
    """For each of the `former` ranks what it has had, and for each None the next of `new`."""
    return [next(new) if rank is None else present[rank] for rank in former]


def overlap(devices: Sequence[str], others: Sequence[str]) -> bool:
    return not set(devices).isdisjoint(others)


def includes(everyone: Sequence[str], devices: Sequence[str]) -> bool:
    return None not in ranks_among(devices, everyone)


def union(layouts: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The largest layout leads, since a back end gathers fastest among all ranks in their order."""
    ordered = sorted(layouts, key=len, reverse=True)
    return tuple(device for device, _ in dict.fromkeys(s for each in ordered for s in seats(each)))


def span(ranks: Sequence[int], workers: int) -> int:
    """The size of the smallest groups of neighbours, of which one holds all of these ranks. Links
    are timed and chosen for each such size."""
    return next(size for size in divisors(workers) if min(ranks) // size == max(ranks) // size)

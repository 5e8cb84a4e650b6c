"""Deals things out: tokens, heads, rows or bytes. Shares are uneven where they must be."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

Shares = tuple[int, ...]
"""One relative size for each worker."""


def deal(total: int, shares: Sequence[int]) -> list[range]:
    """Ranges that follow each other, cover `total`, and are in proportion to `shares`."""
    whole = sum(shares)
    edges = (total * before // whole for before in accumulate(shares, initial=0))
    return [range(start, stop) for start, stop in pairwise(edges)]


def evenly(total: int, parts: int) -> list[range]:
    return deal(total, [1] * parts)


def of_group(shares: Shares, worker: int, size: int) -> Shares:
    """Those of the worker's group of `size` neighbours. No shares at all means equal ones."""
    first = worker - worker % size
    return shares[first : first + size] or (1,) * size


def heads_and_crews(shares: Shares, ulysses: int) -> tuple[Shares, Shares]:
    """From the shares of the tokens: each Ulysses position's of the heads, which is the same all
    round the ring, and each Ulysses group's of the tokens."""
    heads = tuple(sum(shares[position::ulysses]) for position in range(ulysses))
    return heads, tuple(sum(shares[at : at + ulysses]) for at in range(0, len(shares), ulysses))

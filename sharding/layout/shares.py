"""Divides tokens, heads, rows or bytes among workers. Shares are uneven where they must be."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

Shares = tuple[int, ...]
"""One relative size for each worker."""

_CHUNK_BYTES = 1 << 20
_MOST_CHUNKS = 4


def divide(total: int, shares: Sequence[int]) -> list[range]:
    """Ranges that follow each other, cover `total`, and are in proportion to `shares`."""
    all_shares = sum(shares)
    edges = (total * before // all_shares for before in accumulate(shares, initial=0))
    return [range(start, stop) for start, stop in pairwise(edges)]


def divide_evenly(total: int, parts: int) -> list[range]:
    return divide(total, [1] * parts)


def divide_heads(heads: int, shares: Sequence[int]) -> list[range]:
    """Like `divide`, but gives each odd head to the worker that would finish it soonest. Rounding
    will not do: with 40 heads on eight cards, one head too many makes a card a fifth slower."""
    if len(set(shares)) == 1:
        return divide(heads, shares)
    counts = [heads * share // sum(shares) for share in shares]
    while sum(counts) < heads:
        counts[min(range(len(shares)), key=lambda w: (counts[w] + 1) / shares[w])] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def group_shares(shares: Shares, worker: int, size: int) -> Shares:
    """The shares of the worker's group of `size` neighbours. No shares at all means equal ones."""
    first = worker - worker % size
    return shares[first : first + size] or (1,) * size


def head_shares(token_shares: Shares, ulysses: int) -> Shares:
    """Each Ulysses rank's share of the heads, which must be the same all round the ring."""
    return tuple(sum(token_shares[rank::ulysses]) for rank in range(ulysses))


def ulysses_group_shares(token_shares: Shares, ulysses: int) -> Shares:
    """Each Ulysses group's share of the tokens."""
    firsts = range(0, len(token_shares), ulysses)
    return tuple(sum(token_shares[first : first + ulysses]) for first in firsts)


def head_chunk_count(heads: int, head_bytes: float) -> int:
    """In how many chunks a worker's heads are sent, so that one travels while it attends to
    another. Small messages go at once."""
    return max(1, min(heads, _MOST_CHUNKS, int(heads * head_bytes // _CHUNK_BYTES)))

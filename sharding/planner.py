"""Chooses the degrees for each round of model calls. Pure: it looks at no machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from .layout import Degrees, Layout


class TokenSplit(Enum):
    """What a call's patches allow for its tokens."""

    ANY = "any"
    ULYSSES = "ulysses"  # the attention kernel must see the whole sequence
    NONE = "none"


@dataclass(frozen=True)
class Round:
    degrees: Degrees
    parts: tuple[int, ...]
    """For each call, the number of replicas that share its rows. Other replicas are idle."""


def plan_round(
    layout: Layout,
    heads: int,
    rows: Sequence[int],
    tokens: TokenSplit = TokenSplit.ANY,
    together: int = 0,
) -> Round:
    """Plans calls that run side by side. `rows` holds each one's batch size, or 1 where its
    rows must stay together. There are at most `most_replicas(layout)` calls.

    Rows are preferred to tokens, since they need no attention traffic, but only where they
    divide evenly: the slowest replica sets the pace. Ulysses stays within `together` neighbours,
    which share a machine, since Ring copes better with a slow link.
    """
    calls = len(rows)
    counts = sorted({choice.replicas for choice in layout.choices() if choice.replicas >= calls})
    even = [n for n in counts if n % calls == 0 and all(size % (n // calls) == 0 for size in rows)]
    replicas = even[-1] if even else counts[0]
    parts = tuple(min(size, replicas // calls) for size in rows)

    if tokens is TokenSplit.NONE:
        return Round(Degrees(layout.workers, 1, 1), parts)
    share = layout.workers // replicas
    if tokens is TokenSplit.ULYSSES:
        ulysses = share
    elif layout.ring:
        ulysses = share // layout.ring
    else:
        ulysses = layout.ulysses or math.gcd(heads, share, together)
    return Round(Degrees(replicas, share // ulysses, ulysses), parts)


def most_replicas(layout: Layout) -> int:
    """How many calls can run side by side."""
    return max(choice.replicas for choice in layout.choices())

"""Who owns which entries, once a split tensor has been sliced, joined or reshaped.

Every block repeats the same few of these, so all are cached.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from ...layout.shares import Shares, divide_heads
from ...parallel.sequence.partition import Partition

_cached = functools.lru_cache(maxsize=4096)

_MOST_RANGES = 1024
"""A worker copies its tokens range by range. With more than these, a gather is faster."""


@_cached
def divided(length: int, shares: Shares, frame: int = 0) -> Partition:
    """Each worker gets one run of the tokens, or one run of every `frame` tokens."""
    frames = length // frame if 0 < frame < length <= frame * _MOST_RANGES else 0
    plain = Partition((*[frame] * frames, length - frames * frame), shares)
    return _partition(length, shares, map(plain.ranges, range(len(shares))))


@_cached
def of_heads(heads: int, shares: Shares) -> Partition:
    """Each worker gets the heads that it attends to under Ulysses."""
    return _partition(heads, shares, ([own] for own in divide_heads(heads, shares)))


@_cached
def sliced(partition: Partition, start: int, stop: int) -> Partition:
    ranges = (
        [range(max(r.start, start) - start, min(r.stop, stop) - start) for r in own]
        for own in map(partition.ranges, range(partition.workers))
    )
    return _partition(stop - start, partition.shares, ranges)


@_cached
def joined(parts: tuple[Partition, ...]) -> Partition:
    ranges: list[list[range]] = [[] for _ in parts[0].shares]
    start = 0
    for part in parts:
        for worker, own in enumerate(ranges):
            own += [range(start + r.start, start + r.stop) for r in part.ranges(worker)]
        start += part.total
    return _partition(start, parts[0].shares, ranges)


@_cached
def widened(partition: Partition, width: int) -> Partition:
    """Each entry becomes so many."""
    ranges = (
        [range(r.start * width, r.stop * width) for r in own]
        for own in map(partition.ranges, range(partition.workers))
    )
    return _partition(partition.total * width, partition.shares, ranges)


@_cached
def reshaped(
    partition: Partition, inner: int, shape: tuple[int, ...]
) -> tuple[int, Partition] | None:
    """The axis of `shape` along which a tensor is split, and how, if there is one. Before, each of
    its tokens had `inner` elements in a row."""
    before = partition.total * inner
    inners = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # Where one worker owns all tokens any axis would do, so the tokens' own goes first.
    for axis in sorted(range(len(shape)), key=lambda axis: inners[axis] != inner):
        size = shape[axis]
        new_inner = inners[axis]
        after = size * new_inner
        if size == 1 and (partition.total > 1 or new_inner != inner):
            continue
        if after % before == 0 and after // before <= _MOST_RANGES:
            period = joined((partition,) * (after // before))
        elif before % after == 0 and after % inner == 0 and before // after <= _MOST_RANGES:
            period = sliced(partition, 0, after // inner)
            if joined((period,) * (before // after)) != partition:
                continue
        else:
            continue
        owned = [period.ranges(worker) for worker in range(period.workers)]
        if not any(e * inner % new_inner for own in owned for r in own for e in (r.start, r.stop)):
            scaled = (
                [range(r.start * inner // new_inner, r.stop * inner // new_inner) for r in own]
                for own in owned
            )
            return axis, _partition(size, partition.shares, scaled)
    return None


def is_lopsided(partition: Partition) -> bool:
    """Whether some worker has far more than its share."""
    per_share = partition.total / sum(partition.shares)
    shares = enumerate(partition.shares)
    return any(partition.count(worker) > 1.5 * share * per_share + 1 for worker, share in shares)


def _partition(total: int, shares: Shares, ranges: Iterable[Iterable[range]]) -> Partition:
    """Joins the ranges that touch, so that the same ownership always compares equal."""
    by_worker = []
    for own in ranges:
        merged: list[range] = []
        for run in filter(None, own):
            if merged and merged[-1].stop == run.start:
                merged[-1] = range(merged[-1].start, run.stop)
            else:
                merged.append(run)
        by_worker.append(merged)
    return Partition.of_ranges(total, shares, by_worker)

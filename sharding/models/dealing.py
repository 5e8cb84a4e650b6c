"""Learns which tiles stock's code cuts, and deals them out to the workers."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

META = torch.device("meta")
_CALL_BYTES = 1 << 29
"""A call's computed tiles cross at once. Beyond one for each worker, they take at most this."""
_CALL_TILES = 16


def noting(tiles: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Stands in for a network while stock's tiling writes to `META`, and so computes nothing."""

    def note(tile: Tensor) -> Tensor:
        tiles.append(tile)
        return torch.empty([1] * tile.ndim, device=META)

    return note


def assign(
    sizes: Sequence[float], speeds: Sequence[float], order: Iterable[int]
) -> Iterator[list[list[int]]]:
    """Yields each worker's tiles, call by call. Each call takes the next ones in `order`. Of those
    the largest go first, each to the worker that would finish it soonest."""
    workers = len(speeds)
    waiting = deque(order)
    while waiting:
        largest = max(sizes[index] for index in islice(waiting, _CALL_TILES * workers))
        tiles_each = min(max(1, math.floor(_CALL_BYTES / workers / largest)), _CALL_TILES)
        room = 1.001 * tiles_each * workers * largest
        taken = []
        while waiting and sizes[waiting[0]] <= room:
            room -= sizes[waiting[0]]
            taken.append(waiting.popleft())
        by_worker: list[list[int]] = [[] for _ in speeds]
        loads = [0.0] * workers
        for index in sorted(taken, key=lambda index: -sizes[index]):
            worker = min(range(workers), key=lambda w: (loads[w] + sizes[index]) / speeds[w])
            by_worker[worker].append(index)
            loads[worker] += sizes[index]
        yield by_worker

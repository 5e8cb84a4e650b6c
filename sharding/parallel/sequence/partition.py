"""Who owns which tokens. Shares are uneven where they must be: nothing is padded."""

from __future__ import annotations

import functools
from itertools import accumulate

import torch
from torch import Tensor

from ...layout.shares import Shares, divide
from ..group import Group, Pending


class Partition:
    """Streams of tokens, joined in order, each divided among the workers by itself."""

    def __init__(self, lengths: tuple[int, ...], shares: Shares) -> None:
        self.total = sum(lengths)
        self.shares = shares
        self.workers = len(shares)
        streams = [
            [range(start + r.start, start + r.stop) for r in divide(length, shares)]
            for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
        ]
        self._ranges = [list(own) for own in zip(*streams, strict=True)]

    @classmethod
    def of_ranges(cls, total: int, shares: Shares, ranges: list[list[range]]) -> Partition:
        """Each worker owns those ranges, in order, whatever its share would give it."""
        partition = cls((total,), shares)
        partition._ranges = ranges
        return partition

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Partition) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self._key

    @functools.cached_property
    def _key(self) -> str:
        return repr((self.shares, self._ranges))  # a string keeps its hash

    @functools.cached_property
    def _counts(self) -> list[int]:
        return [sum(map(len, own)) for own in self._ranges]

    @property
    def reaches_everyone(self) -> bool:
        """Whether every worker has some of every stream."""
        return all(own and all(own) for own in self._ranges)

    def ranges(self, worker: int) -> list[range]:
        """The worker's tokens in the joined sequence, one range for each stream."""
        return self._ranges[worker]

    def count(self, worker: int) -> int:
        return self._counts[worker]

    def count_before(self, position: int, worker: int) -> int:
        """How many of the worker's tokens come before that position in the joined sequence."""
        return sum(len(own[: max(position - own.start, 0)]) for own in self.ranges(worker))

    def indices(self, workers: range, device: torch.device) -> Tensor:
        """The positions of these workers' tokens, worker after worker."""
        ranges = (r for worker in workers for r in self.ranges(worker))
        return torch.cat([torch.arange(r.start, r.stop, device=device) for r in ranges])

    def take(self, full: Tensor, worker: int, dim: int = 1) -> Tensor:
        return self.part_of(full, worker, dim).contiguous()

    def part_of(self, full: Tensor, worker: int, dim: int) -> Tensor:
        """As `take`, but a view where the worker's tokens are one run."""
        pieces = [full.narrow(dim, r.start, len(r)) for r in self.ranges(worker) or [range(0)]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def spread(self, local: Tensor, worker: int, fill: float, dim: int = 1) -> Tensor:
        """The full shape, with `fill` in the other workers' tokens."""
        full = local.new_full(_resized(local, dim, self.total), fill)
        self.put(full, local, worker, dim)
        return full

    def gather(self, local: Tensor, group: Group, dim: int = 1) -> Tensor:
        """Every worker's tokens, in their places."""
        pieces, pending = self.start_gather(local, group, dim)
        pending.wait()
        full = local.new_empty(_resized(local, dim, self.total))
        for worker, piece in pieces.items():
            self.put(full, piece, worker, dim)
        return full

    def start_gather(
        self, local: Tensor, group: Group, dim: int
    ) -> tuple[dict[int, Tensor], Pending]:
        """Each worker's tokens, this one's first. The others are there once it has ended."""
        local = local.contiguous()
        pieces = {r: local.new_empty(_resized(local, dim, self.count(r))) for r in group.others}
        pending = group.exchange(dict.fromkeys(group.others, local), pieces)
        return {group.rank: local, **pieces}, pending

    def put(self, full: Tensor, local: Tensor, worker: int, dim: int) -> None:
        """Copies a worker's tokens to their places."""
        at = 0
        for r in self.ranges(worker):
            full.narrow(dim, r.start, len(r)).copy_(local.narrow(dim, at, len(r)))
            at += len(r)


def _resized(tensor: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])

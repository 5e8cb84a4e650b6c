"""Who owns which tokens. Shares are uneven where they must be: nothing is padded."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from .group import Group


def share(total: int, parts: int, index: int) -> range:
    """The `index`th of `parts` nearly equal ranges."""
    return range(total * index // parts, total * (index + 1) // parts)


@dataclass(frozen=True)
class Partition:
    """Streams of tokens, joined in order, each dealt over the workers by itself."""

    lengths: tuple[int, ...]
    workers: int

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def ranges(self, worker: int) -> list[range]:
        """The worker's tokens in the joined sequence, one range for each stream."""
        shares = (share(length, self.workers, worker) for length in self.lengths)
        starts = accumulate(self.lengths, initial=0)
        return [range(at + r.start, at + r.stop) for at, r in zip(starts, shares, strict=False)]

    def count(self, worker: int) -> int:
        return sum(map(len, self.ranges(worker)))

    def indices(self, workers: range, device: torch.device) -> Tensor:
        """The places of these workers' tokens, worker after worker."""
        ranges = (r for worker in workers for r in self.ranges(worker))
        return torch.cat([torch.arange(r.start, r.stop, device=device) for r in ranges])

    def take(self, whole: Tensor, worker: int, dim: int = 1) -> Tensor:
        pieces = [whole.narrow(dim, r.start, len(r)) for r in self.ranges(worker)]
        return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim)

    def spread(self, local: Tensor, worker: int, fill: float, dim: int = 1) -> Tensor:
        """The full shape, with `fill` in the other workers' rows."""
        whole = local.new_full((*local.shape[:dim], self.total, *local.shape[dim + 1 :]), fill)
        self._put(whole, local, worker, dim)
        return whole

    def gather(self, local: Tensor, group: Group) -> Tensor:
        """Every worker's rows along dimension 1, in their places."""
        batch, rest = local.shape[0], local.shape[2:]
        room = max(map(self.count, range(self.workers)))
        own = local.new_empty((batch, room, *rest))
        own[:, : local.shape[1]] = local
        pieces = own.new_empty((self.workers, *own.shape))
        group.all_gather(pieces, own).wait()
        whole = local.new_empty((batch, self.total, *rest))
        for worker, piece in enumerate(pieces):
            self._put(whole, piece, worker, 1)
        return whole

    def _put(self, whole: Tensor, local: Tensor, worker: int, dim: int) -> None:
        at = 0
        for r in self.ranges(worker):
            whole.narrow(dim, r.start, len(r)).copy_(local.narrow(dim, at, len(r)))
            at += len(r)

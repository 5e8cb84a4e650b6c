"""Gathers sharded or offloaded blocks into two buffers: one block computes while the next arrives.

Note [Laps]: a gather needs every worker of the shard group, but they may run different rows, skip
blocks or be idle. So a forward is a *lap*, in which each worker gathers every block in the plan's
order, whether it uses it or not. One that must go back to an earlier block asks for another lap.
That takes a round of answers at the end of each lap, so a forward that is known to keep to the
order does without.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..brake import Brake, Cancelled
from ..errors import PlanError
from .group import Pending
from .shards import Shard
from .views import empty_bytes


class Gatherer:
    def __init__(
        self, shards: Sequence[Shard], brake: Brake | None = None, alone: bool = False
    ) -> None:
        """A worker that is `alone` streams its own offloaded blocks, and waits for no other."""
        self._alone = alone
        # Offloaded blocks may be shared more widely than the rest. Groups nest, so the widest
        # holds every worker that must keep step.
        group = max((shard.group for shard in shards), key=lambda group: group.size)
        self._shards, self._group = shards, group
        self._brake = brake or Brake()
        self._places = {shard: index for index, shard in enumerate(shards)}
        self._stream = torch.get_device_module(group.device).Stream()
        self._buffers = [
            empty_bytes(max((s.whole_bytes for s in shards[parity::2]), default=0), group.device)
            for parity in (0, 1)
        ]
        for index, shard in enumerate(shards):
            shard.attach(self._buffers[index % 2])
        self._at, self._one_lap = -1, False
        self._pending = Pending()

    def __contains__(self, shard: Shard) -> bool:
        return shard in self._places

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers)

    def close(self) -> None:
        for shard in self._shards:
            shard.detach()

    @contextmanager
    def forward(self, one_lap: bool = False) -> Iterator[None]:
        """Encloses one forward. After an error the group is out of step, and unusable."""
        self._one_lap = one_lap
        try:
            self._start_lap()
            try:
                yield
            except Cancelled:
                self._serve()  # as far as the furthest worker, where the brake raises again
                raise
            self._serve()
        except Cancelled:
            self._pending.wait()
            raise

    def use(self, shard: Shard) -> None:
        """Makes a block's weights whole, until another block is used."""
        index = self._places[shard]
        if index < self._at:
            if self._one_lap:
                raise PlanError("its blocks run in another order")
            self._finish_lap()
            self._another_lap(True)
            self._start_lap()
        self._advance_to(index)
        shard.bind()

    def _serve(self) -> None:
        """Goes on gathering for the others, until none needs another lap."""
        self._finish_lap()
        while not self._one_lap and self._another_lap(False):
            self._start_lap()
            self._finish_lap()

    def _another_lap(self, wanted: bool) -> bool:
        self._brake.before_gather()
        return wanted if self._alone else self._group.any(wanted)

    def _start_lap(self) -> None:
        self._at = -1
        self._launch(0)

    def _finish_lap(self) -> None:
        self._advance_to(len(self._shards))

    def _advance_to(self, index: int) -> None:
        while self._at < index:
            if self._at >= 0:
                self._shards[self._at].unbind()
            self._pending.wait()
            self._at += 1
            self._launch(self._at + 1)

    def _launch(self, index: int) -> None:
        # This overwrites the block before the present one. That is safe on a GPU too: NCCL's and
        # XCCL's streams first wait for all kernels queued so far, which include that block's.
        if index < len(self._shards):
            self._brake.before_gather()
            shard = self._shards[index]
            whole = self._buffers[index % 2][: shard.whole_bytes]
            self._pending = shard.fetch(whole, self._stream, self._alone)

"""FSDP's prefetch: blocks are all-gathered into two buffers, and one computes as the next arrives.

Note [Gather passes]: an all-gather needs every worker of the shard group, but they may run other
rows, skip blocks or be idle. So a call makes a *gather pass*, in which each worker gathers every
block in the expected order, whether it uses that block or not. A worker that must go back to an
earlier block asks for another pass. That takes a vote at the end of each pass. A call in which all
workers run the same program does without, and leaves out the blocks after the last that it uses: a
step that a cache skips gathers little.

Note [Buffer reuse]: the fetch of block n + 1 overwrites block n - 1, whose kernels may still be
queued on the GPU. So whatever fills a buffer must first wait for the compute stream. NCCL's and
XCCL's streams do that by themselves at each launch, and the copy stream for offloaded blocks is
told to. In turn, the compute stream waits for the fetch before the block's first kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...protocol.cancel import CancelBarrier, Cancelled
from ...tensors.views import empty_bytes
from ..group import Pending
from .shard import Shard


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """torch hands out the same 32 streams in turn, so a new one would at last be NCCL's."""
    return torch.get_device_module(device).Stream()


class Prefetcher:
    def __init__(
        self, shards: Sequence[Shard], barrier: CancelBarrier | None = None, alone: bool = False
    ) -> None:
        """A worker that is `alone` streams its own offloaded blocks, and waits for no other."""
        self._shards = shards
        self._barrier = barrier or CancelBarrier()
        self._alone = alone
        # Offloaded blocks may be shared more widely than the rest. Groups nest, so the widest
        # holds every worker that must keep step.
        self._group = max((shard.group for shard in shards), key=lambda group: group.size)
        self._indices = {shard: index for index, shard in enumerate(shards)}
        device = self._group.device
        self._copy_stream = _copy_stream(device)
        self._buffers = [
            empty_bytes(max((s.gathered_bytes for s in shards[parity::2]), default=0), device)
            for parity in (0, 1)
        ]
        self._places = [self._buffers[n % 2][: s.gathered_bytes] for n, s in enumerate(shards)]
        """Where each block is gathered."""
        for shard, place in zip(shards, self._places, strict=True):
            shard.attach(place)
        self._current = -1
        self._in_step = False
        self._pending = Pending()

    def __contains__(self, shard: Shard) -> bool:
        return shard in self._indices

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers)

    def close(self) -> None:
        for shard in self._shards:
            shard.detach()

    @contextmanager
    def running(self, in_step: bool = False) -> Iterator[None]:
        """Encloses one call. If an error leaves it, the group is out of step, and unusable. With
        `in_step`, all workers use the same blocks in the same order."""
        self._in_step = in_step
        try:
            self._start_pass()
            try:
                yield
            except Cancelled:
                self._serve_others()  # until the barrier raises again: Note [Two-phase cancel]
                raise
            if in_step:
                self._leave_pass()
            else:
                self._serve_others()
        except Cancelled:
            self._pending.wait()
            raise

    def use(self, shard: Shard) -> None:
        """Unshards a block's weights, until another block is used."""
        index = self._indices[shard]
        if index < self._current:
            if self._in_step:
                self._leave_pass()
            else:
                self._finish_pass()
                self._vote_on_another_pass(wanted=True)
            self._start_pass()
        self._advance_to(index)
        shard.bind()

    def _serve_others(self) -> None:
        """Goes on gathering until no worker needs another pass."""
        self._finish_pass()
        while not self._in_step and self._vote_on_another_pass(wanted=False):
            self._start_pass()
            self._finish_pass()

    def _vote_on_another_pass(self, wanted: bool) -> bool:
        self._barrier.before_gather()
        return wanted if self._alone else self._group.any(wanted)

    def _start_pass(self) -> None:
        self._current = -1
        self._fetch(0)

    def _finish_pass(self) -> None:
        self._advance_to(len(self._shards))

    def _leave_pass(self) -> None:
        if self._current >= 0:
            self._shards[self._current].unbind()
        self._pending.wait()

    def _advance_to(self, index: int) -> None:
        while self._current < index:
            if self._current >= 0:
                self._shards[self._current].unbind()
            self._pending.wait()
            self._current += 1
            self._fetch(self._current + 1)

    def _fetch(self, index: int) -> None:
        """See Note [Buffer reuse]."""
        if index < len(self._shards):
            self._barrier.before_gather()
            place = self._places[index]
            self._pending = self._shards[index].fetch(place, self._copy_stream, self._alone)

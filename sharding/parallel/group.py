"""A group of workers and the collectives among them. The wire sees nothing but bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .views import as_bytes


@dataclass
class Pending:
    """A transfer in flight. On a GPU, `wait` orders the current stream and does not block."""

    works: Sequence[Any] = ()
    buffers: Sequence[Tensor] = field(default=(), repr=False)  # alive until the transfer ends
    then: Callable[[], Any] = bool

    def wait(self) -> None:
        for work in self.works:
            work.wait()
        self.then()
        self.works, self.buffers, self.then = (), (), bool


class Group:
    """Tensors that receive must be contiguous. `sent` counts the bytes sent to other workers."""

    def __init__(
        self, handle: dist.ProcessGroup | None, device: torch.device, staged: bool = False
    ) -> None:
        """A `handle` of None makes a group of this worker alone. `staged` traffic goes through
        buffers in RAM, for a back end that cannot reach the device."""
        self.handle, self.device, self._staged = handle, device, staged
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()
        self.sent = 0

    def all_gather(self, whole: Tensor, own: Tensor) -> Pending:
        whole, own = as_bytes(whole), as_bytes(own)
        if self.size == 1:
            whole.copy_(own)
            return Pending()
        self.sent += own.numel() * (self.size - 1)
        # torch 2.14 deprecates the old name in favour of one that 2.12 lacks.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        own, whole, land = self._stage(own, whole)
        return Pending([gather(whole, own, group=self.handle, async_op=True)], [whole, own], land)

    def all_to_all(self, outgoing: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        """`sends` and `receives` count elements for each worker. The result is flat."""
        if self.size == 1:
            return outgoing.reshape(-1)
        width = outgoing.element_size()
        incoming = outgoing.new_empty(sum(receives))
        self.sent += (sum(sends) - sends[self.rank]) * width
        source, target, land = self._stage(as_bytes(outgoing), as_bytes(incoming))
        dist.all_to_all_single(
            target,
            source,
            [count * width for count in receives],
            [count * width for count in sends],
            group=self.handle,
        )
        land()
        return incoming

    def pass_on(self, outgoing: Tensor, incoming: Tensor) -> Pending:
        """Sends to the next worker of the ring, and receives from the one before."""
        outgoing, incoming, land = self._stage(as_bytes(outgoing), as_bytes(incoming))
        self.sent += outgoing.numel()
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        # Batched, since NCCL deadlocks when every worker posts a lone send first.
        operations = [
            dist.P2POp(dist.isend, outgoing, group=self.handle, group_peer=after),
            dist.P2POp(dist.irecv, incoming, group=self.handle, group_peer=before),
        ]
        return Pending(dist.batch_isend_irecv(operations), [outgoing, incoming], land)

    def any(self, flag: bool) -> bool:
        """Whether any worker's flag is set. Blocks until all have answered."""
        flags = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        self.all_gather(flags, flags.new_full([1], flag)).wait()
        return bool(flags.any())

    def _stage(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Callable[[], Any]]:
        """What the back end is to read and write, and what to do once it has."""
        if not self._staged:
            return source, target, bool
        buffer = torch.empty_like(target, device="cpu")
        return source.to("cpu", copy=True), buffer, lambda: target.copy_(buffer)

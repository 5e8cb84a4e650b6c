"""A group of workers and the collectives among them. The wire sees nothing but bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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
    timed: AbstractContextManager[Any] = field(default_factory=nullcontext)

    def wait(self) -> None:
        with self.timed:
            for work in self.works:
                work.wait()
            self.then()
        self.works, self.buffers, self.then, self.timed = (), (), bool, nullcontext()


class Group:
    """Tensors that receive must be contiguous. `sent` counts the bytes sent to other workers."""

    def __init__(
        self,
        handle: dist.ProcessGroup | None,
        device: torch.device,
        staged: bool = False,
        timed: AbstractContextManager[Any] | None = None,
    ) -> None:
        """A `handle` of None makes a group of this worker alone. `staged` traffic goes through
        buffers in RAM, for a back end that cannot reach the device. `timed` encloses each wait."""
        self.handle, self.device, self._staged = handle, device, staged
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.timed = timed or nullcontext()
        self.sent = 0

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Pending:
        """Sends to some workers and receives from some, by rank. Both sides know the sizes."""
        sends = {rank: as_bytes(tensor) for rank, tensor in outgoing.items() if tensor.numel()}
        places = {rank: as_bytes(tensor) for rank, tensor in incoming.items() if tensor.numel()}
        self.sent += sum(map(len, sends.values()))
        receives = places
        if self._staged:
            sends = {rank: data.to("cpu", copy=True) for rank, data in sends.items()}
            receives = {rank: torch.empty_like(data, device="cpu") for rank, data in places.items()}

        def land() -> None:
            for rank, place in places.items() if self._staged else ():
                place.copy_(receives[rank])

        # Batched, since NCCL deadlocks when every worker posts a lone send first.
        operations = [
            dist.P2POp(operation, data, group=self.handle, group_peer=rank)
            for operation, table in ((dist.irecv, receives), (dist.isend, sends))
            for rank, data in table.items()
        ]
        with self.timed:
            works = dist.batch_isend_irecv(operations) if operations else []
        return Pending(works, [*sends.values(), *places.values()], land, self.timed)

    def all_gather(self, whole: Tensor, own: Tensor, sizes: Sequence[int] = ()) -> Pending:
        """`sizes` are each worker's bytes, where they differ. `own` may be in its place already."""
        whole, own = as_bytes(whole), as_bytes(own)
        sizes = list(sizes) or [len(own)] * self.size
        if self.size > 1 and len(set(sizes)) == 1 and dist.get_backend(self.handle) != "gloo":
            self.sent += len(own) * (self.size - 1)
            # torch 2.14 deprecates the old name in favour of one that 2.12 lacks.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            work = gather(whole, own, group=self.handle, async_op=True)
            return Pending([work], [whole, own], timed=self.timed)
        # gloo's own gather copies everything twice more, and no back end's takes uneven sizes.
        places = whole.split(sizes)
        pending = self.exchange(
            dict.fromkeys(self.others, own), {rank: places[rank] for rank in self.others}
        )
        if places[self.rank].data_ptr() != own.data_ptr():
            places[self.rank].copy_(own)
        return pending

    def any(self, flag: bool) -> bool:
        """Whether any worker's flag is set. Blocks until all have answered."""
        if self.size == 1:
            return flag
        flags = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        self.all_gather(flags, flags.new_full([1], flag)).wait()
        return bool(flags.any())

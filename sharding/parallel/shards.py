"""A block's weights as one byte buffer, of which each worker keeps a range."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..shares import Shares, deal
from .group import Group, Pending
from .pinned import PinnedRam
from .views import ALIGNMENT, aligned, empty_bytes, from_bytes
from .weights import Slot, Weight


class Shard:
    """This worker's range of one block, and the way from the whole buffer back to its weights.

    An `offloaded` range rests in RAM. A block that is whole on the device is bound for good.
    """

    def __init__(
        self,
        weights: Mapping[Slot, Weight],
        group: Group,
        offloaded: bool,
        shares: Shares = (),
        ram: PinnedRam | None = None,
    ) -> None:
        """`shares` are those of the group's workers, where they are not equal."""
        self._ram = ram or PinnedRam(group.device)
        self._bytes = sum(aligned(part.nbytes) for w in weights.values() for part in w.parts)
        self._entries = []
        self._views: list[tuple[Slot, Tensor]] = []
        low, high = self._allocate(group, offloaded, shares)
        offset = 0
        for slot, weight in weights.items():
            spans = []
            for part in weight.parts:
                start, stop = max(offset, low), min(offset + part.nbytes, high)
                if start < stop:
                    part.read(start - offset, self.data[start - low : stop - low])
                spans.append((slice(offset, offset + part.nbytes), part.dtype, part.source.shape))
                offset += aligned(part.nbytes)
            self._entries.append((slot, weight.recipe, spans))
        self._bind_if_whole()

    @property
    def whole_bytes(self) -> int:
        return sum(self._sizes)

    @property
    def travels(self) -> bool:
        return self.offloaded or self.group.size > 1

    def fetch(self, whole: Tensor, stream: Any, alone: bool = False) -> Pending:
        """Starts to fill `whole`. An offloaded range comes in on `stream`, beside the compute.
        A worker that is `alone` has the whole block, and sends it to no other."""
        if not self.offloaded:
            return self.group.all_gather(whole, self.data, self._sizes)
        streams = torch.get_device_module(whole.device)
        own = whole.split(self._sizes)[self.group.rank]
        gathers = self.group.size > 1 and not alone
        stream.wait_stream(streams.current_stream())  # for the kernels that still read `whole`
        with streams.stream(stream):
            own.copy_(self.data, non_blocking=True)
            pending = self.group.all_gather(whole, own, self._sizes) if gathers else Pending()
        return Pending(
            [pending], (), lambda: streams.current_stream().wait_stream(stream), self.group.timed
        )

    def move(self, group: Group, offloaded: bool, shares: Shares = ()) -> None:
        """Merged as it is. Where the ranges change, all workers must call this."""
        self.detach()
        old, same_range = self.data, (group, shares) == (self.group, self._shares)
        if not same_range and self.group.size > 1:
            old = empty_bytes(self.whole_bytes, group.device)
            self.group.all_gather(old, self.data.to(group.device), self._sizes).wait()
        low, high = self._allocate(group, offloaded, shares)
        own = old if same_range else old[low:high]
        self.data[: len(own)].copy_(own)
        self._bind_if_whole()

    def bind_own(self) -> None:
        """For a worker whose range is the whole block."""
        if not self._views:
            self.attach(self.data)
            self.bind()

    def attach(self, whole: Tensor) -> None:
        """Builds the weights as views of `whole`, once, so that `bind` costs next to nothing."""
        self._views = []
        for slot, recipe, spans in self._entries:
            parts = [from_bytes(whole[at], dtype, shape) for at, dtype, shape in spans]
            self._views.append((slot, slot.adopt(recipe.build(parts))))

    def detach(self) -> None:
        self.unbind()
        self._views = []

    def bind(self) -> None:
        for slot, view in self._views:
            slot.set(view)

    def unbind(self) -> None:
        for slot, _ in self._views:
            slot.clear()

    def _allocate(self, group: Group, offloaded: bool, shares: Shares) -> tuple[int, int]:
        """Returns this worker's range. Equal ones are padded to one size, for NCCL's gather."""
        self.group, self.offloaded, self._shares = group, offloaded, shares
        if len(set(shares)) > 1:
            self._sizes = [ALIGNMENT * len(r) for r in deal(self._bytes // ALIGNMENT, shares)]
        else:
            self._sizes = [aligned(-(-self._bytes // group.size))] * group.size
        low, size = sum(self._sizes[: group.rank]), self._sizes[group.rank]
        self.data = self._ram.allocate(size) if offloaded else empty_bytes(size, group.device)
        return low, low + size

    def _bind_if_whole(self) -> None:
        if not self.travels:
            self.bind_own()

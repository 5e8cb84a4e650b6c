"""Exchanges among workers whose code may go different ways.

Note [Strips in step]: a network may branch on its input's size, which differs between strips, and
one worker may run out of memory. Either would leave the others waiting for good. So with each
exchange, and at the end, every worker sends all others a *tag* that says what it is doing. If the
tags differ, all stop at that same point, and their groups stay usable.

A back end needs both sides to know a message's size, before they know whether they agree. So a tag
and its data travel in a buffer that is as large as the most that has gone that way so far. Data
that do not fit follow once the tags have agreed, and enlarge it. So a worker can compute while the
others catch up, at the price of padding in small exchanges.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ...parallel.group import Group
from ...tensors.views import empty_bytes, from_bytes

FINISHED = 0
FAILED = -1
OUT_OF_MEMORY = -2
"""The tags of a worker that has no exchange left. An exchange's tag is a positive checksum."""

_TAG_BYTES = 8


class OutOfStep(BaseException):
    """Raised on all workers at once. No `Exception`, so that no network's code swallows it."""

    def __init__(self, tags: Sequence[int]) -> None:
        self.tags = tags


class CheckedExchange:
    def __init__(self, group: Group, before_exchange: Callable[[], None]) -> None:
        self.group = group
        self._before_exchange = before_exchange
        self._outgoing = {rank: _Buffer(0, group.device) for rank in group.others}
        self._incoming = {rank: _Buffer(0, group.device) for rank in group.others}
        self._prepare()

    def start(
        self, description: Hashable, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        """Returns a function that waits, which must be called before the next exchange. Equal
        descriptions must imply that the sizes match. No tensor need be contiguous."""
        return self._post(_tag_of(description), outgoing, incoming)

    def agree(self, description: Hashable) -> None:
        """Afterwards the group's own collectives are safe, for what the description implies."""
        self.start(description, {}, {})()

    def end(self, tag: int) -> None:
        self._post(tag, {}, {})()

    def _post(
        self, tag: int, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        # Larger buffers are made first, so that a worker with no memory for them can still say so.
        larger_outgoing = {}
        larger_incoming = {}
        for rank, place in incoming.items():
            if place.nbytes > self._incoming[rank].capacity:
                larger_incoming[rank] = _Buffer(place.nbytes, self.group.device)
        for rank, data in outgoing.items():
            buffer = self._outgoing[rank]
            if data.nbytes > buffer.capacity:
                buffer = _Buffer(data.nbytes, self.group.device)
                larger_outgoing[rank] = buffer
            buffer.view(data.dtype, data.shape).copy_(data)
        for rank in self.group.others:
            self._outgoing[rank].tag.fill_(tag)
        self._before_exchange()
        pending = self._start_buffers()

        def wait() -> None:
            pending.wait()
            tags = {tag, *map(int, self._incoming_tags)}
            if tags != {tag} or tag < FINISHED:
                raise OutOfStep(sorted(tags))
            if larger_outgoing or larger_incoming:
                self._enlarge(larger_outgoing, larger_incoming)
            for rank, place in incoming.items():
                place.copy_(self._incoming[rank].view(place.dtype, place.shape))

        return wait

    def _enlarge(self, outgoing: Mapping[int, _Buffer], incoming: Mapping[int, _Buffer]) -> None:
        """Sends the data that did not fit, and keeps their buffers."""
        self.group.exchange(
            {rank: buffer.bytes for rank, buffer in outgoing.items()},
            {rank: buffer.bytes for rank, buffer in incoming.items()},
        ).wait()
        self._outgoing.update(outgoing)
        self._incoming.update(incoming)
        self._prepare()

    def _prepare(self) -> None:
        sends = {rank: buffer.bytes for rank, buffer in self._outgoing.items()}
        receives = {rank: buffer.bytes for rank, buffer in self._incoming.items()}
        exchange = self.group.prepare(
            {rank: data.nbytes for rank, data in sends.items()},
            {rank: data.nbytes for rank, data in receives.items()},
        )
        self._start_buffers = functools.partial(
            exchange.start, [*sends.values()], [*receives.values()]
        )
        self._incoming_tags = [buffer.tag for buffer in self._incoming.values()]


class _Buffer:
    """A tag, and after it room for so many bytes of data."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.bytes = empty_bytes(_TAG_BYTES + capacity, device)
        self.tag = self.bytes[:_TAG_BYTES].view(torch.int64)
        self._views: dict[tuple[torch.dtype, torch.Size], Tensor] = {}

    def view(self, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        """The data as a tensor. A video's chunks bring the same few shapes again and again."""
        if (dtype, shape) not in self._views:
            data = self.bytes.narrow(0, _TAG_BYTES, shape.numel() * dtype.itemsize)
            self._views[dtype, shape] = from_bytes(data, dtype, shape)
        return self._views[dtype, shape]


@functools.lru_cache(1024)
def _tag_of(description: Hashable) -> int:
    return 1 + zlib.crc32(repr(description).encode())

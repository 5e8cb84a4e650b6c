"""Ulysses: an all-to-all exchanges tokens for heads, and a second one exchanges them back.

Before it, a worker has all heads of its own tokens. After it, the worker has its own heads of all
its Ulysses group's tokens. The heads go in chunks, so that one travels while another is attended
to. Tensors here are [tokens, batch, heads, width], so that what arrives from several workers is
already joined.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.shares import divide, divide_evenly, head_shares
from ..group import Pending
from ..mesh import TokenGroups
from .exchange import exchange
from .partition import Partition


@dataclass(frozen=True)
class Heads:
    """The heads that one worker attends to in one chunk."""

    queries: range
    repeats: int
    """How many heads of the queries share one of the keys and values."""

    @property
    def keys(self) -> range:
        if not self.queries:
            return range(0)
        return range(self.queries.start // self.repeats, -(-self.queries.stop // self.repeats))

    def keys_and_values(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Gives them to a kernel: by head, and with a head for each of the queries'."""
        k, v = by_head(kv).chunk(2, dim=1)
        if self.repeats > 1:
            first = self.queries.start - self.keys.start * self.repeats
            own = slice(first, first + len(self.queries))
            k = k.repeat_interleave(self.repeats, 1)[:, own]
            v = v.repeat_interleave(self.repeats, 1)[:, own]
        return k, v


class HeadChunk(NamedTuple):
    """Some of this worker's heads, as they have arrived."""

    heads: Heads
    q: Tensor
    kv: Tensor
    """The keys' heads, and then the values'."""


class Ulysses:
    """The two all-to-alls of one attention call. In a group of one, nothing is sent."""

    def __init__(
        self, partition: Partition, groups: TokenGroups, heads: int, repeats: int, chunks: int
    ) -> None:
        self._group = groups.ulysses
        self._fp8 = groups.fp8
        members = ulysses_groups(groups)[groups.ring.rank]
        self._token_counts = [partition.count(worker) for worker in members]
        by_worker = [
            [
                Heads(own[part.start : part.stop], repeats)
                for part in divide_evenly(len(own), chunks)
            ]
            for own in head_ranges(heads, partition, groups)
        ]
        self._chunks = list(zip(*by_worker, strict=True))
        """For each chunk, every worker's heads."""

    def tokens_to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[HeadChunk]:
        """Sends all chunks, and yields each one once it has arrived."""
        in_flight = deque(self._send_tokens(q, k, v, chunk) for chunk in self._chunks)
        for chunk in self._chunks:
            qkv, pending = in_flight.popleft()
            pending.wait()
            own = chunk[self._group.rank]
            yield HeadChunk(own, q=qkv[:, :, : len(own.queries)], kv=qkv[:, :, len(own.queries) :])

    def heads_to_tokens(self, outputs: Iterable[Tensor], result: Tensor) -> None:
        """Sends each chunk's output back as soon as it is computed, and fills `result`."""
        pairs = zip(outputs, self._chunks, strict=True)
        in_flight = [self._send_heads(output, chunk, result) for output, chunk in pairs]
        for pending in in_flight:
            pending.wait()

    def _send_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, chunk: tuple[Heads, ...]
    ) -> tuple[Tensor, Pending]:
        """Along the heads, what arrives has the queries, then the keys, then the values."""

        def parts_for(rank: int) -> list[Tensor]:
            heads = chunk[rank]
            return [_take(q, heads.queries), _take(k, heads.keys), _take(v, heads.keys)]

        group = self._group
        own = parts_for(group.rank)
        _, batch, _, width = q.shape
        head_count = sum(part.shape[2] for part in own)
        qkv = q.new_empty((sum(self._token_counts), batch, head_count, width))
        places = qkv.split(self._token_counts)
        pending = exchange(
            group,
            outgoing={rank: torch.cat(parts_for(rank), 2) for rank in group.others},
            places={rank: places[rank] for rank in group.others},
            fp8=self._fp8,
        )
        torch.cat(own, 2, out=places[group.rank])
        return qkv, pending

    def _send_heads(self, output: Tensor, chunk: tuple[Heads, ...], result: Tensor) -> Pending:
        group = self._group
        pieces = output.split(self._token_counts)
        places = [_take(result, heads.queries) for heads in chunk]
        pending = exchange(
            group,
            outgoing={rank: pieces[rank] for rank in group.others},
            places={rank: places[rank] for rank in group.others},
            fp8=self._fp8,
        )
        places[group.rank].copy_(pieces[group.rank])
        return pending


def ulysses_groups(groups: TokenGroups) -> list[range]:
    """The members of each Ulysses group of a replica, in their order round the ring."""
    return divide_evenly(groups.tokens.size, groups.ring.size)


def head_ranges(heads: int, partition: Partition, groups: TokenGroups) -> list[range]:
    """The heads that each member of a Ulysses group attends to."""
    return divide(heads, head_shares(partition.shares, groups.ulysses.size))


def by_token(tensor: Tensor) -> Tensor:
    """Permutes [batch, heads, tokens, width] to [tokens, batch, heads, width]."""
    return tensor.permute(2, 0, 1, 3)


def by_head(tensor: Tensor) -> Tensor:
    """Permutes [tokens, batch, heads, width] to [batch, heads, tokens, width]."""
    return tensor.permute(1, 2, 0, 3)


def _take(tensor: Tensor, heads: range) -> Tensor:
    return tensor[:, :, heads.start : heads.stop]

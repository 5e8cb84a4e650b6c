"""Ulysses: an all-to-all exchanges tokens for heads, and a second one exchanges them back.

Before it, a worker has all heads of its own tokens. After it, the worker has its own heads of all
its Ulysses group's tokens. The heads go in chunks, so that one travels while another is attended
to. Tensors here are [tokens, batch, heads, width], so that what arrives from several workers is
already joined.

Among few workers, the hidden state is fewer bytes than the queries, keys and values that are made
of it. It can then be gathered in place of the first all-to-all.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.shares import divide_evenly, divide_heads, head_shares
from ..group import Group, Pending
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
        self,
        partition: Partition,
        keys: Partition,
        groups: TokenGroups,
        heads: int,
        repeats: int,
        chunks: int,
    ) -> None:
        self._group = groups.ulysses
        self._fp8 = groups.fp8
        members = ulysses_groups(groups)[groups.ring.rank]
        self._token_counts = [partition.count(worker) for worker in members]
        self._key_counts = [keys.count(worker) for worker in members]
        by_worker = [
            [
                Heads(own[part.start : part.stop], repeats)
                for part in divide_evenly(len(own), chunks)
            ]
            for own in head_ranges(heads, partition, groups)
        ]
        self._chunks = list(zip(*by_worker, strict=True))
        """For each chunk, every worker's heads."""

    @property
    def own_chunks(self) -> list[Heads]:
        return [chunk[self._group.rank] for chunk in self._chunks]

    def tokens_to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[HeadChunk]:
        """Sends all chunks, and yields each one once it has arrived."""
        in_flight = deque(self._send_chunk(q, k, v, index) for index in range(len(self._chunks)))
        while in_flight:
            arriving, pending = in_flight.popleft()
            pending.wait()
            yield arriving

    def heads_to_tokens(self, outputs: Iterable[Tensor], result: Tensor) -> None:
        """Sends each chunk's output back as soon as it is computed, and fills `result`."""
        in_flight = list(map(functools.partial(self._send_heads, result), self._chunks, outputs))
        for pending in in_flight:
            pending.wait()

    def _send_chunk(self, q: Tensor, k: Tensor, v: Tensor, index: int) -> tuple[HeadChunk, Pending]:
        """Queries travel with the keys and values, unless they are other tokens."""
        chunk = self._chunks[index]
        own = chunk[self._group.rank]
        queries = [[_take(q, heads.queries)] for heads in chunk]
        others = [[_take(k, heads.keys), _take(v, heads.keys)] for heads in chunk]
        if self._key_counts == self._token_counts:
            together = [first + rest for first, rest in zip(queries, others, strict=True)]
            qkv, pending = self._send_tokens(together, self._token_counts)
            count = len(own.queries)
            return HeadChunk(own, q=qkv[:, :, :count], kv=qkv[:, :, count:]), pending
        all_kv, kv_pending = self._send_tokens(others, self._key_counts)
        all_q, q_pending = self._send_tokens(queries, self._token_counts)
        return HeadChunk(own, q=all_q, kv=all_kv), Pending([kv_pending, q_pending])

    def _send_tokens(
        self, parts: list[list[Tensor]], token_counts: list[int]
    ) -> tuple[Tensor, Pending]:
        """Each worker gets its `parts`, joined along the heads."""
        group = self._group
        own = parts[group.rank]
        _, batch, _, width = own[0].shape
        head_count = sum(part.shape[2] for part in own)
        arriving = own[0].new_empty((sum(token_counts), batch, head_count, width))
        places = arriving.split(token_counts)
        pending = exchange(
            group,
            outgoing={rank: torch.cat(parts[rank], 2) for rank in group.others},
            places={rank: places[rank] for rank in group.others},
            fp8=self._fp8,
        )
        torch.cat(own, 2, out=places[group.rank])
        return arriving, pending

    def _send_heads(self, result: Tensor, chunk: tuple[Heads, ...], output: Tensor) -> Pending:
        group = self._group
        pieces = dict(enumerate(output.split(self._token_counts)))
        own = pieces.pop(group.rank)
        places = [_take(result, heads.queries) for heads in chunk]
        pending = exchange(group, pieces, {rank: places[rank] for rank in pieces}, self._fp8)
        places[group.rank].copy_(own)
        return pending


class HiddenState:
    """All workers' tokens of one tensor, which start to travel at once."""

    def __init__(self, own: Tensor, partition: Partition, group: Group, dim: int) -> None:
        self._partition = partition
        self._dim = dim
        self._rank = group.rank
        self._own = own
        # A copy, since `fp8_e4m3fn_fast` clamps a layer's input in place.
        self._pieces, self._pending = partition.start_gather(own.clone(), group, dim)
        del self._pieces[group.rank]

    def through(self, layer: Callable[[Tensor], Tensor]) -> Tensor:
        """A layer's output for all tokens. It takes this worker's while the others' arrive."""
        partition = self._partition
        dim = self._dim
        own = layer(self._own)
        output = own.new_empty((*own.shape[:dim], partition.total, *own.shape[dim + 1 :]))
        partition.put(output, own, self._rank, dim)
        del own
        self._pending.wait()
        for worker, piece in self._pieces.items():
            partition.put(output, layer(piece), worker, dim)
        return output


def ulysses_groups(groups: TokenGroups) -> list[range]:
    """The members of each Ulysses group of a replica, in their order round the ring."""
    return divide_evenly(groups.tokens.size, groups.ring.size)


def head_ranges(heads: int, partition: Partition, groups: TokenGroups) -> list[range]:
    """The heads that each member of a Ulysses group attends to."""
    return divide_heads(heads, head_shares(partition.shares, groups.ulysses.size))


def by_token(tensor: Tensor) -> Tensor:
    """Permutes [batch, heads, tokens, width] to [tokens, batch, heads, width]."""
    return tensor.permute(2, 0, 1, 3)


def by_head(tensor: Tensor) -> Tensor:
    """Permutes [tokens, batch, heads, width] to [batch, heads, tokens, width]."""
    return tensor.permute(1, 2, 0, 3)


def _take(tensor: Tensor, heads: range) -> Tensor:
    return tensor[:, :, heads.start : heads.stop]

"""Ring attention: queries stay, and the other Ulysses groups' keys and values come to them.

`ring_attention` passes them round the ring and merges the partial results. `gather_keys` sends the
same bytes, but keeps them all, for one kernel call over every key. See Note [Same sums].
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..group import Pending
from ..mesh import TokenGroups
from .exchange import exchange
from .partition import Partition
from .ulysses import HeadChunk, by_head, by_token, ulysses_groups

Partial = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Attention over some of the keys: from (q, k, v) to the output and its log-sum-exp."""


def ring_attention(
    chunk: HeadChunk, partition: Partition, groups: TokenGroups, partial: Partial
) -> Tensor:
    q = by_head(chunk.q)
    passing = _pass_round(chunk.kv, partition, groups)
    output = merge_partials(partial(q, *chunk.heads.keys_and_values(kv)) for kv in passing)
    return by_token(output.to(q.dtype))


def gather_keys(
    chunks: Iterable[HeadChunk], partition: Partition, groups: TokenGroups
) -> Iterator[HeadChunk]:
    """Yields each chunk with all workers' keys and values. The next one's travel meanwhile."""
    previous = None
    pending = Pending()
    for chunk in chunks:
        gathered, next_pending = _all_gather(chunk.kv, partition, groups)
        if previous is not None:
            pending.wait()
            yield previous
        previous = chunk._replace(kv=gathered)
        pending = next_pending
    if previous is not None:
        pending.wait()
        yield previous


def merge_partials(partials: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Joins attention over disjoint keys, in at least fp32."""
    partials = iter(partials)
    output, lse = next(partials)
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    for part, part_lse in partials:
        weight = torch.sigmoid(part_lse - lse).unsqueeze(-1)
        output = torch.lerp(output, part.to(output.dtype), weight.to(output.dtype))
        lse = torch.logaddexp(lse, part_lse)
    return output


def _pass_round(kv: Tensor, partition: Partition, groups: TokenGroups) -> Iterator[Tensor]:
    """Yields each member's keys and values. The next ones travel while the caller works."""
    ring = groups.ring
    token_counts = _token_counts(partition, groups)
    successor = (ring.rank + 1) % ring.size
    predecessor = (ring.rank - 1) % ring.size
    for step in range(1, ring.size):
        owner = (ring.rank - step) % ring.size
        incoming = kv.new_empty((token_counts[owner], *kv.shape[1:]))
        pending = exchange(ring, {successor: kv}, places={predecessor: incoming}, fp8=groups.fp8)
        yield kv
        pending.wait()
        kv = incoming
    yield kv


def _all_gather(kv: Tensor, partition: Partition, groups: TokenGroups) -> tuple[Tensor, Pending]:
    """The keys and values of the full ring, worker after worker."""
    ring = groups.ring
    gathered = kv.new_empty((partition.total, *kv.shape[1:]))
    places = gathered.split(_token_counts(partition, groups))
    places[ring.rank].copy_(kv)
    pending = exchange(
        ring,
        outgoing=dict.fromkeys(ring.others, places[ring.rank]),
        places={rank: places[rank] for rank in ring.others},
        fp8=groups.fp8,
    )
    return gathered, pending


def _token_counts(partition: Partition, groups: TokenGroups) -> list[int]:
    """The tokens of each Ulysses group."""
    return [sum(map(partition.count, members)) for members in ulysses_groups(groups)]

"""Attention over tokens that are split among workers: Ring inside Ulysses, of any two degrees.

Note [Same sums]: in 16 bits, or where activations are rounded to FP8, a difference in the last bit
flips a later rounding, and soon grows as large as all of the rounding error. Adding up the keys in
another order makes such a difference, and so does merging attention over parts of them. So the
kernel gets the keys in the model's order, and Ring merges parts only where its caller allows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ...layout.shares import head_chunk_count
from ..mesh import TokenGroups
from .partition import Partition
from .ring import Partial, gather_keys, merge_partials, ring_attention
from .ulysses import (
    HeadChunk,
    Heads,
    Ulysses,
    by_head,
    by_token,
    head_ranges,
    ulysses_groups,
)

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""It takes (q, k, v, mask), and gives the output. Tensors are [batch, heads, tokens, width]."""


def split_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    groups: TokenGroups,
    kernel: Kernel,
    *,
    partial: Partial | None = None,
    mask: Tensor | None = None,
    in_order: bool = False,
    keys: Partition | None = None,
) -> Tensor:
    """Attention for this worker's tokens, [batch, heads, tokens, width] in and out. Keys and
    values may have fewer heads, each serving a run of the queries'.

    Ring merges the results of `partial`. Without it, or with a mask, Ring gathers the keys, and
    `kernel` sees them all. `mask` covers the full sequence. `in_order` hands `kernel` the queries
    too in the model's order, for kernels that care. `keys` is the partition of keys and values,
    where they are other tokens than the queries.
    """
    keys = keys or partition
    in_order = in_order or mask is not None
    if groups.ring.size == 1 or in_order:
        partial = None
    gathers_keys = groups.ring.size > 1 and partial is None

    batch, heads, tokens, width = q.shape
    is_sent = groups.ulysses.size > 1 or gathers_keys
    ulysses = Ulysses(
        partition,
        keys,
        groups,
        heads,
        repeats=heads // k.shape[1],
        chunks=_chunk_count(q, heads, partition, groups) if is_sent else 1,
    )

    def attend(chunk: HeadChunk) -> Tensor:
        if not chunk.heads.queries:  # with more workers than heads, some rings have none
            return chunk.q
        if partial:
            return ring_attention(chunk, keys, groups, partial)
        return _attend_to_all_keys(chunk, partition, keys, groups, kernel, mask, in_order)

    result = q.new_empty((batch, tokens, heads, width))

    chunks = ulysses.tokens_to_heads(by_token(q), by_token(k), by_token(v))
    if gathers_keys:
        chunks = gather_keys(chunks, keys, groups)
    ulysses.heads_to_tokens(map(attend, chunks), result.transpose(0, 1))
    return result.transpose(1, 2)


def attention_on_own_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    partition: Partition,
    groups: TokenGroups,
    kernel: Kernel,
    mask: Tensor | None,
) -> Tensor:
    """Ulysses' second half. It takes this worker's share of all `heads`, with all tokens in the
    model's order, and gives all heads of its own tokens."""
    ulysses = Ulysses(
        partition,
        partition,
        groups,
        heads,
        repeats=1,
        chunks=_chunk_count(q, heads, partition, groups),
    )
    first = ulysses.own_chunks[0].queries.start

    def attend(chunk: Heads) -> Tensor:
        own = slice(chunk.queries.start - first, chunk.queries.stop - first)
        output = by_token(kernel(q[:, own], k[:, own], v[:, own], _own_heads(mask, chunk.queries)))
        if _is_in_models_order(partition):
            return output
        return torch.cat([output[run.start : run.stop] for run in _by_worker(partition)])

    result = q.new_empty((len(q), partition.count(groups.tokens.rank), heads, v.shape[3]))
    ulysses.heads_to_tokens(map(attend, ulysses.own_chunks), result.transpose(0, 1))
    return result.transpose(1, 2)


def attention_to_split_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    groups: TokenGroups,
    kernel: Kernel,
    partial: Partial | None,
) -> Tensor:
    """Attention for queries that every worker has in full. All get the same result, bit for bit."""
    group = groups.tokens
    if partial is None or q.shape[1] != k.shape[1]:
        k, v = partition.gather(torch.stack([k, v]), group, dim=3)
        return kernel(q, k, v, None)
    output, lse = partial(q, k, v)
    own = torch.cat([output.float(), lse.float().unsqueeze(-1)], -1)
    parts = own.new_empty((group.size, *own.shape))
    group.all_gather(parts, own).wait()
    return merge_partials((part[..., :-1], part[..., -1]) for part in parts).to(q.dtype)


def _chunk_count(q: Tensor, heads: int, partition: Partition, groups: TokenGroups) -> int:
    fewest_heads = min(map(len, head_ranges(heads, partition, groups)))
    head_bytes = partition.total / groups.ring.size * len(q) * q.shape[3] * q.element_size()
    return head_chunk_count(fewest_heads, head_bytes) if groups.sends_in_chunks else 1


def _attend_to_all_keys(
    chunk: HeadChunk,
    partition: Partition,
    keys: Partition,
    groups: TokenGroups,
    kernel: Kernel,
    mask: Tensor | None,
    in_order: bool,
) -> Tensor:
    q = by_head(chunk.q)
    k, v = chunk.heads.keys_and_values(_in_models_order(chunk.kv, keys))
    mask = _own_heads(mask, chunk.heads.queries)
    if not in_order or (groups.ring.size == 1 and _is_in_models_order(partition)):
        return by_token(kernel(q, k, v, mask))

    members = ulysses_groups(groups)[groups.ring.rank]
    positions, order = partition.indices(members, q.device).sort()
    if mask is not None and mask.shape[-2] not in (1, len(positions)):
        mask = mask.index_select(-2, positions)
    return by_token(kernel(q[:, :, order], k, v, mask))[order.argsort()]


def _by_worker(partition: Partition) -> list[range]:
    return [own for worker in range(partition.workers) for own in partition.ranges(worker)]


def _is_in_models_order(partition: Partition) -> bool:
    return all(one.stop == other.start for one, other in pairwise(_by_worker(partition)))


def _in_models_order(kv: Tensor, partition: Partition) -> Tensor:
    """Reorders from worker after worker to stream after stream. See Note [Same sums]."""
    if _is_in_models_order(partition):
        return kv
    ranges = _by_worker(partition)
    pieces = zip(ranges, kv.split([len(own) for own in ranges]), strict=True)
    return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0].start)])


def _own_heads(mask: Tensor | None, heads: range) -> Tensor | None:
    if mask is not None and mask.ndim == 4 and mask.shape[1] > 1:
        return mask[:, heads.start : heads.stop]
    return mask

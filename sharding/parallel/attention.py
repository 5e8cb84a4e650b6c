"""Self-attention over tokens that are split among workers: Ulysses, Ring, or both.

Ulysses trades tokens for heads: after one all-to-all, a worker has some heads of all its Ulysses
group's tokens. Ring then brings the other groups' keys and values past them. On the way, tensors
are token-major, so that what arrives from several workers is already joined.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .group import Group
from .mesh import TokenGroups
from .partition import Partition, share

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""(q, k, v, mask) to the output. Tensors are [batch, heads, tokens, width]."""

Partial = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""(q, k, v) to the output and its log-sum-exp."""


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
) -> Tensor:
    """Attention for this worker's tokens, [batch, heads, tokens, width] in and out.

    Ring merges the results of `partial`. Without it, or with a mask, Ring sends the same bytes
    but collects them for one call of `kernel`. `mask` covers the whole sequence. `in_order`
    hands `kernel` the tokens in the model's order, for kernels that care.
    """
    ulysses, ring = groups.ulysses, groups.ring
    crews = [share(partition.workers, ring.size, index) for index in range(ring.size)]
    counts = [partition.count(worker) for worker in crews[ring.rank]]
    heads = [share(q.shape[1], ulysses.size, index) for index in range(ulysses.size)]

    packed = _tokens_to_heads((q, k, v), counts, heads, ulysses)
    q = packed[:, 0]
    lengths = [sum(map(partition.count, crew)) for crew in crews]
    passing = _round_the_ring(packed[:, 1:], lengths, ring)
    if not heads[ulysses.rank]:  # more workers than heads; its whole ring has none either
        out = q
    elif ring.size > 1 and partial is not None and mask is None:
        out = _merge(partial(*_for_kernel(q, kv)) for _, kv in passing).to(q.dtype)
        out = out.permute(2, 0, 1, 3)
    else:
        pieces = [kv for _, kv in sorted(passing, key=lambda piece: piece[0])]
        kv = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        if mask is None and not in_order:
            out = kernel(*_for_kernel(q, kv), None).permute(2, 0, 1, 3)
        else:
            rows, order = partition.indices(crews[ring.rank], q.device).sort()
            kv = kv[partition.indices(range(partition.workers), q.device).argsort()]
            mask = None if mask is None else _own_mask(mask, rows, heads[ulysses.rank])
            out = kernel(*_for_kernel(q[order], kv), mask).permute(2, 0, 1, 3)[order.argsort()]
    return _heads_to_tokens(out, counts, heads, ulysses)


def _tokens_to_heads(
    qkv: tuple[Tensor, ...], counts: list[int], heads: list[range], group: Group
) -> Tensor:
    """Returns [tokens, 3, batch, own heads, width]."""
    batch, _, count, width = qkv[0].shape
    sends = [count * 3 * batch * len(some) * width for some in heads]
    outgoing = qkv[0].new_empty(sum(sends))
    for piece, some in zip(outgoing.split(sends), heads, strict=True):
        places = piece.view(count, 3, batch, len(some), width).permute(1, 2, 3, 0, 4)
        for place, tensor in zip(places, qkv, strict=True):
            place.copy_(tensor[:, some.start : some.stop])
    own = len(heads[group.rank])
    incoming = group.all_to_all(outgoing, sends, [n * 3 * batch * own * width for n in counts])
    return incoming.view(sum(counts), 3, batch, own, width)


def _heads_to_tokens(out: Tensor, counts: list[int], heads: list[range], group: Group) -> Tensor:
    """Takes [tokens, batch, own heads, width]."""
    _, batch, own, width = out.shape
    count = counts[group.rank]
    receives = [count * batch * len(some) * width for some in heads]
    incoming = group.all_to_all(out, [n * batch * own * width for n in counts], receives)
    pieces = [
        piece.view(count, batch, len(some), width).transpose(0, 1)
        for piece, some in zip(incoming.split(receives), heads, strict=True)
    ]
    return torch.cat(pieces, dim=2).transpose(1, 2)


def _round_the_ring(kv: Tensor, lengths: list[int], ring: Group) -> Iterator[tuple[int, Tensor]]:
    """Yields each member's keys and values. The next ones travel while the caller works."""
    owner = ring.rank
    for _ in range(ring.size - 1):
        before = (owner - 1) % ring.size
        incoming = kv.new_empty((lengths[before], *kv.shape[1:]))
        pending = ring.pass_on(kv, incoming)
        yield owner, kv
        pending.wait()
        owner, kv = before, incoming
    yield owner, kv


def _for_kernel(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    k, v = kv.permute(1, 2, 3, 0, 4)
    return q.permute(1, 2, 0, 3), k, v


def _merge(parts: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Joins attention over disjoint keys, in at least fp32."""
    out, lse = next(parts)
    out = out.to(torch.promote_types(out.dtype, torch.float32))
    for part, part_lse in parts:
        weight = torch.sigmoid(part_lse - lse).unsqueeze(-1)
        out = torch.lerp(out, part.to(out.dtype), weight.to(out.dtype))
        lse = torch.logaddexp(lse, part_lse)
    return out


def _own_mask(mask: Tensor, rows: Tensor, heads: range) -> Tensor:
    """Dimensions of size 1 broadcast, and stay."""
    if mask.ndim == 4 and mask.shape[1] > 1:
        mask = mask[:, heads.start : heads.stop]
    return mask if mask.shape[-2] in (1, len(rows)) else mask.index_select(-2, rows)

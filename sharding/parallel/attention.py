"""Attention over tokens that are split among workers: Ulysses, Ring, or both.

Ulysses trades tokens for heads: after one all-to-all, a worker has some heads of all its Ulysses
group's tokens. Ring then brings the other groups' keys and values past them. The heads go in
stages, so that one travels while another is attended to. On the way, tensors are
[tokens, batch, heads, width], so that what arrives from several workers is already joined.

Note [Same sums]: in 16 bits, or where activations are rounded to FP8, a difference in the last bit
flips a later rounding, and soon grows as large as all of the rounding error. Adding up the keys in
another order makes such a difference, and so does merging attention over parts of them. So the
kernel gets the keys in the model's order, and Ring merges parts only where its caller allows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..costs import stages
from ..plans.vocabulary import Band
from ..shares import deal, evenly, heads_and_crews
from .group import Pending
from .mesh import TokenGroups
from .partition import Partition
from .trade import trade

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
    mask: Tensor | list[Band] | None = None,
    in_order: bool = False,
) -> Tensor:
    """Attention for this worker's tokens, [batch, heads, tokens, width] in and out. Keys and
    values may have fewer heads, each serving a run of the queries'.

    Ring merges the results of `partial`. Without it, or with a mask, Ring sends the same bytes
    but gathers them, and `kernel` sees all keys. `mask` covers the whole sequence. `in_order`
    hands `kernel` the queries too in the model's order, for kernels that care.
    """
    bands = [Band(0, partition.total, mask)] if isinstance(mask, Tensor) else mask
    if in_order and not bands:
        bands = [Band(0, partition.total, None)]
    merging = partial if groups.ring.size > 1 and not bands else None
    return _Exchange(q, k, v, partition, groups, merging).run(kernel, bands)


def attention_to_split_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    groups: TokenGroups,
    kernel: Kernel,
    partial: Partial | None,
) -> Tensor:
    """For queries that every worker has whole. All get the same result, bit for bit."""
    group = groups.tokens
    if partial is None:
        k, v = partition.gather(torch.stack([k, v]), group, dim=3)
        return kernel(q, k, v, None)
    out, lse = partial(q, k, v)
    own = torch.cat([out.float(), lse.float().unsqueeze(-1)], -1)
    parts = own.new_empty((group.size, *own.shape))
    group.all_gather(parts, own).wait()
    return _merge((part[..., :-1], part[..., -1]) for part in parts).to(q.dtype)


@dataclass(frozen=True)
class _Heads:
    """Those that one worker attends to in one stage."""

    queries: range
    repeats: int

    @property
    def keys(self) -> range:
        if not self.queries:
            return range(0)
        return range(self.queries.start // self.repeats, -(-self.queries.stop // self.repeats))

    def for_kernel(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, with a head for each of the queries'."""
        k, v = _by_head(kv).chunk(2, dim=1)
        if self.repeats > 1:
            first = self.queries.start - self.keys.start * self.repeats
            own = slice(first, first + len(self.queries))
            k, v = (tensor.repeat_interleave(self.repeats, 1)[:, own] for tensor in (k, v))
        return k, v


class _Exchange:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        partition: Partition,
        groups: TokenGroups,
        partial: Partial | None,
    ) -> None:
        self._partial = partial
        self._gathers_keys = groups.ring.size > 1 and partial is None
        self._q, self._k, self._v = (_by_token(tensor) for tensor in (q, k, v))
        self._partition, self._groups = partition, groups
        self._crews = evenly(partition.workers, groups.ring.size)
        self._counts = [partition.count(worker) for worker in self._crews[groups.ring.rank]]
        batch, heads, _, width = q.shape
        owned = deal(heads, heads_and_crews(partition.shares, groups.ulysses.size)[0])
        head_bytes = partition.total / groups.ring.size * batch * width * q.element_size()
        in_stages = groups.ulysses.size > 1 or self._gathers_keys
        count = stages(min(map(len, owned)), head_bytes) if in_stages else 1
        self._stages = [
            [_Heads(own[part.start : part.stop], heads // k.shape[1]) for own, part in stage]
            for stage in zip(
                *([(own, part) for part in evenly(len(own), count)] for own in owned), strict=True
            )
        ]

    def run(self, kernel: Kernel, bands: list[Band] | None) -> Tensor:
        count, batch, heads, width = self._q.shape
        result = self._q.new_empty((batch, count, heads, width))
        returns = []
        for stage, q, kv in self._arrivals():
            own = stage[self._groups.ulysses.rank]
            # With more workers than heads, this one and its whole ring may have none.
            out = self._attend(_by_head(q), kv, own, kernel, bands) if own.queries else q
            returns.append(self._heads_to_tokens(out, stage, result.transpose(0, 1)))
        for pending in returns:
            pending.wait()
        return result.transpose(1, 2)

    def _arrivals(self) -> Iterator[tuple[list[_Heads], Tensor, Tensor]]:
        """Yields each stage's queries, and its keys and values. The next travel meanwhile."""
        travelling = deque(map(self._tokens_to_heads, self._stages))
        gathering: deque[tuple[list[_Heads], Tensor, Tensor, Pending]] = deque()
        for stage in self._stages:
            packed, pending = travelling.popleft()
            pending.wait()
            queries = len(stage[self._groups.ulysses.rank].queries)
            q, kv = packed[:, :, :queries], packed[:, :, queries:]
            if not self._gathers_keys:
                yield stage, q, kv
                continue
            gathering.append((stage, q, *self._gather_keys(kv)))
            while len(gathering) > (0 if stage is self._stages[-1] else 1):
                earlier, q, kv, pending = gathering.popleft()
                pending.wait()
                yield earlier, q, kv

    def _gather_keys(self, kv: Tensor) -> tuple[Tensor, Pending]:
        """Those of the whole ring, worker after worker."""
        ring = self._groups.ring
        gathered = kv.new_empty((self._partition.total, *kv.shape[1:]))
        places = gathered.split([sum(map(self._partition.count, crew)) for crew in self._crews])
        places[ring.rank].copy_(kv)
        pending = trade(
            ring,
            dict.fromkeys(ring.others, places[ring.rank]),
            {rank: places[rank] for rank in ring.others},
            self._groups.fp8,
        )
        return gathered, pending

    def _tokens_to_heads(self, stage: list[_Heads]) -> tuple[Tensor, Pending]:
        """Along the heads, what arrives has the queries, then the keys, then the values."""

        def parts(heads: _Heads) -> list[Tensor]:
            pairs = ((self._q, heads.queries), (self._k, heads.keys), (self._v, heads.keys))
            return [tensor[:, :, some.start : some.stop] for tensor, some in pairs]

        group, (_, batch, _, width) = self._groups.ulysses, self._q.shape
        own = parts(stage[group.rank])
        size = sum(part.shape[2] for part in own)
        packed = self._q.new_empty((sum(self._counts), batch, size, width))
        places = packed.split(self._counts)
        pending = trade(
            group,
            {rank: torch.cat(parts(stage[rank]), 2) for rank in group.others},
            {rank: places[rank] for rank in group.others},
            self._groups.fp8,
        )
        torch.cat(own, 2, out=places[group.rank])
        return packed, pending

    def _heads_to_tokens(self, out: Tensor, stage: list[_Heads], result: Tensor) -> Pending:
        group, pieces = self._groups.ulysses, out.split(self._counts)
        places = [result[:, :, heads.queries.start : heads.queries.stop] for heads in stage]
        pending = trade(
            group,
            {rank: pieces[rank] for rank in group.others},
            {rank: places[rank] for rank in group.others},
            self._groups.fp8,
        )
        places[group.rank].copy_(pieces[group.rank])
        return pending

    def _attend(
        self, q: Tensor, kv: Tensor, heads: _Heads, kernel: Kernel, bands: list[Band] | None
    ) -> Tensor:
        if partial := self._partial:
            out = _merge(partial(q, *heads.for_kernel(part)) for part in self._round_the_ring(kv))
            return _by_token(out.to(q.dtype))
        keys_and_values = heads.for_kernel(self._in_models_order(kv))
        if not bands:
            return _by_token(kernel(q, *keys_and_values, None))

        partition, crew = self._partition, self._crews[self._groups.ring.rank]
        rows, order = partition.indices(crew, q.device).sort()
        q = q[:, :, order]
        own = [r for worker in crew for r in partition.ranges(worker)]
        outs = []
        for band in bands:
            # Counted from the ranges, since asking the tensor of rows would wait for the device.
            first, last = (sum(len(r[: max(at - r.start, 0)]) for r in own) for at in band[:2])
            if first < last:
                mask = _own_mask(band, rows[first:last], heads.queries)
                outs.append(kernel(q[:, :, first:last], *keys_and_values, mask))
        return _by_token(torch.cat(outs, 2))[order.argsort()]

    def _in_models_order(self, kv: Tensor) -> Tensor:
        """From worker after worker, to stream after stream. See Note [Same sums]."""
        partition = self._partition
        ranges = [own for worker in range(partition.workers) for own in partition.ranges(worker)]
        if len(ranges) == partition.workers:
            return kv
        pieces = zip(ranges, kv.split([*map(len, ranges)]), strict=True)
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0].start)])

    def _round_the_ring(self, kv: Tensor) -> Iterator[Tensor]:
        """Yields each member's keys and values. The next ones travel while the caller works."""
        ring = self._groups.ring
        owner, after, before = ring.rank, (ring.rank + 1) % ring.size, (ring.rank - 1) % ring.size
        for _ in range(ring.size - 1):
            coming = (owner - 1) % ring.size
            length = sum(map(self._partition.count, self._crews[coming]))
            incoming = kv.new_empty((length, *kv.shape[1:]))
            pending = trade(ring, {after: kv}, {before: incoming}, self._groups.fp8)
            yield kv
            pending.wait()
            owner, kv = coming, incoming
        yield kv


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def _merge(parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Joins attention over disjoint keys, in at least fp32."""
    out, lse = next(parts := iter(parts))
    out = out.to(torch.promote_types(out.dtype, torch.float32))
    for part, part_lse in parts:
        weight = torch.sigmoid(part_lse - lse).unsqueeze(-1)
        out = torch.lerp(out, part.to(out.dtype), weight.to(out.dtype))
        lse = torch.logaddexp(lse, part_lse)
    return out


def _own_mask(band: Band, rows: Tensor, heads: range) -> Tensor | None:
    """Dimensions of size 1 broadcast, and stay."""
    mask: Tensor | None = band.mask
    if mask is None:
        return None
    if mask.ndim == 4 and mask.shape[1] > 1:
        mask = mask[:, heads.start : heads.stop]
    return mask if mask.shape[-2] in (1, len(rows)) else mask.index_select(-2, rows - band.start)

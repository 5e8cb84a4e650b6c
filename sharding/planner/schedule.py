"""The search's kind of schedule: it splits a batch among replicas, and tokens within each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..layout import Degrees
from ..layout.shares import Shares, head_chunk_count
from .decision import BaseSchedule
from .inputs import ModelSizes, Workload

WIDENING_TOKENS = 128
"""Reading and widening a weight costs a worker about as much as this many tokens."""


class ExchangeCost(NamedTuple):
    """What an exchange among a replica's workers costs, in the operations that a worker could
    compute in that time."""

    each: float = math.inf
    per_byte: float = math.inf

    def is_below_sharing(self, tokens: int, weight: Sequence[int], itemsize: int) -> bool:
        """Whether a layer that all workers would repeat is faster in shares, which are gathered."""
        operations = 2 * math.prod(weight) * (tokens + WIDENING_TOKENS)
        exchange = 2 * self.each + tokens * weight[0] * itemsize * self.per_byte
        return operations > exchange


class LayerSplit(NamedTuple):
    """Which linear layers are split by their output features, and not by tokens."""

    sends_hidden_state: bool = False
    """Whether Ulysses sends the hidden state in place of Q, K and V. Each worker then projects its
    own heads of all tokens."""
    exchange: ExchangeCost = ExchangeCost()


_BY_TOKENS = LayerSplit()


@dataclass(frozen=True)
class Schedule(BaseSchedule):
    degrees: Degrees
    parts: tuple[int, ...]
    """For each call, the number of parts into which its batch is cut, one for each replica."""
    shares: Shares
    """Each worker's share of its replica's tokens."""
    layers: LayerSplit = _BY_TOKENS
    sends_in_chunks: bool = True
    """Whether heads travel while others compute. Each chunk costs Python another exchange."""
    traces: bool = False
    """Whether the split blocks are traced, since Python would otherwise hold up the step."""
    fp8_wire: bool = False
    """Whether attention rounds what it sends, as the layout may ask."""

    @property
    def replicas(self) -> int:
        return self.degrees.replicas

    @property
    def replica_size(self) -> int:
        return self.degrees.tokens

    def most_pieces(self, work: Workload) -> int:
        """How many pieces of the batch the busiest replica takes."""
        pairs = zip(work.pieces, self.parts, strict=True)
        return max(math.ceil(pieces / parts) for pieces, parts in pairs)

    def sequence_bytes(self, sizes: ModelSizes, work: Workload) -> int:
        """The size of the busiest replica's queries, as they are sent."""
        width = sizes.attention_width or sizes.width
        return self.most_pieces(work) * work.piece_rows * work.tokens * width * sizes.wire_itemsize

    def head_chunks(self, sizes: ModelSizes, work: Workload, heads: int) -> int:
        """In how many chunks attention exchanges a worker's `heads`."""
        head_bytes = self.sequence_bytes(sizes, work) / self.degrees.ring / sizes.heads
        return head_chunk_count(heads, head_bytes) if self.sends_in_chunks else 1

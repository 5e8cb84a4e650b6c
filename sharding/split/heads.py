"""Tensors that are split by attention's heads, and have all tokens.

Ulysses can send a block's hidden state in place of its queries, keys and values. Each worker then
projects its own heads of all tokens, and attention needs an exchange only for its output. What the
model does in between runs on split tensors as ever, so code that mixes heads costs a gather.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..parallel.sequence.attention import Kernel, attention_on_own_heads
from ..parallel.sequence.partition import Partition
from ..parallel.sequence.ulysses import HiddenState
from .call import Level, SplitCall
from .rules import ownership
from .tensor import SplitTensor, is_split, wrap

_HEADS = 1
_TOKENS = 2
_BY_TOKEN = (0, 2, 1, 3)


class HeadCall(SplitCall):
    def __init__(self, tokens: SplitCall) -> None:
        """`tokens` is the same call's split of the tokens, by Ulysses alone."""
        self._tokens = tokens
        self._owners: dict[int, Partition] = {}
        """Who owns the tokens that have been projected, by their number."""
        self._hidden: list[tuple[weakref.ref[SplitTensor], int, HiddenState]] = []
        """What has been sent since the latest attention, each with its count of writes."""
        super().__init__(tokens.context, tokens.groups, Level.HEADS)

    def state(self) -> Any:
        return super().state(), self._owners

    def features(self, heads: int, head_width: int, parts: int) -> Partition:
        """Those of a layer that has so many `parts`, each with all heads."""
        by_head = ownership.of_heads(heads, self.groups.shares)
        return ownership.joined((ownership.widened(by_head, head_width),) * parts)

    def project(
        self, tokens: SplitTensor, features: Partition, layer: Callable[[Tensor], Tensor]
    ) -> SplitTensor:
        """`layer` gives this worker's `features`, for any tokens."""
        self._note_owners(tokens.partition)
        with self.computing_alone():
            output = self._sent(tokens).through(layer)
        return wrap(self, output, output.ndim - 1, features)

    def attend(self, q: Any, k: Any, v: Any, mask: Tensor | None, kernel: Kernel) -> Any:
        """Gives an output that is split by tokens again, or NotImplemented."""
        self.context.note(HeadCall.forget_hidden_state, self)
        partition = self._owners.get(q.shape[_TOKENS])
        heads = ownership.of_heads(q.shape[_HEADS], self.groups.shares)
        if partition is None or not all(
            is_split(tensor) and tensor.axis == _HEADS and tensor.partition == heads
            for tensor in (q, k, v)
        ):
            return NotImplemented
        self._tokens.note_stream(partition)
        with self.computing_alone():
            output = attention_on_own_heads(
                q.local, k.local, v.local, heads.total, partition, self.groups, kernel, mask
            )
        return wrap(self._tokens, output, _TOKENS, partition, _BY_TOKEN)

    def note_join(self, lengths: Sequence[int]) -> None:
        if any(length in self._owners for length in lengths):
            parts = (self._owners.get(n) or self._tokens.partition_for(n) for n in lengths)
            self._note_owners(ownership.joined(tuple(parts)))

    def forget_hidden_state(self) -> None:
        self._hidden = []

    def _note_owners(self, partition: Partition) -> None:
        if self._owners.get(partition.total) != partition:
            self.context.note(
                HeadCall._set_owners, self, {**self._owners, partition.total: partition}
            )

    def _set_owners(self, owners: dict[int, Partition]) -> None:
        self._owners = owners
        self.context.update_key()

    def _sent(self, tokens: SplitTensor) -> HiddenState:
        """Layers that take the same tensor share one exchange."""
        for sent, writes, hidden in self._hidden:
            if sent() is tokens and writes == tokens.source.writes:
                return hidden
        hidden = HiddenState(tokens.local, tokens.partition, self.groups.ulysses, tokens.axis)
        self._hidden.append((weakref.ref(tokens), tokens.source.writes, hidden))
        return hidden

"""A block's weights as one byte buffer, of which each worker keeps an equal range."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .views import from_bytes
from .weights import Slot, Weight

ALIGNMENT = 1024
"""Every tensor and every worker's range starts at a multiple of this, as FP8 kernels need."""


class Shard:
    """This worker's range of one block, and the way from the whole buffer back to its weights."""

    def __init__(
        self, weights: Mapping[Slot, Weight], rank: int, size: int, device: torch.device
    ) -> None:
        padded = sum(_round_up(part.nbytes) for w in weights.values() for part in w.parts)
        share = _round_up(-(-padded // size))
        self.whole_bytes = share * size
        self.data = torch.zeros(share, dtype=torch.uint8, device=device)
        self._entries = []
        self._views: list[tuple[Slot, Tensor]] = []

        offset, low = 0, rank * share
        for slot, weight in weights.items():
            spans = []
            for part in weight.parts:
                start, stop = max(offset, low), min(offset + part.nbytes, low + share)
                if start < stop:
                    part.read(start - offset, self.data[start - low : stop - low])
                spans.append((slice(offset, offset + part.nbytes), part.dtype, part.source.shape))
                offset += _round_up(part.nbytes)
            self._entries.append((slot, weight.recipe, spans))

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


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

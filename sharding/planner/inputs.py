"""What the planner is told: the machine, the model's sizes, the work, and the room."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from .projections import Projections

_ASIDE = re.compile(
    r"[._](mod|modulation|adaln|txt|add|context)[._]|(cross_attn|attn2)\.(to_)?[kv][._]", re.I
)
"""Matches the layers that the picture's tokens do not pass through: modulation, and the prompt's.
A wrong guess only makes a prediction worse."""
_NO_PROJECTIONS = Projections()


@dataclass(frozen=True)
class Link:
    speed: float
    """Bytes a second into each worker, while all of them exchange."""
    latency: float = 30e-6
    backend: str = ""
    """What carries the bytes, where they were measured."""


@dataclass(frozen=True)
class PythonCost:
    operation_seconds: float = 0
    """What Python takes to launch one operation of an unsplit model."""
    runs_ahead: bool = True
    """Whether it launches the next while the device computes. On a CPU the two times add up."""


@dataclass(frozen=True)
class Machine:
    speeds: tuple[float, ...]
    """Each worker's matrix multiplication, in operations a second."""
    links: Mapping[int, Link]
    """The link within groups of that many neighbours, for each size above 1 that divides them."""
    workers_per_host: int
    """How many neighbouring workers are sure to be on one host."""
    ram_speed: float = 12e9
    """Bytes a second from RAM to a device."""
    python: PythonCost = field(default_factory=PythonCost)


@dataclass(frozen=True)
class ModelSizes:
    blocks: tuple[int, ...]
    """Each block's bytes."""
    outside: int
    """The bytes of the layers outside the blocks."""
    parameters: int
    """The number of the blocks' parameters."""
    width: int
    heads: int
    wire_itemsize: int = 2
    """Bytes for each activation that is sent."""
    compute_itemsize: int = 2
    """Bytes for each activation that is computed with."""
    largest_layer: int = 0
    """The elements of the model's largest weight, which is widened or merged as one piece."""
    ring_merges: bool = False
    """Whether Ring merges attention over parts of the keys, or else gathers them."""
    aside_parameters: int = 0
    """Those of the `parameters` that the picture's tokens do not pass through."""
    attention_width: int = 0
    """The width of all heads together, or 0 where it is not known."""
    projections: Projections = _NO_PROJECTIONS
    """The layers that a worker can compute by heads."""
    matrices: int = 0
    """How many of the blocks' weights are matrices or kernels. Python's cost grows with them."""


def width_of(shapes: Iterable[Sequence[int]]) -> int:
    """A model's width, from its blocks' weights: most matrices lead to it or away from it."""
    sides = Counter(min(shape) for shape in shapes if len(shape) == 2)
    return max(sides, key=lambda side: sides[side] * side, default=1)


def aside_parameters_of(shapes: Mapping[str, Sequence[int]]) -> int:
    """Counts the parameters that the picture's tokens pass by. In Qwen-Image that is two thirds."""
    return sum(math.prod(shape) for key, shape in shapes.items() if _ASIDE.search(key))


class TokenSplit(Enum):
    """What a call's model allows for its tokens."""

    ANY = "any"
    NONE = "none"


@dataclass(frozen=True)
class Workload:
    """One call of a model, or several that run side by side.

    A *piece* is the least of a batch that one replica can take. That is usually one row. It is
    more where rows must stay together, as the frames of a Stable Video Diffusion clip do.
    """

    pieces: tuple[int, ...] = (1,)
    """For each call, the number of pieces in its batch."""
    tokens: int = 1
    piece_rows: int = 1
    split: TokenSplit = TokenSplit.ANY
    piece_bytes: float = 0
    """The activations of one piece, on one device."""
    merges_patches: bool = False
    """Whether some weight takes its LoRAs at each use, as an encoded one does."""
    stores_patches: bool = False
    """Whether a worker may merge a later job's LoRAs into its weights, between two calls."""
    may_trace: bool = False
    """Whether the blocks may be traced. A patch that runs on the workers rules that out."""
    is_compiled: bool = False
    """Whether a compile node has the blocks traced in any case."""
    splits_batch: bool = False
    """Whether replicas share a batch as split tensors, since a patch may look at all of it.
    Then more than a block's input stays at full length, and nothing is split by heads."""
    may_gather: bool = False
    """Whether a patch may need all tokens inside a block."""
    counts_tokens: bool = True
    """False where `tokens` may be far too many, as for an unknown model that works on pixels."""

    def covers(self, call: Workload) -> bool:
        """Whether a schedule and the room for this also serve that call, in place of one of its."""
        return (
            call.pieces[0] * call.piece_bytes <= max(self.pieces) * self.piece_bytes
            and call.may_gather <= self.may_gather
            and call.merges_patches <= self.merges_patches
            and call.stores_patches <= self.stores_patches
            and call.may_trace >= self.may_trace
        )


def joined(calls: Sequence[Workload]) -> Workload:
    """The workload of these calls side by side. Replicas can share only a lone call's batch as
    split tensors, so here such a batch is one piece."""
    if len(calls) == 1:
        return calls[0]
    sizes = [call.pieces[0] if call.splits_batch else 1 for call in calls]
    pairs = list(zip(calls, sizes, strict=True))
    return replace(
        calls[0],
        pieces=tuple(call.pieces[0] // size for call, size in pairs),
        tokens=max(call.tokens for call in calls),
        piece_rows=max(call.piece_rows * size for call, size in pairs),
        piece_bytes=max(size * call.piece_bytes for call, size in pairs),
        merges_patches=any(call.merges_patches for call in calls),
        stores_patches=any(call.stores_patches for call in calls),
        may_trace=all(call.may_trace for call in calls),
        is_compiled=any(call.is_compiled for call in calls),
        splits_batch=False,
        may_gather=any(call.may_gather for call in calls),
    )


@dataclass(frozen=True)
class Room:
    """The memory that one model may take."""

    free: tuple[float, ...]
    """The bytes on each worker for the model's weights."""
    reserve: float = 0
    """The bytes that are kept free on each worker beyond that. Activations take these first."""
    ram: float = math.inf
    """The bytes for the blocks that all workers together offload."""
    wanted: float = 0
    """The bytes on each worker that the job's other components have yet to load."""
    others_peak: float = 0
    """The most activations that one of those components has on a worker."""

    def beside(self, peaks: Sequence[float]) -> tuple[float, ...]:
        """What is left for the weights, where activations take `peaks`."""
        pairs = zip(self.free, peaks, strict=True)
        return tuple(free - max(peak - self.reserve, 0) for free, peak in pairs)

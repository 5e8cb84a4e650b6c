"""What ComfyUI's process and the workers say to each other about one call of a VAE."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor

from ...changes.verdict import Changes
from ...protocol.messages import Serialized

Pieces = Serialized[list[Tensor]]


class Way(Enum):
    APART = "apart"
    """Each worker computes its pieces by itself: tiles, or all of an input that cannot be split."""
    STRIPS = "strips"
    """Each worker has a strip of the rows, and they exchange what lies across them."""
    OWN_TILES = "own tiles"
    """The network cuts its input into tiles, and the workers take turns at those."""


@dataclass(frozen=True)
class VAECall:
    method: str
    way: Way
    pieces: list[Pieces]
    """Each worker's inputs, by rank."""
    arguments: Serialized[tuple[tuple[Any, ...], dict[str, Any], Changes]]
    """The method's other arguments, its keyword arguments, and what nodes have set."""
    channel_dim: int = 1
    """Where the pieces have their channels. A picture keeps them last, as it has them in stock's
    memory, since torch picks its kernels by that."""
    rows: tuple[range, ...] = ()
    """Each worker's strip, in rows of the latent."""
    generators: dict[str, bytes] = field(default_factory=dict)
    """Some decoders add noise."""


@dataclass(frozen=True)
class VAEResult:
    pieces: Serialized[list[Any]] | None = None
    generators: dict[str, bytes] = field(default_factory=dict)
    obstacle: str = ""
    """Why the work cannot be shared. With `pieces`, one worker has done it all."""
    ran_out_of_memory: bool = False

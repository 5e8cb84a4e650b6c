"""The messages between ComfyUI's process and the workers. Tensors travel inside `bytes` fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .costs import Link, Machine
from .layout import Degrees
from .shares import Shares

OUTSIDE = ""
"""In place of a block's path: the layers outside all blocks, which every worker holds whole."""

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
"""The variable that makes torch ask for huge pages. CPU workers start with it set."""


@dataclass(frozen=True)
class Launch:
    """How ComfyUI was started, so that workers behave as it does."""

    comfyui: str
    flags: bytes
    """Pickled apart: it names ComfyUI's classes, which import only once its folder is known."""


@dataclass(frozen=True)
class Meeting:
    """Where the workers find each other: a file on one machine, or the first worker's socket."""

    file: str = ""
    host: str = ""
    port: int = 0
    listener: int | None = None
    """For the first worker, that socket. Left to bind its own, torch listens on every interface."""


@dataclass(frozen=True)
class ModelFile:
    path: str
    stamp: tuple[int, int, int] | None
    """None on a cluster, where each machine has a copy of its own."""
    weight_dtype: str
    """As in the stock loader."""
    dynamic_vram: bool = False
    """Whether the stock loader would use it."""


@dataclass(frozen=True)
class Mergers:
    """Groups of `size` workers share the merging of a block's LoRAs."""

    size: int
    ranks: tuple[int, ...]
    """Those of each group that merge. The others only receive."""


@dataclass(frozen=True)
class Stored:
    """What a worker holds after loading."""

    weight_bytes: int
    offloaded_bytes: int
    """The part of them that rests in RAM."""
    pinned_bytes: int
    free_bytes: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Weights whose shape a patch changed."""


@dataclass(frozen=True)
class Parcel:
    """Changes to what the workers keep during a sampling run."""

    tensors: dict[int, bytes]
    dropped_tensors: list[int]
    objects: bytes
    """Patch objects that are new to the workers, or empty."""
    stale_objects: list[int]
    """Objects that ComfyUI's process has changed since it sent them."""


@dataclass(frozen=True)
class Reach:
    """How far into the model a call's patches look, as a worker needs to know it."""

    between_blocks: bool = False
    """Every token must be valid after each block."""
    whole: frozenset[str] = frozenset()
    """Blocks that must see every token."""
    patched: bool = False
    """There is a patch's code on the workers, so the call cannot be run a second time."""


@dataclass(frozen=True)
class Forward:
    """One round: a model call for each busy replica."""

    model: int
    degrees: Degrees
    shares: Shares
    calls: dict[int, bytes]
    """By replica."""
    alone: bool
    """One worker computes, and holds all that it needs."""
    parcel: Parcel
    reach: Reach
    torch_flags: dict[str, Any]
    attention: str
    wire: str
    order: tuple[str, ...]
    """The blocks, as a forward is expected to run them."""
    one_lap: bool
    """Whether it is sure to. See Note [Laps]."""


@dataclass(frozen=True)
class Outcome:
    result: bytes
    """From the first worker of each busy replica. Empty from the others."""
    split: bool
    """Whether the call's tokens were split after all."""
    misfit: str
    """How the model did not behave as its plan says. There is then no result."""
    order: tuple[str, ...]
    """The blocks as they did run, where that was not as expected."""
    spent: Spent


@dataclass(frozen=True)
class Spent:
    """Seconds, and bytes sent to other workers."""

    compute: float = 0
    exchange: float = 0
    weights: float = 0
    attention_bytes: int = 0
    token_bytes: int = 0
    gathered_bytes: int = 0


@dataclass(frozen=True)
class Survey:
    """What a worker finds out about its device when the pool starts."""

    name: str
    total_bytes: int
    free_bytes: int
    speed: float
    links: dict[int, Link]
    ram_speed: float = Machine.ram_speed

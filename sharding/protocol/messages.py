"""The arguments and results of requests. None of them knows a kind of component."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NewType, SupportsIndex, TypeVar

from ..planner.decision import BaseSchedule
from ..planner.inputs import Link, Machine, PythonCost
from .cancel import never
from .loopback import Address
from .rejections import Place
from .request import out_of_band

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

ComponentId = NewType("ComponentId", int)

OUTSIDE = ""
"""The name of the unit that holds the layers outside all blocks. Every worker has them whole."""

PINNED_MEMORY = "Pinned RAM"
"""Shared memory in its faster form, which depends on the driver, as users are told of it."""

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
"""The variable that makes torch ask for huge pages. CPU workers start with it set."""


@dataclass(frozen=True)
class Serialized(Generic[T]):
    """A value with tensors or code in it. Only the worker that needs it unpickles it, onto its own
    device. `changes.serialize` makes and opens these."""

    data: bytes

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Serialized, (out_of_band(self.data, protocol),)


@dataclass(frozen=True)
class ProcessState:
    """The state of ComfyUI's process that can change a result, and that a worker must follow."""

    torch_flags: tuple[Any, ...]
    variables: dict[str, str | None]
    """The environment variables that have changed since the workers started."""
    values: Serialized[dict[Place, Any]] | None = None
    """Settings and functions to put in the place of the worker's own."""
    tripwires: tuple[Place, ...] = ()
    """The functions that differ in ComfyUI and are not sent. Calling one rejects the result."""


# Starting


@dataclass(frozen=True)
class Sight:
    """The variables that choose which cards a worker sees, and what it then calls its own."""

    variables: Mapping[str, str | None]
    device: str


@dataclass(frozen=True)
class Launch:
    """How ComfyUI was started, so that workers behave as it does."""

    comfyui: str
    flags: bytes
    """Pickled apart: they name ComfyUI's classes, which import only once its folder is known."""
    sights: Mapping[str, Sight] = field(default_factory=dict)
    """By the layout's names for the devices. A worker with none keeps what it has inherited."""


@dataclass(frozen=True)
class Site:
    """Where a worker runs. On the embedded pool, only `pid` is set."""

    pid: int
    host: str = ""
    gpu: int = 0
    port: int = 0
    """Where the first worker waits for the others."""
    software: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Endpoint:
    """Where a worker on this machine listens for ComfyUI's process."""

    pid: int
    requests: Address
    control: Address
    ring: str
    """The name of the shared memory for large frames."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers find each other: a file on one machine, or the first worker's socket."""

    file: str = ""
    host: str = ""
    port: int = 0
    listener: int | None = None
    """The first worker's socket. Left to bind its own, torch listens on every interface."""
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)
    """With it the workers sign what they pickle for each other."""


@dataclass(frozen=True)
class DeviceProfile:
    """What a worker finds out about its device when the pool starts."""

    name: str
    total_bytes: int
    free_bytes: int
    speed: float
    links: dict[int, Link]
    ram_speed: float = Machine.ram_speed
    python: PythonCost = field(default_factory=PythonCost)


@dataclass(frozen=True)
class Timings:
    """What an earlier start on the same devices has measured, and a later one need not."""

    links: dict[int, Link]
    ram_speed: float


@dataclass(frozen=True)
class TimeLimits:
    silence: float
    """Seconds without an answer to a ping, after which a worker counts as frozen."""
    total: float = math.inf
    """Seconds after which a worker that still answers pings counts as stuck."""


@dataclass(frozen=True)
class Steps:
    """What the progress bar of ComfyUI's code on a worker shows, as while it generates text."""

    done: int
    total: int


@dataclass(frozen=True)
class Callbacks:
    """What the wait for a request asks of its caller, and tells it."""

    has_cancelled: Callable[[], bool] = never
    show: Callable[[Steps], None] | None = None


NO_CALLBACKS = Callbacks()


# Loading


@dataclass(frozen=True)
class Dtypes:
    """The dtypes that ComfyUI picks for a model on some device."""

    weights: torch.dtype
    compute: torch.dtype


@dataclass(frozen=True)
class MergeGroup:
    """Groups of `size` workers share the merging of a block's LoRAs."""

    size: int
    merging_ranks: tuple[int, ...]
    """The ranks within each group that merge. The others only receive."""


@dataclass(frozen=True)
class MemoryReport:
    """What a worker holds, of all components."""

    rank: int
    """The worker's, in the pool."""
    weight_bytes: int
    offloaded_bytes: int
    """The part of the weights that rests in RAM."""
    pinned_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class StoreResult:
    memory: MemoryReport
    changed_shapes: dict[str, tuple[int, ...]]
    """The new shapes of the weights that a patch has resized."""


# Calling


@dataclass(frozen=True)
class FilesAhead:
    """The files that a job has yet to load, in the order in which it needs them."""

    job: str = ""
    paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class ComponentCall(Generic[T]):
    """One call of a component on all workers. Idle replicas get it too, and serve their shards."""

    component: ComponentId
    inputs: T
    """What the component's runner takes."""
    schedule: BaseSchedule
    has_lone_worker: bool
    """Whether one worker computes, and holds all that it needs."""
    block_order: tuple[str, ...]
    """The blocks, as the call is expected to run them."""
    process_state: ProcessState
    is_one_program: bool = False
    """Whether all busy replicas run the same call, each computing its own rows of it."""
    ahead: FilesAhead = FilesAhead()
    """What the workers of a cluster read meanwhile."""


@dataclass(frozen=True)
class CallCost:
    """One worker's seconds in a call, and the bytes that it sent to other workers."""

    compute_seconds: float
    exchange_seconds: float
    weights_seconds: float
    attention_bytes: int
    token_bytes: int
    gathered_bytes: int


@dataclass(frozen=True)
class CallResult(Generic[T]):
    outputs: T
    """What the component's runner gave."""
    block_order: tuple[str, ...]
    """The blocks as they did run, where that was not as expected. Otherwise empty."""
    cost: CallCost

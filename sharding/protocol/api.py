"""All that ComfyUI's process can ask of another process.

A caller names one of these methods in a `Request`, and the class that answers inherits it. So mypy
checks both ends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..planner.placement import BlockPlacement
from .cancel import Progress
from .messages import (
    CallResult,
    ComponentCall,
    ComponentId,
    DeviceProfile,
    Dtypes,
    Endpoint,
    Launch,
    MemoryReport,
    MergeGroup,
    Rendezvous,
    Serialized,
    Site,
    Steps,
    StoreResult,
    Surroundings,
    TimeLimits,
)
from .rejections import Place
from .request import Frames, Reply

if TYPE_CHECKING:
    import torch

    from ..weights.merge import WeightPatches
    from ..worker.component import Component


class WorkerApi(ABC):
    """A running worker. All workers get the same requests in the same order."""

    @abstractmethod
    def profile(self) -> DeviceProfile:
        """Connects to all other workers, and measures the links and the device."""

    @abstractmethod
    def fast_formats(self) -> list[str]:
        """The narrow formats in which ComfyUI would multiply on this device."""

    @abstractmethod
    def file_digest(self, path: str) -> str:
        """Tells this machine's copy of a file from another."""

    @abstractmethod
    def try_attention_kernel(self, name: str, dtype: torch.dtype) -> str:
        """Returns why the kernel does not run on this device, or nothing if it does."""

    @abstractmethod
    def differing_code(self, marks: Mapping[Place, int]) -> dict[Place, bool]:
        """The places that have another mark here, each with whether its module is imported."""

    @abstractmethod
    def open(
        self,
        component: ComponentId,
        description: Serialized[Component[Any, Any]],
        fast_formats: Sequence[str],
        surroundings: Surroundings,
    ) -> Dtypes:
        """Builds a component without weights. It multiplies in no other narrow formats."""

    @abstractmethod
    def store(
        self,
        component: ComponentId,
        unit: str,
        patches: Serialized[WeightPatches],
        placement: BlockPlacement,
        merge_group: MergeGroup,
        is_last: bool,
        surroundings: Surroundings,
    ) -> StoreResult:
        """Reads this worker's shard of one unit from the file, with its patches merged."""

    @abstractmethod
    def place(self, component: ComponentId, blocks: Mapping[str, BlockPlacement]) -> MemoryReport:
        """Moves stored blocks, as they are."""

    @abstractmethod
    def limit_pinning(self, limits: Sequence[float]) -> None:
        """Sets the most RAM that each worker may pin."""

    @abstractmethod
    def room(self, component: ComponentId) -> int:
        """The bytes that a component could have on this device, counting those that it has."""

    @abstractmethod
    def call(self, call: ComponentCall[Any]) -> CallResult[Any]:
        """`Run.call` holds the inputs and outputs to their component's types."""

    @abstractmethod
    def kept(self, component: ComponentId, rank: int, question: Any) -> list[Any]:
        """From the worker of that rank, what the component's calls have kept."""

    @abstractmethod
    def end_run(self, component: ComponentId) -> MemoryReport:
        """Frees all that the component's calls have kept. Its weights stay."""

    @abstractmethod
    def unload(self, components: Sequence[ComponentId]) -> MemoryReport:
        """Frees the components. Those that this worker does not hold are passed over."""

    @abstractmethod
    def run_function(self, pickled: bytes) -> Any:
        """Calls a function with the worker, for the doctor, the benchmark and the tests."""


class StartupApi(ABC):
    """A process that is not a worker yet: it has not imported torch."""

    @abstractmethod
    def describe(self, comfyui: str) -> Site:
        """Says where this process runs."""

    @abstractmethod
    def boot(self, devices: tuple[str, ...], rendezvous: Rendezvous, launch: Launch) -> None:
        """Joins the other workers. All later requests are for `WorkerApi`."""


class ControlApi(ABC):
    """A worker's second thread, which answers even while the first waits in a collective."""

    @abstractmethod
    def ping(self) -> Heartbeat:
        """Shows that the worker is not frozen."""

    @abstractmethod
    def hold(self, number: int) -> Progress:
        """The first phase of cancelling the request of that number."""

    @abstractmethod
    def release(self, number: int, everyone: Sequence[Progress]) -> None:
        """The second phase. See Note [Two-phase cancel]."""


class BrokerApi(ABC):
    """The process that drives Ray."""

    @abstractmethod
    def gpu_count(self) -> int:
        """The GPUs of the cluster that the broker has joined."""

    @abstractmethod
    def start(self, devices: tuple[str, ...], environment: Mapping[str, str | None]) -> None:
        """Starts an actor for each device."""

    @abstractmethod
    def endpoints(self) -> list[Endpoint]:
        """Waits for the actors on this machine to start, and has each listen for ComfyUI."""

    @abstractmethod
    def actors_answer(self) -> bool:
        """Whether all of a cluster's actors answer a ping within a few seconds."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the actors. Ray stays, and the reply shows that its daemons still answer."""

    @abstractmethod
    def deliver(self, request: Frames, limits: TimeLimits) -> dict[int, Reply]:
        """Has a cluster's actors run a request. Returns every reply by rank, or one fault alone."""


CANCEL = "cancel"
"""Sent to the broker during `deliver`. All other messages to it are requests, with one reply."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's answer to a ping. During `deliver` the broker sends these too, so that a long
    request is told from a frozen Ray."""

    steps: Steps | None


@dataclass(frozen=True)
class Deaths:
    """Sent by the broker of a cluster between requests: the workers that have died."""

    ranks: tuple[int, ...]

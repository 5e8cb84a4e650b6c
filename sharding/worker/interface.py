"""All that ComfyUI's process can ask of a running worker. Importing it loads no torch.

A caller names one of these methods in a `Request`, and `Worker` inherits it. So mypy checks both
ends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..planner.placement import BlockPlacement
from ..protocol.messages import (
    CallResult,
    ComponentCall,
    ComponentId,
    DeviceProfile,
    Dtypes,
    MemoryReport,
    MergeGroup,
    ProcessState,
    Serialized,
    StoreResult,
    Timings,
)
from ..protocol.rejections import Place

if TYPE_CHECKING:
    import torch

    from ..weights.merge import WeightPatches
    from .component import Component


class WorkerApi(ABC):
    """A running worker. All workers get the same requests in the same order."""

    @abstractmethod
    def backend_to_try(self, may_pin: bool, known: Timings | None) -> str:
        """Comes before `profile`. Names the back end that will be tried there and could be done
        without, if there is one: torch's, or else `PINNED_MEMORY`. What is `known` is not
        timed again, and only the back ends that it names are started."""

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
    def differing_code(self, checksums: Mapping[Place, int]) -> dict[Place, bool]:
        """The places that have another checksum here, each with whether its module is imported."""

    @abstractmethod
    def open(
        self,
        component: ComponentId,
        ranks: Sequence[int],
        description: Serialized[Component[Any, Any]],
        fast_formats: Sequence[str],
        process_state: ProcessState,
    ) -> Dtypes:
        """Builds a component without weights. It multiplies in no other narrow formats. Later
        requests for it go only to the workers of `ranks`, and count ranks among those."""

    @abstractmethod
    def store(
        self,
        component: ComponentId,
        unit: str,
        patches: Serialized[WeightPatches],
        placement: BlockPlacement,
        merge_group: MergeGroup,
        is_last: bool,
        process_state: ProcessState,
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
    def recover(self, ranks: Sequence[int]) -> None:
        """Follows a request to those workers that an exception has stopped. It proves that they are
        in step, and frees what that request has left. See Note [Errors in step]."""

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
    def leave(self, new_ranks: Mapping[int, int]) -> None:
        """Gives up the mesh, and the components that need a worker which gets no new rank. The
        others then join and are profiled as at a start."""

    @abstractmethod
    def resume(self) -> MemoryReport:
        """Puts the components that `leave` has kept on the new mesh."""

    @abstractmethod
    def run_function(self, pickled: bytes) -> Any:
        """Calls a function with the worker, for the warm-up, the tools and the tests."""

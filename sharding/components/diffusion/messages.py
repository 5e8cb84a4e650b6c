"""The inputs and outputs of a call of the diffusion model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...protocol.messages import Serialized
from ...split.constraints import PatchConstraints
from ...split.report import SplitReport

NETWORK = "diffusion_model"
"""The network's name in ComfyUI's `BaseModel`."""
PREFIX = f"{NETWORK}."


@dataclass
class ModelCall:
    """One forward, with everything that must be in place while it runs."""

    arguments: dict[str, Any]
    """The arguments of the network's entry method, by name and in its order."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Object patches, by their path from ComfyUI's `BaseModel`."""
    injections: dict[str, list[Any]] = field(default_factory=dict)
    weight_functions: dict[str, list[Any]] = field(default_factory=dict)
    force_cast: bool = False
    compile: dict[str, Any] | None = None
    """Arguments of `torch.compile`, for the blocks."""
    generators: dict[str, bytes] | None = None
    """The random state, where a patch might draw from it."""
    method: str = ""
    """Another method of the network than its entry, such as one that prepares a prompt."""


@dataclass(frozen=True)
class Prediction:
    """What one forward gives."""

    output: Any
    generators: dict[str, bytes] | None
    """The random state afterwards, if the call came with one."""


@dataclass(frozen=True)
class CacheUpdate:
    """Changes to what the workers keep during a sampling run."""

    tensors: dict[int, bytes]
    dropped_tensors: list[int]
    objects: bytes
    """The patch objects that are new to the workers, or nothing."""
    stale_objects: list[int]
    """The objects that ComfyUI's process has changed since it sent them."""


@dataclass(frozen=True)
class ForwardInputs:
    calls: dict[int, Serialized[ModelCall]]
    """The call for each busy replica."""
    cache_update: CacheUpdate
    constraints: PatchConstraints
    attention: str
    """The layout's choice of kernel."""
    trusts_plan: bool
    """False once a call of this run has not behaved as the written plan says."""

    @property
    def nbytes(self) -> int:
        calls = (call.data for call in self.calls.values())
        update = self.cache_update
        return sum(map(len, [*calls, *update.tensors.values(), update.objects]))


@dataclass(frozen=True)
class ForwardOutputs:
    prediction: Serialized[Prediction] | None = None
    """Only the first worker of each busy replica sends it."""
    split: SplitReport = field(default_factory=SplitReport)
    mismatch: str = ""
    """How the model did not behave as its plan says. There is then no prediction."""

    @property
    def nbytes(self) -> int:
        return len(self.prediction.data) if self.prediction else 0

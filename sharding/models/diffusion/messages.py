"""The inputs and outputs of a call of the diffusion model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...changes.mirror.ends import Update
from ...changes.mirror.watch import Edit
from ...changes.sweep import Entries
from ...changes.verdict import Changes
from ...planner.schedule import LayerSplit
from ...protocol.messages import Serialized
from ...split.constraints import PatchConstraints
from ...split.findings import SplitReport

NETWORK = "diffusion_model"
"""The network's name in ComfyUI's `BaseModel`."""
PREFIX = f"{NETWORK}."
SCHEDULE = "model_sampling"
"""The noise schedule's name there."""


@dataclass(kw_only=True)
class ModelCall(Changes):
    """One forward, with everything that must be in place while it runs."""

    arguments: dict[str, Any]
    """The arguments of the network's entry method, by name and in its order."""
    replaces_forward: bool = False
    """Whether a node has, so that the workers call the network itself and not its entry."""
    compile: dict[str, Any] | None = None
    """Arguments of `torch.compile`, for the blocks."""
    generators: dict[str, bytes] | None = None
    """The random state, where a patch might draw from it."""
    on_unlike_cards: bool = False
    """Whether such a patch would draw other numbers on each worker."""
    method: str = ""
    """Another method of the network than its entry, such as one that prepares a prompt."""
    given_options: dict[str, Any] = field(default_factory=dict)
    """The caller's own `transformer_options`, which get the call's writes. They are not sent."""
    mirrors_options: bool = False
    """Whether those writes include other values than plain ones."""
    sampler: int = 0
    """Tells apart the samplers that take turns on a worker within one run."""


@dataclass(frozen=True)
class PendingCall:
    """A call that waits in ComfyUI's process."""

    call: ModelCall
    constraints: PatchConstraints
    replaced: Entries
    """The code and settings that differed from the workers' when the call was made."""


@dataclass(frozen=True)
class CacheUpdate:
    """Changes to what the workers keep during a sampling run."""

    is_first: bool
    """Whether they are to forget all that they have."""
    tensors: dict[int, Serialized[bytes]]
    dropped_tensors: list[int]
    patches: Update
    is_step: bool
    """False for another method's call, which has only some of the patches."""


@dataclass(frozen=True)
class KeptQuestion:
    """Asks a worker for tensors that patches have made there."""

    numbers: Sequence[int]
    undone_call: int | None


@dataclass(frozen=True)
class StoredQuestion:
    """Asks a worker which of these large values it has."""

    checksums: Sequence[str]


@dataclass(frozen=True)
class ForwardInputs:
    calls: dict[int, Serialized[ModelCall]]
    """The call for each busy replica. Those that share its rows all get the same one."""
    cache_update: CacheUpdate
    stale_ranks: frozenset[int]
    """The workers that have missed a change to the patches' state, and so take no more updates."""
    constraints: PatchConstraints
    traces: bool
    """See `Schedule.traces`."""
    layers: LayerSplit
    attention: str
    """The layout's choice of kernel."""

    @property
    def nbytes(self) -> int:
        update = self.cache_update
        calls = {id(call): call.data for call in self.calls.values()}.values()
        tensors = [tensor.data for tensor in update.tensors.values()]
        return sum(map(len, [*calls, *tensors])) + update.patches.nbytes


@dataclass(frozen=True)
class ForwardOutputs:
    prediction: Serialized[Any] | None = None
    """What the forward gives. Only the first of the workers that have shared a call sends it."""
    generators: dict[str, bytes] | None = None
    """The random state afterwards, from the same worker, if the call came with one."""
    state: bytes = b""
    """What the patches have changed, from the same worker."""
    state_count: int | None = None
    """On any worker, its mirror's `count` if they have changed something."""
    options: Edit | None = None
    """The plain values that the call has set in `transformer_options`, from the first worker."""
    split: SplitReport = field(default_factory=SplitReport)

    @property
    def nbytes(self) -> int:
        return len(self.state) + (len(self.prediction.data) if self.prediction else 0)

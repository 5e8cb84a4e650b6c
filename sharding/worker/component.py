"""A component is one model on the workers. A subclass of `Component` is all that a new kind needs.

The subclass says how stock builds the model, and its runner says what a call computes. Loading,
sharding, LoRAs, offloading, eviction, cancelling and faults are the same for all kinds:
`host.weight_manager` drives them, and `worker.sharded` carries them out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, Generic, TypeVar

from ..layout import Layout
from ..parallel.group import Group
from ..parallel.mesh import Mesh
from ..planner import search
from ..planner.decision import BaseDecision
from ..planner.explain import explain
from ..protocol.messages import ComponentCall
from ..weights.loader_call import LoaderCall
from ..weights.mapped import ModelFile
from ..weights.skeleton import Skeleton
from .sharded import ShardedModel

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


class Precedence(IntEnum):
    """Where room is short, lower kinds give way first. A diffusion model uses its weights at every
    step, a VAE's are small, and a text encoder streams its own from RAM once for each prompt."""

    TEXT_ENCODER = 0
    VAE = 1
    DIFFUSION = 2


@dataclass(frozen=True)
class Assignment:
    """One worker's place in the schedule of a call."""

    replica: int
    group: Group
    """The workers of that replica."""

    @property
    def rank(self) -> int:
        return self.replica * self.group.size + self.group.rank


class Runner(ABC, Generic[Inputs, Outputs]):
    """Computes a component's calls on one worker."""

    def assign(self, call: ComponentCall[Inputs], mesh: Mesh) -> Assignment:
        """Forms the process groups that a call needs. Every worker does so before the call's first
        gather is launched: see Note [Collective order]."""
        size = call.schedule.replica_size
        return Assignment(replica=mesh.rank // size, group=mesh.replica_group(size))

    @abstractmethod
    def run(self, inputs: Inputs, assignment: Assignment) -> Outputs:
        """Runs on every worker, in an idle replica too. Each block's weights arrive by themselves
        when it is called. Tensors in the inputs and outputs belong in a `Serialized`."""

    def kept(self, question: Any) -> list[Any]:
        """Answers a question from ComfyUI's process, between two calls, about what it has kept."""
        return []

    def held(self) -> list[Any]:
        """The tensors that it keeps from run to run, which count as weights."""
        return []

    def end_run(self) -> None:
        """Frees what the runner has kept from call to call."""


@dataclass(frozen=True)
class Component(ABC, Generic[Inputs, Outputs]):
    """Says what to load. It is made in ComfyUI's process, and pickled for the workers."""

    kind: ClassVar[str]
    """The kind's name in the status route."""
    precedence: ClassVar[Precedence] = Precedence.DIFFUSION
    model_class: ClassVar[type[ShardedModel]] = ShardedModel
    """How a worker holds and runs its blocks."""

    file: ModelFile
    more_files: tuple[ModelFile, ...] = ()
    call: LoaderCall = field(default_factory=LoaderCall)
    """How stock's loader has built it in ComfyUI's process."""
    dynamic_vram: bool = False
    """Whether stock's patcher uses ComfyUI's dynamic VRAM for this model."""
    lazy_layers: bool = False
    """Whether dynamic VRAM is on only for other models, so linear layers keep the file's dtype."""

    @property
    def files(self) -> tuple[ModelFile, ...]:
        return self.file, *self.more_files

    def with_files(self, files: Sequence[ModelFile]) -> Component[Inputs, Outputs]:
        return replace(self, file=files[0], more_files=tuple(files[1:]))

    @abstractmethod
    def build(self) -> Skeleton:
        """Has stock's loader build the model, in ComfyUI's process and again on each worker."""

    @abstractmethod
    def runner(self, model: ShardedModel) -> Runner[Inputs, Outputs]:
        """Called once on each worker, before any weights are stored."""

    def for_workers(self, skeleton: Skeleton) -> Component[Inputs, Outputs]:
        """This component, with any choice that building `skeleton` made and workers must follow."""
        return self

    def choose(self, problem: search.Problem) -> BaseDecision:
        """Decides where its blocks rest, and which workers compute. A kind that is not split by
        batch and tokens returns a schedule of its own."""
        if problem.present and not problem.present.suits(problem.layout):
            problem = replace(problem, present=None)
        decision = search.choose(**vars(problem))
        reason = explain(decision, problem.machine, problem.layout, problem.work)
        return replace(decision, reason=reason)

    def memory_advice(self, layout: Layout) -> str:
        """What the user can change when a worker runs out of memory."""
        changes = []
        if layout.offload != "cpu":
            changes.append("offload to cpu")
        if layout.workers > 1 and layout.shard != layout.workers:
            changes.append(f"shard to {layout.workers}")
        if layout.workers > 1 and layout.replicas != 1:
            changes.append("replicas to 1")
        smaller_job = "Fewer pixels, frames or images at once need less, too."
        if not changes:
            return smaller_job
        return f"Set {' or '.join(changes)} on a Shardweave Layout node. {smaller_job}"

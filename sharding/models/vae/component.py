"""How stock builds a VAE from a file. Every worker holds all of its weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ...checkpoint.families import family_of
from ...checkpoint.header import refuse
from ...layout import Degrees, Layout
from ...monkeypatch import arguments_of, overridden
from ...planner.inputs import TokenSplit
from ...planner.placement import Placement
from ...planner.schedule import Schedule
from ...planner.search import Decision, Problem
from ...protocol.messages import Dtypes
from ...tensors.deferred import plain
from ...weights.mapped import MappedFile, ModelFile
from ...weights.skeleton import LOADER_ERRORS, Skeleton, loading_whole, loading_without_weights
from ...worker.component import Component, Precedence
from ...worker.sharded import ShardedModel
from .messages import VAECall, VAEResult
from .runner import VAERunner


@dataclass(frozen=True)
class Autoencoder(Component[VAECall, VAEResult]):
    kind = "vae"
    precedence = Precedence.VAE

    keys: dict[str, str] = field(default_factory=dict)
    """For each key that stock's `VAE` is given, the one in the file."""
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the loader adds to those, such as notes on quantized layers."""
    metadata: dict[str, Any] | None = None
    dtype: torch.dtype | None = None
    """None leaves it to ComfyUI."""

    def build(self) -> Skeleton:
        return self.build_with_vae()[0]

    def build_with_vae(self) -> tuple[Skeleton, Any]:
        """Gives stock's `VAE` too."""
        mapped = MappedFile(self.file)
        cause = "holds no VAE that ComfyUI knows"
        with loading_without_weights(mapped):
            try:
                vae = self.load_stock()
            except LOADER_ERRORS as error:
                mapped.explain_failure(error)
                vae = None
                cause = f"does not fit the VAE that ComfyUI takes it for ({error!r:.400})"
        if vae is None or vae.first_stage_model is None:
            family = family_of(mapped.tensors)
            if family and family.name != "VAE" and len(self.keys) == len(mapped.tensors):
                refuse(mapped.path, f"is {family.described}, not a VAE", family.where_it_belongs)
            refuse(mapped.path, cause, "Pick another file, or update ComfyUI.")
        dtypes = Dtypes(weights=vae.vae_dtype, compute=vae.vae_dtype)
        return Skeleton(mapped, vae.first_stage_model, dtypes, blocks=()), vae

    def load_stock(self) -> Any:
        """Has ComfyUI load the `VAE`."""
        state = comfy.utils.load_torch_file(self.file.path)
        renamed = {key: state[in_file] for key, in_file in self.keys.items()}
        return comfy.sd.VAE(sd=renamed | self.extras, metadata=self.metadata, dtype=self.dtype)

    def load_whole(self) -> Any:
        """The same, from the version of the file that the loader opened."""
        with loading_whole(MappedFile(self.file)):
            return self.load_stock()

    def runner(self, model: ShardedModel) -> VAERunner:
        return VAERunner(model)

    def for_workers(self, skeleton: Skeleton) -> Autoencoder:
        return replace(self, dtype=skeleton.dtypes.weights)

    def choose(self, problem: Problem) -> Decision:
        """Each of the work's rows takes one worker. One that can be split takes all."""
        work = problem.work
        workers = problem.layout.workers
        degrees = Degrees(replicas=1, ring=1, ulysses=workers)
        if work.split is TokenSplit.NONE:
            degrees = Degrees(replicas=workers, ring=1, ulysses=1)
        schedule = Schedule(
            degrees, parts=work.rows, busy_replicas=(*range(*work.rows),), shares=(1,) * workers
        )
        peaks = [work.row_bytes if w < schedule.busy_workers else 0 for w in range(workers)]
        placement = Placement((), problem.sizes.outside, shard=1)
        shortfall = placement.shortfall(problem.room.beside(peaks))
        return Decision(schedule, placement, seconds=0, shortfall=shortfall)

    def memory_advice(self, layout: Layout) -> str:
        return "Lower tile_size or temporal_size."


def autoencoder_of(load: Callable[[], object]) -> Autoencoder | None:
    """The VAE that a loader would make, which reads no weights for this. None unless it comes
    from one file."""
    origins: dict[int, str] = {}
    opened = []  # it keeps the tensors alive, and so their ids apart

    def load_torch_file(path: str, *_: Any, return_metadata: bool = False, **__: Any) -> Any:
        file = ModelFile.as_it_is_now(path)
        mapped = MappedFile(file)
        state = mapped.state_dict()
        opened.append((file, dict(state)))
        origins.update({id(tensor): key for key, tensor in state.items()})
        return (state, mapped.metadata or None) if return_metadata else state

    with overridden(comfy.utils, load_torch_file=load_torch_file):
        arguments = arguments_of(comfy.sd, "VAE", load)
    state = arguments["sd"]
    if len(opened) != 1:
        return None
    return Autoencoder(
        file=opened[0][0],
        keys={key: origins[id(tensor)] for key, tensor in state.items() if id(tensor) in origins},
        extras={key: plain(tensor) for key, tensor in state.items() if id(tensor) not in origins},
        metadata=arguments.get("metadata"),
        dtype=arguments.get("dtype"),
    )

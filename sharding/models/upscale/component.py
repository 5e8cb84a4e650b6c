"""An upscale model on the workers. It is small, so it travels as it is, with its weights.

So it does not matter which loader has built it, from what file, or when.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor
from torch.nn import Module

from ...changes import ambient, serialize
from ...changes.sweep import is_from_a_node
from ...changes.verdict import NeedsStock
from ...planner.decision import BaseDecision
from ...planner.search import Problem
from ...protocol import rejections
from ...protocol.messages import Dtypes, Serialized
from ...tensors import heap
from ...tensors.views import as_bytes
from ...weights.mapped import ModelFile, NoFile
from ...weights.skeleton import Skeleton
from ...worker.component import Assignment, Component, Precedence, Runner
from ...worker.sharded import ShardedModel
from ..vae.schedule import choose_for_vae

Upscale = Callable[[Tensor], Tensor]
Tiles = list[Serialized[list[tuple[Tensor, tuple[int, ...]]]]]
"""Each worker's tiles, with their strides."""

OUT_OF_MEMORY = "A GPU ran out of memory."
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Upscaled:
    """One tile, as its bare bytes. It has tens of megabytes, and a pickle would copy them twice."""

    raw: Serialized[bytes]
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tile: Tensor) -> Upscaled:
        raw = as_bytes(tile).cpu().numpy().tobytes()
        return cls(Serialized(raw), tile.dtype, tuple(tile.shape))

    def view(self) -> Tensor:
        """Stock's blending only reads it."""
        return torch.frombuffer(self.raw.data, dtype=self.dtype).view(self.shape)


@dataclass(frozen=True)
class UpscaleModel(Component[Tiles, list[Upscaled]]):
    kind = "upscale_model"
    precedence = Precedence.VAE

    pickled: Serialized[tuple[Module, Upscale]] = Serialized(b"")  # noqa: RUF009
    device: torch.device = _CPU
    """Where `build` puts what stock had on its compute device, other than parameters."""

    @classmethod
    def of(cls, name: str, network: Module, upscale: Upscale) -> UpscaleModel:
        """`upscale` is the function by which stock's node calls the `network`."""
        file = io.BytesIO()
        try:
            _Writer(file, upscale).dump((network, upscale))
        except NeedsStock:
            raise
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            raise NeedsStock(f"It cannot be sent to the workers ({error!r:.200}).") from error
        return cls(ModelFile(name), pickled=Serialized(file.getvalue()))

    def build(self) -> Skeleton:
        model = Module()
        model.network, vars(model)["upscale"] = serialize.loads(self.pickled, self.device)
        dtypes = Dtypes(weights=torch.float32, compute=torch.float32)
        return Skeleton(NoFile(self.file.path), model, dtypes, "network", blocks=())

    def for_workers(self, skeleton: Skeleton) -> UpscaleModel:
        return replace(self, device=comfy.model_management.get_torch_device())

    def runner(self, model: ShardedModel) -> _Upscaler:
        return _Upscaler(model)

    def choose(self, problem: Problem) -> BaseDecision:
        return choose_for_vae(problem)


def pack_tiles(tiles: Sequence[Tensor]) -> Serialized[list[tuple[Tensor, tuple[int, ...]]]]:
    return serialize.dumps([(tile, tile.stride()) for tile in tiles], serialize.NO_DEVICE)


class _Writer(serialize.Writer):
    """Leaves out stock's patcher, whose work is done. Refuses the code of nodes, since that may
    keep state from tile to tile."""

    def __init__(self, file: io.BytesIO, upscale: Upscale) -> None:
        super().__init__(file, comfy.model_management.get_torch_device(), {})
        self._upscale = upscale

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, comfy.model_patcher.ModelPatcher):
            return type(None), ()
        if type(obj) is torch.nn.Parameter:  # or each worker's card would hold it twice
            return torch.nn.Parameter, (obj.detach().cpu(), False)
        is_compiled = isinstance(obj, Module) and obj._compiled_call_impl is not None
        if is_compiled or serialize.uncompiled(obj) is not obj:
            raise NeedsStock("A node has compiled it.")
        if obj is not self._upscale and is_from_a_node(obj):
            raise NeedsStock(f"A node has put {serialize.describe(obj)} into it.", obj)
        return super().reducer_override(obj)


class _Upscaler(Runner[Tiles, list[Upscaled]]):
    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    def run(self, inputs: Tiles, assignment: Assignment) -> list[Upscaled]:
        """No worker waits for another, so an error need not restart them."""
        model = self._model
        upscaled = []
        with heap.reusing(model.device), ambient.drawing_nothing(model.device):
            try:
                for tile, strides in serialize.loads(inputs[assignment.rank], _CPU):
                    model.stop_if_cancelled()
                    given = _laid_out(tile, strides, model.device)
                    output = model.skeleton.model.upscale(given)
                    if not torch.equal(as_bytes(given).cpu(), as_bytes(tile)):  # as RCAN does
                        rejections.note("It writes to its tile, which the next one overlaps.")
                    upscaled.append(Upscaled.of(output))
            except Exception as error:
                is_oom = comfy.model_management.is_oom(error)
                rejections.note(OUT_OF_MEMORY if is_oom else f"It fails with {error!r:.200}.")
        return upscaled


def _laid_out(tile: Tensor, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Gives the tile the strides that it has under stock, since torch picks kernels by them."""
    own = torch.empty_strided(tile.shape, strides, dtype=tile.dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    own[distinct] = tile[distinct]
    return own

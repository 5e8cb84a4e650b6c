"""The VAE as a component: each worker decodes tiles by itself. `host.tiled_decode` calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ..layout import Layout
from ..model import serialize
from ..model.mapped import MappedFile
from ..model.overrides import overridden
from ..model.skeleton import Skeleton, loading_without_weights
from ..protocol.messages import Dtypes, Serialized
from ..tensors import heap
from .base import Assignment, Component, Runner
from .sharded import ShardedModel

Tiles = Serialized[list[Tensor]]


@dataclass(frozen=True)
class TiledVAE(Component[list[Tiles], Tiles]):
    """A call takes each worker's latent tiles, by rank. Each worker gives its decoded ones."""

    kind = "vae"
    is_transient = True

    load: Callable[..., Any]
    load_arguments: tuple[Any, ...]
    """These two are a patcher's `cached_patcher_init`, by which stock too copies to another GPU."""
    dtype: torch.dtype

    def build(self) -> Skeleton:
        mapped = MappedFile(self.file)

        def load_torch_file(*_: Any, return_metadata: bool = False, **__: Any) -> Any:
            state = mapped.state_dict()
            return (state, mapped.metadata) if return_metadata else state

        with (
            loading_without_weights(mapped),
            overridden(comfy.utils, load_torch_file=load_torch_file),
            overridden(comfy.model_management, vae_dtype=lambda *_, **__: self.dtype),
        ):
            model = self.load(*self.load_arguments).model.to(self.dtype)
        dtypes = Dtypes(weights=self.dtype, compute=self.dtype)
        return Skeleton(mapped, model, dtypes, has_blocks=False)

    def runner(self, model: ShardedModel) -> TileDecoder:
        return TileDecoder(model)

    def memory_advice(self, layout: Layout) -> str:
        return "Lower tile_size or temporal_size."


class TileDecoder(Runner[list[Tiles], Tiles]):
    def __init__(self, model: ShardedModel) -> None:
        self._network = model.skeleton.network
        self._device = model.device
        for module in self._network.modules():
            if next(module.children(), None) is None:  # with no exchange, any layer can stop
                module.register_forward_pre_hook(lambda *_: model.stop_if_cancelled())

    def run(self, inputs: list[Tiles], assignment: Assignment) -> Tiles:
        tiles = serialize.loads(inputs[assignment.replica], self._device)
        with heap.reusing() if self._device.type == "cpu" else contextlib.nullcontext():
            decoded = [self._network.decode(tile.to(self._device)).cpu() for tile in tiles]
        return serialize.dumps(decoded, serialize.NO_DEVICE)

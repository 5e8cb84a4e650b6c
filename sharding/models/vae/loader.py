"""The `VAE` that our loaders give: stock's, with its network on the workers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from torch import Tensor

from ...cluster.sites import cluster_address
from ...host.job import Notice
from ...host.patcher import WorkerPatcher
from ...host.runtime import Runtime
from ...layout import Layout
from ...monkeypatch import overridden
from ...weights.mapped import ModelFile
from . import tiles
from .component import Autoencoder
from .remote import RemoteVAE


def load_vae(runtime: Runtime, component: Autoencoder, layout: Layout) -> Any:
    """Reads the file's header and no more, unless the VAE must stay in this process."""
    device = comfy.model_management.get_torch_device()
    skeleton, stock = component.build_with_vae()
    if stock.memory_used_decode is stock.memory_used_encode:  # both raise, as TripoSplat's do
        slowdown = "Its nodes call its layers themselves, so it runs in ComfyUI's own process."
        file = component.file.name
        notice = Notice(file, slowdown, "The stock loader is as fast.", file=file)
        whole = component.load_stock()
        runtime.note_left_here(whole.first_stage_model, notice)
        return whole
    remote = RemoteVAE(runtime, component, skeleton, stock, layout.devices, device)
    vae: Any = object.__new__(WorkerVAE)
    vars(vae).update(vars(stock))
    # Stock's estimates may refer to `stock`. A cycle through them would delay the unloading.
    vae.patcher = _OneAtATime.in_place_of(vars(stock).pop("patcher"), remote)
    # Or ComfyUI would evict the diffusion model for memory that only the workers need.
    vae.memory_used_decode = _no_memory
    vae.memory_used_encode = _no_memory
    return vae


def _no_memory(*_: object, **__: object) -> int:
    return 1  # stock divides by it


class _OneAtATime(WorkerPatcher):
    def get_free_memory(self, device: torch.device) -> float:
        """Stock then takes a batch picture by picture, each of which all workers share."""
        return 0


def _spreading(method: str, name: str) -> Callable[..., Tensor]:
    def tiled(vae: WorkerVAE, *args: Any, **kwargs: Any) -> Tensor:
        stock = getattr(comfy.sd.VAE, name)
        return tiles.spread(vae.patcher.remote, vae, method, lambda v: stock(v, *args, **kwargs))

    return tiled


class WorkerVAE(comfy.sd.VAE):  # type: ignore[misc]
    patcher: Any

    decode_tiled_ = _spreading("decode", "decode_tiled_")
    decode_tiled_3d = _spreading("decode", "decode_tiled_3d")
    encode_tiled_ = _spreading("encode", "encode_tiled_")
    encode_tiled_3d = _spreading("encode", "encode_tiled_3d")

    @property
    def device(self) -> torch.device:
        """Where stock puts the network's input."""
        return torch.device("cpu")

    @device.setter
    def device(self, _: torch.device) -> None:
        """Select VAE Device sets it, but the layout says where the workers compute."""

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        """Stock gets a true estimate for its fallback to tiles, but makes no room by it."""
        vae = copy.copy(self)
        vae.memory_used_decode = self.patcher.remote.estimate_for_fallback()
        load = comfy.model_management.load_models_gpu

        def load_without_room(models: Any, memory_required: float = 0, **options: Any) -> Any:
            return load(models, **options)

        with overridden(comfy.model_management, load_models_gpu=load_without_room):
            return comfy.sd.VAE.decode(vae, *args, **kwargs)

    def get_sd(self) -> Any:
        return self.patcher.stock_twin().model.state_dict()

    def __copy__(self) -> Any:
        twin: Any = object.__new__(WorkerVAE)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> Any:
        """A patch that holds the VAE runs on the workers, where it gets stock's."""
        remote = self.patcher.remote
        mapped = remote.skeleton.mapped
        file = ModelFile(mapped.path) if cluster_address() else mapped.file
        return Autoencoder.load_whole, (remote.component.with_files([file]),)

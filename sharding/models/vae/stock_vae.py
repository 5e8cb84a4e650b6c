"""VAE Decode (Shardweave) with a VAE from a stock loader: the workers read its file again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import nodes  # ComfyUI's
import torch
from torch import Tensor

from ...host.job import Notice
from ...host.runtime import Runtime
from ...tensors.deferred import plain
from ...tensors.views import as_bytes
from ...weights.skeleton import Skeleton
from . import tiles
from .component import Autoencoder, autoencoder_of
from .loader import WorkerVAE
from .remote import RemoteVAE

_SAMPLES = 64


class _CannotSpread(Exception):
    """Its text says why the workers cannot decode with this VAE."""


def decode(
    runtime: Runtime,
    vae: Any,
    samples: dict[str, Any],
    settings: dict[str, int],
    devices: tuple[str, ...],
) -> Any:
    vae.throw_exception_if_invalid()

    def stock(stand_in: Any) -> Any:
        return nodes.VAEDecodeTiled().decode(stand_in, samples, **settings)[0]

    if isinstance(vae, WorkerVAE):
        return stock(vae)
    try:
        component, skeleton = _read_again(vae)
    except _CannotSpread as obstacle:
        slowdown = f"This VAE {obstacle}, so ComfyUI decodes on one device."
        remedy = "Load it with Load VAE (Shardweave), where no node changes it."
        runtime.job.notify(Notice("VAE Decode (Shardweave)", slowdown, remedy))
        return stock(vae)
    remote = RemoteVAE(runtime, component, skeleton, vae, devices, vae.device, is_transient=True)
    return tiles.spread(remote, vae, "decode", stock)


def _read_again(vae: Any) -> tuple[Autoencoder, Skeleton]:
    if getattr(vae, "handles_tiling", False) or vae.latent_dim < 2 or vae.extra_1d_channel:
        raise _CannotSpread("has a tiling of its own")
    if not getattr(vae.patcher, "cached_patcher_init", None):
        raise _CannotSpread("does not come from one file")
    if vae.patcher.patches or vae.patcher.object_patches:
        raise _CannotSpread("has patches")
    load, arguments, *_ = vae.patcher.cached_patcher_init
    try:
        component = autoencoder_of(lambda: load(*arguments))
        if component:
            component = replace(component, dtype=vae.vae_dtype)
            skeleton = component.build()
    except Exception as error:  # the loader may be another pack's, and raise anything
        raise _CannotSpread(f"cannot be read again from its file ({error})") from error
    if component is None:
        raise _CannotSpread("does not come from one file")
    if not _is_as_in_file(vae.first_stage_model, skeleton):
        raise _CannotSpread("differs from its file, as after a node has changed it")
    return component, skeleton


def _is_as_in_file(network: torch.nn.Module, skeleton: Skeleton) -> bool:
    """Compares the layers' classes, code that a node has hung on them, and samples of weights."""

    def structure(root: torch.nn.Module) -> Iterator[object]:
        for path, module in root.named_modules():
            replaced = [name for name in ("forward", "decode") if name in vars(module)]
            hook_counts = (len(module._forward_hooks), len(module._forward_pre_hooks))
            yield path, type(module).__name__, replaced, hook_counts

    def sample(weight: Tensor) -> Tensor:
        spaced = weight.reshape(-1)[:: max(1, weight.numel() // _SAMPLES)]
        return as_bytes(spaced.cpu().to(skeleton.dtypes.weights))

    if list(structure(network)) != list(structure(skeleton.network)):
        return False
    with skeleton.reading():
        return all(
            torch.equal(sample(weight), sample(plain(skeleton.weights[key].view())))
            for key, weight in network.state_dict().items()
            # Some files leave out the encoder.
            if key in skeleton.weights and not key.startswith(("encoder.", "quant_conv."))
        )

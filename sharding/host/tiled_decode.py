"""The parallel decoder's work: stock's tiled decoding, with its tiles decoded on the workers.

Stock's node runs twice, on a stand-in for the VAE's network. The first run only notes the tiles.
The second is handed the decoded ones, and blends them. So nothing of its tiling is written here.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import nodes  # ComfyUI's
import torch
from torch import Tensor

from ..components.vae import TiledVAE, Tiles
from ..layout import Layout
from ..model import serialize
from ..model.mapped import ModelFile
from ..model.serialize import NO_DEVICE
from ..model.skeleton import Skeleton
from ..planner.inputs import TokenSplit, Workload
from ..tensors.deferred import plain
from ..tensors.views import as_bytes
from .runtime import Runtime
from .weight_manager import WeightManager

log = logging.getLogger("shardweave")

_CPU = torch.device("cpu")
_CALL_BYTES = 1 << 29
"""A call's decoded tiles cross at once. Beyond one for each worker, they take at most this."""
_CALL_TILES = 16
_MARGIN = 1.5
"""The factor on stock's estimate of a tile, which is a third too low for short clips with Wan's
VAE. Stock recovers from running out of memory, but the workers would have to start again."""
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

    try:
        weights = _manager_for(runtime, vae, devices)
    except _CannotSpread as obstacle:
        log.warning("Shardweave: this VAE %s, so ComfyUI decodes on one device.", obstacle)
        return stock(vae)

    tiles: list[Tensor] = []

    def note_tile(tile: Tensor) -> Tensor:
        tiles.append(tile)
        return torch.empty([1] * tile.ndim, device="meta")

    with _no_progress():
        pixels = stock(_with_network(vae, note_tile, torch.device("meta")))
    growth = pixels.numel() / samples["samples"].numel()
    decoded = deque(_decode_on_workers(runtime, weights, vae, tiles, growth))
    with _no_progress():
        return stock(_with_network(vae, lambda _: decoded.popleft(), vae.output_device))


def _manager_for(
    runtime: Runtime, vae: Any, devices: tuple[str, ...]
) -> WeightManager[list[Tiles], Tiles]:
    if getattr(vae, "handles_tiling", False) or vae.latent_dim < 2 or vae.extra_1d_channel:
        raise _CannotSpread("has a tiling of its own")
    if not getattr(vae.patcher, "cached_patcher_init", None):
        raise _CannotSpread("does not come from one file")
    if vae.patcher.patches or vae.patcher.object_patches:
        raise _CannotSpread("has patches")
    load, arguments, *_ = vae.patcher.cached_patcher_init
    try:
        file = ModelFile.as_it_is_now(arguments[0])
        component = TiledVAE(file, load=load, load_arguments=arguments, dtype=vae.vae_dtype)
        skeleton = component.build()
    except Exception as error:  # the loader may be another pack's, and raise anything
        raise _CannotSpread(f"cannot be read again from its file ({error})") from error
    if not _is_as_in_file(vae.first_stage_model, skeleton):
        raise _CannotSpread("differs from its file, as after a node has changed it")
    layout = Layout(devices, replicas=len(devices), shard=1, offload="off")
    return WeightManager(runtime, component, skeleton, layout, vae.device)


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
    with skeleton.mapped.reading():
        return all(
            torch.equal(sample(weight), sample(plain(skeleton.weights[key].view())))
            for key, weight in network.state_dict().items()
            # Some files leave out the encoder.
            if key in skeleton.weights and not key.startswith(("encoder.", "quant_conv."))
        )


def _decode_on_workers(
    runtime: Runtime,
    weights: WeightManager[list[Tiles], Tiles],
    vae: Any,
    tiles: list[Tensor],
    growth: float,
) -> list[Tensor]:
    """`growth` is a decoded tile's size over its latent's."""
    estimates = (vae.memory_used_decode(tile.shape, vae.vae_dtype) for tile in tiles)
    tile_bytes = _MARGIN * max(estimates, default=0)
    devices = weights.layout.devices
    runtime.start_workers(devices)
    if str(vae.device) in devices:  # ComfyUI's own models make room as they would for stock
        memory = comfy.model_management
        needed = tile_bytes + vae.model_size() + memory.extra_reserved_memory()
        memory.free_memory(needed, vae.device)

    work = Workload(rows=(len(devices),), tokens=1, split=TokenSplit.NONE, row_bytes=tile_bytes)
    decoded: dict[int, Tensor] = {}
    bar = comfy.utils.ProgressBar(len(tiles))
    with weights.running(work) as schedule:
        sizes = [tile.nbytes * growth for tile in tiles]
        for by_worker in _assign_tiles(sizes, runtime.pool.machine.speeds):
            inputs = [serialize.dumps([tiles[i] for i in own], NO_DEVICE) for own in by_worker]
            for own, result in zip(by_worker, weights.call(schedule, inputs), strict=True):
                decoded.update(zip(own, serialize.loads(result.outputs, NO_DEVICE), strict=True))
            bar.update_absolute(len(decoded))
    return [decoded[index] for index in range(len(tiles))]


def _assign_tiles(sizes: Sequence[float], speeds: Sequence[float]) -> Iterator[list[list[int]]]:
    """Yields each worker's tiles, call by call. The largest go first, each to the worker that would
    finish it soonest, so that a call's tiles are alike and the small ones fill the gaps."""
    workers = len(speeds)
    waiting = deque(sorted(range(len(sizes)), key=lambda index: -sizes[index]))
    while waiting:
        largest = sizes[waiting[0]]
        tiles_each = min(max(1, math.floor(_CALL_BYTES / workers / largest)), _CALL_TILES)
        most_bytes = 1.001 * tiles_each * workers * largest
        by_worker: list[list[int]] = [[] for _ in speeds]
        loads = [0.0] * workers
        while waiting and sum(loads) + sizes[waiting[0]] <= most_bytes:
            index = waiting.popleft()
            worker = min(range(workers), key=lambda w: (loads[w] + sizes[index]) / speeds[w])
            by_worker[worker].append(index)
            loads[worker] += sizes[index]
        yield by_worker


def _with_network(vae: Any, network: Callable[[Tensor], Tensor], output: torch.device) -> Any:
    """A copy of the VAE that loads nothing, and evicts nothing, on ComfyUI's device."""
    stand_in = copy.copy(vae)
    stand_in.first_stage_model = SimpleNamespace(decode=network)
    stand_in.patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), _CPU, _CPU)
    stand_in.memory_used_decode = lambda *_: 0
    stand_in.device = _CPU
    stand_in.output_device = output
    return stand_in


@contextlib.contextmanager
def _no_progress() -> Iterator[None]:
    hook = comfy.utils.PROGRESS_BAR_HOOK
    comfy.utils.set_progress_bar_global_hook(None)
    try:
        yield
    finally:
        comfy.utils.set_progress_bar_global_hook(hook)

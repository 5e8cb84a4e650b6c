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

from ..cluster.pool import POOL
from ..cluster.sites import cluster_address
from ..errors import WorkerError
from ..model import vae as copies
from ..model import wire
from ..model.torch_state import read_flags
from . import agreement
from .objects import node_code_by_value
from .pooling import call_pool, start_pool
from .residence import make_room

log = logging.getLogger("shardweave")

_CPU, _META = torch.device("cpu"), torch.device("meta")
_ROUND_BYTES = 1 << 29
"""Of decoded tiles, beyond one for each worker: a round's results cross all at once."""
_ROUND_TILES = 16
_MARGIN = 1.5
"""Over stock's estimate of a tile, which is a third too low for short clips with Wan's VAE. Stock
recovers from running out of memory, but the workers would have to start again."""


def decode(
    vae: Any, samples: dict[str, Any], settings: dict[str, int], devices: tuple[str, ...]
) -> Any:
    vae.throw_exception_if_invalid()

    def stock(stand_in: Any) -> Any:
        return nodes.VAEDecodeTiled().decode(stand_in, samples, **settings)[0]

    if not (obstacle := _obstacle(vae)):
        tiles: list[Tensor] = []
        with _no_progress():
            pixels = stock(_with_network(vae, lambda tile: _note(tiles, tile), _META))
        decoded = deque(
            _on_workers(vae, tiles, pixels.numel() / samples["samples"].numel(), devices)
        )
        if decoded or not tiles:
            with _no_progress():
                return stock(_with_network(vae, lambda _: decoded.popleft(), vae.output_device))
        obstacle = "differs from its file, as after a node has changed it"
    log.warning("Shardweave: this VAE %s, so ComfyUI decodes on one device.", obstacle)
    return stock(vae)


def _obstacle(vae: Any) -> str:
    if getattr(vae, "handles_tiling", False) or vae.latent_dim < 2 or vae.extra_1d_channel:
        return "has a tiling of its own"
    if not getattr(vae.patcher, "cached_patcher_init", None):
        return "does not come from one file"
    return "has patches" if vae.patcher.patches or vae.patcher.object_patches else ""


def _note(tiles: list[Tensor], tile: Tensor) -> Tensor:
    tiles.append(tile)
    return torch.empty([1] * tile.ndim, device=_META)


def _with_network(vae: Any, network: Callable[[Tensor], Tensor], output: torch.device) -> Any:
    """A copy that loads nothing, and evicts nothing, on ComfyUI's device."""
    stand_in = copy.copy(vae)
    stand_in.first_stage_model = SimpleNamespace(decode=network)
    stand_in.patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), _CPU, _CPU)
    stand_in.memory_used_decode = lambda *_: 0
    stand_in.device, stand_in.output_device = _CPU, output
    return stand_in


@contextlib.contextmanager
def _no_progress() -> Iterator[None]:
    hook = comfy.utils.PROGRESS_BAR_HOOK
    comfy.utils.set_progress_bar_global_hook(None)
    try:
        yield
    finally:
        comfy.utils.set_progress_bar_global_hook(hook)


def _on_workers(
    vae: Any, tiles: list[Tensor], growth: float, devices: tuple[str, ...]
) -> list[Tensor]:
    """Empty if the workers' VAE is not this one. `growth` is a decoded tile's size over its own."""
    start_pool(devices)
    recipe, dtype = vae.patcher.cached_patcher_init, vae.vae_dtype
    if cluster_address():
        agreement.check_copies(recipe[1][0])
    needed = _MARGIN * max((vae.memory_used_decode(tile.shape, dtype) for tile in tiles), default=0)
    needed += vae.model_size() + comfy.model_management.extra_reserved_memory()
    if str(vae.device) in devices:
        comfy.model_management.free_memory(needed, vae.device)
        comfy.model_management.soft_empty_cache()
    make_room(needed)
    decoded: dict[int, Tensor] = {}
    bar = comfy.utils.ProgressBar(len(tiles))
    try:
        with node_code_by_value():
            digests = call_pool("open_vae", wire.dumps(recipe, _META), dtype, advice=_advice)
        if set(digests) != {copies.digest(vae.first_stage_model, dtype)}:
            return []
        sizes = [tile.nbytes * growth for tile in tiles]
        for hands in rounds(sizes, POOL.machine.speeds):
            packed = [wire.dumps([tiles[index] for index in hand], _META) for hand in hands]
            replies = call_pool("decode", packed, read_flags(), advice=_advice)
            for hand, reply in zip(hands, replies, strict=True):
                decoded.update(zip(hand, wire.loads(reply, _META), strict=True))
            bar.update_absolute(len(decoded))
    finally:
        with contextlib.suppress(WorkerError):  # workers that failed have let go of it anyway
            POOL.call("close_vae")
    return [decoded[index] for index in range(len(tiles))]


def rounds(sizes: Sequence[float], speeds: Sequence[float]) -> Iterator[list[list[int]]]:
    """Each worker's tiles, round by round. The largest go first, each to the worker that would
    finish it soonest, so that a round's tiles are alike and the small ones fill the gaps."""
    waiting, workers = deque(sorted(range(len(sizes)), key=lambda i: -sizes[i])), len(speeds)
    while waiting:
        each = min(max(1, math.floor(_ROUND_BYTES / workers / sizes[waiting[0]])), _ROUND_TILES)
        hands: list[list[int]] = [[] for _ in speeds]
        loads, room = [0.0] * workers, each * workers * sizes[waiting[0]]
        while waiting and sum(loads) + sizes[waiting[0]] <= room * 1.001:
            index = waiting.popleft()
            worker = min(range(workers), key=lambda w: (loads[w] + sizes[index]) / speeds[w])
            hands[worker].append(index)
            loads[worker] += sizes[index]
        yield hands


def _advice() -> str:
    return "Lower tile_size or temporal_size."

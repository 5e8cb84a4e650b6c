"""Stock's tiled decoding and encoding, with the tiles computed on the workers.

Stock's code runs twice, on a stand-in for the VAE's network. The first run only notes the tiles.
The second is handed the computed ones, and blends them. So nothing of its tiling is written here.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor

from ...monkeypatch.comfyui import reporting_progress_to

_CPU = torch.device("cpu")
_CALL_BYTES = 1 << 29
"""A call's decoded tiles cross at once. Beyond one for each worker, they take at most this."""
_CALL_TILES = 16


def spread(
    vae: Any,
    method: str,
    tiled: Callable[[Any], Tensor],
    compute: Callable[[list[Tensor], float], list[Tensor]],
) -> Tensor:
    """`tiled` is stock's code, which calls that `method` of the network of the VAE it is given.
    `compute` is given all tiles, and about how many times larger a tile's result is."""
    tiles: list[Tensor] = []

    def note_tile(tile: Tensor) -> Tensor:
        tiles.append(tile)
        return torch.empty([1] * tile.ndim, device="meta")

    with reporting_progress_to(None):
        whole = tiled(_with_network(vae, method, note_tile, torch.device("meta")))
    growth = max(whole.numel() / sum(tile.numel() for tile in tiles), 1)
    computed = deque(compute(tiles, growth))
    with reporting_progress_to(None):
        return tiled(_with_network(vae, method, lambda _: computed.popleft(), vae.output_device))


def assign(sizes: Sequence[float], speeds: Sequence[float]) -> Iterator[list[list[int]]]:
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


def _with_network(
    vae: Any, method: str, network: Callable[[Tensor], Tensor], output: torch.device
) -> Any:
    """A stock copy of the VAE that loads nothing, and evicts nothing, on ComfyUI's device."""
    stand_in = object.__new__(type(vae))
    vars(stand_in).update(vars(vae))
    stand_in.first_stage_model = SimpleNamespace(**{method: network})
    stand_in.patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), _CPU, _CPU)
    stand_in.memory_used_decode = lambda *_: 0
    stand_in.device = _CPU
    stand_in.output_device = output
    return stand_in

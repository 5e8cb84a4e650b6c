"""Stock's tiled decoding and encoding, with the tiles computed on the workers.

Stock's code runs twice, on a stand-in for the VAE's network. The first run only notes the tiles.
The second is handed the computed ones, and blends them. So nothing of its tiling is written here.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ...monkeypatch.comfyui import reporting_progress_to
from ...planner.inputs import TokenSplit, Workload
from .messages import Way

if TYPE_CHECKING:
    from .remote import VAERun

_CPU = torch.device("cpu")
_CALL_BYTES = 1 << 29
"""A call's decoded tiles cross at once. Beyond one for each worker, they take at most this."""
_CALL_TILES = 16


def spread(run: VAERun, vae: Any, method: str, tiled: Callable[[Any], Tensor]) -> Tensor:
    """`tiled` is stock's code, which calls that `method` of the network of the VAE it is given."""
    tiles: list[Tensor] = []

    def note_tile(tile: Tensor) -> Tensor:
        tiles.append(tile)
        return torch.empty([1] * tile.ndim, device="meta")

    with reporting_progress_to(None):
        whole = tiled(_with_network(vae, method, note_tile, torch.device("meta")))
    growth = max(whole.numel() / sum(tile.numel() for tile in tiles), 1)
    computed = deque(_on_workers(run, method, tiles, growth))
    with reporting_progress_to(None):
        return tiled(_with_network(vae, method, lambda _: computed.popleft(), vae.output_device))


def _on_workers(run: VAERun, method: str, tiles: list[Tensor], growth: float) -> list[Tensor]:
    """`growth` is about the size of what crosses for a tile, over the tile's."""
    work = Workload(
        rows=(run.layout.workers,),
        tokens=1,
        split=TokenSplit.NONE,
        row_bytes=max(run.estimate(method, tile) for tile in tiles),
    )
    computed: dict[int, Tensor] = {}
    bar = comfy.utils.ProgressBar(len(tiles))
    with run.running(work) as schedule:
        for by_worker in _assign_tiles([tile.nbytes * growth for tile in tiles], run.speeds):
            pieces = [[tiles[index] for index in own] for own in by_worker]
            results = run.compute(schedule, method, Way.APART, pieces)
            for own, outputs in zip(by_worker, results, strict=True):
                computed.update(zip(own, outputs, strict=True))
            bar.update_absolute(len(computed))
    return [computed[index] for index in range(len(tiles))]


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

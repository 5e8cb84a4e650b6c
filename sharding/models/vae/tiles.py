"""Stock's tiled decoding and encoding, with the tiles computed on the workers.

Stock's code runs twice, on a stand-in for the VAE's network. The first run only notes the tiles.
The second is handed the computed ones, and blends them. So nothing of its tiling is written here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor

from ...monkeypatch.comfyui import reporting_progress_to
from ..dealing import META, noting

_CPU = torch.device("cpu")


def spread(
    vae: Any,
    method: str,
    tiled: Callable[[Any], Tensor],
    compute: Callable[[list[Tensor], float], list[Tensor]],
) -> Tensor:
    """`tiled` is stock's code, which calls that `method` of the network of the VAE it is given.
    `compute` is given all tiles, and about how many times larger a tile's result is."""
    tiles: list[Tensor] = []
    with reporting_progress_to(None):
        whole = tiled(_with_network(vae, method, noting(tiles), META))
    growth = max(whole.numel() / sum(tile.numel() for tile in tiles), 1)
    computed = deque(compute(tiles, growth))
    with reporting_progress_to(None):
        return tiled(_with_network(vae, method, lambda _: computed.popleft(), vae.output_device))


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

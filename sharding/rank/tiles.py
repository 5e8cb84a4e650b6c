"""Decodes tiles with a stock VAE, for the parallel decoder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..brake import Brake
from . import heap


class TileDecoder:
    def __init__(self, model: Any, device: torch.device, brake: Brake, rank: int) -> None:
        self._model, self._device = model.to(device), device
        for module in model.modules():
            if not next(module.children(), None):
                # Each worker counts as a replica: it trades with none, and can stop at any layer.
                module.register_forward_pre_hook(lambda *_: brake.before_block(rank))

    def decode(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        with heap.reusing() if self._device.type == "cpu" else contextlib.nullcontext():
            return [self._model.decode(tile.to(self._device)).cpu() for tile in tiles]

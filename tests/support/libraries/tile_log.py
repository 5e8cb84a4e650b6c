"""A hook for an upscale model. It is no node's code, so it runs on the workers too."""

import os
import time
from dataclasses import dataclass

import torch


@dataclass
class TileLog:
    path: str
    comfyui: int
    widest_here: int = 512
    widest_on_workers: int = 512
    seconds_on_workers: float = 0
    draws: bool = False

    def __call__(self, _, inputs):
        [tile] = inputs
        is_here = os.getpid() == self.comfyui
        if tile.shape[-1] > (self.widest_here if is_here else self.widest_on_workers):
            raise torch.OutOfMemoryError("The tile is too wide.")
        with open(self.path, "a") as log:
            log.write(f"{0 if is_here else os.getpid()} {','.join(map(str, tile.stride()[1:]))}\n")
        time.sleep(0 if is_here else self.seconds_on_workers)
        return tile + torch.rand_like(tile) if self.draws else None

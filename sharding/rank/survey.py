"""Measures a worker's device and links when the pool starts, for the planner."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from ..costs import Link
from ..layout import divisors
from ..parallel.mesh import Mesh

_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 25
_ENOUGH_SECONDS = 0.02


def speed(device: torch.device) -> float:
    """Operations a second, in a matrix multiplication."""
    side, dtype = (512, torch.float32) if device.type == "cpu" else (4096, torch.float16)
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return 2 * side**3 / _best_of(5, lambda: matrix @ matrix, device)


def links(mesh: Mesh) -> dict[int, Link]:
    """All workers must call this. Messages grow until they take long enough to be timed."""
    everyone, found = mesh.shard_group(mesh.workers), {}

    def trading(neighbours: list[int], size: int) -> float:
        buffers = torch.zeros(len(neighbours) + 1, size, dtype=torch.uint8, device=mesh.device)
        sends = dict.fromkeys(neighbours, buffers[-1])
        receives = dict(zip(neighbours, buffers, strict=False))
        return _best_of(
            3, lambda: everyone.exchange(sends, receives).wait(), mesh.device, everyone.any
        )

    for workers in divisors(mesh.workers)[1:]:
        neighbours = [rank for rank in everyone.others if rank // workers == mesh.rank // workers]
        latency, size = trading(neighbours, 1), _FIRST_BYTES
        while True:
            took = trading(neighbours, size // len(neighbours))
            if everyone.any(took > _ENOUGH_SECONDS) or size >= _MOST_BYTES:
                break
            size *= 4
        found[workers] = Link(size / took, latency)
    return found


def _best_of(
    rounds: int,
    work: Callable[[], object],
    device: torch.device,
    line_up: Callable[[bool], object] = bool,
) -> float:
    times = []
    for _ in range(rounds):
        line_up(False)
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)

"""Measures a worker's device and links for the planner, and its calls for the status route."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from ..layout import divisors
from ..parallel.fsdp.pinned import PinnedRam
from ..parallel.group import Group
from ..parallel.mesh import Mesh
from ..parallel.stopwatch import Stopwatch
from ..planner.inputs import Link
from ..protocol.messages import CallCost

_FIRST_BYTES = 1 << 18
_MOST_BYTES = 1 << 25
_ENOUGH_SECONDS = 0.02
_WAKING_SECONDS = 0.1


class CallMeter:
    """Counts from its making. `stopwatch` is to enclose the call."""

    def __init__(self, mesh: Mesh) -> None:
        self.stopwatch = Stopwatch(mesh.device)
        self._mesh = mesh
        self._attention_bytes = mesh.sent("ulysses", "ring")
        self._token_bytes = mesh.sent("tokens", "rows")
        self._gathered_bytes = mesh.sent("shard")
        mesh.exchange_time.take()
        mesh.weights_time.take()

    def cost(self) -> CallCost:
        mesh = self._mesh
        exchange = mesh.exchange_time.take()
        weights = mesh.weights_time.take()
        return CallCost(
            compute_seconds=self.stopwatch.take() - exchange - weights,
            exchange_seconds=exchange,
            weights_seconds=weights,
            attention_bytes=mesh.sent("ulysses", "ring") - self._attention_bytes,
            token_bytes=mesh.sent("tokens", "rows") - self._token_bytes,
            gathered_bytes=mesh.sent("shard") - self._gathered_bytes,
        )


def speed(device: torch.device) -> float:
    """Operations a second, in a matrix multiplication."""
    side = 512 if device.type == "cpu" else 4096
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def multiply() -> float:
        return best_of(5, lambda: matrix @ matrix, device)

    seconds = multiply()
    # An idle GPU runs at a fraction of its clock, and five rounds end before it has sped up.
    awake = time.perf_counter() + _WAKING_SECONDS
    while device.type != "cpu" and time.perf_counter() < awake:
        seconds = min(seconds, multiply())
    return 2 * side**3 / seconds


def ram_speed(device: torch.device, pin_limit: float) -> float:
    """Bytes a second from RAM to the device, as offloaded blocks come: pinned, if allowed."""
    # Written first, since pages that nothing has touched all read from one page of zeros.
    source = PinnedRam(device, pin_limit).allocate(_MOST_BYTES).fill_(1)
    place = torch.empty_like(source, device=device)
    return _MOST_BYTES / best_of(3, lambda: place.copy_(source, non_blocking=True), device)


def links(mesh: Mesh) -> dict[int, Link]:
    """All workers must call this. Messages grow until they take long enough to be timed."""
    everyone = mesh.shard_group(mesh.workers)

    def time_exchange(neighbours: list[int], size: int) -> float:
        # A tensor for each, as in Ulysses: staging would copy a shared one off the device once.
        buffers = torch.zeros(2, len(neighbours), size, dtype=torch.uint8, device=mesh.device)
        sends, receives = (dict(zip(neighbours, rows, strict=True)) for rows in buffers)
        return best_of(3, lambda: everyone.exchange(sends, receives).wait(), mesh.device, everyone)

    found = {}
    for workers in divisors(mesh.workers)[1:]:
        neighbours = [rank for rank in everyone.others if rank // workers == mesh.rank // workers]
        latency = time_exchange(neighbours, 1)
        size = _FIRST_BYTES
        while True:
            took = time_exchange(neighbours, size // len(neighbours))
            if everyone.any(took > _ENOUGH_SECONDS) or size >= _MOST_BYTES:
                break
            size *= 4
        found[workers] = Link(speed=size / took, latency=latency)
    return found


def best_of(
    rounds: int, work: Callable[[], object], device: torch.device, line_up: Group | None = None
) -> float:
    """The least seconds that `work` takes. The workers of `line_up` start each round together."""
    times = []
    for _ in range(rounds):
        if line_up:
            line_up.any(False)
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)

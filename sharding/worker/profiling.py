"""Measures a worker's device, Python and links for the planner, and its calls for the status."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch
from torch import nn

from .. import settings
from ..layout import divisors
from ..parallel.group import SHARED_MEMORY, Group
from ..parallel.mesh import Mesh
from ..parallel.stopwatch import Stopwatch
from ..planner.inputs import Link, PythonCost
from ..protocol.messages import CallCost, Timings
from ..tensors.pinned import PinnedRam

_TYPICAL_BYTES = 1 << 24
"""The message by which back ends are compared: a chunk of heads, for an image."""
_FIRST_BYTES = 1 << 18
_MOST_BYTES = 1 << 25
_ENOUGH_SECONDS = 0.02
_WAKING_SECONDS = 0.1


class CallMeter:
    """Measures one call's time and traffic. Make it first, and run the call in `stopwatch`."""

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


def python_cost(device: torch.device) -> PythonCost:
    """Times a stack of layers so narrow that launching them is all of their cost."""
    width = 16
    with torch.random.fork_rng(devices=[]):
        layers = [nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)]
    stack = nn.Sequential(*layers * 25).to(device)
    tokens = torch.ones(1, 8, width, device=device)
    seconds = best_of(10, lambda: stack(tokens), device)
    return PythonCost(operation_seconds=seconds / len(stack), runs_ahead=device.type != "cpu")


def ram_speed(device: torch.device, pin_limit: float) -> float:
    """Bytes a second from RAM to the device, as offloaded blocks come: pinned, if allowed."""
    # Written first, since pages that nothing has touched all read from one page of zeros.
    source = PinnedRam(device, pin_limit).allocate(_MOST_BYTES).fill_(1)
    place = torch.empty_like(source, device=device)
    return _MOST_BYTES / best_of(3, lambda: place.copy_(source, non_blocking=True), device)


def backend_to_try(mesh: Mesh, known: Timings | None = None) -> str:
    """The back end of torch's that `choose_links` starts, if any, by the name that users know."""
    wanted = settings.backend()
    name = mesh.torch_backend
    # On one machine gloo is slower than shared memory, and its sockets take no secret.
    may_gain = wanted == "torch" or (wanted == "auto" and name != "gloo")
    if known and not _sizes_on_torch(known):
        return ""
    if mesh.workers == 1 or (mesh.is_on_one_machine and not may_gain):
        return ""
    return {"nccl": "RCCL" if torch.version.hip else "NCCL", "xccl": "XCCL"}.get(name, name)


def choose_links(mesh: Mesh, known: Timings | None = None) -> dict[int, Link]:
    """Connects the lanes, times them in groups of each size, and has the mesh take the faster. All
    workers must call this, before they form any group."""
    sizes = divisors(mesh.workers)[1:]
    if known:
        mesh.torch_spans = _sizes_on_torch(known)
        for size in sizes:  # a lane is checked for changed bytes as it connects
            _ = mesh.torch_lanes if size in mesh.torch_spans else mesh.shared_lanes
        return known.links
    if not backend_to_try(mesh):
        return {size: _link(mesh.shared_lanes.tokens, size) for size in sizes}
    torchs = {size: _link(mesh.torch_lanes.tokens, size) for size in sizes}
    if not mesh.is_on_one_machine or settings.backend() == "torch":
        mesh.torch_spans = sizes
        return torchs
    everyone = mesh.shared_lanes.tokens
    shared = {size: _link(everyone, size) for size in sizes}

    def slowest(link: Link) -> list[int]:
        return max(everyone.numbers([round(1e9 * _seconds(link))]))

    mesh.torch_spans = [size for size in sizes if slowest(torchs[size]) < slowest(shared[size])]
    if not mesh.torch_spans:
        mesh.stop_torch()
    return shared | {size: torchs[size] for size in mesh.torch_spans}


def time_exchange(everyone: Group, neighbours: list[int], size: int, rounds: int = 3) -> float:
    """The seconds in which `size` bytes go to each neighbour, and come from each."""
    # A tensor for each, as in Ulysses: a shared one would be copied off the device only once.
    buffers = torch.zeros(2, len(neighbours), size, dtype=torch.uint8, device=everyone.device)
    sends, receives = (dict(zip(neighbours, rows, strict=True)) for rows in buffers)
    exchange = functools.partial(everyone.exchange, sends, receives)
    return best_of(rounds, lambda: exchange().wait(), everyone.device, line_up=everyone)


def _sizes_on_torch(timings: Timings) -> list[int]:
    return [size for size, link in timings.links.items() if link.backend != SHARED_MEMORY]


def _link(everyone: Group, workers: int) -> Link:
    """Times the link within groups of that many workers. Messages grow until they can be timed."""
    neighbours = [rank for rank in everyone.others if rank // workers == everyone.rank // workers]
    latency = time_exchange(everyone, neighbours, 1)
    size = _FIRST_BYTES
    while True:
        took = time_exchange(everyone, neighbours, size // len(neighbours))
        if everyone.any(took > _ENOUGH_SECONDS) or size >= _MOST_BYTES:
            return Link(speed=size / took, latency=latency, backend=everyone.backend)
        size *= 4


def _seconds(link: Link) -> float:
    return link.latency + _TYPICAL_BYTES / link.speed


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

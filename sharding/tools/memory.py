"""Measures how much the private memory of each process grows when a large model is used."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..checkpoint.header import read_header
from .server import Server
from .speed import Case


@dataclass(frozen=True)
class Memory:
    """In bytes. For the workers, the largest of them."""

    file: int
    allowance: int
    """A worker's share of the blocks, two gather buffers, and the layers outside the blocks."""
    weights: int
    worker_growth: int
    worker_peak: int
    host_growth: int
    host_peak: int


def private_bytes(pid: int) -> int:
    """Pages mapped from a file belong to the disk cache, and do not count."""
    process = psutil.Process(pid)
    if sys.platform == "linux":
        usage = process.memory_info()
        return int(usage.rss - usage.shared)
    return int(process.memory_full_info().uss)


def measure(server: Server, small: Case, large: Case, file: Path, layout: dict[str, Any]) -> Memory:
    """`small` warms the processes up first, so that imports are not counted."""
    server.run(small.graph(layout))
    server.request("/free", {"unload_models": True, "free_memory": True})
    deadline = time.monotonic() + 60
    while (
        any(w["weight_bytes"] for w in server.status()["workers"]) and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    pids = [server.process.pid, *(worker["pid"] for worker in server.status()["workers"])]
    before = peaks = [private_bytes(pid) for pid in pids]
    with ThreadPoolExecutor(1) as background:
        job = background.submit(server.run, large.graph(layout))
        while not job.done():
            peaks = [max(peak, private_bytes(pid)) for peak, pid in zip(peaks, pids, strict=True)]
            time.sleep(0.005)
        job.result()
    growth = [private_bytes(pid) - start for pid, start in zip(pids, before, strict=True)]
    peaks = [peak - start for peak, start in zip(peaks, before, strict=True)]
    return Memory(
        file=file.stat().st_size,
        allowance=_allowance(file, len(pids) - 1),
        weights=max(worker["weight_bytes"] for worker in server.status()["workers"]),
        worker_growth=max(growth[1:]),
        worker_peak=max(peaks[1:]),
        host_growth=growth[0],
        host_peak=peaks[0],
    )


def _allowance(file: Path, workers: int) -> int:
    """From the header of a Wan file, with standard floats in the fp32 that stock gives them."""
    units: dict[str, int] = {}
    for key, entry in read_header(str(file)).tensors.items():
        unit = key.split(".")[1] if key.startswith("blocks.") else ""
        units[unit] = units.get(unit, 0) + entry.nbytes * (2 if entry.dtype == "bfloat16" else 1)
    outside = units.pop("")
    return sum(units.values()) // workers + 2 * max(units.values()) + outside

"""Measures how much the private memory of each process grows when a large model is used."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from safetensors.torch import load

from ...checkpoint.containers import read_header
from ...checkpoint.inspection import unit_bytes
from ..harness import synthetic
from ..harness.graph import Graph
from ..harness.server import Job, Server
from .speed import Case

SMALL = Case("", "wan.safetensors", None, (1, 16, 1, 8, 8), (1, 16, 4096))


@dataclass(frozen=True)
class Memory:
    """Sizes are in bytes. Each of the workers' is the largest among them."""

    file: int
    weights: int
    worker_growth: int
    worker_peak: int
    host_growth: int
    host_peak: int
    seconds: float


def write_large(models: Path, blocks: int) -> Path:
    """A Wan in scaled FP8 with the blocks of the 1.3B model, of 44 MiB each."""
    file = models / "diffusion_models" / f"wan_{blocks}_blocks.safetensors"
    if not file.exists():
        # The blocks are copies of one: random values for all take longer than the measuring.
        synthetic.write_checkpoint(file, synthetic.wan(1536, 1, ffn_dim=8960), "scaled")
        tensors = load(file.read_bytes())
        block = {key: tensor for key, tensor in tensors.items() if key.startswith("blocks.0.")}
        for number in range(1, blocks):
            for key, tensor in block.items():
                tensors[key.replace("blocks.0.", f"blocks.{number}.")] = tensor.clone()
        synthetic.save(file, tensors)
    return file


def stored_units(file: Path) -> tuple[list[int], int]:
    """Each block's bytes and the other layers', with bf16 in the fp32 that stock gives it here."""
    header = read_header(str(file))
    for key, entry in header.tensors.items():
        if entry.dtype == "bfloat16":
            header.tensors[key] = replace(entry, nbytes=2 * entry.nbytes)
    return unit_bytes(header)


def private_bytes(pid: int) -> int:
    """Pages mapped from a file belong to the disk cache, and do not count."""
    process = psutil.Process(pid)
    if psutil.WINDOWS:  # its USS counts a file's pages that only this process has read
        return int(process.memory_info().vms)  # there, the private memory that it has committed
    if psutil.LINUX:
        usage = process.memory_info()
        return int(usage.rss - usage.shared)
    return int(process.memory_full_info().uss)


def allocated_bytes(server: Server) -> list[int]:
    """What ComfyUI and each worker use with no model loaded. Without glibc, private memory."""
    pids = unload(server)
    graph = Graph()
    graph.add("Allocated", nonce=uuid.uuid4().hex)
    counts = server.run(graph).output("bytes")
    return [count or private_bytes(pid) for count, pid in zip(counts, pids, strict=True)]


def peaks_during(run: Callable[[], Job], pids: Sequence[int]) -> tuple[Job, list[int]]:
    peaks = [0] * len(pids)
    with ThreadPoolExecutor(1) as background:
        job = background.submit(run)
        while not job.done():
            peaks = [max(peak, private_bytes(pid)) for peak, pid in zip(peaks, pids, strict=True)]
            time.sleep(0.005)
    return job.result(), peaks


def unload(server: Server) -> list[int]:
    """Presses "Unload models". Returns the pids of ComfyUI and the workers."""
    server.request("/free", {"unload_models": True, "free_memory": True})
    # ComfyUI sleeps through a request that comes while it tidies up after a job. The first of
    # these jobs makes it look, and the second starts only when it has acted.
    for _ in range(2):
        graph = Graph()
        server.run(graph.save(graph.latent((1, 1, 1, 1))))
    deadline = time.monotonic() + 60
    while any(w["weight_bytes"] for w in server.status()["workers"]):
        if time.monotonic() > deadline:
            raise TimeoutError("The workers still hold weights after Unload models.")
        time.sleep(0.05)
    return [server.pid, *(worker["pid"] for worker in server.status()["workers"])]


def measure(server: Server, file: Path, layout: dict[str, Any], sample: bool = True) -> Memory:
    """A small model warms the processes up first, so that imports are not counted."""
    server.run(SMALL.graph(layout))
    pids = unload(server)
    if sample:
        graph = replace(SMALL, checkpoint=file.name).graph(layout)
    else:
        graph = Graph()
        graph.add("LoadOnly", model=graph.sharded(file.name, layout))
    before = [private_bytes(pid) for pid in pids]
    job, peaks = peaks_during(lambda: server.run(graph), pids)
    growth = [private_bytes(pid) - start for pid, start in zip(pids, before, strict=True)]
    peaks = [max(peak - start, end) for peak, start, end in zip(peaks, before, growth, strict=True)]
    return Memory(
        file=file.stat().st_size,
        weights=max(worker["weight_bytes"] for worker in server.status()["workers"]),
        worker_growth=max(growth[1:]),
        worker_peak=max(peaks[1:]),
        host_growth=growth[0],
        host_peak=peaks[0],
        seconds=job.seconds,
    )

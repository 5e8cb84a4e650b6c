"""The benchmark's part on weights: by worker count, by file size, and over many runs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from shardweave.sharding.checkpoint.containers import read_header
from shardweave.sharding.checkpoint.inspection import unit_bytes
from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.figures import Figures
from shardweave.sharding.tools.bench.memory import SMALL
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.server import Server
from shardweave.sharding.tools.harness.synthetic_gguf import write_gguf

_MIB = 1 << 20
_RUNS = 50
_COLUMNS = ("Workers", "File", "Weights", "Expected", "Growth", "Peak above", "2 blocks", "Seconds")


def run(server: Server, models: Path, figures: Figures) -> None:
    """Needs CPU workers, whose weights are in memory that the system can tell us of."""
    files = {blocks: memory.write_large(models, blocks) for blocks in (6, 22, 68)}
    figures.table(
        "Loading a Wan in scaled FP8: the median of three. In MiB, for the fullest worker.",
        *_COLUMNS,
    )
    for workers, blocks in ((4, 22), (1, 22), (2, 6), (2, 22), (2, 68)):
        loads = [memory.measure(server, files[blocks], _layout(workers), False) for _ in range(3)]
        result = sorted(loads, key=lambda load: load.seconds)[1]  # the first may wait for the disk
        sizes, outside = memory.stored_units(files[blocks])
        row = (result.file, result.weights, sum(sizes) // workers + outside, result.worker_growth)
        above = result.worker_peak - result.worker_growth
        cells = (f"{size / _MIB:,.1f}" for size in (*row, above, 2 * max(sizes)))
        figures.row(workers, *cells, f"{result.seconds:.2f}")
    _fp8_against_bf16(server, models, figures)
    _leaks(server, models, figures)


def _layout(workers: int) -> dict[str, Any]:
    return {"devices": ",".join(["cpu"] * workers), "shard": workers}


def _fp8_against_bf16(server: Server, models: Path, figures: Figures) -> None:
    server.run(SMALL.graph(_layout(2), steps=1))
    # In one forward each of the two workers sends the other its half of every block.
    held = server.status()["last_call"]["gathered_bytes"]
    header = read_header(str(models / "diffusion_models" / SMALL.checkpoint))
    wide = sum(2 * e.elements for key, e in header.tensors.items() if key.startswith("blocks."))
    blocks = len(unit_bytes(header)[0])
    figures.say(
        f"\nOn the workers, {blocks} blocks in FP8 take {held / wide:.3f} of their bytes in bf16."
    )


def _leaks(server: Server, models: Path, figures: Figures) -> None:
    shapes = synthetic.wan(512, 4)
    write_gguf(models / "diffusion_models" / "wan.gguf", shapes, ["Q8_0", "Q4_K"])
    synthetic.write_lora(models / "loras" / "other.safetensors", shapes, seed=2)
    names = (SMALL.checkpoint, "wan.gguf")
    loras = (None, "wan_lora.safetensors", "other.safetensors")
    cases = [replace(SMALL, checkpoint=name, lora=lora) for name in names for lora in loras]

    def after(runs: int) -> list[int]:
        for number in range(runs):
            server.run(cases[number % len(cases)].graph(_layout(2), steps=1))
        return memory.allocated_bytes(server)

    before = after(2 * len(cases))
    host, *workers = (end - start for end, start in zip(after(_RUNS), before, strict=True))
    figures.say(
        f"After {_RUNS} runs of FP8 and GGUF with changing LoRAs, and unloading, the memory in use "
        f"has grown by {max(workers) / _MIB:.1f} MiB on a worker and {host / _MIB:.1f} in ComfyUI."
    )

"""The benchmark's part on what the pack costs: for each step, in bytes, and as tokens grow."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import median

from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.figures import Figures
from shardweave.sharding.tools.bench.speed import Case, Rig, Settings
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.server import Server

from . import rivals

_TINY = Case("", "tiny.safetensors", None, (1, 16, 1, 4, 4), (1, 4, 4096))
_FEW = 10
_MANY = 110
_JOB_STEPS = 20
_WAITS = ("exchange", "weights", "transport")


def run(rig: Rig, wan: Case, width: int, models: Path, rounds: int, figures: Figures) -> None:
    figures.table(f"Overheads. Medians of {rounds} rounds.", "Figure", "Measured", "Target", "Met")
    took = float(re.findall(r"([\d.]+) seconds: .*Shardweave", rig.ours.log())[0])
    figures.verdict(
        "The pack's import, by ComfyUI's log", f"{took:.1f} s", "under 0.3 s", took < 0.3
    )
    ulysses = rig.layout(ulysses=len(rig.devices))
    _growth(rig, wan, ulysses, rounds, figures)  # first, while the processes' heaps are small
    _bytes(rig, wan, width, models, figures)
    synthetic.write_checkpoint(
        models / "diffusion_models" / _TINY.checkpoint, synthetic.wan(128, 1), "scaled"
    )
    _fixed_cost(rig, ulysses, rounds, figures)
    if rig.devices[0] == "cpu":
        ours, theirs = rivals.gathering_seconds(len(rig.devices), 4 * rounds)
        measured = f"{theirs / ours:.1f}x as fast: {1000 * ours:.0f} ms and {1000 * theirs:.0f} ms"
        figures.verdict(
            "Gathering 32 MiB, against `fully_shard`", measured, "2x", theirs >= 2 * ours
        )
    _one_worker(rig, replace(wan, latent=(1, 16, 3, 48, 48)), rounds, figures)


def checks(server: Server, models: Path, layout: Settings, figures: Figures) -> None:
    """Their cost follows the number of layers, so the models are as deep as the real ones."""
    flux2 = Case("FLUX.2 with 56", "deep_flux2.safetensors", None, (1, 128, 4, 4), (1, 4, 512))
    wan = replace(_TINY, title="Wan with 40", checkpoint="deep_wan.safetensors")
    for case, shapes, form in (
        (wan, synthetic.wan(256, 40), "scaled"),
        (flux2, synthetic.flux2(256, 8, 48), "mixed"),
    ):
        synthetic.write_checkpoint(models / "diffusion_models" / case.checkpoint, shapes, form)
        graph = case.graph(layout, steps=1)
        [sampler] = (key for key, node in graph.nodes.items() if node["class_type"] == "KSampler")
        graph.add("TimeChecks", model=graph.nodes[sampler]["inputs"]["model"], after=[sampler, 0])
        before, step = server.run(graph).output("seconds")
        measured = f"{1000 * before:.1f} ms, and {1000 * step:.1f} in each step"
        title = f"The checks before a run: {case.title} blocks"
        figures.verdict(title, measured, "under 30 ms", before < 0.03)


def first_call(rig: Rig, case: Case, rounds: int, figures: Figures) -> None:
    """All that a model's first call takes longer than its second, of which trials are a part."""
    layout = rig.layout(ulysses=len(rig.devices))

    def step() -> float:
        rig.run(case, layout, steps=1)
        spent = rig.ours.status()["last_run"]
        return float(sum(spent[f"{name}_seconds"] for name in ("compute", *_WAITS)))

    costs = []
    for _ in range(rounds):
        rig.run(_TINY, layout)  # after which the model is loaded anew
        first = step()
        later = step()
        costs.append((first - later) / (_JOB_STEPS * later))
    cost = median(costs)
    title = f"Trials and all else in a first call, in a job of {_JOB_STEPS} steps"
    figures.verdict(title, f"{cost:.1%}", "under 5%", cost < 0.05)


def _growth(rig: Rig, wan: Case, layout: Settings, rounds: int, figures: Figures) -> None:
    cases = [replace(wan, latent=(1, 16, frames, 32, 40)) for frames in (1, 10)]
    sides = (layout, None)
    for side in sides:
        rig.run(cases[0], side, steps=1)
    ours, stock = [[_peak(rig, case, side) for case in cases] for side in sides]
    seconds = [
        [[rig.run(case, side, steps=1).seconds for case in cases] for side in sides]
        for _ in range(rounds)
    ]
    times = [median(row[side][1] / row[side][0] for row in seconds) for side in (0, 1)]
    peaks = [ours[1] / ours[0], stock[1] / stock[0]]
    for what, (own, stocks) in {"time": times, "peak RAM of a process": peaks}.items():
        title = f"From 320 to 3,200 tokens: {what}"
        figures.verdict(title, f"{own:.2f}x", f"stock's {stocks:.2f}x", own <= stocks)


def _peak(rig: Rig, case: Case, layout: Settings | None) -> int:
    workers = [worker["pid"] for worker in rig.ours.status()["workers"]]
    pids = workers if layout else [rig.stock.process.pid]
    return max(memory.peaks_during(lambda: rig.run(case, layout, steps=1), pids)[1])


def _bytes(rig: Rig, wan: Case, width: int, models: Path, figures: Figures) -> None:
    case = replace(wan, latent=(1, 16, 3, 18, 14))
    workers = len(rig.devices)
    blocks = memory.stored_units(models / "diffusion_models" / wan.checkpoint)[0]
    tensor = len(blocks) * math.prod(case.latent[2:]) // 4 * width * 4
    formulas = {
        ("ulysses", "attention"): 4 * tensor * (workers - 1) / workers,
        ("ring", "attention"): 2 * tensor * (workers - 1),
        ("shard", "gathered"): sum(blocks) * (workers - 1),
    }
    for (degree, counter), formula in formulas.items():
        rig.run(case, rig.layout(**{degree: workers}), steps=1)
        ratio = rig.ours.status()["last_call"][f"{counter}_bytes"] / formula
        title = f"Bytes for each block, `{degree}={workers}`"
        figures.verdict(title, f"{ratio:.4f} of the formula", "within 1%", abs(ratio - 1) <= 0.01)


def _fixed_cost(rig: Rig, layout: Settings, rounds: int, figures: Figures) -> None:
    def step(side: Settings | None) -> float:
        few, many = (rig.run(_TINY, side, steps).seconds for steps in (_FEW, _MANY))
        return (many - few) / (_MANY - _FEW)

    for side in (layout, None):
        rig.run(_TINY, side)
    cost = median(step(layout) - step(None) for _ in range(rounds))
    spent = rig.ours.status()["last_run"]
    waits = (f"{1000 * spent[f'{name}_seconds'] / _MANY:.1f} in {name}" for name in _WAITS)
    title = "Fixed cost of a step: ours less stock's, on a tiny model"
    figures.verdict(title, f"{1000 * cost:.1f} ms: {', '.join(waits)}", "under 10 ms", cost < 0.01)


def _one_worker(rig: Rig, case: Case, rounds: int, figures: Figures) -> None:
    sides = ({"devices": rig.devices[0]}, None)
    times = [[rig.run(case, side).seconds for side in sides] for _ in range(rounds + 1)][1:]
    ratio = median(ours / stock for ours, stock in times)
    step = median(s for _, s in times) / 2
    measured = f"{ratio:.2f} of its time, on steps of {step:.1f} s"
    figures.verdict("One worker against stock", measured, "1.03", ratio <= 1.03)

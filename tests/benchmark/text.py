"""The benchmark's part on text encoders, which have their published sizes."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from shardweave.sharding.checkpoint.containers import read_header
from shardweave.sharding.checkpoint.inspection import unit_bytes
from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.figures import Figures
from shardweave.sharding.tools.bench.shared_setup import MIB
from shardweave.sharding.tools.bench.speed import Rig, Settings
from shardweave.sharding.tools.bench.whole_job import PROMPT, T5, load, write_t5
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import Server

_QWEN = {"clip_name": "qwen3_06b.safetensors", "type": "stable_diffusion"}
_TOKENS = 100


def run(rig: Rig, models: Path, rounds: int, figures: Figures) -> None:
    write_t5(models)
    qwen = synthetic.shapes_of("comfy.text_encoders.llama.Qwen3_06B", config_dict={})
    file = models / "text_encoders" / _QWEN["clip_name"]
    synthetic.write_checkpoint(file, qwen, "fp32")  # which a CPU need not widen for each token

    def encoding(layout: Settings | None) -> Graph:
        graph = Graph()
        clip = load(graph, "CLIPLoader", layout, **T5)
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value(PROMPT * 2))
        graph.add("PreviewAny", source=prompt)
        return graph

    def generating(layout: Settings | None, tokens: int = _TOKENS) -> Graph:
        graph = Graph()
        clip = load(graph, "CLIPLoader", layout, **_QWEN)
        inputs = {"prompt": graph.value("a boat"), "max_length": tokens, "sampling_mode": "off"}
        graph.add("PreviewAny", source=graph.add("TextGenerate", clip=clip, **inputs))
        return graph

    def timed(server: Server, graph: Graph) -> float:
        rig.settle()
        return server.run(graph).seconds

    titles = ("Job", "Stock", "Shardweave", "Over stock's")
    figures.table(f"With the text encoder resident. Medians of {rounds} rounds.", *titles)
    layout = rig.layout()
    for title, job, warming in (
        ("T5-base encodes a prompt", encoding, encoding),
        (f"Qwen3 0.6B generates {_TOKENS} tokens", generating, lambda each: generating(each, 2)),
    ):
        rig.stock.run(warming(None))
        rig.ours.run(warming(layout))
        times = [(timed(rig.stock, job(None)), timed(rig.ours, job(layout))) for _ in range(rounds)]
        stock, ours = (f"{median(column):.2f} s" for column in zip(*times, strict=True))
        figures.row(title, stock, ours, f"{median(b / a for a, b in times):.2f}")

    layers, outside = unit_bytes(read_header(str(file)))
    pids = memory.unload(rig.ours)
    before = memory.private_bytes(pids[0])
    rig.ours.run(generating(layout, 2))
    figures.table(f"Qwen3 0.6B's {file.stat().st_size / MIB:,.0f} MiB.", "", "MiB", "Of the file")
    for title, size in {
        "A worker's weights": max(w["weight_bytes"] for w in rig.ours.status()["workers"]),
        "Its share, a layer and the embedding": sum(layers) / len(rig.devices)
        + max(layers)
        + outside,
        "ComfyUI's private memory grows by": memory.private_bytes(pids[0]) - before,
    }.items():
        figures.row(title, f"{size / MIB:,.0f}", f"{size / file.stat().st_size:.3f}")

"""The benchmark's parts on VAEs: their speed in strips and in tiles, and their peaks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.figures import Figures
from shardweave.sharding.tools.bench.shared_setup import MIB, Bench
from shardweave.sharding.tools.bench.speed import Rig, Settings
from shardweave.sharding.tools.bench.whole_job import Untiled, autoencoder
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import Server


@dataclass(frozen=True)
class Tiled:
    title: str
    vae: str
    latent: tuple[int, ...]

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        inputs: dict[str, Any] = {"tile_size": 128, "overlap": 32, "temporal_overlap": 4}
        inputs["samples"] = graph.latent((max(steps - 1, 1), *self.latent[1:]))
        inputs["vae"] = graph.add("VAELoader", vae_name=self.vae)
        if layout is not None:
            inputs["layout"] = graph.layout(layout)
        kind = "VAEDecodeTiled" if layout is None else "ShardweaveVAEDecode"
        return graph.save_image(graph.add(kind, temporal_size=16, **inputs))


UNTILED = (
    # Wan's has a real video's rows: below some size, torch convolves volumes by a far slower path.
    Untiled("Wan VAE, decode 5 frames of 96 x 480", "wan_96.safetensors", (1, 16, 2, 60, 12)),
    Untiled("Wan VAE, encode them", "wan_96.safetensors", (5, 480, 96, 3)),
    Untiled("Wan VAE of half the width, encode them", "wan_48.safetensors", (5, 480, 96, 3)),
    Untiled("FLUX.1 VAE, decode 256 x 256", "flux1.safetensors", (1, 16, 32, 32)),
    Untiled("FLUX.1 VAE, encode 320 x 320", "flux1.safetensors", (1, 320, 320, 3)),
)
TILED = Tiled("Wan VAE in tiles, 25 frames of 320 x 320", "wan_8.safetensors", (1, 16, 7, 40, 40))


def in_tiles(bench: Bench) -> None:
    synthetic.write_checkpoint(bench.models / "vae" / TILED.vae, synthetic.wan_vae(8), "fp32")
    bench.time([(TILED, bench.rig.layout())])


def in_strips(bench: Bench) -> None:
    """The VAEs of Wan and FLUX.1 have their published sizes."""
    folder = bench.models / "vae"
    for width in (96, 48):
        file = folder / f"wan_{width}.safetensors"
        synthetic.write_checkpoint(file, synthetic.wan_vae(width), "fp32")
    flux1 = {k: v for k, v in autoencoder(z_channels=16).items() if "quant_conv" not in k}
    synthetic.write_checkpoint(folder / UNTILED[-1].vae, flux1, "fp32")
    bench.time([(case, bench.rig.layout()) for case in UNTILED])
    if bench.on_cpu:
        with bench.server("cpu", "stock's peaks") as fresh:
            _peaks(bench.rig, fresh, bench.figures)


def _peaks(rig: Rig, fresh: Server, figures: Figures) -> None:
    """Stock runs in the `fresh` server, with the workers' allocator settings from the start.
    Otherwise the holes in its heap would count as the split's gain."""
    fresh.request("/keep_tensors_apart", {})
    titles = ("Job", "Stock", "The larger worker's", "Of stock's")
    figures.table("Private memory that a warm, untiled job adds at its peak.", *titles)
    for case in UNTILED:
        [stock] = _growth(fresh, case, None)
        worker = max(_growth(rig.ours, case, rig.layout())[1:])
        sizes = (f"{size / MIB:,.0f} MiB" for size in (stock, worker))
        figures.row(case.title, *sizes, f"{worker / stock:.2f}")


def _growth(server: Server, case: Untiled, layout: Settings | None) -> list[int]:
    """Of ComfyUI's process, and then of each worker. Free memory is given back first, or a job
    would grow into what the one before has left."""
    server.run(case.graph(layout))
    graph = case.graph(layout)
    server.request("/trim_heap", {})
    pids = [server.pid, *(worker["pid"] for worker in server.status()["workers"])]
    before = [memory.private_bytes(pid) for pid in pids]
    _, peaks = memory.peaks_during(lambda: server.run(graph), pids)
    return [peak - start for peak, start in zip(peaks, before, strict=True)]

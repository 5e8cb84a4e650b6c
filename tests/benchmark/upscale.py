"""The benchmark's part on an upscale model: a short video through stock's nodes."""

from __future__ import annotations

from dataclasses import dataclass

from safetensors.torch import save_file

from shardweave.sharding.tools.bench.shared_setup import Bench
from shardweave.sharding.tools.bench.speed import Settings
from shardweave.sharding.tools.harness.graph import Graph

_FILE = "compact.safetensors"


@dataclass(frozen=True)
class Frames:
    title: str = "Nine frames of 640 x 96 through a 2x upscale model"

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        """The switch gives it to the workers, so the `layout` is not needed."""
        graph = Graph()
        model = graph.add("UpscaleModelLoader", model_name=_FILE)
        frames = graph.value({"rand": (9 * steps // 2, 96, 640, 3)})
        upscaled = graph.add("ImageUpscaleWithModel", upscale_model=model, image=frames)
        return graph.save_image(upscaled)


def run(bench: Bench) -> None:
    """The model has the layers of Real-ESRGAN's for videos."""
    from spandrel.architectures.Compact import Compact

    folder = bench.models / "upscale_models"
    folder.mkdir(exist_ok=True)
    save_file(Compact(upscale=2).state_dict(), folder / _FILE)
    layout = bench.rig.layout()
    server = bench.ours
    server.request("/shardweave/settings", {"all_workflows": True, "devices": layout["devices"]})
    try:
        server.request("/shardweave/restart", {})  # so short a job starts no workers
        bench.time([(Frames(), layout)])
        assert "upscaling" in server.status()["last_job"]["stages"], "It has run on stock."
    finally:
        server.request("/shardweave/settings", {"all_workflows": False, "devices": "auto"})

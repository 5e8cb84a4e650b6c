"""The test server: a real ComfyUI that samples each scene with the stock loader and with ours."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from shardweave.sharding.tools import workbench
from shardweave.sharding.tools.graph import Graph
from shardweave.sharding.tools.server import Job, Server, relative_error

BOUND = 1e-4
"""For any split of tokens or rows. With neither, results are bit-identical."""


def cpus(count, **degrees):
    return {"devices": ",".join(["cpu"] * count), **degrees}


ULYSSES = cpus(2, ulysses=2, shard=2)
RING = cpus(2, ring=2, shard=2)
UNSPLIT = cpus(2, replicas=2, shard=2)
"""With one row, one worker computes it, on weights that both hold."""


@dataclass(frozen=True)
class Comparison:
    stock: torch.Tensor
    ours: torch.Tensor
    job: Job
    call: dict

    @property
    def error(self):
        assert self.ours.shape == self.stock.shape
        return relative_error(self.ours, self.stock)

    @property
    def identical(self):
        return torch.equal(self.ours, self.stock)

    @property
    def degrees(self):
        """Those that differ from 1, of the last call."""
        return {k: self.call[k] for k in ("ulysses", "ring", "replicas") if self.call[k] > 1}


class Comfy(Server):
    def __init__(self, release, base, library):
        self.release, self.library = release, library
        super().__init__(
            workbench.comfyui(release=release),
            base,
            library.folder,
            ["--cpu", "--preview-method", "latent2rgb"],
            {"OMP_NUM_THREADS": "1"},
            list(Path(__file__).with_name("custom_nodes").glob("*.py")),
        )

    @functools.cached_property
    def nodes(self):
        return self.request("/object_info")

    def compare(self, scene, layout, oracle=None):
        """`oracle` is the scene for the stock loader, where that is another."""
        graph = Graph()
        self.add_stock(graph, oracle or scene)
        self.add_ours(graph, scene, layout)
        job = self.run(graph)
        return Comparison(*job.latents, job, self.status()["last_call"])

    def stock(self, scene):
        return self.run(self.add_stock(Graph(), scene)).latent

    def ours(self, scene, layout):
        return self.run(self.add_ours(Graph(), scene, layout))

    def add_stock(self, graph, scene, cached=True):
        model = graph.stock(self._file(scene), scene.weight_dtype)
        return graph.save(scene.sample(graph, self.library, model, cached))

    def add_ours(self, graph, scene, layout):
        model = graph.sharded(self._file(scene), layout, scene.weight_dtype)
        return graph.save(scene.sample(graph, self.library, model, cached=False))

    def probe(self, name, **arguments):
        """Runs a function of `custom_nodes/probes.py` on each worker."""
        return self.request(f"/probe/{name}", arguments)

    def pids(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def forget(self):
        """Empties ComfyUI's cache, so that the next job loads its model afresh."""
        graph = Graph()
        self.run(graph.save(graph.latent((1, 1, 1, 1))))

    def _file(self, scene):
        return (
            scene.model if "." in scene.model else self.library.checkpoint(scene.model, scene.form)
        )

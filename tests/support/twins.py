"""Runs one workflow twice in a job: on stock's loaders, and on our twins of them."""

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error

from .comfy import BOUND


class Loaders:
    """Adds stock's loaders to a graph or, given a layout, ours. An empty layout has no node."""

    def __init__(self, graph, layout=None):
        self.graph = graph
        self.layout = layout
        self.are_ours = layout is not None
        self._layout = {"layout": graph.layout(layout)} if layout else {}

    def load(self, kind, /, **inputs):
        if not self.are_ours:
            return self.graph.add(kind, **inputs)
        ours = "ShardweaveLoader" if kind == "UNETLoader" else f"Shardweave{kind}"
        return self.graph.add(ours, **inputs, **self._layout)


def ours(comfy, workflow, layout):
    graph = Graph()
    workflow(graph, Loaders(graph, layout))
    return comfy.run(graph)


def compare(comfy, workflow, layout, oracle=None, bound=BOUND):
    """`workflow(graph, loaders)` saves its results. Gives the job, with ours as its latents."""
    graph = Graph()
    (oracle or workflow)(graph, Loaders(graph))
    workflow(graph, Loaders(graph, layout))
    job = comfy.run(graph)
    count = len(job.latents) // 2
    assert count
    for stock, result in zip(job.latents[:count], job.latents[count:], strict=True):
        assert result.shape == stock.shape
        assert stock.float().std() > 1e-3
        error = relative_error(result, stock)
        assert error <= bound, f"{error:.1e} from stock"
    del job.latents[:count]
    return job

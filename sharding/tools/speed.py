"""Times two workers against the stock loader, in paired rounds through the server."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

from .graph import Graph
from .server import Server, relative_error


@dataclass(frozen=True)
class Case:
    title: str
    checkpoint: str
    lora: str | None
    latent: tuple[int, ...]
    prompt: tuple[int, ...]

    def graph(self, layout: dict[str, Any] | None, steps: int = 2) -> Graph:
        """With a `layout` of None, the stock loader."""
        graph = Graph()
        name = self.checkpoint
        model = graph.stock(name) if layout is None else graph.sharded(name, layout)
        model = graph.lora(model, self.lora) if self.lora else model
        prompt, latent = graph.prompt(self.prompt, seed=1), graph.latent(self.latent)
        inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
        return graph.save(graph.sample(model=model, steps=steps, **inputs))


@dataclass(frozen=True)
class Speed:
    """Medians over the rounds. Ratios are taken within each round."""

    stock_seconds: float
    seconds: float
    speed_up: float
    of_ceiling: float
    """The ceiling is half of stock's time while a second stock job loads the other device."""
    error: float
    weight_bytes: int


def measure(
    case: Case, layout: dict[str, Any], ours: Server, stock: Server, second: Server, rounds: int
) -> Speed:
    """Each server keeps its one model loaded, so that every timed job is warm."""
    reference = stock.run(case.graph(None)).latent
    second.run(case.graph(None, steps=1))
    error = relative_error(ours.run(case.graph(layout)).latent, reference)
    times = []
    with ThreadPoolExecutor(1) as background:
        for _ in range(rounds):
            alone = stock.run(case.graph(None)).seconds
            load = background.submit(second.run, case.graph(None, steps=3))  # outlasts the other
            loaded = stock.run(case.graph(None)).seconds
            load.result()
            times.append((alone, loaded, ours.run(case.graph(layout)).seconds))
    return Speed(
        stock_seconds=median(alone for alone, _, _ in times),
        seconds=median(split for _, _, split in times),
        speed_up=median(alone / split for alone, _, split in times),
        of_ceiling=median(loaded / 2 / split for _, loaded, split in times),
        error=error,
        weight_bytes=max(worker["weight_bytes"] for worker in ours.status()["workers"]),
    )

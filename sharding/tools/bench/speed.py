"""Times the workers against the stock loader, in paired rounds through the server."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Protocol

import psutil

from ..harness.graph import Graph, Output, randn
from ..harness.server import Job, JobFailed, Server, relative_error

Settings = Mapping[str, Any]
"""The inputs of a layout node."""


class Timed(Protocol):
    @property
    def title(self) -> str: ...

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        """A `layout` of None takes stock's nodes. Two `steps` are the job that is timed."""


@dataclass(frozen=True)
class Case:
    title: str
    checkpoint: str
    lora: str | None
    latent: tuple[int, ...]
    prompt: tuple[int, ...]
    cfg: float = 1.0
    conditions: Mapping[str, Any] = field(default_factory=dict)
    compute: str | None = None
    """A dtype for stock's ModelComputeDtype node. No flag makes a CPU compute in 16 bits."""
    sound: tuple[int, ...] | None = None
    """The shape of the latent's second track."""
    is_patched: bool = False
    """Whether the model has the patches of tests/benchmark/patch_nodes.py."""
    patch: str | None = None
    """A node that takes the model and nothing else."""

    def graph(self, layout: Settings | None, steps: int = 2) -> Graph:
        graph = Graph()
        name = self.checkpoint
        model = graph.stock(name) if layout is None else graph.sharded(name, layout)
        model = graph.lora(model, self.lora) if self.lora else model
        if self.compute:
            model = graph.add("ModelComputeDtype", model=model, dtype=self.compute)
        if self.is_patched:  # once, as the node's output is cached in a user's warm job
            unwanted = graph.value([[randn(*self.prompt), {}]], seed=5, cached=True)
            model = graph.add("PopularPatches", model=model, unwanted=unwanted)
        if self.patch:
            model = graph.add(self.patch, model=model)
        prompts = (graph.prompt(self.prompt, seed, **self.conditions) for seed in (1, 2))
        inputs = dict(zip(("positive", "negative"), prompts, strict=True))
        inputs["latent_image"] = self.add_latent(graph)
        latent = graph.sample(model=model, steps=steps, cfg=self.cfg, **inputs)
        return graph.save(graph.add("PackedLatent", latent=latent) if self.sound else latent)

    def add_latent(self, graph: Graph) -> Output:
        samples: Any = randn(*self.latent)
        if self.sound:
            samples = {"nested": [samples, randn(*self.sound)]}
        return graph.latent(self.latent, samples=samples)


@dataclass(frozen=True)
class Speed:
    """Medians over the rounds. Ratios are taken within each round."""

    title: str
    stock_seconds: float
    seconds: float
    speed_up: float
    ceiling: float
    """The speed-up that N devices allow: each is slower while stock jobs load the others."""
    of_ceiling: float
    spread: tuple[float, float]
    """The least and the most `of_ceiling`."""
    error: float
    rival: float | None


@dataclass(frozen=True)
class Rig:
    """Our server, stock's, and one more stock server for each further device."""

    ours: Server
    stock: Server
    others: Sequence[Server]
    devices: tuple[str, ...]

    def layout(self, **degrees: Any) -> dict[str, Any]:
        """A fully sharded layout with these degrees."""
        return {"devices": ",".join(self.devices), "shard": len(self.devices), **degrees}

    def run(self, case: Timed, layout: Settings | None, steps: int = 2) -> Job:
        self.settle()
        return (self.stock if layout is None else self.ours).run(case.graph(layout, steps))

    def settle(self) -> None:
        """After a job, ComfyUI collects garbage for a while, on a core that the next job needs."""
        servers = [psutil.Process(s.pid) for s in (self.ours, self.stock, *self.others)]
        used = [-1.0]
        while len(used) < 3 or (used[-1] - used[-2] > 0.015 and len(used) < 50):
            time.sleep(0.1)
            used.append(sum(sum(server.cpu_times()[:2]) for server in servers))

    def measure(
        self,
        case: Timed,
        layout: Settings,
        rounds: int,
        rival: Callable[[], float] | None = None,
    ) -> Speed:
        """Each server keeps its one model loaded, so that every timed job is warm. `rival` gives
        another library's speed-up."""
        with ThreadPoolExecutor(len(self.devices)) as background:
            warming = [background.submit(other.run, case.graph(None, 1)) for other in self.others]
            reference = self.stock.run(case.graph(None)).latent
            for job in warming:
                job.result()
            error = relative_error(self.run(case, layout).latent, reference)
            times = []
            rivals = []
            for _ in range(rounds):
                alone = self.run(case, None).seconds
                split = self.run(case, layout).seconds
                times.append((alone, self._under_load(case, background) / len(self.devices), split))
                rivals += [rival()] if rival else []
        reached = [ceiling / split for _, ceiling, split in times]
        return Speed(
            case.title,
            stock_seconds=median(alone for alone, _, _ in times),
            seconds=median(split for _, _, split in times),
            speed_up=median(alone / split for alone, _, split in times),
            ceiling=median(alone / ceiling for alone, ceiling, _ in times),
            of_ceiling=median(reached),
            spread=(min(reached), max(reached)),
            error=error,
            rival=median(rivals) if rivals else None,
        )

    def _under_load(self, case: Timed, background: ThreadPoolExecutor) -> float:
        self.settle()
        loads = [background.submit(other.run, case.graph(None, steps=4)) for other in self.others]
        seconds = self.stock.run(case.graph(None)).seconds
        for other, load in zip(self.others, loads, strict=True):
            other.request("/interrupt", {})
            with contextlib.suppress(JobFailed):
                load.result()
        return seconds

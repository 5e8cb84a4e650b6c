"""One of N: how much of a linear speed-up is left by what one worker does, with a free link.

One real worker plays one rank of 2, 4 and 8, beside stock on the same core or GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from ..harness.graph import Graph
from ..harness.server import Server
from .figures import Figures
from .speed import Case

NODES = Path(__file__).with_name("one_of_n_nodes.py")
TARGETS = {2: 0.95, 4: 0.92, 8: 0.88}
_WARM_UP = 3
"""Steps in which a worker may still record or trace, or a compiler work."""


def degrees(workers: int, heads: int | None) -> dict[str, int]:
    """Ring takes what Ulysses cannot, so that every rank has equally many heads."""
    ulysses = math.gcd(workers, heads or workers)
    return {"ulysses": ulysses, "ring": workers // ulysses}


def step_seconds(
    server: Server, case: Case, split: dict[str, int] | None, steps: int, compiler: str | None
) -> list[float]:
    """Times each step but the first. A `split` of None takes stock's loader."""
    graph = Graph()
    if split is None:
        model = graph.stock(case.checkpoint)
    else:
        inputs: dict[str, Any] = {"unet_name": case.checkpoint, "weight_dtype": "default"}
        model = graph.add("ShardweaveLoader", layout=graph.add("OneOfN", **split), **inputs)
    if compiler:
        model = graph.add("TorchCompileModel", model=model, backend=compiler)
    graph.add(
        "TimeSteps",
        model=model,
        positive=graph.prompt(case.prompt, 1, **case.conditions),
        latent_image=case.add_latent(graph),
        steps=steps,
        on_workers=split is not None,
    )
    seconds: list[float] = server.run(graph).output("seconds")
    return seconds


def run(
    server: Server,
    cases: Sequence[Case],
    heads: int | None,
    rounds: int,
    compiler: str | None,
    figures: Figures,
) -> None:
    """`heads` are the models', if they are known."""
    caption = f"One of N: stock's step over N times ours. Medians of {rounds} warm steps."
    if compiler:
        caption += f" Both are compiled by {compiler}."
    figures.table(caption, "Job", "N", "Stock", "One worker", "Of linear", "Target", "Met")
    for workers, target in TARGETS.items():  # outermost, since each N starts a new worker
        for case in cases:
            stock, ours = (
                median(step_seconds(server, case, split, warm_up + rounds, compiler)[-rounds:])
                for split, warm_up in ((None, 1), (degrees(workers, heads), _WARM_UP))
            )
            share = stock / (workers * ours)
            cells = (f"{stock:.3f} s", f"{ours:.3f} s", f"{share:.0%}", f"{target:.0%}")
            figures.row(case.title, workers, *cells, "yes" if share >= target else "NO")

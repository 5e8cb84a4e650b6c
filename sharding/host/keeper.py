"""Keeps weights on the workers after their loader's output has gone, for the next loader to take.

ComfyUI drops that output as a job begins if any input above the loader has changed, and so before
the loader runs again. Under `--cache-none` it drops it in every job.
"""

from __future__ import annotations

from collections import Counter

from ..layout import workflow
from .eviction import Evictable


class Keeper:
    """It only refers to managers. One that nothing else refers to is unloaded when it lets go."""

    def __init__(self) -> None:
        self._kept: dict[Evictable, object] = {}
        """Each with its `Resident`, through which ComfyUI can evict it. The latest is first."""

    def keep(self, weights: Evictable, resident: object) -> None:
        self._kept = {weights: resident} | self._kept

    def trim(self, graph: workflow.Graph, takes_all: bool) -> None:
        """Keeps at most one model of a kind for each loader in `graph` that names its file.
        With `takes_all`, other packs' loaders and stock's count too."""
        wanted = workflow.files_in(graph, takes_all)
        counts: Counter[tuple[str, str]] = Counter()
        kept = {}
        for weights, resident in self._kept.items():
            name = weights.component.file.name
            if weights.is_loaded or weights.is_in_use:
                counts[name, weights.component.kind] += 1
                if counts[name, weights.component.kind] <= wanted[name]:
                    kept[weights] = resident
        self._kept = kept

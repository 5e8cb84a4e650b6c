"""A job that has used the pack: its graph, its figures, and what slowed it."""

from __future__ import annotations

import logging
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .queue import Outcome, outcome_of, prompt_server
from .repeats import Repeats
from .status import ComparedCall, SamplerStatus
from .timeline import Timeline

log = logging.getLogger("shardweave")

LAYOUT_TITLE = "Shardweave Layout"
"""Its name on screen. The front end puts a notice with this cause below each such node."""
ON_ONE_DEVICE = "runs in ComfyUI itself, at the speed and in the memory of one device."
"""What it costs to leave something to stock."""
PLACING = "placing weights"


@dataclass(frozen=True)
class Notice:
    cause: str
    """The node or the model's file."""
    slowdown: str
    remedy: str
    file: str = ""
    """The base name of the model's file, by which the front end finds its loader. It is empty for
    a notice that belongs to no one file."""
    left_to_stock: bool = False
    """Whether the model ran in ComfyUI's own process, in place of the workers."""
    details: str = ""
    """The cause as an engineer would want it. The other fields are for an artist."""

    def __str__(self) -> str:
        return f"{self.cause}: {self.slowdown} {self.remedy} {self.details}".rstrip()


@dataclass
class Job:
    id: str = ""
    graph: dict[str, Any] = field(default_factory=dict)
    """The nodes by their ids, in ComfyUI's API format."""
    devices: tuple[str, ...] = ()
    """The devices on which it has last used workers."""
    stages: dict[str, float] = field(default_factory=dict)
    """The seconds that it has waited for the workers, by stage."""
    notices: list[Notice] = field(default_factory=list)
    samplers: dict[Hashable, SamplerStatus] = field(default_factory=dict)
    """By the node's execution, and the model's file."""
    timeline: Timeline = field(default_factory=Timeline)
    repeats: Repeats = field(default_factory=Repeats)
    comparison: Comparison | None = None
    early_calls: int = 0
    """Its model calls that ran before their turn."""
    calls_for_others: int = 0
    """The model calls of later jobs, or later entries of a list, that ran beside its own."""
    first_use: float = field(default_factory=time.time)
    _outcome: Outcome | None = None

    @contextmanager
    def timing(self, stage: str, ranks: Sequence[int] = ()) -> Iterator[None]:
        began = time.time()
        try:
            yield
        finally:
            ended = time.time()
            self.stages[stage] = self.stages.get(stage, 0) + ended - began
            if stage == PLACING:
                self.timeline.add_placing(began, ended, ranks)

    def notify(self, notice: Notice) -> None:
        """One cause gets one notice, though its figures may differ from call to call."""
        alike = (
            replace(said, slowdown=notice.slowdown, details=notice.details) for said in self.notices
        )
        if notice not in alike:
            self.notices.append(notice)
            log.warning("Shardweave: %s", notice)
            if server := prompt_server():  # every open page then asks for the status
                server.send_sync("shardweave.notices", {})

    def outcome(self) -> Outcome:
        """How it has ended is remembered, since the user may clear ComfyUI's history."""
        if not (self._outcome and self._outcome.ended):
            self._outcome = outcome_of(self.id)
        return self._outcome

    def status(self) -> dict[str, Any]:
        outcome = self.outcome()
        began = outcome.began or self.first_use
        latest = time.time() if outcome.state == "running" else max(began, self.timeline.ended)
        ended = outcome.ended or latest
        return {
            "id": self.id,
            "stages": self.stages.copy(),
            "state": outcome.state,
            "began": began,
            "seconds": ended - began,
            "notices": [asdict(notice) for notice in self.notices],
            "samplers": [asdict(sampler) for sampler in self.samplers.copy().values()],
            "timeline": self.timeline.status(began, ended),
            "early_calls": self.early_calls,
            "calls_for_others": self.calls_for_others,
            "can_compare": bool(self.repeats.in_order()),
            "comparison": self.comparison and self.comparison.status(),
        }


@dataclass
class Comparison:
    """One *Compare with one GPU*."""

    job: Job
    """The job in ComfyUI's queue that compares. Its own figures are shown nowhere."""
    is_on_stock: bool = False
    """Whether it is stock's turn, so that no model may be borrowed."""
    calls: list[ComparedCall] = field(default_factory=list)
    left_out: int = 0

    def status(self) -> dict[str, Any]:
        outcome = self.job.outcome()
        return {
            "id": self.job.id,
            "state": outcome.state,
            "error": outcome.error.strip(),
            "calls": [asdict(call) for call in self.calls],
            "left_out": self.left_out,
        }

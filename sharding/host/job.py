"""The job that ComfyUI is running: its graph, its time by stage, and what slowed it."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

log = logging.getLogger("shardweave")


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

    def __str__(self) -> str:
        return f"{self.cause}: {self.slowdown} {self.remedy}"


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

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.stages[stage] = self.stages.get(stage, 0) + time.perf_counter() - began

    def notify(self, notice: Notice) -> None:
        """One cause gets one notice, though its figures may differ from call to call."""
        if not any(replace(notice, slowdown=said.slowdown) == said for said in self.notices):
            self.notices.append(notice)
            log.warning("Shardweave: %s", notice)
            if server := prompt_server():  # every open page then asks for the status
                server.send_sync("shardweave.notices", {})


def prompt_server() -> Any:
    """Gives ComfyUI's server, or None where a script runs nodes without one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_job() -> Job | None:
    """A new record of the job that ComfyUI's queue has handed out, if there is one."""
    server = prompt_server()
    for _, prompt_id, graph, *_ in (
        server.prompt_queue.currently_running.copy().values() if server else ()
    ):
        return Job(prompt_id, graph)
    return None


def latest_job_id() -> str:
    """Gives the running job's id, or else that of the last one in ComfyUI's history."""
    if running := running_job():
        return running.id
    server = prompt_server()
    return str(next(iter(server.prompt_queue.get_history(max_items=1)), "")) if server else ""

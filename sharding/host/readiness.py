"""Starts the workers before a node asks for them.

Nothing here shows an error. The job that needs the workers meets it, and reports it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import comfy.model_management

from .. import settings
from ..layout import workflow
from . import machine
from .default_devices import default_devices
from .job_devices import job_devices
from .queue import between_jobs
from .runtime import Runtime

log = logging.getLogger("shardweave")

_ROOM_BYTES = 2 << 30
"""With less free on ComfyUI's card, a new worker could make a stock job run out of memory."""


class Readiness:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._deciding = threading.Lock()

    def prepare(self, graph: workflow.Graph, outputs: Iterable[str]) -> None:
        """Begins a start if the switch or that valid job calls for one. It waits for nothing."""

        def decide() -> None:
            with self._quietly():
                self._start(self._devices_for(graph, ours))

        if self._runtime.pool.state != "stopped":
            return
        ours = workflow.needing_workers(graph, outputs)
        if ours or settings.current().all_workflows:
            threading.Thread(target=decide, daemon=True).start()

    def follow_settings(self) -> None:
        """Call it when the switch or the devices have changed. Workers that a job has used stay
        until the next one, so that a tick which is taken back has cost no models."""
        pool = self._runtime.pool
        with self._quietly():
            devices = self._devices_for({}, [])
            with between_jobs() as is_quiet:
                if not is_quiet:
                    return
                if ends := not pool.is_claimed and devices != pool.latest_devices:
                    pool.free()
            if ends:
                pool.settle()
            self._start(devices)

    def wait(self) -> None:
        """Returns once no start is about to begin. On Windows, finding the cards takes seconds."""
        with self._deciding:
            return

    def _devices_for(self, graph: workflow.Graph, ours: list[workflow.Node]) -> tuple[str, ...]:
        """`ours` are the graph's nodes that need workers. It gives none where none should start.
        A cluster's GPUs wait for a job, since other people may want them."""
        is_on = settings.current().all_workflows
        if settings.unchecked_cluster_address() or not (is_on or ours):
            return ()
        if any(workflow.has_unknown_layout(graph, node) for node in ours):
            return ()
        machine.check_versions()
        pool = self._runtime.pool
        named = job_devices(graph, pool, is_on) if graph else ()
        devices = named or default_devices(pool, lambda _: None)
        return devices if ours or self._runtime.switch.would_use(devices) else ()

    def _start(self, devices: tuple[str, ...]) -> None:
        own = comfy.model_management.get_torch_device()
        if own.type != "cpu" and str(own) in devices:
            free, in_torch = comfy.model_management.get_free_memory(own, torch_free_too=True)
            if free - in_torch < _ROOM_BYTES:
                return
        if devices:
            self._runtime.pool.start_soon(devices, machine.launch())

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        with self._deciding:
            try:
                yield
            except Exception:
                log.debug("Shardweave has left the workers' start to the job.", exc_info=True)

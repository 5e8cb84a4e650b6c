"""The state that all of the pack's nodes in one ComfyUI share."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import comfy.model_management

from ..cluster.pool import Pool
from ..model.mapped import ModelFile
from . import machine
from .accounts import MemoryAccounts
from .eviction import Residents
from .progress import doing
from .status import CallStatus, RunStatus


class Runtime:
    """The nodes own the one instance, and hand it to what they make."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.accounts = MemoryAccounts(pool)
        self.residents = Residents(pool, self.accounts)
        self._last_call: CallStatus | None = None
        self._last_run: RunStatus | None = None
        self._splits: dict[ModelFile, str] = {}
        self.splits_noted = 0
        """It grows whenever `latest_split` has a new answer."""

    def start_workers(self, devices: tuple[str, ...]) -> None:
        """Does nothing if they run already. The cancel button ends the wait."""
        interrupt = comfy.model_management.throw_exception_if_processing_interrupted
        are_running = self.pool.devices == devices
        with nullcontext() if are_running else doing(f"Starting {len(devices)} workers"):
            self.pool.ensure(devices, machine.launch(), interrupt)

    def note_call(self, call: CallStatus) -> None:
        self._last_call = call

    def note_run(self, run: RunStatus) -> None:
        self._last_run = run

    def note_split(self, file: ModelFile, verdict: str) -> None:
        if self._splits.get(file) != verdict:
            self._splits[file] = verdict
            self.splits_noted += 1

    def latest_split(self, path: str) -> str:
        """How the latest call of the model in that file split its tokens, if one has."""
        return self._splits.get(ModelFile.as_it_is_now(path), "")

    def status(self) -> dict[str, Any]:
        """Safe from any thread at any time: it takes no lock and asks no worker."""
        return {
            "workers": [asdict(worker) for worker in self.pool.workers],
            "last_call": self._last_call and asdict(self._last_call),
            "last_run": self._last_run and asdict(self._last_run),
            "models": [asdict(component) for component in self.residents.statuses()],
        }

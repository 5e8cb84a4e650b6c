"""*Use all GPUs for every workflow*, as it holds for the running job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comfy.model_management

from ..cluster.pool import Pool
from ..errors import ShardweaveError
from ..layout import Layout, workflow
from ..layout.seats import includes
from . import machine
from .default_devices import default_devices
from .job import ON_ONE_DEVICE, Notice

NAME = "Use all GPUs for every workflow"
_COST = f"So the job {ON_ONE_DEVICE}"


class Switch:
    def __init__(self, pool: Pool, notify: Callable[[Notice], None]) -> None:
        self.is_on = False
        self.choices: object = None
        """All that has decided where the latest job's models run. None until it has been on."""
        self._pool = pool
        self._notify = notify
        self._graph: workflow.Graph = {}
        self._layout: Layout | None = None
        self._has_chosen = False
        self._failures: dict[tuple[str, ...], str] = {}
        """Why workers have not started, by their devices. Only the first job pays for trying."""

    def begin_job(self, is_on: bool, graph: workflow.Graph) -> None:
        self.is_on = is_on
        self._graph = graph
        self._layout = None
        self._has_chosen = False

    def layout(self) -> Layout | None:
        """Gives that of other loaders' models, or None where stock is to run them."""
        if self.is_on and not self._has_chosen:
            self._layout = self._choose()
            self._has_chosen = True
        return self._layout

    @property
    def is_in_effect(self) -> bool:
        layout = self.layout()
        return layout is not None and layout.devices not in self._failures

    def would_use(self, devices: tuple[str, ...]) -> bool:
        return not _is_comfyuis_own(devices) and devices not in self._failures

    def start_workers(self, devices: tuple[str, ...], start: Callable[[Any], None]) -> None:
        """Calls `start`, unless that has failed before. A failure gets a notice."""
        if includes(self._pool.devices, devices):  # the panel's button has started them since
            self._failures.pop(devices, None)
        if devices not in self._failures:
            try:
                start(devices)
            except (ShardweaveError, OSError) as error:
                self._failures[devices] = str(error).strip() or repr(error)
        if failure := self._failures.get(devices):
            remedy = "Mend the cause under Details, and turn this setting off and on again."
            self.give_way("The workers could not start.", remedy, failure)

    def try_again(self) -> None:
        self._failures = {}

    def give_way(self, reason: str, remedy: str = "", details: str = "") -> None:
        """Says why the whole job is left to stock."""
        self._notify(Notice(NAME, f"{reason} {_COST}", remedy, left_to_stock=True, details=details))

    def _choose(self) -> Layout | None:
        """The devices of the diffusion model's layout node win over the settings."""
        try:
            if named := workflow.shared_devices(self._graph):
                devices = machine.devices(named[0], self._pool)
            else:
                devices = default_devices(self._pool, self._notify)
        except ShardweaveError as error:
            self.give_way(str(error))
            return None
        if not _is_comfyuis_own(devices):
            return Layout(devices)
        if named:
            remedy = "Name more devices on the Shardweave Layout node."
        elif len(machine.gpus()) == 1:
            remedy = "With no second GPU, you can turn this setting off."
        else:
            remedy = "Tick more cards in the GPUs panel."
        self.give_way("There is only one GPU to use.", remedy)
        return None


def _is_comfyuis_own(devices: tuple[str, ...]) -> bool:
    return devices == (str(comfy.model_management.get_torch_device()),)

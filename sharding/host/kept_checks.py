"""Keeps what a start has found out about the links, for the starts of later ComfyUIs.

That spares the timing, and a back end that was slower or failed. The links in use are still checked
for changed bytes at every start, so a wrong record could cost only speed.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import comfy.cli_args
import psutil
import torch

from .. import settings
from ..cluster.fallbacks import Fallback
from ..cluster.pool import Pool
from ..pack import ROOT
from ..planner.inputs import Link
from ..protocol.messages import Timings
from .cards import cards
from .queue import running_job

_VERSION = 1
_VARIABLES = re.compile(
    r"(TORCH_)?[NR]?CCL_|CUDA_|HIP_|HSA_|ROCR_|ZE_|ONEAPI_|OMP_"
    f"|{settings.BACKEND}|{settings.STAGE_THROUGH_CPU}"
)
_OF_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dri", "$SystemRoot/System32/DriverStore")
"""Their times change when a driver is loaded or installed, and in each new container."""


class KeptFallbacks(dict[tuple[str, ...], Fallback]):
    """Takes the place of `Pool.fallbacks`, and reads a set of devices when it is first used."""

    def __missing__(self, devices: tuple[str, ...]) -> Fallback:
        self[devices] = Fallback()
        if devices and not settings.unchecked_cluster_address():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                record = json.loads(_path(devices).read_bytes())
                if record["checksum"] == _checksum(devices, record["found"]):
                    self[devices] = _fallback_in(record["found"])
        return self[devices]


def keep(pool: Pool) -> None:
    """Call it when the workers have started."""
    devices = pool.devices
    # A cluster's machines may change unseen, and a job that does not wait spoils the timing.
    if settings.unchecked_cluster_address() or (running_job() and not pool.is_claimed):
        return
    fallback = pool.fallbacks[devices]
    fallback.timings = Timings(dict(pool.machine.links), pool.machine.ram_speed)
    found = {
        "variables": fallback.variables,
        "may_pin": fallback.may_pin,
        "failure": fallback.failure,
        **asdict(fallback.timings),
    }
    record = {"version": _VERSION, "checksum": _checksum(devices, found), "found": found}
    path = _path(devices)
    with contextlib.suppress(OSError):  # the checksum shows a file that was cut short
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=2), encoding="utf-8")


def _fallback_in(found: dict[str, Any]) -> Fallback:
    links = {int(size): Link(**link) for size, link in found["links"].items()}
    fallback = Fallback(found["variables"], found["may_pin"], Timings(links, found["ram_speed"]))
    if found["failure"]:
        fallback.recall_failure(*found["failure"])
    return fallback


def _path(devices: tuple[str, ...]) -> Path:
    return settings.folder() / "links" / f"{_digest(devices)[:16]}.json"


def _checksum(devices: tuple[str, ...], found: object) -> str:
    """It differs for a damaged record, and for one of another version or another machine."""
    return _digest([_VERSION, _machine(), devices, found])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()


@functools.cache
def _machine() -> list[object]:
    """All that the findings depend on. The time of the last boot stands for what no program can
    see: the cards' slots, and the firmware's settings for peer access."""
    packages = Path(torch.__file__).parents[1]  # NCCL is one of them
    drivers = (Path(os.path.expandvars(path)) for path in _OF_DRIVERS)
    changing = [packages, *drivers, *ROOT.glob("sharding/**/*.py")]
    return [
        round(psutil.boot_time(), -2),  # it moves by a second as the clock is set
        platform.node(),
        os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total,
        cards(),
        torch.__version__,
        sorted(path.stat().st_mtime for path in changing if path.exists()),
        sorted(item for item in os.environ.items() if _VARIABLES.match(item[0])),
        comfy.cli_args.args.disable_pinned_memory,
    ]

"""Where a worker runs, and on an existing cluster, whether its machine is set up as ours is."""

from __future__ import annotations

import hashlib
import importlib.metadata
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from ..costs import Link, Machine
from ..errors import SetupError
from ..protocol import Survey

SETTING = "SHARDWEAVE_RAY_ADDRESS"
"""Never a node input: people run strangers' workflows."""


@dataclass(frozen=True)
class Site:
    """On the embedded pool, only `pid` is set."""

    pid: int
    host: str = ""
    gpu: int = 0
    port: int = 0
    """Where the first worker waits for the others."""
    software: dict[str, str] = field(default_factory=dict)


def cluster_address() -> str:
    """Empty for the embedded pool."""
    address = os.environ.get(SETTING, "").strip()
    # Given other words, such as "local", Ray would start a cluster that listens everywhere.
    if address and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise SetupError(f"{SETTING}={address!r} must be the head's HOST:PORT, or unset.")
    return address


def software(comfyui: str) -> dict[str, str]:
    digest, root = hashlib.sha256(), Path(comfyui)
    for file in sorted(root.glob("comfy/**/*.py")):
        digest.update(file.read_bytes())
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = "none"
    there = (root / "comfy").is_dir()
    return {"torch": torch, f"ComfyUI in {root}": digest.hexdigest()[:12] if there else "none"}


def check_alike(sites: Sequence[Site], comfyui: str) -> None:
    for name, ours in software(comfyui).items():
        for site in sites:
            if (theirs := site.software[name]) != ours:
                raise SetupError(
                    f"The machine {site.host} has another {name} ({theirs}) than this one "
                    f"({ours}). Every machine needs the same one, at the same path."
                )


def machine_of(surveys: Sequence[Survey], hosts: Sequence[str]) -> Machine:
    """Devices of one name count as equally fast, so that noise does not move the shares."""
    speeds = (median(s.speed for s in surveys if s.name == own.name) for own in surveys)
    links = {
        size: Link(
            min(survey.links[size].speed for survey in surveys),
            max(survey.links[size].latency for survey in surveys),
        )
        for size in surveys[0].links
    }
    return Machine(
        tuple(speeds),
        links,
        together=math.gcd(*Counter(hosts).values()),
        ram_speed=min(survey.ram_speed for survey in surveys),
    )

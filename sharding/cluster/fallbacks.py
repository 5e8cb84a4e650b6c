"""What to try next when the workers' first exchange hangs, fails or corrupts data."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable

from ..errors import WorkerError, WorkerStuckError
from ..settings import STAGE_THROUGH_CPU
from .variables import NO_PEER_ACCESS, NO_SHARED_MEMORY

log = logging.getLogger("shardweave")

_NCCL_FALLBACKS = (NO_PEER_ACCESS, NO_SHARED_MEMORY)
"""Each turns off one of NCCL's transports, the fastest first. Sockets are what is left. After them,
the workers do without NCCL."""


def next_fallback(
    devices: tuple[str, ...], tried: dict[str, str], error: WorkerError
) -> dict[str, str]:
    """The variables for another start. Raises if none would help."""
    turned_on = {name for name, value in {**os.environ, **tried}.items() if value not in ("", "0")}
    untried = [name for name in _NCCL_FALLBACKS if name not in turned_on]
    is_staged = sys.platform == "win32" or STAGE_THROUGH_CPU in turned_on
    if len(devices) == 1 or devices[0] == "cpu" or is_staged:
        raise error
    if devices[0].startswith("xpu") or not untried:
        untried = [STAGE_THROUGH_CPU]
    settings = {**tried, untried[0]: "1"}
    log.warning(
        "Shardweave: the GPUs %s when they copy to each other, so the workers start again with %s. "
        "Set that yourself to save the wait.",
        "hang" if isinstance(error, WorkerStuckError) else "fail or corrupt data",
        _spelled(settings),
    )
    return settings


def _spelled(names: Iterable[str]) -> str:
    return " ".join(f"{name}=1" for name in names)

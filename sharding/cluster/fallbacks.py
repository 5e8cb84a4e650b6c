"""What to try next when the workers' first exchange hangs, fails or corrupts data."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable

from ..errors import WorkerError, WorkerStuckError
from .variables import NO_PEER_ACCESS, NO_SHARED_MEMORY, STAGE_THROUGH_CPU

log = logging.getLogger("shardweave")

_NCCL_FALLBACKS = (NO_PEER_ACCESS, NO_SHARED_MEMORY)
"""Each turns off one of NCCL's transports, the fastest first. Sockets are what is left."""


def next_fallback(
    devices: tuple[str, ...], tried: dict[str, str], error: WorkerError
) -> dict[str, str]:
    """The variables for another start. Raises if none would help."""
    turned_on = {name for name, value in {**os.environ, **tried}.items() if value not in ("", "0")}
    untried = [name for name in _NCCL_FALLBACKS if name not in turned_on]
    is_staged = sys.platform == "win32" or STAGE_THROUGH_CPU in turned_on
    if len(devices) == 1 or devices[0] == "cpu" or is_staged:
        raise error
    on_intel = devices[0].startswith("xpu")
    if on_intel or not untried:
        route = "oneCCL" if on_intel else f"NCCL, even with {_spelled(_NCCL_FALLBACKS)}"
        raise type(error)(
            f"The GPUs cannot exchange data through {route}. Set {STAGE_THROUGH_CPU}=1, "
            f"or turn off ACS and the IOMMU in the firmware.\n\n{error}"
        ) from None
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

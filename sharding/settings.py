"""Every `SHARDWEAVE_*` variable that a user may set. Each is read anew whenever it is asked for.

None of them is a node's input, since people run strangers' workflows.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from .errors import SetupError

RAY_ADDRESS = "SHARDWEAVE_RAY_ADDRESS"
BACKEND = "SHARDWEAVE_BACKEND"
STAGE_THROUGH_CPU = "SHARDWEAVE_STAGE_THROUGH_CPU"
CACHE = "SHARDWEAVE_CACHE"

_BACKENDS = ("auto", "shared_memory", "torch")


def cluster_address() -> str:
    """The address of an existing Ray cluster's head, or nothing for workers on this machine."""
    address = unchecked_cluster_address()
    # Given other words, such as "local", Ray would start a cluster that listens everywhere.
    if address and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise SetupError(f"{RAY_ADDRESS}={address!r} must be the head's HOST:PORT, or unset.")
    return address


def unchecked_cluster_address() -> str:
    return os.environ.get(RAY_ADDRESS, "").strip()


def backend() -> str:
    """What carries bytes between the workers. With `auto`, they time both and take the faster."""
    wanted = os.environ.get(BACKEND, "").strip().lower() or "auto"
    if wanted not in _BACKENDS:
        raise SetupError(f"{BACKEND}={wanted} must be one of {_BACKENDS}, or unset.")
    return wanted


def stages_through_cpu() -> bool:
    """Whether the GPUs send everything through RAM, and do without NCCL and XCCL."""
    return os.environ.get(STAGE_THROUGH_CPU, "") not in ("", "0")


def cache_folder() -> Path:
    """Where the commands and the tests keep all that they set up."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardweave"
    return Path(os.environ.get(CACHE) or default).absolute()

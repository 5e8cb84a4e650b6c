"""The workers' environment variables: ComfyUI's own, less those that harm a worker.

A worker inherits its environment from Ray's daemon. On the embedded pool that is ComfyUI's, as the
broker changed it for Ray's sake. On a cluster it is whatever `ray start` was given.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ..protocol.messages import HUGE_PAGES
from ..settings import STAGE_THROUGH_CPU
from .privacy import HOME_VARIABLES

Changes = Mapping[str, str | None]
"""None removes a variable."""

NO_PEER_ACCESS = "NCCL_P2P_DISABLE"
NO_SHARED_MEMORY = "NCCL_SHM_DISABLE"

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ASYNC_BACKEND = re.compile(r"\s*backend\s*:\s*cudaMallocAsync\s*")
_FOR_EVERY_MACHINE = (
    # ComfyUI's main.py sets these, which no other machine has run.
    "CUBLAS_WORKSPACE_CONFIG",
    "OCL_SET_SVM_SIZE",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
    # Our errors tell the user to set these, and all workers must agree on them.
    STAGE_THROUGH_CPU,
    NO_PEER_ACCESS,
    NO_SHARED_MEMORY,
)


def for_broker(ours: Mapping[str, str]) -> dict[str, str]:
    """On AMD, importing Ray raises if ROCR_VISIBLE_DEVICES is set and HIP_VISIBLE_DEVICES is not.
    HIP counts within ROCR's list, so naming all of that hides nothing."""
    if "ROCR_VISIBLE_DEVICES" not in ours or "HIP_VISIBLE_DEVICES" in ours:
        return {}
    count = len(ours["ROCR_VISIBLE_DEVICES"].split(","))
    return {"HIP_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def for_workers(ours: Mapping[str, str], on_cpu: bool, on_cluster: bool) -> Changes:
    changes: dict[str, str | None] = {
        "OMP_NUM_THREADS": ours.get("OMP_NUM_THREADS")
    }  # Ray sets it to 1
    if on_cluster:
        changes.update({name: ours[name] for name in _FOR_EVERY_MACHINE if name in ours})
    else:
        changes.update({name: ours.get(name) for name in (*HOME_VARIABLES, *for_broker(ours))})
    if on_cpu:
        # Page faults on fresh activations take a fifth of a CPU worker's time without it.
        changes[HUGE_PAGES] = ours.get(HUGE_PAGES, "1")
    return changes


def native_allocator(inherited: Mapping[str, str]) -> Changes:
    """ComfyUI chooses cudaMallocAsync by default, under which workers that use NCCL run out of
    memory within a few steps. A variable with no option left goes, since torch reads only the
    first one that is set."""
    changes: dict[str, str | None] = {}
    for name in _ALLOCATOR:
        options = inherited.get(name, "").split(",")
        kept = [text for text in options if text.strip() and not _ASYNC_BACKEND.fullmatch(text)]
        changes[name] = ",".join(kept) or None
    return changes


def apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

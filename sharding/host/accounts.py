"""Keeps ComfyUI's memory manager and the workers aware of what the other has taken."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import psutil
import torch

from ..cluster.pool import POOL
from ..protocol import Stored

_RAM_HEADROOM = 2 << 30
"""What ComfyUI itself leaves free when it pins."""


class PinningAccount:
    """ComfyUI caps pinned RAM, as Windows fails beyond half of it, and `--disable-pinned-memory`
    sets the cap to nothing. The workers' pins count against that same cap."""

    def __init__(self) -> None:
        self._pinned: list[int] = []

    def record(self, pinned: Sequence[int]) -> None:
        """`pinned` is each running worker's."""
        comfy.model_management.TOTAL_PINNED_MEMORY += sum(pinned) - sum(self._pinned)
        self._pinned = list(pinned)

    def limits(self, wanted: Sequence[int]) -> list[float]:
        """For each worker, where they are about to put `wanted` bytes in RAM."""
        if len(self._pinned) != len(wanted):
            self.record([0] * len(wanted))
        memory = comfy.model_management
        spare = max(memory.MAX_PINNED_MEMORY - memory.TOTAL_PINNED_MEMORY, 0)
        shares = (size / sum(wanted) for size in wanted)
        return [own + spare * share for own, share in zip(self._pinned, shares, strict=True)]


_PINNING = PinningAccount()


def record(replies: Sequence[Stored]) -> None:
    """Notes what the workers hold. With no replies, they have stopped."""
    for worker, stored in zip(POOL.workers, replies, strict=True):
        worker.weight_bytes = stored.weight_bytes
        worker.offloaded_bytes = stored.offloaded_bytes
        worker.free_bytes = stored.free_bytes
    _PINNING.record([stored.pinned_bytes for stored in replies])


def allow_pinning(wanted: Sequence[int]) -> None:
    """Call it before the workers put that many bytes each in RAM."""
    if any(wanted):
        POOL.call("limit_pinning", _PINNING.limits(wanted))


def spare_ram() -> int:
    return int(psutil.virtual_memory().available) - _RAM_HEADROOM


def unseen_by_workers() -> list[int]:
    """What this process holds on each worker's device, where that worker takes it for free."""
    return [
        torch.get_device_module(device).memory_reserved(device) if _is_blind(device) else 0
        for device in _local_devices()
    ]


def show_workers_to_comfyui() -> None:
    """Where ComfyUI would take the workers' memory for free, and so evict nothing. It has no hook
    for that, so its one function that counts is wrapped."""
    counting = comfy.model_management.get_free_memory
    is_wrapped = getattr(counting, "func", None) is _free_beside_workers
    if not is_wrapped and any(map(_is_blind, _local_devices())):
        comfy.model_management.get_free_memory = functools.partial(_free_beside_workers, counting)


def _free_beside_workers(
    counting: Callable[..., Any], dev: torch.device | None = None, torch_free_too: bool = False
) -> Any:
    device = dev or comfy.model_management.get_torch_device()
    free, in_torch = counting(device, torch_free_too=True)
    for worker in POOL.workers:
        if worker.device == str(device) and _is_blind(torch.device(worker.device)):
            free -= worker.total_bytes - worker.free_bytes
    return (free, in_torch) if torch_free_too else free


def _local_devices() -> list[torch.device]:
    """Each worker's. On a cluster, a device of that name here may well be another one."""
    return [torch.device("cpu" if worker.host else worker.device) for worker in POOL.workers]


def _is_blind(device: torch.device) -> bool:
    """Whether free memory there counts only the caller. On Intel, ComfyUI subtracts its own
    allocator's bytes from the total. On Windows, ROCm's driver does the same."""
    is_rocm_on_windows = bool(torch.version.hip) and sys.platform == "win32"
    return device.type == "xpu" or (device.type == "cuda" and is_rocm_on_windows)

"""Keeps ComfyUI's memory manager and the workers aware of what the other has taken."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import comfy.model_management
import psutil
import torch

from ..cluster.pool import Pool
from ..layout.seats import carried_over
from ..monkeypatch.comfyui import adjust_free_memory, count_as_pinned
from ..protocol.messages import MemoryReport
from ..protocol.request import Request
from ..worker import vram
from ..worker.interface import WorkerApi

_RAM_HEADROOM = 2 << 30
"""What ComfyUI itself leaves free when it pins."""


class MemoryAccounts:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._pinned = 0
        """The workers' pinned bytes, as ComfyUI counts them."""
        self._has_wrapped_comfyui = False

    def record(self, reports: Sequence[MemoryReport]) -> None:
        """Notes what those workers hold, and that any have stopped."""
        self._pool.note_memory(reports)
        pinned = sum(worker.pinned_bytes for worker in self._pool.workers)
        count_as_pinned(pinned - self._pinned)
        self._pinned = pinned

    def allow_pinning(self, wanted: Sequence[int], devices: Sequence[str]) -> None:
        """Call it before the workers on those devices put that many bytes each in RAM.

        ComfyUI caps pinned RAM, as Windows fails beyond half of it, and `--disable-pinned-memory`
        sets the cap to nothing. The workers' pins count against that same cap.
        """
        if not any(wanted):
            return
        self.record([])
        workers = self._pool.workers
        own = carried_over([worker.pinned_bytes for worker in workers], self._pool.devices, devices)
        memory = comfy.model_management
        # Its idle models keep their pins until somebody asks.
        memory.ensure_pin_registerable(sum(wanted) - sum(own), evict_active=False)
        spare = max(memory.MAX_PINNED_MEMORY - memory.TOTAL_PINNED_MEMORY, 0)
        more = [spare * size / sum(wanted) for size in wanted]
        by_worker = zip(workers, carried_over(more, devices, self._pool.devices), strict=True)
        limits = [worker.pinned_bytes + size for worker, size in by_worker]
        self._pool.call(Request(WorkerApi.limit_pinning, limits))

    def forbid_pinning(self) -> None:
        """Until `allow_pinning`, what the workers put in RAM is not pinned."""
        self._pool.call(Request(WorkerApi.limit_pinning, [0.0] * len(self._pool.workers)))

    def evict_stocks_encoders(self, ranks: Sequence[int]) -> bool:
        """Frees what ComfyUI's own text encoders hold on those workers' cards. Returns whether that
        was anything. Its other models may be in use, as a ControlNet is."""
        devices = self._local_devices()
        cards = {devices[rank] for rank in ranks if devices[rank].type != "cpu"}
        return any(
            entry.model.partially_unload(entry.model.offload_device, size)
            for entry in comfy.model_management.current_loaded_models
            if entry.device in cards and getattr(entry.model, "is_clip", False)
            if (size := entry.model_loaded_memory())
        )

    def unseen_by_workers(self) -> list[int]:
        """What this process holds on each worker's device, where that worker takes it for free."""
        return [_held_here(device) if _is_blind(device) else 0 for device in self._local_devices()]

    def show_workers_to_comfyui(self) -> None:
        """Acts where ComfyUI would take the workers' memory for free, and so evict nothing."""
        is_misled = any(_is_blind(each) or vram.can_drift(each) for each in self._local_devices())
        if is_misled and not self._has_wrapped_comfyui:
            adjust_free_memory(self._less_the_workers)
            self._has_wrapped_comfyui = True

    def _less_the_workers(self, device: torch.device, free: int, in_torch: int) -> tuple[int, int]:
        for worker in self._pool.workers:
            if worker.device == str(device):
                its_device = torch.device(worker.device)
                free = vram.corrected(its_device, free, in_torch)
                if _is_blind(its_device):
                    free -= worker.total_bytes - worker.free_bytes
        return free, in_torch

    def _local_devices(self) -> list[torch.device]:
        """Each worker's device. On a cluster, one of that name here may well be another."""
        return [torch.device("cpu" if w.host else w.device) for w in self._pool.workers]


def spare_ram() -> int:
    return int(psutil.virtual_memory().available) - _RAM_HEADROOM


def ram_for_idle_models() -> int:
    """ComfyUI drops its nodes' results once less than a tenth of the RAM is free."""
    return spare_ram() - int(psutil.virtual_memory().total) // 10


def _held_here(device: torch.device) -> int:
    """This process holds nothing on a card that it cannot see, and torch would raise for it."""
    module = torch.get_device_module(device)
    return int(module.memory_reserved(device)) if device.index < module.device_count() else 0


def _is_blind(device: torch.device) -> bool:
    """Whether free memory there counts only the caller. On Intel, ComfyUI subtracts its own
    allocator's bytes from the total. On Windows, ROCm's driver does the same."""
    is_rocm_on_windows = bool(torch.version.hip) and sys.platform == "win32"
    return device.type == "xpu" or (device.type == "cuda" and is_rocm_on_windows)

"""Pinned RAM, to and from which a GPU can copy as it computes."""

from __future__ import annotations

import contextlib
import functools
import logging
import mmap
import weakref

import torch
from torch import Tensor


class PinnedRam:
    """For one worker's offloaded blocks. Beyond `limit` it gives ordinary RAM, which is slower."""

    def __init__(self, device: torch.device, limit: float = 0) -> None:
        self.limit = limit
        self.pinned = 0
        self._device = device

    def allocate(self, size: int) -> Tensor:
        """Keep the tensor itself, and not only views of it, for as long as it is copied from."""
        if not size or self.pinned + size > self.limit:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        if self._device.type != "cuda":
            data = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type != "cpu")
        else:
            # torch's own pinned allocator rounds up to a power of two, and never gives memory
            # back. So these are pages of our own, registered with the driver.
            data = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            if not pin(data, self._device):
                return data
        self.pinned += size
        weakref.finalize(data, self._release, data.untyped_storage()).atexit = False
        return data

    def _release(self, storage: torch.UntypedStorage) -> None:
        self.pinned -= storage.nbytes()
        if self._device.type == "cuda":
            unpin(storage.data_ptr(), self._device)


def pin(data: Tensor, device: torch.device, flags: int = 0) -> bool:
    """Registers bytes with CUDA's or ROCm's driver. Returns whether it took them."""
    if int(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), len(data), flags)) == 0:
        return True
    with contextlib.suppress(RuntimeError):  # the next kernel reports the failure again
        torch.ones(1, device=device).add_(1).item()
    _say_not_pinned()
    return False


def unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


@functools.cache
def _say_not_pinned() -> None:
    logging.warning("the driver refuses to pin more RAM, so copies to and from it are slow.")

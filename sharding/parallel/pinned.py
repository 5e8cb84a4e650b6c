"""RAM from which a GPU can copy while it computes."""

from __future__ import annotations

import contextlib
import functools
import logging
import mmap
import weakref

import torch
from torch import Tensor


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Keep the tensor itself, and not only views of it, for as long as it is copied from."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
    # torch's own pinned allocator rounds up to a power of two, and never gives memory back. So
    # these are pages of our own, registered with the driver.
    data = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    driver = torch.cuda.cudart()
    if int(driver.cudaHostRegister(data.data_ptr(), size, 0)) == 0:
        weakref.finalize(data, _unregister, data.untyped_storage(), device).atexit = False
    else:
        with contextlib.suppress(RuntimeError):  # the next kernel reports the failure again
            torch.ones(1, device=device).add_(1).item()
        _say_not_pinned()
    return data


def _unregister(storage: torch.UntypedStorage, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


@functools.cache
def _say_not_pinned() -> None:
    logging.warning("the driver refuses to pin more RAM, so offloaded blocks stream in slowly.")

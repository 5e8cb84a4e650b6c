"""One worker's part of the shared RAM: a ring of slots, and a page of flags behind it."""

from __future__ import annotations

import mmap

import torch

from ...tensors.pinned import pin, unpin

SLOTS = 4
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 8 << 20, "xpu": 8 << 20}
"""By the kind of device. A CPU's slots stay in its cache. A GPU's copy must outlast the Python."""

_FLAGS_BYTES = 4096
_MAPPED = 2
"""`cudaHostRegisterMapped`, which gives the pages an address on the device."""


def outbox_bytes(device: torch.device) -> int:
    return SLOTS * SLOT_BYTES[device.type] + _FLAGS_BYTES


class Outbox:
    """Keep it until `close`: the driver must not see pinned pages unmapped."""

    def __init__(self, memory: mmap.mmap, device: torch.device, may_pin: bool) -> None:
        self.memory = memory
        self.data = torch.frombuffer(memory, dtype=torch.uint8)
        self.flags_start = len(memory) - _FLAGS_BYTES
        self.slots = self.data[: self.flags_start].chunk(SLOTS)
        # torch has no such call for Intel.
        self.is_pinned = may_pin and device.type == "cuda" and pin(self.data, device, _MAPPED)
        self._device = device

    def close(self) -> None:
        if self.is_pinned:
            unpin(self.data.data_ptr(), self._device)

"""A worker's copies of the large values that patches hold, from one run to the next.

A patch computes on the stored bytes themselves, so there is no second copy. It may write to them,
and so a value is checked against its name before it is promised to ComfyUI's process again.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import serialize
from .watch import checksum

IDLE_CALLS = 8
IDLE_BYTES = 1 << 28
"""What the workers keep may go unused for a few calls, as when the prompts take turns."""


class Stored(NamedTuple):
    """ComfyUI's name for a large value's bytes."""

    checksum: str
    is_on_device: bool


@dataclass
class _Entry:
    data: Tensor
    own_users: int
    idle_calls: int = 0

    @property
    def is_in_use(self) -> bool:
        return _users(self.data) > self.own_users


class Store:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[str, _Entry] = {}

    def tensors(self) -> list[Tensor]:
        return [entry.data for entry in self._entries.values()]

    def intact(self, checksums: Iterable[str]) -> list[str]:
        """Returns the checksums of the values that are still here, unchanged."""
        entries = self._entries
        return [key for key in checksums if key in entries and checksum(entries[key].data) == key]

    def take(self, name: Stored, sent: bytes | None) -> Tensor:
        """Gives bytes that nothing else uses."""
        device = self._device if name.is_on_device else torch.device("cpu")
        entry = self._entries.pop(name.checksum, None)
        if sent is None:
            assert entry
            data = entry.data.to(device, copy=entry.is_in_use)
        else:
            del entry  # first, or both would be held at once
            data = serialize.tensor_from(sent, torch.uint8, (len(sent),), device)
        self._entries[name.checksum] = _Entry(data, own_users=_users(data))
        return data.detach()

    def note_call(self) -> None:
        for entry in self._entries.values():
            entry.idle_calls = 0 if entry.is_in_use else entry.idle_calls + 1
        idle_bytes = 0
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1].idle_calls):
            idle_bytes += entry.data.nbytes if entry.idle_calls else 0
            if entry.idle_calls > IDLE_CALLS or idle_bytes > IDLE_BYTES:
                del self._entries[key]

    def end_run(self) -> None:
        """Frees what the run's last call did not have."""
        self._entries = {k: entry for k, entry in self._entries.items() if not entry.idle_calls}


def _users(data: Tensor) -> int:
    """Python's own count would miss a parameter, or any other view."""
    storage = data.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata))

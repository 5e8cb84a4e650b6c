"""What a worker keeps during one sampling run: unchanged inputs, and patches with their state.

The other end is `host.outbox`.
"""

from __future__ import annotations

import io
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ..errors import PatchError
from ..model import wire
from ..model.call import Call
from ..protocol import Parcel


class Inbox:
    def __init__(self, device: torch.device, shared: Mapping[Hashable, Any]) -> None:
        self._device = device
        self._shared = dict(shared)
        self._names = {id(value): name for name, value in shared.items()}
        self._arrivals: dict[int, tuple[str, bytes]] = {}
        self._restart_stream()

    def receive(self, parcel: Parcel) -> None:
        self._shared.update({("tensor", number): data for number, data in parcel.tensors.items()})
        for number in parcel.dropped_tensors:
            del self._shared["tensor", number]
        for number in parcel.stale_objects:
            label, arrived = self._arrivals.pop(number)
            if self._fingerprint(self._shared.pop(("object", number))) != arrived:
                raise PatchError(
                    f"The state of {label} changes both in ComfyUI's process and on the workers, "
                    "so neither copy is right. Use the stock loader with that node."
                )
        if parcel.stale_objects:
            self._restart_stream()
        if parcel.objects:
            self._stream.write(parcel.objects)
            self._stream.seek(0)
            while self._stream.tell() < len(parcel.objects):
                number, label, value = self._reader.load()
                self._shared["object", number] = value
                self._arrivals[number] = (label, self._fingerprint(value))
            self._stream.seek(0)
            self._stream.truncate()

    def open(self, data: bytes) -> Call:
        call: Call = wire.loads(data, self._device, self._shared)
        return call

    def _restart_stream(self) -> None:
        self._stream = io.BytesIO()
        self._reader = wire.Reader(self._stream, self._device, self._shared)

    def _fingerprint(self, value: Any) -> bytes:
        return wire.fingerprint(value, self._device, self._names)

"""Times waits without waiting for the device."""

from __future__ import annotations

import time
from typing import Any

import torch


class Stopwatch:
    """Adds up the time spent inside `with`. On a GPU that is the time for which the current stream
    stood still, by events that are read only at the end."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._mark()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._mark()

    def take(self) -> float:
        """The seconds since the last call."""
        marks, self._marks = self._marks, []
        spans = zip(marks[::2], marks[1::2], strict=True)
        if self._device.type == "cpu" or not marks:
            return float(sum(stop - start for start, stop in spans))
        torch.get_device_module(self._device).synchronize(self._device)
        return float(sum(start.elapsed_time(stop) for start, stop in spans)) / 1000

    def _mark(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(torch.get_device_module(self._device).Event(enable_timing=True))
            self._marks[-1].record()

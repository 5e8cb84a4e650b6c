"""Times waits without waiting for the device."""

from __future__ import annotations

import time
from typing import Any

import torch


class Stopwatch:
    """Adds up the time spent inside `with`. On NVIDIA and AMD that is the time for which the
    current stream stood still, by events that are read only at the end.

    Elsewhere it is the caller's time. On Intel's Arc, a timed span is reported to cost 0.12 ms
    (intel/torch-xpu-ops#3227), and a forward has about a thousand.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uses_events = device.type == "cuda"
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
        marks = self._marks
        self._marks = []
        spans = zip(marks[::2], marks[1::2], strict=True)
        if not self._uses_events or not marks:
            return float(sum(stop - start for start, stop in spans))
        torch.cuda.synchronize(self._device)
        return float(sum(start.elapsed_time(stop) for start, stop in spans)) / 1000

    def _mark(self) -> None:
        if self._uses_events:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

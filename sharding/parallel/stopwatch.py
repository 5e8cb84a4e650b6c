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
        self._events: list[Any] = []
        """The start and the end of each span, in turn."""
        self._started = 0.0
        self._seconds = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        if self._uses_events:
            self._record_event()
        else:
            self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        if self._uses_events:
            self._record_event()
        else:
            self._seconds += time.perf_counter() - self._started

    def take(self) -> float:
        """The seconds since the last call."""
        seconds = self._seconds
        events = self._events
        self._seconds = 0.0
        self._events = []
        if not events:
            return seconds
        torch.cuda.synchronize(self._device)
        spans = zip(events[::2], events[1::2], strict=True)
        return float(sum(start.elapsed_time(stop) for start, stop in spans)) / 1000

    def _record_event(self) -> None:
        event: Any = torch.cuda.Event(enable_timing=True)
        event.record()
        self._events.append(event)

"""Tells whether a node's code has run in ComfyUI's process between two calls of the model.

If none has, nothing has written to the weights that a patch holds, and they need not be read. No
list of wrappers and callbacks could show that, so Python's profiling hook does.
"""

from __future__ import annotations

import functools
import sys
import threading
from types import FrameType
from typing import Any

from .. import serialize


class NodeCodeWatcher:
    """Watches the thread that makes it, and those that start later."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._is_nodes = functools.cache(serialize.is_node_code)
        self._is_armed = sys.getprofile() is None and threading.getprofile() is None
        if self._is_armed:  # a profiler keeps its place
            threading.setprofile(self._note)
            sys.setprofile(self._note)

    def remove(self) -> bool:
        """Stops watching. Returns True only if no node's code has run."""
        is_quiet = self._is_armed and sys.getprofile() == self._note
        self._is_armed = False
        if threading.getprofile() == self._note:
            threading.setprofile(None)
        if sys.getprofile() == self._note:
            sys.setprofile(None)
        others = (f for thread, f in sys._current_frames().items() if thread != self._thread)
        return is_quiet and not any(map(self._is_within_a_node, others))

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        entered = frame.f_back if event == "return" else frame
        if self._is_armed and entered and self._is_nodes(entered.f_globals.get("__name__", "")):
            self._is_armed = False
        if not self._is_armed:
            sys.setprofile(None)

    def _is_within_a_node(self, frame: FrameType | None) -> bool:
        while frame and not self._is_nodes(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        return frame is not None

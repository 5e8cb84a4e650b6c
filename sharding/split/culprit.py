"""Finds the patch whose code is running on this worker, so that a notice can name its node."""

from __future__ import annotations

import sys
from types import FrameType

from .call import Code

_MODELS = "comfy.ldm."
_OUTERMOST = f"{__package__}.splitter"
_CALLERS = (_MODELS, "torch.nn.", "shardweave.")
_HELPERS = ("comfy.ldm.modules.attention", "comfy.ldm.flux.math")
"""The models' files whose functions patches call too."""


def running_patch() -> Code | None:
    """The function by which the model has entered the innermost patch. None if the model's own code
    is further in."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != _OUTERMOST:
        module = str(frame.f_globals.get("__name__"))
        is_imported = getattr(sys.modules.get(module), "__dict__", None) is frame.f_globals
        if not is_imported and not module.startswith(("comfy.", "torch.")):
            found = Code.of(frame.f_code, frame.f_globals)
        elif module.startswith(_CALLERS if found else _MODELS) and (
            found or module not in _HELPERS
        ):
            break
        frame = frame.f_back
    return found

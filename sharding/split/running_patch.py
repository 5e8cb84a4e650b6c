"""Finds the patch whose code is running on this worker, so that a notice can name its node."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

PICKLED_CODE = "<dynamic-code>"
"""The file's name of all code that has come from ComfyUI's process in a pickle."""

_ENDS = ("comfy.ldm.", f"{__package__}.splitter")
"""With no patch further in, the search ends at the model's code, or where the call begins."""
_CALLERS = ("comfy.ldm.", "torch.nn.", "shardweave.")
_HELPERS = ("comfy.ldm.modules.attention", "comfy.ldm.flux.math")
"""The models' files whose functions patches call too."""


class Code(NamedTuple):
    """Names a function in any process."""

    module: str
    line: int
    name: str

    @classmethod
    def of(cls, code: CodeType, variables: dict[str, Any]) -> Code:
        """`variables` are its file's. The code itself loses its file's name when it is pickled."""
        return cls(str(variables.get("__name__")), code.co_firstlineno, code.co_name)


FindPatch = Callable[[], Code | None]


def no_patch() -> None:
    """Stands for `running_patch` in a call that has none."""


def running_patch() -> Code | None:
    """The function by which the model has entered the innermost patch. None if the model's own code
    is further in."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        variables = frame.f_globals
        module = str(variables.get("__name__"))
        if frame.f_code.co_filename == PICKLED_CODE and not module.startswith(("comfy.", "torch.")):
            found = Code.of(frame.f_code, variables)
        elif module.startswith(_CALLERS if found else _ENDS) and (found or module not in _HELPERS):
            break
        frame = frame.f_back
    return found

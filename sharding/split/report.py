"""What became of one call's tokens. A worker makes it, and ComfyUI's process puts it into words."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitReport:
    was_split: bool = False
    is_written: bool = False
    """Whether the split was a written plan's, and not a learned one."""
    gathers: int = 0
    """How often something needed all tokens before the last block had ended."""
    cause: str = ""
    """The operation that did so most often."""
    place: str = ""
    """Where it first did."""
    uncompiled: str = ""
    """Why the blocks were not compiled, though a node asked for that."""

    @property
    def finding(self) -> str:
        times = "once" if self.gathers == 1 else f"{self.gathers} times"
        return f"{self.cause} {self.place} needs all tokens, which are gathered {times} a call"

    def __str__(self) -> str:
        if self.is_written:
            return "The plan is written, and passed its trial."
        return f"The plan is learned: {self.finding}." if self.gathers else "The plan is learned."

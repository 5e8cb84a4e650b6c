"""What became of one call's tokens. A worker makes it, and ComfyUI's process puts it into words."""

from __future__ import annotations

from dataclasses import dataclass

from ..parallel.tokens.call import Code


@dataclass(frozen=True)
class Finding:
    """Something that has needed all tokens, or all rows, before the last block had ended."""

    what: str
    cause: str
    """The operation that did so most often."""
    place: str
    """Where it first did."""
    gathers: int
    patch: Code | None = None

    def __str__(self) -> str:
        times = "once" if self.gathers == 1 else f"{self.gathers} times"
        return f"{self.cause} {self.place} needs all {self.what}, which are gathered {times} a call"


@dataclass(frozen=True)
class SplitReport:
    was_split: bool = False
    is_written: bool = False
    """Whether the split was a written plan's, and not a learned one."""
    findings: tuple[Finding, ...] = ()
    """One for the model, and one for each patch, at most, of tokens and of rows."""
    without_ring: bool = False
    """Whether a kernel has needed Ulysses in Ring's place."""
    kernels_patch: Code | None = None
    """The patch that has called it."""
    uncompiled: str = ""
    """Why the blocks were not compiled, though a node asked for that."""

    def __str__(self) -> str:
        if self.is_written:
            return "The plan is written, and passed its trial."
        findings = "; ".join(map(str, self.findings))
        return f"The plan is learned: {findings}." if findings else "The plan is learned."

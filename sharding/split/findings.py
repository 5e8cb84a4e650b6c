"""What became of one call's tokens. A worker makes it, and ComfyUI's process puts it into words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from .call import Gather
from .running_patch import Code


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


def findings_of(what: str, gathers: Sequence[Gather]) -> Iterator[Finding]:
    for patch in dict.fromkeys(gather.patch for gather in gathers):
        own = [gather for gather in gathers if gather.patch == patch]
        [(cause, _)] = Counter(gather.cause for gather in own).most_common(1)
        place = next(gather.place for gather in own if gather.cause == cause)
        yield Finding(what, cause, place, gathers=len(own), patch=patch)


class Form(Enum):
    """The fastest way in which a call's blocks have run."""

    CACHED = "cached"
    TRACED = "traced"
    COMPILED = "compiled"

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> Form:
        return next((form for form in reversed(cls) if counts.get(form.value)), cls.CACHED)


@dataclass(frozen=True)
class SplitReport:
    was_split: bool = False
    form: Form = Form.CACHED
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many operations ran by the rules, and were recorded or replayed, how many graphs were
    traced, and how many segments compiled."""
    refusals: tuple[str, ...] = ()
    """Why something that should have been recorded or compiled in this call was not."""
    breaks: tuple[str, ...] = ()
    """Why a kind of block cannot be traced whole."""
    findings: tuple[Finding, ...] = ()
    """One for the model, and one for each patch, at most, of tokens and of rows."""
    without_ring: Gather | None = None
    """The first attention whose kernel has needed Ulysses in Ring's place."""
    mixes_heads: bool = False
    """Whether something has needed all heads, so that the hidden state was sent no further."""

    def __str__(self) -> str:
        findings = "; ".join(map(str, self.findings))
        heads = "Something mixes heads, so Q, K and V are sent. " if self.mixes_heads else ""
        return f"{heads}The split is {self.form.value}{': ' if findings else ''}{findings}."

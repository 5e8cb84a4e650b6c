"""Says why a call ran in a slower way than its layout allows, and what the user can do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...host.job import Notice
from ...host.origins import Origins
from ...layout import Layout
from ...planner.search import Decision, Unused
from ...split.constraints import PatchConstraints
from ...split.findings import SplitReport
from ...weights.skeleton import Skeleton

LAYOUT = "Shardweave Layout"

_WHY_IDLE = {
    Unused.LINK: (
        "since the link between them is too slow for a split of this size to pay",
        "A larger picture pays sooner, and CFG or a batch needs no link.",
    ),
    Unused.PYTHON: (
        "since a step is so short that the processor could not hand it out any faster",
        "A larger picture, a batch or the parallel sampler would use them.",
    ),
    Unused.MEMORY: (
        "since more of them would run out of memory",
        "Free the other devices, or use fewer pixels or frames.",
    ),
    Unused.NO_GAIN: (
        "since more of them would be no faster on a call this small",
        "A batch, or the parallel sampler, would use them.",
    ),
}
_MORE_ROWS = "CFG, a larger batch or the parallel sampler gives them rows."


@dataclass(frozen=True)
class Slowdowns:
    """All that is known of one call."""

    skeleton: Skeleton
    layout: Layout
    decision: Decision
    constraints: PatchConstraints
    split: SplitReport
    origins: Origins
    compiles: bool
    rows_together: str
    """The patch that has kept rows or prompts from other replicas, and how."""

    def notices(self, with_idle: bool) -> Iterator[Notice]:
        idle = self._idle() if with_idle else ()
        for cause, slowdown, remedy in (
            *idle,
            *self._offloaded(),
            *self._of_the_split(),
            *self._plans(),
        ):
            yield Notice(cause, slowdown, remedy, self.skeleton.mapped.name)

    def _idle(self) -> Iterator[tuple[str, str, str]]:
        schedule = self.decision.schedule
        workers = self.layout.workers
        file = self.skeleton.mapped.name
        if schedule.degrees.tokens > 1 and not self.split.was_split:
            slowdown = f"A call has fewer tokens than its {workers} workers, and runs unsplit."
            yield file, slowdown, "Use one device for a picture this small."
        if schedule.busy_workers == workers:
            return
        idle = f"{workers - schedule.busy_workers} of {workers} workers idled"
        if self.rows_together:
            remedy = "Set replicas=0 on the layout, so that they share the tokens."
            if not self.skeleton.splits_tokens or not self.layout.replicas:
                remedy = "Remove that node to use them."
            yield self.constraints.needs_all_rows, f"{idle}, since {self.rows_together}.", remedy
        elif self.decision.unused in _WHY_IDLE:
            reason, remedy = _WHY_IDLE[self.decision.unused]
            yield file, f"{idle}, {reason}.", remedy
        elif not self.skeleton.splits_tokens:
            yield file, f"{idle}: its blocks convolve, so its tokens are not split.", _MORE_ROWS
        else:
            rows = len(schedule.busy_replicas)
            slowdown = f"{idle}, since there is work for only {rows} of its replicas."
            yield LAYOUT, slowdown, "Leave its degrees at 0, so that they share the tokens."

    def _offloaded(self) -> Iterator[tuple[str, str, str]]:
        placement = self.decision.placement
        if placement.offloaded and self.layout.offload != "cpu":
            blocks = f"{len(placement.offloaded)} of its {len(placement.blocks)} blocks"
            slowdown = f"{blocks} were streamed from RAM at every step, for lack of room."
            remedy = "Use more devices, a smaller format, or fewer pixels or frames."
            yield self.skeleton.mapped.name, slowdown, remedy

    def _plans(self) -> Iterator[tuple[str, str, str]]:
        for owner, problem in self.skeleton.unusable_plans.items():
            slowdown = (
                f"Its entry in the shard registry is out of date, and is not used: {problem}."
            )
            yield owner, slowdown, "Update that pack and Shardweave. The picture is the same."

    def _of_the_split(self) -> Iterator[tuple[str, str, str]]:
        split = self.split
        file = self.skeleton.mapped.name
        for finding in split.findings:
            # Fewer cost little beside attention's own traffic.
            if finding.gathers >= max(len(self.skeleton.blocks) / 2, 2):
                cause = self.origins.of_code(finding.patch) if finding.patch else file
                remedy = "Remove that node for full speed." if finding.patch else _MORE_ROWS
                if finding.what == "rows":
                    remedy = "Try replicas=1 on the layout, which may be faster."
                yield cause, f"Its {finding}.", remedy
        for refusal in split.refusals[:1] if self.compiles else ():
            slowdown = f"Some of its blocks' work is not compiled, since {refusal}."
            yield (
                file,
                slowdown,
                "The picture is the same. Try another back end, or no compile node.",
            )
        degrees = self.decision.schedule.degrees
        if self.layout.ring > 1 and split.without_ring:
            patch = split.without_ring.patch
            cause = self.origins.of_code(patch) if patch else file
            slowdown = (
                "Its attention kernel needs the whole sequence, so it ran with "
                f"ulysses={degrees.tokens} in place of ring={self.layout.ring}."
            )
            yield cause, slowdown, "Set ring=0 on the layout."

"""Says why a call ran in a slower way than its layout allows, and what the user can do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...host.job import LAYOUT_TITLE, Notice
from ...host.origins import Origins
from ...layout import Layout
from ...planner.search import Decision, Unused
from ...split.constraints import PatchConstraints
from ...split.findings import SplitReport
from ...weights.skeleton import Skeleton

_MORE_PICTURES = "Queue several jobs, or raise batch_size, and they make several pictures at once."
_WHY_IDLE = {
    Unused.LINK: (
        "The link between the GPUs is too slow to share a picture of this size",
        f"{_MORE_PICTURES} A larger picture would use them too.",
    ),
    Unused.PYTHON: (
        "A step is so short that the processor could not hand it out any faster",
        f"{_MORE_PICTURES} A larger picture would use them too.",
    ),
    Unused.MEMORY: (
        "The other GPUs have too little free memory",
        "Close other programs that use them, or use fewer pixels or frames.",
    ),
    Unused.NO_GAIN: ("A picture this small would be no faster on more GPUs", _MORE_PICTURES),
}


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
    has_state: bool
    """Whether a patch that keeps state has made the prompts run in turn."""

    def notices(self, with_idle: bool) -> Iterator[Notice]:
        if with_idle:
            yield from self._idle()
        yield from self._offloaded()
        yield from self._of_the_split()
        yield from self._plans()

    def _notice(self, slowdown: str, remedy: str, cause: str = "", details: str = "") -> Notice:
        file = self.skeleton.mapped.name
        return Notice(cause or file, slowdown, remedy, file, details=details)

    def _idle(self) -> Iterator[Notice]:
        schedule = self.decision.schedule
        layout = self.layout
        if schedule.degrees.tokens > 1 and not self.split.was_split:
            slowdown = f"This picture is too small to share among {layout.workers} GPUs."
            yield self._notice(f"{slowdown} It runs at the speed of one.", _MORE_PICTURES)
        if schedule.busy_workers == layout.workers:
            return
        idle = f"{layout.workers - schedule.busy_workers} of {layout.workers} GPUs stayed idle"
        if self.has_state:
            remedy = (
                f"Set replicas to 0 on the {LAYOUT_TITLE} node, so that they share each picture."
            )
            if not self.skeleton.splits_tokens or not layout.replicas:
                remedy = "Remove that node to use them."
            slowdown = f"It keeps state from step to step, so the prompts ran in turn, and {idle}."
            yield self._notice(slowdown, remedy, self.constraints.needs_all_rows)
        elif self.decision.unused in _WHY_IDLE:
            reason, remedy = _WHY_IDLE[self.decision.unused]
            yield self._notice(f"{reason}, so {idle}.", remedy, details=self.decision.reason)
        elif not self.skeleton.splits_tokens:
            reason = "This kind of model can use another GPU only for another picture or prompt"
            yield self._notice(f"{reason}, so {idle}.", _MORE_PICTURES)
        elif not (layout.replicas or layout.ulysses or layout.ring):
            reason = f"Only {len(schedule.busy_replicas)} pictures or prompts ran side by side"
            yield self._notice(f"{reason}, so {idle}.", _MORE_PICTURES)
        else:
            widgets = "replicas" if layout.replicas else "ulysses and ring"
            slowdown = (
                f"As {widgets} {'is' if layout.replicas else 'are'} set, the GPUs need "
                f"{schedule.degrees.replicas} pictures or prompts at once. This job has "
                f"{len(schedule.busy_replicas)}, so {idle}."
            )
            remedy = f"Set {widgets} to 0, so that they share each picture."
            yield Notice(LAYOUT_TITLE, slowdown, remedy)

    def _offloaded(self) -> Iterator[Notice]:
        placement = self.decision.placement
        if placement.offloaded and self.layout.offload != "cpu":
            yield self._notice(
                "It does not fit on the GPUs, so a part of it is fetched from RAM at every step, "
                "which is slower.",
                "Use more GPUs, a smaller file of this model, or fewer pixels or frames.",
                details=f"{len(placement.offloaded)} of its {len(placement.blocks)} blocks stream.",
            )

    def _plans(self) -> Iterator[Notice]:
        for owner, problem in self.skeleton.unusable_plans.items():
            yield self._notice(
                "Its description of this model is out of date, so the GPUs may share it less well.",
                "Update that pack and Shardweave. The picture is the same.",
                owner,
                f"Its entry in the shard registry is not used: {problem}.",
            )

    def _of_the_split(self) -> Iterator[Notice]:
        split = self.split
        for finding in split.findings:
            # Fewer cost little beside attention's own traffic.
            if finding.gathers >= max(len(self.skeleton.blocks) / 2, 2):
                cause = self.origins.of_code(finding.patch) if finding.patch else ""
                remedy = "Remove that node for full speed." if finding.patch else _MORE_PICTURES
                needed = "the whole picture"
                if finding.what == "rows":
                    needed = "all prompts and pictures"
                    remedy = f"Try replicas at 1 on a {LAYOUT_TITLE} node, which may be faster."
                slowdown = f"It needs {needed} on every GPU many times a step, which is slower."
                yield self._notice(slowdown, remedy, cause, f"Its {finding}.")
        for refusal in split.refusals[:1] if self.compiles else ():
            yield self._notice(
                "Only a part of it could be compiled, so compiling gains less.",
                "The picture is the same. Try another backend on the compile node, or remove it.",
                details=f"Some of its blocks' work is not compiled, since {refusal}.",
            )
        if self.layout.ring > 1 and split.without_ring:
            patch = split.without_ring.patch
            yield self._notice(
                "Its attention cannot run with ring, so that setting has no effect.",
                f"Set ring to 0 on the {LAYOUT_TITLE} node. The picture is the same.",
                self.origins.of_code(patch) if patch else "",
                f"Its attention kernel needs the whole sequence, so it ran with ulysses="
                f"{self.decision.schedule.degrees.tokens} in place of ring={self.layout.ring}.",
            )

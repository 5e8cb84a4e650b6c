"""Says why a call ran in a slower way than its layout allows."""

from __future__ import annotations

from collections.abc import Iterator

from ...layout import Layout
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...split.constraints import PatchConstraints
from ...split.report import SplitReport


def of_rows(
    layout: Layout,
    work: Workload,
    constraints: PatchConstraints,
    schedule: Schedule,
    splits_tokens: bool,
) -> Iterator[str]:
    """Says why replicas were idle."""
    busy = len(schedule.busy_replicas)
    mixing = ""
    if constraints.on_workers and work.batch > 1:
        mixing = f"{constraints.on_workers} may mix the batch's rows"
    if busy < layout.replicas:
        cause = mixing or f"there is work for only {busy}"
        advice = " With replicas=0 they would share the tokens." if splits_tokens else ""
        idle = f"{layout.replicas - busy} of {layout.replicas}"
        yield f"{idle} replicas are idle, since {cause}.{advice}"
    elif mixing and not splits_tokens and layout.workers > 1:
        yield f"{mixing}, so one worker computes its calls."


def of_tokens(
    layout: Layout,
    constraints: PatchConstraints,
    schedule: Schedule,
    split: SplitReport,
    blocks: int,
) -> Iterator[str]:
    """Says why the tokens were split less well."""
    degrees = schedule.degrees
    if degrees.tokens == 1:
        return
    if not split.was_split:
        yield f"a call has fewer tokens than its {degrees.tokens} workers, and runs unsplit."
        return
    if 2 * split.gathers >= blocks:  # fewer cost little beside attention's own traffic
        patch = f"with {constraints.sees_tokens}, " if constraints.sees_tokens else ""
        yield f"{patch}{split.finding}."
    if split.uncompiled:
        yield f"the blocks are split but not compiled, since {split.uncompiled}."
    if constraints.in_attention and degrees not in layout.choices():
        yield (
            f"{constraints.in_attention} needs the whole sequence, so its calls use "
            f"ulysses={degrees.ulysses} in place of ring="
            f"{layout.ring or degrees.ulysses // layout.ulysses}."
        )

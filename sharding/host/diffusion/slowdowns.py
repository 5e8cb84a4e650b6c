"""Says why a call ran in a slower way than its layout allows."""

from __future__ import annotations

from collections.abc import Iterator

from ...layout import Layout
from ...planner.inputs import Workload
from ...planner.schedule import Schedule
from ...split.constraints import PatchConstraints


def of_rows(
    layout: Layout,
    work: Workload,
    constraints: PatchConstraints,
    schedule: Schedule,
    has_plan: bool,
) -> Iterator[str]:
    """Says why replicas were idle."""
    busy = len(schedule.busy_replicas)
    mixing = ""
    if constraints.on_workers and work.batch > 1:
        mixing = f"{constraints.on_workers} may mix the batch's rows"
    if busy < layout.replicas:
        cause = mixing or f"there is work for only {busy}"
        advice = " With replicas=0 they would share the tokens." if has_plan else ""
        idle = f"{layout.replicas - busy} of {layout.replicas}"
        yield f"{idle} replicas are idle, since {cause}.{advice}"
    elif mixing and not has_plan and layout.workers > 1:
        yield f"{mixing}, so one worker computes its calls."


def of_tokens(
    layout: Layout, constraints: PatchConstraints, schedule: Schedule, was_split: bool
) -> Iterator[str]:
    """Says why the tokens of a model that has a plan were split less well."""
    if layout.workers in (1, layout.replicas) or layout.ring == layout.ulysses == 1:
        return
    degrees = schedule.degrees
    if constraints.inside_blocks:
        yield (
            f"{constraints.inside_blocks} may look at all tokens inside a block, so one worker "
            "computes its calls, on weights that stay sharded."
        )
        return
    if not was_split:
        if degrees.tokens > 1:
            yield f"a call has fewer tokens than its {degrees.tokens} workers, and runs unsplit."
        return
    if constraints.between_blocks:
        count = len(constraints.unsplit_blocks)
        unsplit = f", and {count} patched block(s) run unsplit" if count else ""
        yield (
            f"{constraints.between_blocks} may look at all tokens, so they are gathered after "
            f"every block{unsplit}."
        )
    if constraints.in_attention and degrees not in layout.choices():
        yield (
            f"{constraints.in_attention} needs the whole sequence, so its calls use "
            f"ulysses={degrees.ulysses} in place of ring="
            f"{layout.ring or degrees.ulysses // layout.ulysses}."
        )

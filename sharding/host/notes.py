"""Says why a call ran in a slower way than its layout allows."""

from __future__ import annotations

from collections.abc import Iterator

from ..costs import Round, Work
from ..layout import Layout
from .demands import Demands


def slowdowns(
    layout: Layout, work: Work, demands: Demands, plan: Round, split: bool, planned: bool
) -> Iterator[str]:
    """`planned` is whether the model has a plan that fits."""
    busy = len(plan.seats)
    if busy < layout.replicas:
        cause = f"there is work for only {busy}"
        if demands.rows_together and work.batch > 1:
            cause = f"{demands.rows_together} may mix the batch's rows"
        advice = " With replicas=0 they would share the tokens." * planned
        idle = f"{layout.replicas - busy} of {layout.replicas}"
        yield f"{idle} replicas are idle, since {cause}.{advice}"
    elif not planned and demands.rows_together and work.batch > 1 and layout.workers > 1:
        yield f"{demands.rows_together} may mix the batch's rows, so one worker computes its calls."
    if not planned or layout.workers in (1, layout.replicas) or layout.ring == layout.ulysses == 1:
        return
    if demands.inside_blocks:
        yield (
            f"{demands.inside_blocks} may look at all tokens inside a block, so one worker "
            "computes its calls, on weights that stay sharded."
        )
    elif plan.degrees.tokens > 1 and not split:
        yield f"a call has fewer tokens than its {plan.degrees.tokens} workers, and runs unsplit."
    elif split:
        if demands.between_blocks:
            whole = f", and {len(demands.whole)} patched block(s) run unsplit" * bool(demands.whole)
            yield (
                f"{demands.between_blocks} may look at all tokens, so they are gathered after "
                f"every block{whole}."
            )
        if demands.whole_sequence and plan.degrees not in layout.choices():
            yield (
                f"{demands.whole_sequence} needs the whole sequence, so its calls use "
                f"ulysses={plan.degrees.ulysses} in place of ring="
                f"{layout.ring or plan.degrees.ulysses // layout.ulysses}."
            )

"""Says why a call ran in a slower way than its layout allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..layout import Layout
from ..planner import Round, plan_round
from .demands import Demands


def slowdowns(
    layout: Layout, heads: int, rows: Sequence[int], demands: Demands, plan: Round, split: bool
) -> Iterator[str]:
    free = plan_round(layout, heads, [1] * len(rows) if demands.rows_together else rows)
    busy, replicas = sum(plan.parts), free.degrees.replicas
    if busy < replicas:
        cause = f"there is work for only {busy}"
        if demands.rows_together and sum(rows) > busy:
            cause = f"{demands.rows_together} may mix the batch's rows"
        advice = " With replicas=0 they would share the tokens." if layout.replicas else ""
        yield f"{replicas - busy} of {replicas} replicas are idle, since {cause}.{advice}"
    if free.degrees.tokens == 1:
        return
    if demands.inside_blocks:
        yield (
            f"{demands.inside_blocks} may look at all tokens inside a block, so one worker "
            "computes its calls, on weights that stay sharded."
        )
    elif not split:
        yield f"a call has fewer tokens than its {plan.degrees.tokens} workers, and runs unsplit."
    else:
        if demands.between_blocks:
            whole = f", and {len(demands.whole)} patched block(s) run unsplit" * bool(demands.whole)
            yield (
                f"{demands.between_blocks} may look at all tokens, so they are gathered after "
                f"every block{whole}."
            )
        if demands.whole_sequence and plan.degrees != free.degrees:
            yield (
                f"{demands.whole_sequence} needs the whole sequence, so its calls use "
                f"ulysses={plan.degrees.ulysses} in place of ring={free.degrees.ring}."
            )

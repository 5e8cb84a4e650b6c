"""Predicts the memory that a model call takes on each worker, beside the weights."""

from __future__ import annotations

from .costs import Round, Sizes, Work


def peak_bytes(sizes: Sizes, work: Work, plan: Round) -> tuple[float, ...]:
    """For each worker. An idle one needs none."""
    peaks = [0.0] * len(plan.shares)
    for members in map(plan.members, plan.seats):
        for worker in members:
            share = plan.shares[worker] / sum(plan.shares[other] for other in members)
            peaks[worker] = work.row_bytes * plan.rows(work) * share
    return tuple(peaks)

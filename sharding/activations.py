"""Predicts the memory that a model call takes on each worker, beside the weights.

ComfyUI estimates a call on one device. Only a part of that shrinks when the tokens are split. The
constants were measured on simulated GPUs: docs/simulated-gpus.md has the peaks. Most count
*sequences*: tensors of the model's width for all tokens of a replica's rows.
"""

from __future__ import annotations

from .costs import Round, Sizes, TokenSplit, Work

_BETWEEN_BLOCKS = 3
"""Sequences that every worker holds at full length: a block's input and output, and one more that
the model's forward keeps."""
_INSIDE_A_BLOCK = 14
"""Sequences of which a worker holds its share: FLUX.2's queries, keys, values and feed-forward."""
_GATHERED_KEYS = 1.5
"""Sequences that Ring gathers for a Ulysses group: the keys and values of a quarter of the heads,
once arriving, once in use, and once in the model's order."""
_WIDENED_COPIES = 2
"""Of a layer whose weight is stored narrow: one is cast, and one is scaled."""
_MERGING_BYTES = 12
"""For each element of a weight that takes its LoRAs as it is used: the weight, and the LoRA's
product in fp32, before and after its strength and its cast."""


def peak_bytes(sizes: Sizes, work: Work, plan: Round) -> tuple[float, ...]:
    """For each worker. An idle one needs none."""
    rows = plan.rows(work)
    sequence: float = rows * work.batch * work.tokens * sizes.width * sizes.compute_item
    if work.split is TokenSplit.NONE:
        # A model with no plan may have fewer tokens than we count, as one that works on pixels has.
        sequence = min(sequence, rows * work.row_bytes / (_BETWEEN_BLOCKS + _INSIDE_A_BLOCK))
    undivided = _BETWEEN_BLOCKS * sequence + _weight_bytes(sizes, work)
    divided = max(rows * work.row_bytes - undivided, _INSIDE_A_BLOCK * sequence)
    if plan.degrees.ring > 1:
        undivided += _GATHERED_KEYS * sequence / plan.degrees.ulysses

    peaks = [0.0] * len(plan.shares)
    for members in map(plan.members, plan.seats):
        total = sum(plan.shares[worker] for worker in members)
        for worker in members:
            share = 1 if work.has_whole_blocks else plan.shares[worker] / total
            peaks[worker] = undivided + divided * share
    return tuple(peaks)


def _weight_bytes(sizes: Sizes, work: Work) -> int:
    """What the largest layer's weight takes while it is used, beyond its stored form."""
    if work.merges_patches:
        return _MERGING_BYTES * sizes.largest_layer
    is_narrow = sum(sizes.blocks) < sizes.parameters * sizes.compute_item
    return _WIDENED_COPIES * sizes.largest_layer * sizes.compute_item if is_narrow else 0

"""Predicts the memory that a model call takes on each worker, beside the weights.

ComfyUI estimates a call on one device. Only a part of that shrinks when the tokens are split. The
constants were measured on simulated GPUs: docs/performance.md has the peaks. Most count
*sequences*: tensors of the model's width for all tokens of a replica's rows.
"""

from __future__ import annotations

from .inputs import ModelSizes, TokenSplit, Workload
from .schedule import Schedule

_OUTSIDE_BLOCKS = 3
"""Sequences that a worker may hold at full length before the first block, or after the last: an
embedding in fp32 and its cast, or what is gathered for the output."""
_BESIDE_A_BLOCK = 1
"""How many of those sequences stay while a block runs. It is the first block's input."""
_INSIDE_A_BLOCK = 14
"""Sequences of which a worker holds its share: FLUX.2's queries, keys, values and feed-forward."""
_GATHERED_KEYS = 1.5
"""Sequences that Ring gathers for a Ulysses group: the keys and values of a quarter of the heads,
once arriving, once in use, and once in the model's order."""
_WIDENED_COPIES = 2
"""The copies of a weight that is stored narrow: one is cast, and one is scaled."""
_MERGING_BYTES = 12
"""The bytes for each element of a weight that takes its LoRAs at each use: itself, and the LoRA's
product in fp32, before and after its strength and its cast."""
_STORING_BYTES = 21
"""The bytes for each element of a layer while LoRAs are merged into it for good. Stock's stochastic
rounding to FP8 takes most of them, where comfy-kitchen has no kernel for it."""


def storing_bytes(sizes: ModelSizes) -> int:
    return _STORING_BYTES * sizes.largest_layer


def peak_bytes(sizes: ModelSizes, work: Workload, schedule: Schedule) -> tuple[float, ...]:
    """Each worker's peak. An idle worker needs no activations."""
    pieces = schedule.most_pieces(work)
    sequence: float = pieces * work.piece_rows * work.tokens * sizes.width * sizes.compute_itemsize
    if work.split is TokenSplit.NONE or not work.counts_tokens:
        sequence = min(sequence, pieces * work.piece_bytes / (_OUTSIDE_BLOCKS + _INSIDE_A_BLOCK))
    outside = _OUTSIDE_BLOCKS * sequence + _weight_bytes(sizes, work)
    alone = max(pieces * work.piece_bytes, outside + _INSIDE_A_BLOCK * sequence)
    undivided = outside
    if not work.splits_batch:
        undivided -= (_OUTSIDE_BLOCKS - _BESIDE_A_BLOCK) * sequence
    divided = alone - undivided
    if schedule.degrees.ring > 1:
        # The gathered keys are gone before the block's output is made, and so share its room.
        undivided += max(_GATHERED_KEYS / schedule.degrees.ulysses - 1, 0) * sequence

    least = storing_bytes(sizes) if work.stores_patches else 0.0
    peaks = [least] * len(schedule.shares)
    for members in map(schedule.members, schedule.busy_replicas):
        total = sum(schedule.shares[worker] for worker in members)
        for worker in members:
            share = 1 if work.may_gather else schedule.shares[worker] / total
            peaks[worker] = max(undivided + divided * share, outside, least)
    return tuple(peaks)


def _weight_bytes(sizes: ModelSizes, work: Workload) -> int:
    """What the largest layer's weight takes while it is used, beyond its stored form."""
    if work.merges_patches:
        return _MERGING_BYTES * sizes.largest_layer
    is_narrow = sum(sizes.blocks) < sizes.parameters * sizes.compute_itemsize
    return _WIDENED_COPIES * sizes.largest_layer * sizes.compute_itemsize if is_narrow else 0

"""Shares the merging of a block's LoRAs among the workers that share the block."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.merge import WeightPatches, merged, needs_merge
from ..model.skeleton import Skeleton
from ..parallel import collectives
from ..parallel.group import Group
from ..parallel.weights import Weight


def merged_in_group(
    skeleton: Skeleton,
    keys: list[str],
    patches: WeightPatches,
    group: Group,
    mergers: Sequence[int],
) -> dict[str, Weight]:
    """Each weight is merged whole by one of `mergers`, since its scale and rounding depend on
    all of it. They work at the same time, and then hand the results round."""
    work = [key for key in keys if group.size > 1 and needs_merge(skeleton, key, patches)]
    owners = {}
    loads = dict.fromkeys(mergers, 0)
    for key in sorted(work, key=lambda key: -skeleton.weights[key].nbytes):
        owners[key] = min(loads, key=loads.__getitem__)
        loads[owners[key]] += skeleton.weights[key].nbytes
    mine = [key for key in keys if owners.get(key, group.rank) == group.rank]
    weights = {key: merged(skeleton, key, patches, group.device) for key in mine}
    for key, owner in owners.items():
        own = weights.pop(key).view() if owner == group.rank else None
        weights[key] = Weight.of(collectives.broadcast(own, owner, group.handle))
    return {key: weights[key] for key in keys}

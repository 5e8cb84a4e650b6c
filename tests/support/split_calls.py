"""Calls whose tensors are split, for tests that need no model."""

from shardweave.sharding.layout import Degrees
from shardweave.sharding.split.cached import CachingContext
from shardweave.sharding.split.call import Decisions, SplitCall, rows_call
from shardweave.sharding.split.running_patch import no_patch
from shardweave.sharding.split.tensor import cut


def new_call(mesh, shares=None, frame=0, decisions=None, find_patch=no_patch):
    """All workers share the tokens."""
    groups = mesh.token_groups(Degrees(1, 1, mesh.workers), shares or (1,) * mesh.workers)
    return SplitCall(CachingContext(decisions or Decisions(), find_patch), groups, frame=frame)


def cut_by_rows(mesh, degrees, tensor, decisions=None):
    """Where a replica has several workers, its rows are split by tokens too."""
    groups = mesh.token_groups(degrees, (1,) * mesh.workers)
    context = CachingContext(decisions or Decisions())
    split = cut(rows_call(context, mesh.row_group(degrees, range(degrees.replicas))), tensor, 0)
    if degrees.tokens > 1:
        split.local = cut(SplitCall(context, groups), split.local, 1)
        split.source.local = split.local
    return split

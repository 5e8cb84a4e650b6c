"""FSDP for any component, on one worker: its shards, and hooks that gather each block for use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..layout.shares import Shares, group_shares
from ..parallel.fsdp.prefetch import Prefetcher
from ..parallel.fsdp.shard import Shard
from ..parallel.mesh import Mesh
from ..planner.placement import BlockPlacement
from ..protocol.cancel import CancelBarrier, Cancelled
from ..protocol.in_step import StoppedInStep
from ..protocol.messages import ComponentCall, MergeGroup
from ..split.parallelize import parallelize
from ..split.splitter import Splitter
from ..tensors.pinned import PinnedRam
from ..tensors.weights import Absent
from ..weights.merge import WeightPatches, merged_in_group
from ..weights.skeleton import Skeleton
from .shared_errors import is_shared


class ShardedModel:
    splitter: Splitter | None = None
    """A kind of model whose tokens are split sets it, before the blocks are hooked."""

    def __init__(
        self, skeleton: Skeleton, mesh: Mesh, barrier: CancelBarrier, ram: PinnedRam
    ) -> None:
        self.skeleton = skeleton
        self.device = mesh.device
        self.shards: dict[str, Shard] = {}
        self.stores = 0
        """Grows whenever weights change."""
        self.mesh = mesh
        self._barrier = barrier
        self._ram = ram
        self._placements: dict[str, BlockPlacement] = {}
        self._prefetcher: Prefetcher | None = None
        self._prepared_for: object = None
        self._replica = 0
        self._used: list[str] = []
        """The blocks that the present call has run."""
        for path in skeleton.blocks:
            self._hook_block(path)

    @property
    def weight_bytes(self) -> int:
        return sum(len(shard.data) for shard in self.shards.values())

    @property
    def offloaded_bytes(self) -> int:
        return sum(len(shard.data) for shard in self.shards.values() if shard.offloaded)

    @property
    def device_bytes(self) -> int:
        buffers = self._prefetcher.buffer_bytes if self._prefetcher else 0
        return self.weight_bytes - self.offloaded_bytes + buffers

    def store(
        self, unit: str, patches: WeightPatches, placement: BlockPlacement, merge_group: MergeGroup
    ) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that the patches changed."""
        self.release_buffers()
        if unit in self.shards:
            self.shards.pop(unit).detach()
        skeleton = self.skeleton
        merging = self.mesh.shard_group(merge_group.size)
        with skeleton.reading():
            weights = merged_in_group(skeleton, unit, patches, merging, merge_group.merging_ranks)
            self.shards[unit] = Shard(
                {skeleton.slots[key]: weight for key, weight in weights.items()},
                group=self.mesh.shard_group(placement.shard),
                offloaded=self._rests_in_ram(placement),
                shares=self._shares(placement),
                ram=self._ram,
            )
        self._placements[unit] = placement
        self.stores += 1
        return {
            key: weight.recipe.shape
            for key, weight in weights.items()
            if weight.recipe.shape != skeleton.weights[key].recipe.shape
        }

    def place(self, blocks: Mapping[str, BlockPlacement]) -> None:
        self.release_buffers()
        # The moves that free memory go first.
        for path in sorted(blocks, key=lambda p: (not blocks[p].offloaded, -blocks[p].shard)):
            placement = blocks[path]
            if path in self.shards and self._placements[path] != placement:
                self.shards[path].move(
                    group=self.mesh.shard_group(placement.shard),
                    offloaded=self._rests_in_ram(placement),
                    shares=self._shares(placement),
                )
                self._placements[path] = placement

    def move_to(self, mesh: Mesh) -> None:
        """Goes on with the same workers, in the same order, after they have joined anew."""
        self.mesh = mesh
        for shard in self.shards.values():
            shard.group = mesh.shard_group(shard.group.size)
        if self.splitter:
            self.splitter.forget_groups()

    @contextlib.contextmanager
    def running(self, call: ComponentCall[Any], replica: int) -> Iterator[None]:
        """Encloses one call, on a busy worker or an idle one. See Note [Gather passes]."""
        busy = call.schedule.busy_replicas
        # Replicas that run one program may wait for each other, and so must stop as one.
        together = busy if call.is_one_program and replica in busy else (replica,)
        self._replica = together[0]
        members = {r: [self.mesh.members[w] for w in call.schedule.members(r)] for r in together}
        self.mesh.paths.begin([w for each in members.values() for w in each], members[replica])
        self._used = []
        self._prepare(call, is_busy=replica in busy)
        is_everyone = call.has_lone_worker or call.schedule.busy_workers == self.mesh.workers
        with contextlib.ExitStack() as stack:
            if self._prefetcher:
                in_step = call.is_one_program and is_everyone
                stack.enter_context(self._prefetcher.running(in_step))
            try:
                yield
            except Exception as error:
                if not is_shared(error, self.mesh.paths):
                    raise
                with contextlib.suppress(Cancelled):
                    stack.close()  # other replicas still need this worker's shards
                raise StoppedInStep from error

    @contextlib.contextmanager
    def fetching_on_demand(self) -> Iterator[None]:
        """For code that may read a block's weights without calling it or its layers."""
        Absent.fetch = self._fetch_weight
        try:
            yield
        finally:
            Absent.fetch = None

    def unexpected_order(self, expected: tuple[str, ...]) -> tuple[str, ...]:
        """The blocks as the last call ran them, if that was in another order."""
        used = tuple(dict.fromkeys(self._used))
        as_expected = used == tuple(path for path in expected if path in used)
        return () if as_expected else used

    def stop_if_cancelled(self) -> None:
        """Each block does this. A replica's workers must all call it equally often."""
        self._barrier.before_block(self._replica)

    def release_buffers(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None

    def _hook_block(self, path: str) -> None:
        # For the full block, not by layer: ComfyUI reads some weights without calling theirs.
        parallelize(self.skeleton.network.get_submodule(path), path, self, self.splitter)

    def _prepare(self, call: ComponentCall[Any], is_busy: bool) -> None:
        alone = call.has_lone_worker
        purpose = (call.block_order, alone, alone and is_busy)
        if purpose != self._prepared_for:
            self.release_buffers()
            self._prepared_for = purpose
        if alone and not is_busy:
            return
        fetched = [self.shards[path] for path in call.block_order if self.shards[path].needs_fetch]
        if alone:
            for shard in fetched:
                if not shard.offloaded:
                    shard.bind_own()
            fetched = [shard for shard in fetched if shard.offloaded]
        if fetched and self._prefetcher is None:
            self._prefetcher = Prefetcher(fetched, self._barrier, alone)

    def before_part(self, path: str) -> None:
        if self._used[-1:] != [path]:
            self.before_block(path)

    def before_block(self, path: str) -> None:
        self.stop_if_cancelled()
        self.mesh.paths.compare_with_all(path)
        self._used.append(path)
        if self._prefetcher and self.shards[path] in self._prefetcher:
            self._prefetcher.use(self.shards[path])

    def _fetch_weight(self, key: str) -> torch.Tensor:
        """A copy, since the next block takes over its buffer."""
        self.before_block(self.skeleton.unit_of(key))
        return self.skeleton.slots[key].get().clone()

    def _rests_in_ram(self, placement: BlockPlacement) -> bool:
        return placement.offloaded or self.mesh.rank in placement.evicted

    def _shares(self, placement: BlockPlacement) -> Shares:
        return group_shares(placement.shares, self.mesh.rank, placement.shard)

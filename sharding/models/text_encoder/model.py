"""A text encoder on one worker: the blocks that it holds, and the hooks that run each block on its
holder. No weight ever crosses a link."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...monkeypatch.pytorch import drawing_tokens_with
from ...parallel.fsdp.shard import Shard
from ...parallel.group import Group
from ...planner.placement import BlockPlacement
from ...protocol.messages import ComponentCall, MergeGroup
from ...weights.merge import WeightPatches, merged_in_group
from ...weights.structure import late_bound, other_methods
from ...worker.sharded import ShardedModel
from .pipeline import Pipeline


class PipelinedModel(ShardedModel):
    _pipeline: Pipeline

    def store(
        self, unit: str, patches: WeightPatches, placement: BlockPlacement, merge_group: MergeGroup
    ) -> dict[str, tuple[int, ...]]:
        if placement.holder is None:
            return super().store(unit, patches, placement, merge_group)
        self._placements[unit] = placement
        if unit in self.shards:
            self.shards.pop(unit).detach()
        if placement.holder == self.mesh.rank:
            skeleton = self.skeleton
            alone = self.mesh.shard_group(1)
            with skeleton.reading():
                weights = {
                    skeleton.slots[key]: weight
                    for key, weight in merged_in_group(skeleton, unit, patches, alone, [0]).items()
                }
                self.shards[unit] = Shard(weights, alone, placement.offloaded, ram=self._ram)
        return {}

    def place(self, blocks: Mapping[str, BlockPlacement]) -> None:
        super().place(blocks)
        self._placements.update(blocks)

    @contextlib.contextmanager
    def in_step(self, workers: Group) -> Iterator[None]:
        """Encloses a forward, which all workers run. See Note [Pipeline replay]."""
        self._pipeline = Pipeline(workers)
        draw = functools.partial(self._run, None, torch.multinomial)
        with self._pipeline.running(), drawing_tokens_with(draw):
            yield

    def run_with(self, block: str | None, owner: Any, method: str) -> None:
        """Has a method run on the holder of a block, or else on the first worker."""
        vars(owner)[method] = functools.partial(self._run, block, late_bound(owner, method))

    def _hook_block(self, path: str) -> None:
        block = self.skeleton.network.get_submodule(path)
        for method in ("forward", *other_methods(block)):
            self.run_with(path, block, method)

    def _prepare(self, call: ComponentCall[Any], is_busy: bool) -> None:
        """Nothing is gathered, so it needs no prefetcher."""

    def _run(self, path: str | None, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pipeline.is_in_block:
            return method(*args, **kwargs)
        self.stop_if_cancelled()
        holder = self._placements[path].holder if path else None
        if path in self.shards and self.shards[path].offloaded:
            method = functools.partial(self._streamed_in, self.shards[path], method)
        return self._pipeline.run_on(holder or 0, method, *args, **kwargs)

    def _streamed_in(
        self, shard: Shard, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        shard.attach(shard.data.to(self.device, non_blocking=True))
        shard.bind()
        try:
            return method(*args, **kwargs)
        finally:
            shard.detach()

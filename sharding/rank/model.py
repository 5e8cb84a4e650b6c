"""One model on one worker: its range of the weights, and a forward over them."""

from __future__ import annotations

import contextlib
from typing import Any

import comfy.model_patcher

from ..model import wire
from ..model.call import Call, shared_objects
from ..model.merge import WeightPatches, merged
from ..model.skeleton import Skeleton
from ..model.torch_state import apply_generators, read_generators
from ..parallel.gather import Gatherer
from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from ..parallel.shards import Shard
from ..protocol import OUTSIDE, Forward, ModelFile, Outcome
from .inbox import Inbox
from .patching import patched
from .split import TokenSplitter


class ShardedModel:
    def __init__(self, file: ModelFile, group: Group) -> None:
        self.skeleton = Skeleton(file)
        self.shards: dict[str, Shard] = {}
        self.gatherer: Gatherer | None = None
        self._group, self._device = group, group.device
        self.skeleton.model.device = self._device
        self._patcher = comfy.model_patcher.ModelPatcher(
            self.skeleton.model, self._device, self._device, size=1
        )
        self._shared = shared_objects(self.skeleton, self._patcher)
        self._inbox = Inbox(self._device, self._shared)
        for index, path in enumerate(self.skeleton.blocks):
            # For the whole block, not by layer: ComfyUI reads some weights without calling theirs.
            block = self.skeleton.network.get_submodule(path)
            block.register_forward_pre_hook(lambda *_, index=index: self._use(index))
        self._splitter = TokenSplitter(self.skeleton)

    @property
    def weight_bytes(self) -> int:
        return sum(shard.data.numel() for shard in self.shards.values())

    def store(self, unit: str, patches: WeightPatches) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that the patches changed."""
        self._release_buffers()
        if unit in self.shards:
            self.shards.pop(unit).detach()
        skeleton = self.skeleton
        weights = {k: merged(skeleton, k, patches, self._device) for k in skeleton.units[unit]}
        rank, size = (0, 1) if unit == OUTSIDE else (self._group.rank, self._group.size)
        placed = {skeleton.slots[key]: weight for key, weight in weights.items()}
        shard = self.shards[unit] = Shard(placed, rank, size, self._device)
        if size == 1:
            shard.attach(shard.data)
            shard.bind()
        skeleton.mapped.forget_pages()
        shapes = {key: weight.recipe.shape for key, weight in weights.items()}
        return {
            k: shape for k, shape in shapes.items() if shape != skeleton.weights[k].recipe.shape
        }

    def forward(self, request: Forward, replica: int, groups: TokenGroups, fill: float) -> Outcome:
        self._inbox.receive(request.parcel)
        if self.gatherer is None and self._group.size > 1:
            self.gatherer = Gatherer([self.shards[p] for p in self.skeleton.blocks], self._group)
        attention, gathered = groups.sent, self._group.sent
        result, split = b"", False
        with self.gatherer.forward() if self.gatherer else contextlib.nullcontext():
            if replica < len(request.calls):  # an idle replica only serves its weights
                with self._splitter.splitting(groups, request.reach, fill) as run:
                    answer = self._run(self._inbox.open(request.calls[replica]))
                split = run.split
        if replica < len(request.calls) and groups.tokens.rank == 0:
            result = wire.dumps(answer, self._device)
        return Outcome(result, split, groups.sent - attention, self._group.sent - gathered)

    def rest(self) -> None:
        self._release_buffers()
        self._inbox = Inbox(self._device, self._shared)

    def _run(self, call: Call) -> tuple[Any, dict[str, bytes] | None]:
        if call.generators:
            apply_generators(call.generators, self._device)
        self._splitter.expect(call.arguments)
        (_, x), (_, timestep), *named = call.arguments.items()
        with patched(self._patcher, call):
            # ComfyUI's wrappers have run on the host and are stripped, so this is `_forward`,
            # unless a patch has replaced it.
            output = self.skeleton.network(x, timestep, **dict(named))
        return output, read_generators(self._device) if call.generators else None

    def _use(self, index: int) -> None:
        if self.gatherer:
            self.gatherer.use(index)

    def _release_buffers(self) -> None:
        if self.gatherer:
            self.gatherer.close()
            self.gatherer = None

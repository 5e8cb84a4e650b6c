"""One model on one worker: its range of the weights, and a forward over them."""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import Any

import comfy.model_patcher
import torch

from ..brake import Brake
from ..model import wire
from ..model.call import Call, shared_objects
from ..model.merge import WeightPatches
from ..model.skeleton import Skeleton
from ..model.torch_state import apply_generators, read_generators
from ..parallel.gather import Gatherer
from ..parallel.group import Group
from ..parallel.mesh import Mesh, TokenGroups
from ..parallel.shards import Shard
from ..protocol import OUTSIDE, Forward, ModelFile, Outcome
from .inbox import Inbox
from .merging import merged_in_group
from .patching import patched
from .scales import share_scales
from .split import TokenSplitter


class ShardedModel:
    def __init__(self, file: ModelFile, mesh: Mesh, shard: int, brake: Brake) -> None:
        self._brake, self._replica = brake, 0
        self._started: Any = None
        """On a GPU, an event at the start of the latest block."""
        self.skeleton = Skeleton(file)
        self.shards: dict[str, Shard] = {}
        self.gatherer: Gatherer | None = None
        self._mesh, self._group, self._device = mesh, mesh.shard_group(shard), mesh.device
        self.skeleton.model.device = self._device
        self._patcher = comfy.model_patcher.ModelPatcher(
            self.skeleton.model, self._device, self._device, size=1
        )
        self._shared = shared_objects(self.skeleton, self._patcher)
        self._inbox = Inbox(self._device, self._shared)
        for path in self.skeleton.blocks:
            # For the whole block, not by layer: ComfyUI reads some weights without calling theirs.
            block = self.skeleton.network.get_submodule(path)
            block.register_forward_pre_hook(lambda *_, path=path: self._use(path))
        self._splitter = TokenSplitter(self.skeleton)
        share_scales(self.skeleton.network, self._device, self._splitter.sharing_tokens)

    def held_bytes(self, offloaded: bool) -> int:
        return sum(
            len(shard.data) for shard in self.shards.values() if shard.offloaded == offloaded
        )

    @property
    def device_bytes(self) -> int:
        return self.held_bytes(False) + (self.gatherer.buffer_bytes if self.gatherer else 0)

    def store(
        self, unit: str, patches: WeightPatches, offloaded: bool
    ) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that the patches changed."""
        self._release_buffers()
        if unit in self.shards:
            self.shards.pop(unit).detach()
        skeleton, group = self.skeleton, self._sharing(offloaded)
        weights = merged_in_group(skeleton, skeleton.units[unit], patches, group)
        placed = {skeleton.slots[key]: weight for key, weight in weights.items()}
        group = self._mesh.shard_group(1) if unit == OUTSIDE else group
        self.shards[unit] = Shard(placed, group, offloaded)
        skeleton.mapped.forget_pages()
        shapes = {key: weight.recipe.shape for key, weight in weights.items()}
        return {
            k: shape for k, shape in shapes.items() if shape != skeleton.weights[k].recipe.shape
        }

    def place(self, offloaded: Container[str]) -> None:
        self._release_buffers()
        for path in self.skeleton.blocks:
            shard = self.shards.get(path)
            if shard and shard.offloaded != (path in offloaded):
                shard.move(self._sharing(path in offloaded), path in offloaded)

    def forward(self, request: Forward, replica: int, groups: TokenGroups, fill: float) -> Outcome:
        self._replica = replica
        self._inbox.receive(request.parcel)
        travelling = [self.shards[p] for p in self.skeleton.blocks if self.shards[p].travels]
        if self.gatherer is None and travelling:
            self.gatherer = Gatherer(travelling, self._brake)
        sharing = {shard.group for shard in travelling}
        attention, gathered = groups.sent, sum(group.sent for group in sharing)
        result, split = b"", False
        with self.gatherer.forward() if self.gatherer else contextlib.nullcontext():
            if replica < len(request.calls):  # an idle replica only serves its weights
                with self._splitter.splitting(groups, request.reach, fill) as run:
                    answer = self._run(self._inbox.open(request.calls[replica]))
                split = run.split
        if replica < len(request.calls) and groups.tokens.rank == 0:
            result = wire.dumps(answer, self._device)
        gathered = sum(group.sent for group in sharing) - gathered
        return Outcome(result, split, groups.sent - attention, gathered)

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

    def _sharing(self, offloaded: bool) -> Group:
        """All workers share an offloaded block, whatever `shard` is: they share the RAM too."""
        return self._mesh.shard_group(self._mesh.workers) if offloaded else self._group

    def _use(self, path: str) -> None:
        if self._device.type != "cpu":
            # Python stays within two blocks of the GPU, or a cancel would wait for a long queue.
            if self._started is not None:
                self._started.synchronize()
            self._started = torch.get_device_module(self._device).current_stream().record_event()
        self._brake.before_block(self._replica)
        if self.gatherer and self.shards[path].travels:
            self.gatherer.use(self.shards[path])

    def _release_buffers(self) -> None:
        if self.gatherer:
            self.gatherer.close()
            self.gatherer = None

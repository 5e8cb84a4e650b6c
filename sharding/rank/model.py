"""One model on one worker: its range of the weights, and a forward over them."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import comfy.model_patcher
import torch

from ..brake import Brake
from ..errors import PlanError
from ..model import wire
from ..model.call import Call, shared_objects
from ..model.merge import WeightPatches
from ..model.skeleton import PREFIX, Skeleton
from ..model.torch_state import apply_generators, read_generators
from ..parallel.gather import Gatherer
from ..parallel.group import Group
from ..parallel.mesh import Mesh, TokenGroups
from ..parallel.pinned import PinnedRam
from ..parallel.shards import Shard
from ..placement import Home
from ..protocol import Forward, Mergers
from ..shares import Shares, of_group
from . import attention, xfuser
from .compiling import CompiledBlocks
from .inbox import Inbox
from .merging import merged_in_group
from .patching import patched
from .scales import share_scales
from .split import TokenSplitter


class ShardedModel:
    def __init__(self, skeleton: Skeleton, mesh: Mesh, brake: Brake, ram: PinnedRam) -> None:
        self._ram = ram
        self._brake, self._replica = brake, 0
        self._started: Any = None
        """On a GPU, an event at the start of the latest block."""
        self.skeleton = skeleton
        self.shards: dict[str, Shard] = {}
        self.gatherer: Gatherer | None = None
        self._homes: dict[str, Home] = {}
        self._prepared: object = None
        """What the gatherer was made for."""
        self._used: list[str] = []
        self._mesh, self._device = mesh, mesh.device
        skeleton.model.device = self._device
        self._patcher = comfy.model_patcher.ModelPatcher(
            skeleton.model, self._device, self._device, size=1
        )
        self._shared = shared_objects(skeleton, self._patcher)
        self._inbox = Inbox(self._device, self._shared)
        blocks = {path: skeleton.network.get_submodule(path) for path in skeleton.blocks}
        for path, block in blocks.items():
            # For the whole block, not by layer: ComfyUI reads some weights without calling theirs.
            block.register_forward_pre_hook(lambda *_, path=path: self._use(path))
            for part in list(block.modules())[1:] if skeleton.plan is None else ():
                part.register_forward_pre_hook(lambda *_, path=path: self._use_part(path))
        self._compiled = CompiledBlocks(list(blocks.values()))
        self._splitter = TokenSplitter(skeleton.network, skeleton.plan)
        share_scales(skeleton.network, self._device, self._splitter.sharing_tokens)

    def held_bytes(self, offloaded: bool) -> int:
        return sum(
            len(shard.data) for shard in self.shards.values() if shard.offloaded == offloaded
        )

    @property
    def device_bytes(self) -> int:
        return self.held_bytes(False) + (self.gatherer.buffer_bytes if self.gatherer else 0)

    def store(
        self, unit: str, patches: WeightPatches, home: Home, mergers: Mergers
    ) -> dict[str, tuple[int, ...]]:
        """Returns the shapes that the patches changed."""
        self._release_buffers()
        if unit in self.shards:
            self.shards.pop(unit).detach()
        skeleton, merging = self.skeleton, self._mesh.shard_group(mergers.size)
        with skeleton.mapped.reading():
            weights = merged_in_group(
                skeleton, skeleton.units[unit], patches, merging, mergers.ranks
            )
            placed = {skeleton.slots[key]: weight for key, weight in weights.items()}
            self.shards[unit] = Shard(placed, *self._at(home), self._ram)
        self._homes[unit] = home
        shapes = {key: weight.recipe.shape for key, weight in weights.items()}
        return {
            k: shape for k, shape in shapes.items() if shape != skeleton.weights[k].recipe.shape
        }

    def place(self, homes: Mapping[str, Home]) -> None:
        self._release_buffers()
        # Those that free memory go first.
        for path in sorted(homes, key=lambda path: (not homes[path].offloaded, -homes[path].shard)):
            if path in self.shards and self._homes[path] != homes[path]:
                self.shards[path].move(*self._at(homes[path]))
                self._homes[path] = homes[path]

    def forward(
        self, request: Forward, groups: TokenGroups, fill: float | None
    ) -> tuple[bytes, bool, str, tuple[str, ...]]:
        """Returns the first four fields of an `Outcome`."""
        self._replica, self._used = self._mesh.rank // request.degrees.tokens, []
        self._inbox.receive(request.parcel)
        call = request.calls.get(self._replica)  # an idle replica only serves its weights
        self._prepare(request, busy=call is not None)
        if fill is None:
            # NaN shows up code that mixes rows between blocks, where the call can be run again.
            fill = 0.0 if request.reach.patched else math.nan
        answer, split, misfit = None, False, ""
        with self.gatherer.forward(request.one_lap) if self.gatherer else contextlib.nullcontext():
            try:
                if call is not None:
                    answer, split = self._run(self._inbox.open(call), request, groups, fill)
            except PlanError as error:
                misfit = str(error)
        result = wire.dumps(answer, self._device) if answer and groups.tokens.rank == 0 else b""
        used = tuple(dict.fromkeys(self._used))
        in_order = used == tuple(path for path in request.order if path in used)
        return result, split, misfit, () if in_order or self.skeleton.plan else used

    def rest(self) -> None:
        self._release_buffers()
        self._inbox = Inbox(self._device, self._shared)

    def _prepare(self, request: Forward, busy: bool) -> None:
        wanted = (request.order, request.alone, request.alone and busy)
        if wanted != self._prepared:
            self._release_buffers()
            self._prepared = wanted
        travelling = [self.shards[path] for path in request.order if self.shards[path].travels]
        if request.alone:
            held = travelling if busy else []
            travelling = [shard for shard in held if shard.offloaded]
            for shard in held:
                if not shard.offloaded:
                    shard.bind_own()
        if self.gatherer is None and travelling:
            self.gatherer = Gatherer(travelling, self._brake, request.alone)

    def _run(
        self, call: Call, request: Forward, groups: TokenGroups, fill: float
    ) -> tuple[Any, bool]:
        if call.generators:
            apply_generators(call.generators, self._device)
        options = call.arguments["transformer_options"]
        kernel = attention.NOW.kernel = xfuser.kernel_named(request.attention)
        attention.NOW.outer, calls = options.get(attention.OVERRIDE), kernel and kernel.calls
        if kernel or call.compile is not None:
            options[attention.OVERRIDE] = attention.attend
        if call.compile is not None and "sample_sigmas" in options:  # one for each step
            torch._dynamo.maybe_mark_dynamic(options["sample_sigmas"], 0)
        (_, x), (_, timestep), *named = call.arguments.items()
        # The host has run `forward` as far as the entry, unless a patch has replaced it.
        entry = "forward" if f"{PREFIX}forward" in call.objects else self.skeleton.entry
        with (
            self._splitter.splitting(groups, request.reach, fill, call.arguments) as run,
            patched(self._patcher, call, self._compiled.forwards(call.compile)),
        ):
            output = getattr(self.skeleton.network, entry)(x, timestep, **dict(named))
        if kernel and kernel.calls == calls:
            logging.warning(
                "attention=%s is not used: the model or a patch has its own.", request.attention
            )
        return (output, read_generators(self._device) if call.generators else None), run.split

    def _at(self, home: Home) -> tuple[Group, bool, Shares]:
        shares = of_group(home.shares, self._mesh.rank, home.shard)
        in_ram = home.offloaded or self._mesh.rank in home.evicted
        return self._mesh.shard_group(home.shard), in_ram, shares

    def _use(self, path: str) -> None:
        if self._device.type != "cpu":
            # Python stays within two blocks of the GPU, or a cancel would wait for a long queue.
            if self._started is not None:
                self._started.synchronize()
            self._started = torch.get_device_module(self._device).current_stream().record_event()
        self._brake.before_block(self._replica)
        self._used.append(path)
        if self.gatherer and self.shards[path] in self.gatherer:
            self.gatherer.use(self.shards[path])

    def _use_part(self, path: str) -> None:
        """A model with no plan may run a block's parts without calling the block."""
        if not torch.compiler.is_compiling() and self._used[-1:] != [path]:
            self._use(path)

    def _release_buffers(self) -> None:
        if self.gatherer:
            self.gatherer.close()
            self.gatherer = None

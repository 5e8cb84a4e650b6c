"""Runs ComfyUI's own forward on a worker, with the call's patches in place and its tokens split."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.ambient import OnUnlikeCards, apply_generators, drawing_nothing, read_generators
from ...changes.applier import applied
from ...changes.mirror.watch import Edit
from ...monkeypatch.comfyui import without_pinning
from ...parallel.mesh import Mesh
from ...protocol.messages import ComponentCall
from ...split import libraries, xfuser
from ...split.attention_arguments import OPTIONS
from ...split.constraints import PatchConstraints
from ...split.splitter import Forward, SharedRows, Splitter
from ...weights.skeleton import Skeleton
from ...weights.structure import entry_of
from ...worker.component import Assignment, Runner
from ...worker.sharded import ShardedModel
from .assignment import SplitAssignment, assign_split
from .cache import CacheReceiver, shared_objects
from .edits import ModelEdits
from .messages import ForwardInputs, ForwardOutputs, ModelCall


class SplitModel(ShardedModel):
    def __init__(self, skeleton: Skeleton, *more: Any) -> None:
        blocks = {path for path, kind in skeleton.blocks.items() if kind.splits}
        embedders = skeleton.plan.embedders if skeleton.plan else ()
        self.splitter = Splitter(skeleton.network, blocks, skeleton.block_shapes(), embedders)
        super().__init__(skeleton, *more)


class DiffusionRunner(Runner[ForwardInputs, ForwardOutputs]):
    def __init__(self, model: ShardedModel) -> None:
        skeleton = model.skeleton
        self._model = skeleton.model
        self._network = skeleton.network
        self._entry = entry_of(self._network)
        self._device = model.device
        self._fetching_on_demand = model.fetching_on_demand
        self._model.device = self._device
        patcher = comfy.model_patcher.ModelPatcher(
            self._model, load_device=self._device, offload_device=self._device, size=1
        )
        self._shared = shared_objects(
            skeleton.modules, patcher, getattr(self._network, self._entry)
        )
        self._cache = CacheReceiver(self._device, self._shared)
        assert model.splitter
        self._splitter = model.splitter
        self._sharded = model
        self._layers_as_of: object = None
        self._tripwires: Hashable = ()
        self._patcher = patcher
        # Object patches are in place on the model. Stock's method would read the patcher's tables.
        patcher.get_model_object = functools.partial(comfy.utils.get_attr, self._model)
        self._edits = ModelEdits(self._network)
        self._sharers: object = None
        """Stands for the workers that shared this run's latest call."""
        self._sampler = 0

    def assign(self, call: ComponentCall[ForwardInputs], mesh: Mesh) -> SplitAssignment:
        self._tripwires = call.process_state.tripwires
        return assign_split(call, mesh)

    def run(self, inputs: ForwardInputs, assignment: Assignment) -> ForwardOutputs:
        assert isinstance(assignment, SplitAssignment)
        if assignment.rank not in inputs.stale_ranks:
            self._update_cache(inputs)
        groups = assignment.groups
        sharers = (groups.tokens.size, assignment.rows and assignment.rows.members)
        if sharers != self._sharers:
            self._empty_models_caches()  # they may differ among those who now share a call
            self._sharers = sharers
        if assignment.replica not in inputs.calls:
            return ForwardOutputs()
        call = self._cache.open(inputs.calls[assignment.replica])
        if call.sampler != self._sampler:
            self._empty_models_caches()  # they may come from other LoRAs
            self._sampler = call.sampler
        generators = call.generators
        size = _size_of(call)
        kernel = xfuser.kernel_named(inputs.attention)
        kernel_calls = kernel.calls if kernel else 0
        edits: dict[Hashable, Edit] = {}
        layers_as_of = (self._sharded.stores, *call.objects, *call.weight_functions)
        if layers_as_of != self._layers_as_of:
            self._splitter.linears.forget_formats()
            self._layers_as_of = layers_as_of
        constraints = inputs.constraints
        sent_code = [(at, getattr(new, "__code__", type(new))) for at, new in call.code.items()]
        forward = Forward(
            run=functools.partial(self._forward, call, constraints, edits),
            size=size,
            patches=tuple(vars(constraints).values()) if constraints.on_workers else None,
            layers=inputs.layers,
            traces=inputs.traces,
            compile=call.compile,
            replaced_code=(self._tripwires, *sent_code),
            xfuser=kernel,
            shared_rows=SharedRows(assignment.rows, rows=size[0][0]) if assignment.rows else None,
        )
        output, report = self._splitter.run(forward, groups)
        if kernel and kernel.calls == kernel_calls:
            logging.warning(
                "attention=%s is not used: the model or a patch has its own.", inputs.attention
            )

        mirror = self._cache.mirror
        state = mirror.write(edits) if inputs.constraints.on_workers else b""
        state_count = mirror.count if state else None
        if groups.tokens.rank > 0 or (assignment.rows and assignment.rows.rank > 0):
            return ForwardOutputs(split=report, state_count=state_count)
        return ForwardOutputs(
            prediction=serialize.dumps(output, self._device),
            generators=read_generators(self._device) if generators else None,
            state=state,
            state_count=state_count,
            options=self._cache.plain_options,
            split=report,
        )

    def kept(self, question: Any) -> list[Any]:
        return self._cache.answer(question)

    def held(self) -> list[torch.Tensor]:
        return self._cache.store.tensors()

    def end_run(self) -> None:
        self._cache.end_run()
        self._edits.end_run()
        self._splitter.tracer.end_run()
        self._empty_models_caches()

    def _update_cache(self, inputs: ForwardInputs) -> None:
        update = inputs.cache_update
        libraries.guard(update.patches.libraries)
        with ExitStack() as stack:
            if update.patches.data:
                stack.enter_context(self._splitter.unpickling())
            self._cache.update(update)

    def _empty_models_caches(self) -> None:
        """As stock's patcher does after a run. Qwen-Image 2.1 frees its prefix cache on this."""
        self._model.current_patcher = None

    def _forward(
        self,
        call: ModelCall,
        constraints: PatchConstraints,
        edits: dict[Hashable, Edit],
    ) -> Any:
        with ExitStack() as stack:
            if call.generators:
                apply_generators(call.generators, self._device)
            else:
                stack.enter_context(drawing_nothing(self._device))
            if call.on_unlike_cards:
                stack.enter_context(OnUnlikeCards(self._device))
            is_held = constraints.on_workers or call.injections
            stack.enter_context(applied(self._model, call, self._patcher if is_held else None))
            stack.enter_context(without_pinning())
            if constraints.on_workers:
                stack.enter_context(self._edits.taking_edits(edits))
            if call.method or constraints.sees_tokens:  # TeaCache runs a block's norm by itself
                stack.enter_context(self._fetching_on_demand())
            if call.method:
                return getattr(self._network, call.method)(**call.arguments)
            stack.enter_context(self._cache.noting_options(call, edits))
            entry = self._network if call.replaces_forward else getattr(self._network, self._entry)
            (_, x), (_, timestep), *named = call.arguments.items()
            return entry(x, timestep, **dict(named))


def _size_of(call: ModelCall) -> tuple[torch.Size, ...]:
    inputs = [value for name, value in call.arguments.items() if name != OPTIONS]
    return tuple(leaf.shape for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))

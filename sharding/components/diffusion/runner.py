"""Runs ComfyUI's own forward on a worker, with the call's patches in place and its tokens split."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch.utils._pytree import tree_leaves

from ...errors import PatchError, PlanError
from ...model import serialize
from ...model.overrides import overridden
from ...model.structure import entry_of
from ...model.torch_state import apply_generators, read_generators
from ...split import xfuser
from ...split.attention import OPTIONS
from ...split.splitter import Forward, Splitter
from ..base import Assignment, Runner
from ..sharded import ShardedModel
from .cache import CacheReceiver, shared_objects
from .compiling import CompiledBlocks
from .messages import PREFIX, ForwardInputs, ForwardOutputs, ModelCall, Prediction


class DiffusionRunner(Runner[ForwardInputs, ForwardOutputs]):
    def __init__(self, model: ShardedModel) -> None:
        skeleton = model.skeleton
        self._model = skeleton.model
        self._network = skeleton.network
        self._entry = entry_of(self._network)
        self._device = model.device
        self._fetching_on_demand = model.fetching_on_demand
        self._model.device = self._device
        self._patcher = comfy.model_patcher.ModelPatcher(
            self._model, load_device=self._device, offload_device=self._device, size=1
        )
        self._shared = shared_objects(skeleton, self._patcher)
        self._cache = CacheReceiver(self._device, self._shared)
        self._compiled = CompiledBlocks([self._network.get_submodule(p) for p in skeleton.blocks])
        self._splitter = Splitter(skeleton, self._device)
        self._token_workers = 0
        """How many workers shared the tokens of this run's latest call."""

    def run(self, inputs: ForwardInputs, assignment: Assignment) -> ForwardOutputs:
        self._cache.update(inputs.cache_update)
        groups = assignment.groups
        if groups.tokens.size != self._token_workers:
            self._empty_models_caches()  # they may differ among those who now share the tokens
            self._token_workers = groups.tokens.size
        if assignment.replica not in inputs.calls:
            return ForwardOutputs()
        serialized = inputs.calls[assignment.replica]
        unused = [self._cache.open(serialized)]
        generators = unused[0].generators
        kernel = xfuser.kernel_named(inputs.attention)
        kernel_calls = kernel.calls if kernel else 0

        def run(compiles: bool) -> Any:
            return self._forward(unused.pop() if unused else self._cache.open(serialized), compiles)

        forward = Forward(
            run=run,
            size=_size_of(unused[0]),
            constraints=inputs.constraints,
            asks_to_compile=unused[0].compile is not None,
            trusts_plan=inputs.trusts_plan,
            xfuser=kernel,
        )
        try:
            output, report = self._splitter.run(forward, groups)
        except PlanError as error:
            return ForwardOutputs(mismatch=str(error))
        if kernel and kernel.calls == kernel_calls:
            logging.warning(
                "attention=%s is not used: the model or a patch has its own.", inputs.attention
            )
        if groups.tokens.rank > 0:
            return ForwardOutputs(split=report)
        prediction = Prediction(output, read_generators(self._device) if generators else None)
        return ForwardOutputs(serialize.dumps(prediction, self._device), split=report)

    def end_run(self) -> None:
        self._cache = CacheReceiver(self._device, self._shared)
        self._empty_models_caches()

    def _empty_models_caches(self) -> None:
        """As stock's patcher does after a run. Qwen-Image 2.1 frees its prefix cache on this."""
        self._model.current_patcher = None

    def _forward(self, call: ModelCall, compiles: bool) -> Any:
        if call.generators:
            apply_generators(call.generators, self._device)
        # A patch's cache would never be unpinned, since its node's clean-up runs in ComfyUI.
        never_pinning = overridden(comfy.model_management, MAX_PINNED_MEMORY=-1)
        with self._patched(call, compiles), never_pinning:
            if call.method:
                with self._fetching_on_demand():
                    return getattr(self._network, call.method)(**call.arguments)
            options = call.arguments[OPTIONS]
            if compiles and "sample_sigmas" in options:  # one for each step
                torch._dynamo.maybe_mark_dynamic(options["sample_sigmas"], 0)
            # The host has run `forward` as far as the entry, unless a patch has replaced it.
            entry = "forward" if f"{PREFIX}forward" in call.objects else self._entry
            (_, x), (_, timestep), *named = call.arguments.items()
            return getattr(self._network, entry)(x, timestep, **dict(named))

    @contextmanager
    def _patched(self, call: ModelCall, compiles: bool) -> Iterator[None]:
        """Puts the call's object patches, weight functions and injections in place."""
        model = self._model
        with ExitStack() as undo:
            for block, forward in self._compiled.forwards(
                call.compile if compiles else None
            ).items():
                _set(undo, block, "forward", forward)
            for path, value in call.objects.items():
                _set(undo, model, path, value)
            for key, functions in call.weight_functions.items():
                _set(undo, model, f"{key}_function", functions)
            if call.force_cast:
                for module in model.modules():
                    if hasattr(module, "comfy_cast_weights"):
                        _set(undo, module, "comfy_force_cast_weights", True)
                        _set(undo, module, "comfy_cast_weights", True)
            for name, injections in call.injections.items():
                self._inject(undo, name, injections)
            yield

    def _inject(self, undo: ExitStack, name: str, injections: list[Any]) -> None:
        before = dict(vars(self._model))
        for injection in injections:
            injection.inject(self._patcher)
            undo.callback(injection.eject, self._patcher)
        if any(before.get(key) is not value for key, value in vars(self._model).items()):
            raise PatchError(
                f"The injection {name!r} changes the model outside its diffusion model, where "
                "the workers cannot honour it. Use the stock loader with that node."
            )


def _size_of(call: ModelCall) -> tuple[torch.Size, ...]:
    inputs = [value for name, value in call.arguments.items() if name != OPTIONS]
    return tuple(leaf.shape for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))


def _set(undo: ExitStack, root: Any, path: str, value: Any) -> None:
    before = comfy.utils.set_attr(root, path, value)
    undo.callback(comfy.utils.set_attr, root, path, before)

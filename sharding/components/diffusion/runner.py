"""Runs ComfyUI's own forward on a worker, with the call's patches in place and its tokens split."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_patcher
import comfy.utils
import torch

from ...errors import PatchError, PlanError
from ...model import serialize
from ...model.structure import entry_of
from ...model.torch_state import apply_generators, read_generators
from ...parallel.mesh import TokenGroups
from ...split import xfuser
from ...split.attention import OVERRIDE
from ...split.hooks import OPTIONS, TokenSplitter
from ...split.scales import share_scales
from ..base import Assignment, Runner
from ..sharded import ShardedModel
from .cache import CacheReceiver, shared_objects
from .compiling import CompiledBlocks
from .messages import PREFIX, ForwardInputs, ForwardOutputs, ModelCall, Prediction

FILL = math.nan
"""The value of the other workers' tokens between blocks. NaN shows up code that mixes tokens there,
and the call is then run again without the split."""
FILL_UNDER_PATCHES = 0.0
"""A call with a patch cannot be run again."""


class DiffusionRunner(Runner[ForwardInputs, ForwardOutputs]):
    def __init__(self, model: ShardedModel) -> None:
        skeleton = model.skeleton
        self._model = skeleton.model
        self._network = skeleton.network
        self._entry = entry_of(self._network)
        self._device = model.device
        self._model.device = self._device
        self._patcher = comfy.model_patcher.ModelPatcher(
            self._model, load_device=self._device, offload_device=self._device, size=1
        )
        self._shared = shared_objects(skeleton, self._patcher)
        self._cache = CacheReceiver(self._device, self._shared)
        self._compiled = CompiledBlocks([self._network.get_submodule(p) for p in skeleton.blocks])
        self._splitter = TokenSplitter(self._network, skeleton.plan)
        share_scales(self._network, self._device, self._splitter.sharing_tokens)

    def run(self, inputs: ForwardInputs, assignment: Assignment) -> ForwardOutputs:
        self._cache.update(inputs.cache_update)
        if assignment.replica not in inputs.calls:
            return ForwardOutputs()
        call = self._cache.open(inputs.calls[assignment.replica])
        if call.generators:
            apply_generators(call.generators, self._device)
        try:
            output, was_split = self._forward(call, inputs, assignment.groups)
        except PlanError as error:
            return ForwardOutputs(mismatch=str(error))
        if assignment.groups.tokens.rank > 0:
            return ForwardOutputs(was_split=was_split)
        generators = read_generators(self._device) if call.generators else None
        prediction = serialize.dumps(Prediction(output, generators), self._device)
        return ForwardOutputs(prediction, was_split=was_split)

    def end_run(self) -> None:
        self._cache = CacheReceiver(self._device, self._shared)

    def _forward(
        self, call: ModelCall, inputs: ForwardInputs, groups: TokenGroups
    ) -> tuple[Any, bool]:
        """Returns the output, and whether the tokens were split."""
        options = call.arguments[OPTIONS]
        kernel = xfuser.kernel_named(inputs.attention)
        kernel_calls = kernel.calls if kernel else 0
        fill = FILL_UNDER_PATCHES if inputs.constraints.on_workers else FILL
        (_, x), (_, timestep), *named = call.arguments.items()
        # The host has run `forward` as far as the entry, unless a patch has replaced it.
        entry = "forward" if f"{PREFIX}forward" in call.objects else self._entry
        with (
            self._splitter.splitting(groups, inputs.constraints, fill, options, kernel) as forward,
            self._patched(call),
        ):
            if kernel or call.compile is not None:
                options[OVERRIDE] = self._splitter.router.override
            if call.compile is not None and "sample_sigmas" in options:  # one for each step
                torch._dynamo.maybe_mark_dynamic(options["sample_sigmas"], 0)
            output = getattr(self._network, entry)(x, timestep, **dict(named))
        if kernel and kernel.calls == kernel_calls:
            logging.warning(
                "attention=%s is not used: the model or a patch has its own.", inputs.attention
            )
        return output, forward.was_split

    @contextmanager
    def _patched(self, call: ModelCall) -> Iterator[None]:
        """Puts the call's object patches, weight functions and injections in place."""
        model = self._model
        with ExitStack() as undo:
            for block, forward in self._compiled.forwards(call.compile).items():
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


def _set(undo: ExitStack, root: Any, path: str, value: Any) -> None:
    before = comfy.utils.set_attr(root, path, value)
    undo.callback(comfy.utils.set_attr, root, path, before)

"""Computes a VAE's calls on one worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import comfy.model_management
from torch import Tensor

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...changes.applier import applied
from ...tensors import heap
from ...worker.component import Assignment, Runner
from ...worker.sharded import ShardedModel
from . import own_tiles
from .messages import VAECall, VAEResult, Way
from .strip_runner import NoStrips, StripRunner


class VAERunner(Runner[VAECall, VAEResult]):
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._network = model.skeleton.network
        self._strips = StripRunner(model)

    def run(self, inputs: VAECall, assignment: Assignment) -> VAEResult:
        device = self._model.device
        args, kwargs, changes = serialize.loads(inputs.arguments, device)
        workers = assignment.group
        rank = assignment.rank
        sent = serialize.loads(inputs.pieces[rank], device)
        pieces = [piece.movedim(inputs.channel_dim, 1) for piece in sent]

        def compute(piece: Tensor) -> Any:
            # A network that is told the device takes its input from RAM, chunk by chunk.
            piece = piece if "device" in kwargs else piece.to(device)
            return getattr(self._network, inputs.method)(piece, *args, **kwargs)

        obstacle = ""
        if inputs.generators:
            apply_generators(inputs.generators, device)
        # Strips would gain a few percent by it, but its holes can double their peak.
        reusing = contextlib.nullcontext() if inputs.way is Way.STRIPS else heap.reusing(device)
        with reusing, applied(self._network, changes):
            try:
                if inputs.way is Way.STRIPS:
                    outputs = [
                        self._strips.run(inputs, compute, pieces[0], workers, (args, kwargs))
                    ]
                elif inputs.way is Way.OWN_TILES:
                    outputs, has_tiles = own_tiles.run(
                        self._model, inputs.method, compute, pieces[0], workers
                    )
                    obstacle = "" if has_tiles else "it takes all of its input at once"
                else:
                    outputs = self._apart(compute, pieces)
            except NoStrips as error:
                return VAEResult(obstacle=str(error))
            except Exception as error:
                # In strips all workers have stopped in step, and apart they need not.
                if inputs.way is Way.OWN_TILES or not comfy.model_management.is_oom(error):
                    raise
                return VAEResult(ran_out_of_memory=True)
        generators = read_generators(device) if inputs.generators else {}
        return VAEResult(serialize.dumps(outputs, serialize.NO_DEVICE), generators, obstacle)

    def _apart(self, compute: Callable[[Tensor], Any], pieces: list[Tensor]) -> list[Any]:
        """With no exchange, any layer can stop for a cancel."""
        with contextlib.ExitStack() as hooks:
            for module in self._network.modules():
                if hasattr(module, "comfy_cast_weights"):
                    hooks.enter_context(module.register_forward_pre_hook(self._before_layer))
            outputs = map(compute, pieces)
            return [each.cpu() if isinstance(each, Tensor) else each for each in outputs]

    def _before_layer(self, *_: object) -> None:
        self._model.stop_if_cancelled()

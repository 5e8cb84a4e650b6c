"""Stands in for the network of one of stock's `CLIP`s, and has the workers compute it.

Tokenizing, clip skip, hooks and their schedules stay stock's code, in this process.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.verdict import StockIsFaster
from ...checkpoint.header import refuse
from ...host.progress import doing
from ...host.remote import BorrowedRun, Remote
from ...layout import Layout
from ...monkeypatch import StandIn, on_instance
from ...planner.inputs import Workload
from ...protocol.messages import Serialized
from .component import EncoderCall

log = logging.getLogger("shardweave")

_STAGES = {"encode_token_weights": "text encoding", "generate": "text generation"}
"""The methods of a `cond_stage_model` that compute."""
_VISION = re.compile(r"\.(visual|vision_model)\.")
_WIDENED = 3
"""A block's largest matrix in float32, with its copies, over the block's bytes in FP8."""
_STATES_IN_A_BLOCK = 32
"""A block's activations, in hidden states."""


_Result = Serialized[Any] | None


class RemoteEncoder(Remote[Serialized[EncoderCall], _Result]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._latest_jobs: dict[str, bool] = {}
        """For the last two jobs that have used it, by their ids, whether it generated in them."""

    def layout_for(self, layout: Layout) -> Layout:
        return Layout(layout.devices, shard=1, offload=layout.offload)

    def begin(self, patcher: Any, owner: Any) -> EncodingRun:
        return EncodingRun(self, patcher)

    def prefers_stock(self, patcher: Any, method: str, args: Any) -> StockIsFaster | None:
        """Workers that take turns generate no faster than one card, and they lack stock's CUDA
        graphs, which need dynamic VRAM. Such an encoder's prompts are left to stock too, until a
        job has passed without generating. Otherwise each job would load it twice."""
        job = self.weights.runtime.job.id
        jobs = self._latest_jobs
        jobs[job] = jobs.get(job) or method == "generate" or any(map(_has_seed, args))
        self._latest_jobs = dict([*jobs.items()][-2:])
        was_with_stock = self.weights.is_with_stock
        self.weights.is_with_stock = any(self._latest_jobs.values()) and self._fits(patcher)
        if not self.weights.is_with_stock:
            return None
        reason = f"{self.skeleton.mapped.name} generates on one card, where that is fastest."
        if not was_with_stock:
            log.info("Shardweave: %s", reason)
        return StockIsFaster(reason)

    def _fits(self, patcher: Any) -> bool:
        """Whether stock would hold all of it on a card of the layout. It cannot read a GGUF."""
        device = patcher.load_device
        sizes = self.weights.sizes
        room: float = comfy.model_management.maximum_vram_for_weights(device)
        return (
            device.type != "cpu"
            and str(device) in self.weights.layout.devices
            and all(mapped.container != "gguf" for mapped in self.skeleton.files)
            and sizes.outside + sum(sizes.blocks) <= room
        )


class EncodingRun(BorrowedRun[Serialized[EncoderCall], _Result]):
    def start(self, take_back: Callable[[], dict[str, torch.Tensor]]) -> None:
        options = self.weights.component.call.arguments.get("model_options", {})
        if options.get("load_device") == torch.device("cpu"):
            raise self.own_fault("Its loader has device=cpu.", "Set device=default there.")
        super().start(take_back)

    def stand_in(self) -> None:
        methods = (method for method in _STAGES if hasattr(self.network, method))
        stand_ins = {method: StandIn(self._compute, method) for method in methods}
        self.undo.enter_context(on_instance(self.network, **stand_ins))

    def _compute(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.or_stock(
            lambda: self._on_workers(method, *args, **kwargs),
            lambda: self.stocks(method)(*args, **kwargs),
        )

    def _on_workers(self, method: str, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_vision(tokens)
        if kwargs.get("mtp"):
            self._require_no_drafts()
        stage = _STAGES[method]
        with self.running(self._workload(method, tokens)) as schedule, doing(stage.capitalize()):
            call = EncoderCall(method, (tokens, *args), kwargs, self.changes())
            [first, *_] = self.call(schedule, serialize.dumps(call, self.device), stage=stage)
            self._report_streaming()
        assert first.outputs is not None
        result = serialize.loads(first.outputs, self.device)
        self.require_whole_file(result)
        return result

    def _check_vision(self, tokens: Any) -> None:
        """Stock would read the image with weights that it has never set."""
        skeleton = self.skeleton
        tower = [block for block in skeleton.blocks if _VISION.search(block)]
        has_image = any(isinstance(leaf, str) and leaf == "image" for leaf in tree_leaves(tokens))
        if has_image and tower and all(map(skeleton.lacks, tower)):
            remedy = (
                "Use a file that has one, or no image. Qwen2.5-VL's GGUF takes it from a file "
                "beside it, whose name holds the model's and 'mmproj'."
            )
            refuse(skeleton.mapped.path, "has no vision tower to read an image with", remedy)

    def _require_no_drafts(self) -> None:
        """Multi-token prediction reads the head's weight on every worker, and shapes its drafts by
        its own timings, which would take the workers out of step."""
        has_head = any(path.split(".")[-1] == "mtp" for path in self.skeleton.modules)
        if has_head and self.layout.workers > 1:
            raise self.own_fault("It predicts several tokens at once, which workers cannot share.")

    def _workload(self, method: str, tokens: Any) -> Workload:
        sizes = self.weights.sizes
        count = len(tree_leaves(tokens)) // 2  # each has a weight
        states = _STATES_IN_A_BLOCK + len(sizes.blocks)  # some encoders keep each block's output
        needed = (
            _WIDENED * max(sizes.blocks) + count * sizes.width * states * sizes.compute_itemsize
        )
        if method == "generate":  # the head is widened whole
            needed += sizes.largest_layer * sizes.compute_itemsize
        if stocks_estimate := getattr(self.network, "memory_estimation_function", None):
            needed = max(needed, stocks_estimate(tokens, device=self.device))
        return Workload(tokens=count, piece_bytes=needed)

    def _report_streaming(self) -> None:
        placement = self.weights.placement
        if placement.offloaded and self.layout.offload != "cpu":
            self.notify(
                "It does not fit beside the other models, so a part of it is fetched from RAM for "
                "each prompt, which is slower.",
                "A smaller file of it, or of the diffusion model, would fit.",
                details=f"{len(placement.offloaded)} of its {len(placement.blocks)} layers "
                "stream from RAM.",
            )


def _has_seed(tokens: Any) -> bool:
    """The encoders for music generate codes as they encode, and their tokens hold the seed."""
    return isinstance(tokens, dict) and ("seed" in tokens or any(map(_has_seed, tokens.values())))

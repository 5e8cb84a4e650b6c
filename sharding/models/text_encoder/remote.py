"""The `CLIP` that our loaders give: stock's, with its network on the workers.

Tokenizing, clip skip, hooks and their schedules stay stock's code, in this process.
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from torch.utils._pytree import tree_leaves

from ...changes import serialize
from ...changes.snapshot import Snapshot
from ...checkpoint.header import refuse
from ...host.job import Notice
from ...host.patcher import WorkerPatcher
from ...host.progress import doing
from ...host.remote import Remote, weakly
from ...host.runtime import Runtime
from ...layout import Layout
from ...planner.inputs import Workload
from ...protocol.messages import Serialized
from ...weights import dynamic_vram
from ...weights.skeleton import Skeleton
from .component import EncoderCall, TextEncoder

_STAGES = {"encode_token_weights": "text encoding", "generate": "text generation"}
"""The methods of a `cond_stage_model` that compute."""
_VISION = re.compile(r"\.(visual|vision_model)\.")
_WIDENED = 3
"""A block's largest matrix in float32, with its copies, over the block's bytes in FP8."""
_STATES_IN_A_BLOCK = 32
"""A block's activations, in hidden states."""


def load_clip(runtime: Runtime, component: TextEncoder, layout: Layout) -> Any:
    """Reads the files' headers and tokenizers. None for a checkpoint with no text encoder."""
    device = comfy.model_management.get_torch_device()
    component = replace(component, dynamic_vram=dynamic_vram.is_on(device))
    if (built := component.build_with_clip()) is None:
        return None
    skeleton, clip = built
    remote = RemoteEncoder(runtime, component, skeleton, layout, device)
    clip.patcher = WorkerPatcher.in_place_of(clip.patcher, remote)
    return clip


class RemoteEncoder(Remote[Serialized[EncoderCall], Serialized[Any] | None]):
    def __init__(
        self,
        runtime: Runtime,
        component: TextEncoder,
        skeleton: Skeleton,
        layout: Layout,
        device: torch.device,
    ) -> None:
        layout = Layout(layout.devices, shard=1, offload=layout.offload)
        super().__init__(runtime, component, skeleton, layout, device)
        self._component = component
        self._sizes = skeleton.sizes(layout)
        network = skeleton.network
        for method in _STAGES:
            if hasattr(network, method):
                setattr(network, method, functools.partial(weakly(self._compute), method))
        # Stock would evict the diffusion model by it, for memory that only the workers need.
        self._stocks_estimate = getattr(network, "memory_estimation_function", None)
        vars(network)["memory_estimation_function"] = lambda *_, **__: 0
        self._snapshot = Snapshot(network, "cond_stage_model")

    def load_stock(self) -> Any:
        return self._component.load_stock({}).patcher

    def _compute(self, method: str, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_vision(tokens)
        if kwargs.get("mtp") and not self._may_draft():
            kwargs["mtp"] = False
        patcher = self.loaded_patcher()
        stage = _STAGES[method]
        with self.running(self._workload(method, tokens)) as schedule, doing(stage.capitalize()):
            call = EncoderCall(
                method=method,
                args=(tokens, *args),
                kwargs=kwargs,
                attributes=self._snapshot.plain_values(),
                force_cast=not patcher
                or (patcher.force_cast_weights and not patcher.follows_dynamic_vram),
            )
            [first, *_] = self.weights.call(
                schedule, serialize.dumps(call, self.device), stage=stage
            )
            self._report_streaming()
        assert first.outputs is not None
        return serialize.loads(first.outputs, self.device)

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

    def _may_draft(self) -> bool:
        """Multi-token prediction reads the head's weight on every worker, and shapes its drafts by
        its own timings, which would take the workers out of step."""
        has_head = any(path.split(".")[-1] == "mtp" for path in self.skeleton.modules)
        if has_head and self.layout.workers > 1:
            slowdown = (
                "Multi-token prediction is off, so a seed may draw another text than stock's."
            )
            self.notify(slowdown, "Use the stock loader, or a layout with one device.")
            return False
        return True

    def _workload(self, method: str, tokens: Any) -> Workload:
        sizes = self._sizes
        count = len(tree_leaves(tokens)) // 2  # each has a weight
        states = _STATES_IN_A_BLOCK + len(sizes.blocks)  # some encoders keep each block's output
        needed = (
            _WIDENED * max(sizes.blocks) + count * sizes.width * states * sizes.compute_itemsize
        )
        if method == "generate":  # the head is widened whole
            needed += sizes.largest_layer * sizes.compute_itemsize
        if self._stocks_estimate:
            needed = max(needed, self._stocks_estimate(tokens, device=self.device))
        return Workload(rows=(1,), tokens=count, row_bytes=needed)

    def _report_streaming(self) -> None:
        placement = self.weights.placement
        if placement.offloaded and self.layout.offload != "cpu":
            slowdown = (
                f"{len(placement.offloaded)} of its {len(placement.blocks)} layers do not fit "
                "beside the other models, and stream from RAM."
            )
            remedy = "A smaller variant of it, or of the diffusion model, would fit."
            file = self.skeleton.mapped.name
            self._runtime.job.notify(Notice(file, slowdown, remedy, file=file))

"""Describes ComfyUI's model and its calls in the planner's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..costs import Sizes, TokenSplit, Work, width_of
from ..layout import XFUSER_KERNELS, Layout
from ..model.call import Call
from ..model.skeleton import Skeleton
from ..model.structure import quantizes_input
from ..plans.vocabulary import reach
from ..protocol import OUTSIDE
from .rows import batch_of, divisible_rows


def sizes_of(skeleton: Skeleton, layout: Layout) -> Sizes:
    item = skeleton.model.get_dtype_inference().itemsize
    rounds_coarsely = item < 4 or any(map(quantizes_input, skeleton.network.modules()))
    keys = (key for path in skeleton.blocks for key in skeleton.units[path])
    shapes = [skeleton.weights[key].recipe.shape for key in keys]
    return Sizes(
        blocks=tuple(map(skeleton.unit_bytes, skeleton.blocks)),
        outside=skeleton.unit_bytes(OUTSIDE),
        parameters=sum(map(math.prod, shapes)) or 1,
        width=width_of(shapes),
        heads=reach(skeleton.network, skeleton.plan.heads) if skeleton.plan else 1,
        item=1 if layout.wire == "fp8" else item,
        compute_item=item,
        ring_merges=layout.attention in XFUSER_KERNELS or not rounds_coarsely,
        largest_layer=max(math.prod(weight.recipe.shape) for weight in skeleton.weights.values()),
    )


def work_of(skeleton: Skeleton, calls: Sequence[Call], together: bool, split: TokenSplit) -> Work:
    """With `together`, each call's rows stay on one replica."""
    rows = tuple(1 if together else divisible_rows(call) for call in calls)
    pairs = list(zip(calls, rows, strict=True))
    return Work(
        rows,
        tokens=max(_tokens(skeleton, call) for call in calls),
        batch=max(batch_of(call) // parts for call, parts in pairs),
        split=split,
        row_bytes=max(_activation_bytes(skeleton, call) / parts for call, parts in pairs),
    )


def batch_of_two(skeleton: Skeleton, whole: bool) -> Work:
    """A prompt and a negative prompt, of some size. With `whole`, one worker computes both."""
    side = 256
    return Work(
        rows=(1,) if whole else (2,),
        tokens=side**2 // _patch_area(skeleton),
        batch=2 if whole else 1,
        split=TokenSplit.ANY if skeleton.plan and not whole else TokenSplit.NONE,
        row_bytes=float(skeleton.model.memory_required([2 if whole else 1, 1, side, side])),
    )


def _patch_area(skeleton: Skeleton) -> int:
    """How many of the latent's positions make one token."""
    network = skeleton.network
    patch = getattr(network, "patch_size", None) or getattr(network, "patch_spatial", 1)
    return int(patch**2 if isinstance(patch, int) else math.prod(patch))


def _shapes(value: Any) -> list[Any]:
    return [leaf.shape for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _latent(call: Call) -> Any:
    return _shapes(next(iter(call.arguments.values())))[0]


def _tokens(skeleton: Skeleton, call: Call) -> int:
    """Near enough: those of the latent, of its references and of the prompt."""
    latents = [_latent(call), *_shapes(call.arguments.get("ref_latents"))]
    words = sum(shape[-2] for shape in _shapes(call.arguments.get("context")) if len(shape) > 2)
    return int(sum(math.prod(shape[2:]) for shape in latents) // _patch_area(skeleton) + words)


def _activation_bytes(skeleton: Skeleton, call: Call) -> float:
    """ComfyUI's own estimate, with the inputs that it counts, such as references."""
    model = skeleton.model
    shapes = {name: _shapes(call.arguments.get(name)) for name in model.memory_usage_factor_conds}
    return float(model.memory_required(_latent(call), shapes))

"""Describes the diffusion model's calls to the planner, and divides their rows as it chooses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...changes.serialize import opaque_objects
from ...layout.shares import divide_evenly
from ...planner.inputs import TokenSplit, Workload
from ...split.constraints import PatchConstraints
from ...weights.skeleton import Skeleton
from .messages import ModelCall

_OPTIONS = "transformer_options"
_FOR_EACH_CHUNK = ("cond_or_uncond", "uuids")


def workload_of(
    skeleton: Skeleton, model: Any, call: ModelCall, constraints: PatchConstraints, may_gather: bool
) -> Workload:
    """`model` is the patcher's own, since a node may have changed its estimate of memory."""
    pieces = _pieces(call)
    return Workload(
        pieces=(pieces,),
        tokens=_tokens(skeleton, call),
        piece_rows=_batch_size(call) // pieces,
        may_trace=not constraints.on_workers,
        is_compiled=call.compile is not None,
        splits_batch=bool(constraints.needs_all_rows) and pieces > 1,
        split=TokenSplit.ANY if skeleton.splits_tokens else TokenSplit.NONE,
        piece_bytes=_activation_bytes(model, call) / pieces,
        may_gather=may_gather,
        counts_tokens=skeleton.plan is not None,
    )


def batch_of_two(skeleton: Skeleton, model: Any, may_gather: bool) -> Workload:
    """The workload of a prompt and a negative prompt. Callers scale its arbitrary size."""
    side = 256
    return Workload(
        pieces=(2,),
        tokens=side**2 // _patch_area(skeleton),
        split=TokenSplit.ANY if skeleton.splits_tokens else TokenSplit.NONE,
        piece_bytes=float(model.memory_required([1, 1, side, side])),
        may_gather=may_gather,
        counts_tokens=skeleton.plan is not None,
    )


def split_rows(call: ModelCall, parts: int) -> list[ModelCall]:
    if parts == 1:
        return [call]
    pieces = _pieces(call)
    size = _batch_size(call) // pieces
    ranges = divide_evenly(pieces, parts)
    return [_take_rows(call, range(own.start * size, own.stop * size)) for own in ranges]


def join_rows(outputs: Sequence[Any]) -> Any:
    """Joins the outputs of `split_rows`' parts. A model with sound gives several tensors."""
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *parts: torch.cat(parts), *outputs)


def _pieces(call: ModelCall) -> int:
    """Into how many pieces the batch can be cut. It stays in one unless every tensor has a row for
    each of the batch's, or a single row for all. Stable Video Diffusion has a row for each frame,
    and a clip's frames stay together."""
    rows = _batch_size(call)
    frames = int(call.arguments.get("num_video_frames") or 1)
    is_plain = all(len(tensor) in (1, rows) for tensor in _tensors(call))
    if not is_plain or rows % frames or any(opaque_objects(_inputs(call), "")):
        return 1
    return rows // frames


def _take_rows(call: ModelCall, own: range) -> ModelCall:
    rows = _batch_size(call)

    def take(tensor: Tensor) -> Tensor:
        return tensor[own.start : own.stop] if tensor.ndim and len(tensor) == rows else tensor

    options = dict(call.arguments.get(_OPTIONS, {}))
    for name in _FOR_EACH_CHUNK:
        if chunks := options.get(name):
            options[name] = [chunks[row * len(chunks) // rows] for row in own]
    taken = tree_map_only(Tensor, take, _inputs(call))
    return replace(call, arguments={**call.arguments, **taken, _OPTIONS: options})


def _inputs(call: ModelCall) -> dict[str, Any]:
    return {name: value for name, value in call.arguments.items() if name != _OPTIONS}


def _tensors(call: ModelCall) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(_inputs(call)) if isinstance(leaf, Tensor) and leaf.ndim]


def _batch_size(call: ModelCall) -> int:
    return len(_tensors(call)[0])


def _patch_area(skeleton: Skeleton) -> int:
    """How many of the latent's positions make one token."""
    network = skeleton.network
    sizes = (getattr(network, name, None) for name in ("patch_size", "patch_spatial", "patch"))
    patch = next(filter(None, sizes), 1)
    return int(patch**2 if isinstance(patch, int) else math.prod(patch))


def _shapes(value: Any) -> list[Any]:
    return [leaf.shape for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _tracks(call: ModelCall) -> list[Any]:
    """The shape of the latent, and that of its sound."""
    return _shapes(next(iter(call.arguments.values())))


def _tokens(skeleton: Skeleton, call: ModelCall) -> int:
    """The tokens of the latent, of its references and of the prompt, near enough."""
    latents = [_tracks(call)[0], *_shapes(call.arguments.get("ref_latents"))]
    words = sum(shape[-2] for shape in _shapes(call.arguments.get("context")) if len(shape) > 2)
    return int(sum(math.prod(shape[2:]) for shape in latents) // _patch_area(skeleton) + words)


def _activation_bytes(model: Any, call: ModelCall) -> float:
    """ComfyUI's own estimate, with the inputs that it counts, such as references."""
    shapes = {name: _shapes(call.arguments.get(name)) for name in model.memory_usage_factor_conds}
    latent, *others = tracks = _tracks(call)
    if others:  # the estimate expects a video and its sound packed as the sampler packs them
        latent = (latent[0], 1, sum(math.prod(track[1:]) for track in tracks))
    return float(model.memory_required(latent, shapes))

"""Keeps the scale of quantized activations the same on all workers that share a batch.

A layer with no stored input scale may take one from its input's largest value, as NVFP4 does. On
a worker that is the largest of its own rows and tokens only. So the input gets one more token,
which holds the largest of all workers', and is dropped from the output. That serves any format.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from torch import Tensor

from ..parallel.group import Group
from ..weights.structure import quantizes_input

_BY_BATCH = weakref.WeakKeyDictionary[torch.nn.Module, bool]()


def with_common_scale(
    layer: torch.nn.Module, forward: Callable[[Tensor], Tensor], own: Tensor, group: Group
) -> Tensor:
    """Runs a layer's `forward` on this worker's tokens."""
    if not needs_common_scale(layer, own.device):
        return forward(own)
    return with_peak(forward, peak_of(own, group), own)


def peak_of(own: Tensor, *groups: Group) -> Tensor:
    """Each feature's largest size in those groups. A layer may weight its features before it takes
    the scale, so one number would not do."""
    tokens = own.flatten(0, -2)
    peak = tokens.abs().amax(0) if len(tokens) else tokens.new_zeros(tokens.shape[1])
    for group in groups:
        peaks = peak.new_empty((group.size, len(peak)))
        group.all_gather(peaks, peak).wait()
        peak = peaks.amax(0)
    return peak


def with_peak(forward: Callable[..., Tensor], peak: Tensor, own: Tensor, *more: Any) -> Tensor:
    return torch.unflatten(forward(_appended(own, peak), *more)[:-1], 0, own.shape[:-1])


def scales_by_batch(network: torch.nn.Module) -> bool:
    """Whether a row's result depends on the other rows, through a layer's scale."""
    if network not in _BY_BATCH:
        cpu = torch.device("cpu")
        _BY_BATCH[network] = any(needs_common_scale(layer, cpu) for layer in network.modules())
    return _BY_BATCH[network]


def needs_common_scale(layer: Any, device: torch.device) -> bool:
    return _quantizes_with_no_scale(layer) and _scale_spans_tokens(layer.layout_type, device)


def _appended(own: Tensor, token: Tensor) -> Tensor:
    return torch.cat([own.flatten(0, -2), token.unsqueeze(0)])


def _quantizes_with_no_scale(layer: Any) -> bool:
    has_layout = getattr(layer, "layout_type", None) is not None
    if (
        not (has_layout and quantizes_input(layer))
        or getattr(layer, "input_scale", None) is not None
    ):
        return False
    # An integer format's kernel takes a scale for each token.
    return bool(QUANT_ALGOS[layer.quant_format].get("quantize_input", True))


@functools.cache
def _scale_spans_tokens(layout: str, device: torch.device) -> bool:
    tokens = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    louder = torch.cat([tokens[:-1], tokens[-1:] * 37])
    one, other = (QuantizedTensor.from_float(x, layout, scale=None) for x in (tokens, louder))
    return not torch.equal(one.dequantize()[0], other.dequantize()[0])

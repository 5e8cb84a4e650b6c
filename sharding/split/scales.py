"""Keeps the scale of quantized activations the same on all workers that share the tokens.

A layer with no stored input scale may take one from its input's largest value, as NVFP4 does. On
a worker that is the largest of its own tokens only. So the input gets one more token, which holds
the largest of all workers', and which is dropped from the output. No format needs code for this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..parallel.group import Group
from ..weights.structure import quantizes_input


def with_common_scale(
    layer: torch.nn.Module, forward: Callable[[Tensor], Tensor], own: Tensor, group: Group
) -> Tensor:
    """Runs a layer's `forward` on this worker's tokens."""
    if not needs_common_scale(layer, own.device):
        return forward(own)
    return torch.unflatten(forward(_with_peak(own, group))[:-1], 0, own.shape[:-1])


def share_scales(
    network: torch.nn.Module, device: torch.device, splitting: Callable[[], Group | None]
) -> None:
    """The same by hooks. `splitting` gives the workers that share the tokens, while they do."""
    for layer in network.modules():
        if needs_common_scale(layer, device):
            _hook(layer, splitting)


def needs_common_scale(layer: Any, device: torch.device) -> bool:
    return _quantizes_with_no_scale(layer) and _scale_spans_tokens(layer.layout_type, device)


def _with_peak(own: Tensor, group: Group) -> Tensor:
    tokens = own.flatten(0, -2)
    peaks = tokens.new_empty(group.size)
    group.all_gather(peaks, tokens.abs().amax()).wait()
    return torch.cat([tokens, peaks.amax().expand(1, tokens.shape[1])])


def _quantizes_with_no_scale(layer: Any) -> bool:
    has_layout = getattr(layer, "layout_type", None) is not None
    return has_layout and quantizes_input(layer) and getattr(layer, "input_scale", None) is None


@functools.cache
def _scale_spans_tokens(layout: str, device: torch.device) -> bool:
    tokens = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    louder = torch.cat([tokens[:-1], tokens[-1:] * 37])
    one, other = (QuantizedTensor.from_float(x, layout, scale=None) for x in (tokens, louder))
    return not torch.equal(one.dequantize()[0], other.dequantize()[0])


def _hook(layer: torch.nn.Module, splitting: Callable[[], Group | None]) -> None:
    shapes: list[torch.Size] = []

    def lengthen(_: Any, args: Any) -> Any:
        if (group := splitting()) is None:
            return None
        shapes.append(args[0].shape[:-1])
        return _with_peak(args[0], group), *args[1:]

    def shorten(_: Any, __: Any, output: Tensor) -> Tensor | None:
        return torch.unflatten(output[:-1], 0, shapes.pop()) if shapes else None

    layer.register_forward_pre_hook(lengthen)
    layer.register_forward_hook(shorten, prepend=True)  # inside those that split the layer

"""Splits the layers that come before the blocks, so that no worker computes all of their output."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..monkeypatch import on_instance
from ..parallel.sequence.partition import Partition
from . import embedding
from .call import SplitCall
from .tensor import SplitTensor, cut, is_split, whole

FEWEST_EMBEDDED = 128
"""For fewer tokens, gathering an embedder's output takes longer than computing all of it."""


class Embedders:
    def __init__(
        self, network: torch.nn.Module, blocks: Collection[str], of_prompts: Sequence[str]
    ) -> None:
        """The output of those `of_prompts` is gathered at once. A video's stays split."""
        self.call: SplitCall | None = None
        self.splits_video = False
        self._before: tuple[dict[int, Partition], int] = ({}, 0)
        """The call's streams, and its number of gathers, before the latest prompt's embedder."""
        self._video: Tensor | None = None
        """The input of the patch embedding that is running."""
        for embedder in map(network.get_submodule, of_prompts):
            embedder.register_forward_pre_hook(self._before_prompt)
            embedder.register_forward_hook(self._after_prompt)
        inside_blocks = tuple(f"{path}." for path in blocks)
        for path, layer in network.named_modules():
            if _embeds_patches(layer) and not path.startswith(inside_blocks):
                layer.register_forward_pre_hook(self._before_video)
                layer.register_forward_hook(self._after_video)

    def splitting(self, call: SplitCall | None, video: bool) -> AbstractContextManager[None]:
        return on_instance(self, call=call, splits_video=video)

    def _before_prompt(self, _: Any, args: Any) -> Any:
        tokens = args[0]
        call = self.call
        if call is None or type(tokens) is SplitTensor or tokens.ndim != 3:
            return None
        if tokens.shape[1] < max(FEWEST_EMBEDDED, call.group.size):
            return None
        self._before = (call.streams, len(call.gathers))
        return cut(call, tokens, 1), *args[1:]

    def _after_prompt(self, _: Any, args: Any, output: Any) -> Any:
        call = self.call
        if call is None or not is_split(args[0]) or args[0].source.original is None:
            return None
        args[0].source.leave_original()
        output = whole(output, "")
        # Forget the prompt's length, or later tensors of that length would be split too.
        streams, gathers = self._before
        call.set_streams(streams)
        del call.gathers[gathers:]
        return output

    def _before_video(self, layer: Any, args: Any) -> Any:
        """The layer runs on one patch, which tells the output's dtype."""
        self._video = None
        call = self.call
        is_patched = len(layer._forward_pre_hooks) + len(layer._forward_hooks) > 2
        if call is None or not self.splits_video or is_patched or "forward" in vars(layer):
            return None
        if len(args) != 1 or type(args[0]) is not Tensor or args[0].ndim != 5 or call.place:
            return None
        if math.prod(_grid(layer, args[0])) < max(FEWEST_EMBEDDED, call.group.size):
            return None
        self._video = args[0].clone()  # the model may write to it before the embedding is used
        frames, rows, columns = layer.kernel_size
        return args[0][:, :, :frames, :rows, :columns]

    def _after_video(self, layer: Any, _: Any, output: Tensor) -> Any:
        video = self._video
        self._video = None
        if video is None or self.call is None:
            return None
        step = layer.kernel_size[0]

        def embed(frames: range) -> Tensor:
            embedded: Tensor = layer.forward(video[:, :, step * frames.start : step * frames.stop])
            return embedded

        shape = (*output.shape[:2], *_grid(layer, video))
        return embedding.deferred(self.call, embed, shape, like=output)


def _embeds_patches(layer: torch.nn.Module) -> bool:
    """Whether it is torch's or ComfyUI's convolution, and each output sees a patch of its own."""
    return (
        isinstance(layer, torch.nn.Conv3d)
        and type(layer).forward.__module__ in ("comfy.ops", torch.nn.Conv3d.__module__)
        and (layer.stride, layer.padding, layer.dilation) == (layer.kernel_size, (0,) * 3, (1,) * 3)
    )


def _grid(layer: Any, video: Tensor) -> list[int]:
    return [size // step for size, step in zip(video.shape[2:], layer.kernel_size, strict=True)]

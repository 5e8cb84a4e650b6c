"""Spatial parallelism for convolutional networks: each worker computes a strip of rows.

The network's own code runs on the strip. What reads across rows is completed here: convolutions and
padding take a halo from the neighbours, group norms pool their statistics, and attention gathers
keys and values. Rows are the last dimension but one. See Note [Strips in step].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tensors import heap
from .lockstep import Lockstep

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_CUDNN_CONVOLUTION = ("input", "weight", "padding", "stride", "dilation", "groups")


class Strips(TorchFunctionMode):
    def __init__(self, lockstep: Lockstep, rows: Sequence[range]) -> None:
        """`rows` are each worker's. At any layer, strips are in proportion to them."""
        super().__init__()
        group = lockstep.group
        self._lockstep = lockstep
        self._group = group
        self._rows = rows
        self._height = 0
        """The picture's rows at the latest halo."""
        self._above = group.rank - 1 if group.rank > 0 else None
        self._below = group.rank + 1 if group.rank + 1 < group.size else None
        self._is_in_band = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_in_band:
            return func(*args, **kwargs)
        if func is F.conv2d or func is F.conv3d:
            return self._convolve(func, _CONVOLUTION, args, kwargs)
        if func is torch.cudnn_convolution:  # ComfyUI's way round a fault in cuDNN's dispatch
            return self._convolve(func, _CUDNN_CONVOLUTION, args, kwargs)
        if func is F.pad:
            return self._pad(*args, **kwargs)
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func is torch.randn_like:
            return self._noise_like(*args, **kwargs)
        return func(*args, **kwargs)

    def gather(self, strip: Tensor) -> Tensor:
        """All workers' rows of a tensor."""
        own = strip.movedim(-2, 0).contiguous()
        strips = self._scaled_rows(len(own))
        whole = own.new_empty(strips[-1].stop, *own.shape[1:])
        sizes = [len(rows) * own[0].nbytes for rows in strips]
        self._lockstep.agree(("gather", whole.shape, whole.dtype))
        self._group.all_gather(whole, own, sizes).wait()
        return whole.movedim(0, -2).contiguous()

    def for_bands(
        self, layers: Callable[[Tensor], Tensor], strip: Tensor, halo: int, scale: int
    ) -> Callable[[Tensor], Tensor]:
        """Stands in for `layers`, where the network cuts the strip into overlapping *bands* of rows
        to save memory. They read `halo` rows to either side, and make `scale` rows of each.

        A worker's first band borders on its neighbour's last, so they cannot exchange layer by
        layer. The whole halo travels first, and a band at the strip's edge is widened by it.
        """
        top, bottom, wait = self._exchange_halo(strip, halo, halo)
        wait()

        def compute(band: Tensor) -> Tensor:
            if band.untyped_storage() is not strip.untyped_storage():
                raise ValueError("a band is a copy, so its place in the strip is unknown")
            start = (band.storage_offset() - strip.storage_offset()) // strip.stride(-2)
            rows = band.shape[-2]
            above = [top] if top is not None and start == 0 else []
            below = [bottom] if bottom is not None and start + rows == strip.shape[-2] else []
            self._is_in_band = True
            try:
                if not (above or below):
                    return layers(band)
                output = layers(torch.cat([*above, band, *below], -2))
            finally:
                self._is_in_band = False
            return output.narrow(-2, len(above) * halo * scale, rows * scale).clone()

        return compute

    def _convolve(
        self, func: Any, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        """Convolves the strip as if it stood alone, while the halo travels. Then the rows at its
        edges are computed again, which spares a copy of the strip."""
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        strip = given["input"]
        dimensions = given["weight"].ndim - 2

        def by_dimension(name: str, default: int) -> list[int]:
            value = given.get(name, default)
            if isinstance(value, str):
                raise ValueError(f"a convolution has {name}={value!r}")
            return [value] * dimensions if isinstance(value, int) else list(value)

        padding = by_dimension("padding", 0)
        above = padding[-2]
        if not above:  # it has one row, or its input was padded
            unchanged: Tensor = func(*args, **kwargs)
            return unchanged
        stride = by_dimension("stride", 1)[-2]
        reach = (given["weight"].shape[-2] - 1) * by_dimension("dilation", 1)[-2] + 1
        below = max(reach - stride - above, 0)
        if strip.shape[-2] < reach - 1:
            raise ValueError(f"a convolution reads {reach} rows of a strip of {strip.shape[-2]}")

        def convolve_edge(*parts: Tensor) -> Tensor:
            changed = {"input": torch.cat(parts, -2), "padding": [*padding[:-2], 0, padding[-1]]}
            arguments = {**given, **changed}
            positional = [arguments.pop(name) for name in names[: len(args)]]
            edge: Tensor = func(*positional, **arguments)
            return edge

        top, bottom, wait = self._exchange_halo(strip, above, below)
        try:
            if func is F.conv3d and strip.is_cpu:
                output = _conv3d_as_for(
                    self._scaled_rows(strip.shape[-2])[-1].stop,
                    strip,
                    given["weight"],
                    given.get("bias"),
                    stride=by_dimension("stride", 1),
                    padding=padding,
                    dilation=by_dimension("dilation", 1),
                    groups=given.get("groups", 1),
                )
            else:
                output = func(*args, **kwargs)
        finally:
            wait()
        if top is not None:
            count = -(-above // stride)
            own = strip[..., : (count - 1) * stride + reach - above, :]
            output[..., :count, :] = convolve_edge(top, own)
        if bottom is not None:
            count = -(-below // stride)
            own = strip[..., -((count - 1) * stride + reach - below) :, :]
            output[..., -count:, :] = convolve_edge(own, bottom)
        return output

    def _pad(
        self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
    ) -> Tensor:
        """Where a strip has a neighbour, that one's rows take the padding's place."""
        padded = F.pad(input, pad, mode, value)
        above, below = (*pad, 0, 0)[2:4]
        if input.ndim < 4 or not (above or below):
            return padded
        own = padded.narrow(-2, above, input.shape[-2])
        top, bottom, wait = self._exchange_halo(own, above, below)
        wait()
        if top is not None:
            padded[..., :above, :] = top
        if bottom is not None:
            padded[..., -below:, :] = bottom
        if mode == "circular":
            self._wrap_round(padded, above, below)
        return padded

    def _wrap_round(self, padded: Tensor, above: int, below: int) -> None:
        """The first strip and the last are neighbours too."""
        last = self._group.size - 1
        end = padded.shape[-2] - below
        outgoing = {}
        incoming = {}
        if self._above is None:
            outgoing[last] = padded.narrow(-2, above, below)
            incoming[last] = padded.narrow(-2, 0, above)
        if self._below is None:
            outgoing[0] = padded.narrow(-2, end - above, above)
            incoming[0] = padded.narrow(-2, end, below)
        self._lockstep.exchange("wrap", outgoing, incoming)()

    def _group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        batch, channels, *_ = input.shape
        by_channel = input if batch == 1 else input.reshape(1, batch * channels, -1)
        own = _sums_and_squares(by_channel).reshape(2, batch, num_groups, -1).sum(-1)
        table = own.new_empty(self._group.size, *own.shape)
        table[self._group.rank] = own
        others = {rank: table[rank] for rank in self._group.others}
        self._lockstep.exchange(("group norm", own.shape), dict.fromkeys(others, own), others)()

        rows = self._scaled_rows(input.shape[-2])[-1].stop
        count = input[0].numel() // num_groups // input.shape[-2] * rows
        mean, mean_square = (table.sum(0) / count).repeat_interleave(channels // num_groups, -1)
        variance = (mean_square - mean.square()).clamp_(min=0)
        weight, bias = (t if t is None else t.float().repeat(batch) for t in (weight, bias))
        # torch's one kernel that normalizes by given statistics, with no wide copy.
        output = F.batch_norm(by_channel, mean.flatten(), variance.flatten(), weight, bias, eps=eps)
        # Even a view of the same shape hides from the next convolution that channels are last.
        return output if batch == 1 else output.view(input.shape)

    def _noise_like(self, input: Tensor, **kwargs: Any) -> Tensor:
        """This strip of the noise that the whole picture would get on the first worker. Unlike
        cards draw unlike numbers from one seed."""
        strips = self._scaled_rows(input.shape[-2])
        own = strips[self._group.rank]
        whole = input.new_empty(*input.shape[:-2], strips[-1].stop, input.shape[-1])
        noise = torch.randn_like(whole, **kwargs)
        self._lockstep.agree(("noise", noise.shape, noise.dtype))
        self._group.broadcast(noise, 0).wait()
        return noise.narrow(-2, own.start, len(own))

    def _exchange_halo(
        self, strip: Tensor, above: int, below: int
    ) -> tuple[Tensor | None, Tensor | None, Callable[[], None]]:
        """Starts to fetch that many rows from each neighbour. Returns where they will be, and a
        function that waits for them."""
        outgoing = {}
        incoming = {}
        rows = strip.shape[-2]
        # It refuses a band that has not gone through `for_bands`, whose edges are no strip's.
        height = self._scaled_rows(rows)[-1].stop
        if strip.is_cpu and height > self._height:
            heap.trim()  # the holes that smaller layers have left would add to this one's peak
        self._height = height
        for neighbour, wanted, given in (
            (self._above, above, strip.narrow(-2, 0, below)),
            (self._below, below, strip.narrow(-2, rows - above, above)),
        ):
            if neighbour is not None:
                outgoing[neighbour] = given
                if wanted:
                    incoming[neighbour] = strip.new_empty(
                        *strip.shape[:-2], wanted, strip.shape[-1]
                    )
        halo = ("halo", strip.dtype, strip.shape[:-2], height, strip.shape[-1], above, below)
        wait = self._lockstep.exchange(halo, outgoing, incoming)
        rank = self._group.rank
        return incoming.get(rank - 1), incoming.get(rank + 1), wait

    def _scaled_rows(self, own: int) -> list[range]:
        """Each worker's rows at a layer where this one has that many."""
        scale, rest = divmod(own, len(self._rows[self._group.rank]))
        if rest:
            raise ValueError(f"a layer takes only some of the strip's rows, or adds to them: {own}")
        return [range(rows.start * scale, rows.stop * scale) for rows in self._rows]


def _conv3d_as_for(
    rows: int, strip: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any
) -> Tensor:
    """Takes the CPU kernel that a picture of so many rows would get. torch chooses by the input's
    size, and its kernel for small ones takes twice the time, and a copy for each tap."""
    whole = strip[..., :1, :].expand(*strip.shape[:-2], rows, -1)
    backend = torch._C._select_conv_backend(
        whole, weight, bias, transposed=False, output_padding=[0] * 3, **settings
    )
    convolve = torch.mkldnn_convolution if backend.name == "Mkldnn" else F.conv3d
    return convolve(strip, weight, bias, **settings)


def _sums_and_squares(input: Tensor) -> Tensor:
    """Each channel's sum and sum of squares, in float32, for a batch of one. Either kernel is five
    times slower or more in the other's memory layout."""
    if input.stride(1) == 1:
        wide = input.new_zeros(2, input.shape[1], dtype=torch.float32)  # it sets the result's dtype
        mean, variance = torch.batch_norm_update_stats(input, wide[0], wide[1], momentum=0)
        return torch.stack([mean, variance + mean.square()]) * input[0, 0].numel()
    # Line by line first, which keeps the error near a single rounding.
    sums = input.sum(-1, dtype=torch.float32)
    squares = torch.linalg.vector_norm(input, dim=-1, dtype=torch.float32).square()
    return torch.stack([sums, squares]).reshape(2, input.shape[1], -1).sum(-1)

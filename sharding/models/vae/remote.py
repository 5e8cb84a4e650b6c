"""Stands in for a VAE's `decode` and `encode`, and has the workers compute them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...changes.snapshot import Snapshot
from ...host.job import Notice
from ...host.remote import Remote, weakly
from ...host.runtime import Runtime
from ...host.weight_manager import OutOfMemory
from ...layout import Layout
from ...layout.shares import divide
from ...planner.inputs import TokenSplit, Workload
from ...planner.schedule import Schedule
from ...weights.skeleton import Skeleton
from .component import Autoencoder
from .messages import VAECall, VAEResult, Way
from .own_tiles import has_own_tiles
from .strips import FEWEST_ROWS

_MARGIN = 1.5
"""The factor on stock's estimate, which is a third too low for short clips with Wan's VAE."""
_SHARE_STEPS = 16


class _NoStrips(Exception):
    """Strips would not give stock's result."""


class RemoteVAE(Remote[VAECall, VAEResult]):
    def __init__(
        self,
        runtime: Runtime,
        component: Autoencoder,
        skeleton: Skeleton,
        vae: Any,
        devices: tuple[str, ...],
        device: torch.device,
        is_transient: bool = False,
    ) -> None:
        """`vae` is stock's, which says what the network is like."""
        layout = Layout(devices, shard=1, offload="off")
        super().__init__(runtime, component, skeleton, layout, device, is_transient)
        self.component = component
        self._estimates = {"decode": vae.memory_used_decode, "encode": vae.memory_used_encode}
        self._pixels_per_row = vae.spacial_compression_encode()
        self._obstacles: dict[str, str] = {}
        """For each method that the workers cannot share, the reason."""
        network = skeleton.network
        if vae.latent_dim < 2 or vae.extra_1d_channel or vae.output_channels < 3:
            self._obstacles = dict.fromkeys(self._estimates, "it does not work on pictures")
        elif getattr(vae, "handles_tiling", False):  # a trial is too small to see that
            unknown = (method for method in self._estimates if not has_own_tiles(network, method))
            self._obstacles = dict.fromkeys(unknown, "it has a tiling of its own")
        # Stock would compare its estimate with one device's memory, and go straight to tiles.
        network.comfy_decode_estimate_is_reliable = False
        network.decode = functools.partial(weakly(self._compute), "decode")
        network.encode = functools.partial(weakly(self._compute), "encode")
        self._snapshot = Snapshot(network, "first_stage_model")

    @property
    def speeds(self) -> Sequence[float]:
        return self._runtime.pool.machine.speeds

    def load_stock(self) -> Any:
        return self.component.load_stock().patcher

    def estimate(self, method: str, piece: Tensor) -> float:
        """The bytes that one worker needs to compute the piece."""
        one = float(self._estimates[method](piece.shape, self.skeleton.dtypes.compute))
        return _MARGIN * one * len(piece)

    def estimate_for_fallback(self) -> Callable[[Sequence[int], torch.dtype], float]:
        """Stock's estimate of a decode, by which it sizes its tiles once memory has run out. It
        holds that against the CPU's memory here, so it is scaled from the smallest worker's."""
        self._runtime.start_workers(self.layout.devices)
        ram = comfy.model_management.get_total_memory(torch.device("cpu"))
        scale = ram / min(worker.total_bytes for worker in self._runtime.pool.workers)
        return lambda shape, dtype: scale * self._estimates["decode"](shape, dtype)

    def call(
        self,
        schedule: Schedule,
        method: str,
        way: Way,
        pieces: Sequence[list[Tensor]],
        arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {}),
        rows: tuple[range, ...] = (),
    ) -> list[list[Any]]:
        """Gives each worker's outputs for its `pieces`."""
        channel_dim = -1 if all(piece.stride(1) == 1 for own in pieces for piece in own) else 1
        moved = {id(own): [piece.movedim(1, channel_dim) for piece in own] for own in pieces}
        distinct = {key: serialize.dumps(own, serialize.NO_DEVICE) for key, own in moved.items()}
        call = VAECall(
            method=method,
            way=way,
            pieces=[distinct[id(own)] for own in pieces],
            arguments=serialize.dumps((*arguments, self._snapshot.plain_values()), self.device),
            channel_dim=channel_dim,
            rows=rows,
            generators=read_generators(self.device),
        )
        results = [r.outputs for r in self.weights.call(schedule, call, stage=f"VAE {method}")]
        if any(result.ran_out_of_memory for result in results):
            advice = self.component.memory_advice(self.layout)
            raise OutOfMemory(f"A worker ran out of memory. {advice}")
        if obstacle := max(result.obstacle for result in results):
            self._obstacles[method] = obstacle
            if results[0].pieces is None:
                raise _NoStrips
        apply_generators(results[0].generators, self.device)
        return [serialize.loads(r.pieces, serialize.NO_DEVICE) for r in results if r.pieces]

    def _compute(self, method: str, whole: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stock's `VAE` arrives here. If this runs out of memory, that goes on with tiles."""
        buffer = kwargs.pop("output_buffer", None)
        if "device" in kwargs:
            kwargs["device"] = self.device
        try:
            output = self._the_fastest_way(method, whole, (args, kwargs))
        except OutOfMemory:
            slowdown = f"The {method} ran out of memory, and was done again in tiles."
            self._notify(slowdown, f"Use VAE {method.title()} (Tiled), to spare the first try.")
            raise
        return output if buffer is None else buffer.copy_(output)

    def _the_fastest_way(self, method: str, whole: Tensor, arguments: Any) -> Any:
        output = None
        if self.layout.workers > 1:
            if method not in self._obstacles:
                is_tiled = has_own_tiles(self.skeleton.network, method)
                way = self._in_own_tiles if is_tiled else self._in_strips
                with contextlib.suppress(_NoStrips):
                    output = way(method, whole, arguments)
            if method in self._obstacles:
                slowdown = f"One worker does the {method}, since {self._obstacles[method]}."
                self._notify(slowdown, "For pictures, the tiled nodes use all workers.")
        return self._on_one_worker(method, whole, arguments) if output is None else output

    def _in_own_tiles(self, method: str, whole: Tensor, arguments: Any) -> Any:
        work = Workload(rows=(1,), tokens=1, row_bytes=self.estimate(method, whole))
        with self.running(work) as schedule:
            pieces = [[whole]] * self.layout.workers
            return self.call(schedule, method, Way.OWN_TILES, pieces, arguments)[0][0]

    def _on_one_worker(self, method: str, whole: Tensor, arguments: Any) -> Any:
        workers = self.layout.workers
        estimate = self.estimate(method, whole)
        work = Workload(rows=(1,), tokens=1, split=TokenSplit.NONE, row_bytes=estimate)
        with self.running(work) as schedule:
            pieces = [[whole] if worker == 0 else [] for worker in range(workers)]
            return self.call(schedule, method, Way.APART, pieces, arguments)[0][0]

    def _in_strips(self, method: str, whole: Tensor, arguments: Any) -> Tensor | None:
        """None for an input that is too small to split."""
        workers = self.layout.workers
        scale = self._pixels_per_row if method == "encode" else 1
        if whole.shape[-2] % scale or whole.shape[-2] < FEWEST_ROWS * workers * scale:
            return None
        height = whole.shape[-2] // scale
        work = Workload(rows=(1,), tokens=1, row_bytes=self.estimate(method, whole) / workers)
        with self.running(work) as schedule:
            fastest = max(self.speeds)
            rows = divide(height, [round(_SHARE_STEPS * speed / fastest) for speed in self.speeds])
            if min(map(len, rows)) < FEWEST_ROWS:
                rows = divide(height, [1] * workers)
            strips = [[whole.narrow(-2, own.start * scale, len(own) * scale)] for own in rows]
            outputs = self.call(schedule, method, Way.STRIPS, strips, arguments, tuple(rows))
        return torch.cat([strip for [strip] in outputs], dim=-2)

    def _notify(self, slowdown: str, remedy: str) -> None:
        file = self.skeleton.mapped.name
        self._runtime.job.notify(Notice(file, slowdown, remedy, file=file))

"""Stands in for a VAE's `decode` and `encode`, and has the workers compute them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import comfy.cli_args
import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...changes import serialize
from ...changes.ambient import apply_generators, read_generators
from ...host.remote import BorrowedRun, Remote
from ...host.requests import OutOfMemory
from ...layout import Layout
from ...layout.shares import divide
from ...monkeypatch import StandIn, on_instance
from ...planner.decision import BaseSchedule
from .. import dealing
from . import tiles
from .messages import VAECall, VAEResult, Way
from .own_tiles import has_own_tiles
from .schedule import VAEWorkload
from .strip_runner import FEWEST_ROWS

_MARGIN = 1.5
"""The factor on stock's estimate, which is a third too low for short clips with Wan's VAE."""
_SHARE_STEPS = 16
_TILED = ("decode_tiled_", "decode_tiled_3d", "encode_tiled_", "encode_tiled_3d")
_CPU = torch.device("cpu")


class _NoStrips(Exception):
    """Strips would not give stock's result."""


class RemoteVAE(Remote[VAECall, VAEResult]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.obstacles: dict[Hashable, str] = {}
        """Why the workers could not share a call, by all that this may have depended on."""

    def layout_for(self, layout: Layout) -> Layout:
        return Layout(layout.devices, shard=1, offload="off")

    def begin(self, patcher: Any, owner: Any) -> VAERun:
        return VAERun(self, patcher, owner)


class VAERun(BorrowedRun[VAECall, VAEResult]):
    remote: RemoteVAE

    def __init__(self, remote: RemoteVAE, patcher: Any, vae: Any) -> None:
        super().__init__(remote, patcher)
        self._vae = vae
        self._own_device = vae.device
        self._estimates = {"decode": vae.memory_used_decode, "encode": vae.memory_used_encode}
        self._obstacle = ""
        """Why the workers have not shared the latest call."""

    def start(self, take_back: Callable[[], dict[str, Tensor]]) -> None:
        if comfy.cli_args.args.cpu_vae and self.device.type != "cpu":
            remedy = "Without that flag, it uses all devices."
            raise self.own_fault("ComfyUI was started with --cpu-vae.", remedy)
        super().start(take_back)

    def stand_in(self) -> None:
        vae = self._vae
        on_network = {method: StandIn(self._compute, method) for method in self._estimates}
        # Stock would compare its estimate with one device's memory, and go straight to tiles.
        reliable = {"comfy_decode_estimate_is_reliable": False}
        self.undo.enter_context(on_instance(self.network, **on_network, **reliable))
        tiled = {name: StandIn(self._in_tiles, name) for name in _TILED if name not in vars(vae)}
        estimates = {f"memory_used_{m}": StandIn(self._scaled_estimate, m) for m in self._estimates}
        # Stock puts the network's input on its device.
        self.undo.enter_context(on_instance(vae, device=_CPU, **tiled, **estimates))

    def free_memory(self) -> float:
        """With none, stock takes a batch picture by picture, each of which all workers share. But
        a picture VAE with 3D convolutions, as SVD's, takes the batch for time."""
        self.find()  # so that a run which leaves has stock's own batches
        are_temporal = (isinstance(layer, torch.nn.Conv3d) for layer in self.network.modules())
        if self._vae.latent_dim != 2 or not any(are_temporal):
            return 0
        return self._scale() * sum(worker.free_bytes for worker in self.weights.pool.workers)

    @property
    def speeds(self) -> Sequence[float]:
        return self.weights.pool.machine.speeds

    def estimate(self, method: str, piece: Tensor) -> float:
        """The bytes that one worker needs to compute the piece."""
        one = self._stocks_estimate(method, piece.shape, self.skeleton.dtypes.compute)
        return _MARGIN * one * len(piece)

    def compute(
        self,
        schedule: BaseSchedule,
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
            arguments=serialize.dumps((*arguments, self.changes()), self.device),
            channel_dim=channel_dim,
            rows=rows,
            generators=read_generators(self.device),
        )
        results = [r.outputs for r in self.call(schedule, call, stage=f"VAE {method}")]
        if any(result.ran_out_of_memory for result in results):
            advice = self.weights.component.memory_advice(self.layout)
            raise OutOfMemory(f"A GPU ran out of memory. {advice}")
        if obstacle := max(result.obstacle for result in results):
            self._obstacle = obstacle
            if results[0].pieces is None:
                raise _NoStrips
        outputs = [serialize.loads(r.pieces, serialize.NO_DEVICE) for r in results if r.pieces]
        self.require_whole_file(outputs)
        apply_generators(results[0].generators, self.device)
        return outputs

    def _scale(self) -> float:
        """Stock holds its estimates against the CPU's memory here, and not a worker's."""
        self.runtime.start_workers(self.layout.devices)
        ram: float = comfy.model_management.get_total_memory(_CPU)
        return ram / min(worker.total_bytes for worker in self.weights.pool.workers)

    def _scaled_estimate(self, method: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """By this stock sizes its tiles, once memory has run out."""
        return self._scale() * self._stocks_estimate(method, shape, dtype)

    def _stocks_estimate(self, method: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """FLUX.2's is four times as high on the CPU, which has no fused kernels."""
        with on_instance(self._vae, device=self._own_device):
            return float(self._estimates[method](shape, dtype))

    def _in_tiles(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        stock = getattr(type(self._vae), name)
        method = name.partition("_")[0]
        generators = read_generators(self.device)

        def tiled(vae: Any) -> Tensor:
            output: Tensor = stock(vae, *args, **kwargs)
            return output

        def from_the_first_tile() -> Tensor:
            apply_generators(generators, self.device)
            return tiled(self._vae)

        compute = functools.partial(self._compute_tiles, method)
        ours = functools.partial(tiles.spread, self._vae, method, tiled, compute)
        return self.or_stock(ours, from_the_first_tile)

    def _compute_tiles(self, method: str, inputs: list[Tensor], growth: float) -> list[Tensor]:
        estimate = max(self.estimate(method, tile) for tile in inputs)
        work = VAEWorkload(way=Way.APART, piece_bytes=estimate)
        computed: dict[int, Tensor] = {}
        bar = comfy.utils.ProgressBar(len(inputs))
        sizes = [tile.nbytes * growth for tile in inputs]
        largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        with self.running(work) as schedule:
            for by_worker in dealing.assign(sizes, self.speeds, largest_first):
                pieces = [[inputs[index] for index in own] for own in by_worker]
                results = self.compute(schedule, method, Way.APART, pieces)
                for own, outputs in zip(by_worker, results, strict=True):
                    computed.update(zip(own, outputs, strict=True))
                bar.update_absolute(len(computed))
        return [computed[index] for index in range(len(inputs))]

    def _compute(self, method: str, whole: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stock's `VAE` arrives here. If this runs out of memory, that goes on with tiles."""
        return self.or_stock(
            lambda: self._on_workers(method, whole, *args, **kwargs),
            lambda: self._by_stock(method, whole, *args, **kwargs),
            but=(OutOfMemory,),
        )

    def _by_stock(self, method: str, whole: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:  # the network moves its input piece by piece
            kwargs["device"] = self._own_device
        else:
            whole = whole.to(self._own_device)
        return self.stocks(method)(whole, *args, **kwargs)

    def _on_workers(self, method: str, whole: Tensor, *args: Any, **kwargs: Any) -> Any:
        buffer = kwargs.pop("output_buffer", None)
        if "device" in kwargs:
            kwargs["device"] = self.device
        try:
            output = self._the_fastest_way(method, whole, (args, kwargs))
        except OutOfMemory:
            slowdown = f"The {method} ran out of memory, and was done again in tiles."
            self.notify(slowdown, f"Use VAE {method.title()} (Tiled), to spare the first try.")
            raise
        return output if buffer is None else buffer.copy_(output)

    def _the_fastest_way(self, method: str, whole: Tensor, arguments: Any) -> Any:
        if self.layout.workers == 1:
            return self._on_one_worker(method, whole, arguments)
        self.open()
        given = serialize.dumps((arguments, self.changes()), self.device)
        key = (method, whole.shape[1], hash(given.data))
        self._obstacle = self.remote.obstacles.get(key) or self._obstacle_by_structure(method)
        output = None
        if not self._obstacle:
            way = self._in_own_tiles if has_own_tiles(self.network, method) else self._in_strips
            with contextlib.suppress(_NoStrips):
                output = way(method, whole, arguments)
        if output is None:
            output = self._on_one_worker(method, whole, arguments)
        if self._obstacle:  # only now, since a bad input fails in strips too
            self.remote.obstacles[key] = self._obstacle
            self.notify(
                f"This VAE cannot share its work, so it {method}s at the speed of one GPU.",
                f"For pictures, VAE {method.title()} (Tiled) uses all GPUs.",
                details=f"One worker does the {method}, since {self._obstacle}.",
            )
        return output

    def _obstacle_by_structure(self, method: str) -> str:
        vae = self._vae
        if vae.latent_dim < 2 or vae.extra_1d_channel or vae.output_channels < 3:
            return "it does not work on pictures"
        if getattr(vae, "handles_tiling", False) and not has_own_tiles(self.network, method):
            return "it has a tiling of its own"  # a trial is too small to see that
        return ""

    def _in_own_tiles(self, method: str, whole: Tensor, arguments: Any) -> Any:
        work = VAEWorkload(way=Way.OWN_TILES, piece_bytes=self.estimate(method, whole))
        with self.running(work) as schedule:
            pieces = [[whole]] * self.layout.workers
            return self.compute(schedule, method, Way.OWN_TILES, pieces, arguments)[0][0]

    def _on_one_worker(self, method: str, whole: Tensor, arguments: Any) -> Any:
        workers = self.layout.workers
        estimate = self.estimate(method, whole)
        work = VAEWorkload(way=Way.APART, has_one_piece=True, piece_bytes=estimate)
        with self.running(work) as schedule:
            pieces = [[whole] if worker == 0 else [] for worker in range(workers)]
            return self.compute(schedule, method, Way.APART, pieces, arguments)[0][0]

    def _in_strips(self, method: str, whole: Tensor, arguments: Any) -> Tensor | None:
        """None for an input that is too small to split."""
        workers = self.layout.workers
        scale = self._vae.spacial_compression_encode() if method == "encode" else 1
        if whole.shape[-2] % scale or whole.shape[-2] < FEWEST_ROWS * workers * scale:
            return None
        height = whole.shape[-2] // scale
        work = VAEWorkload(way=Way.STRIPS, piece_bytes=self.estimate(method, whole) / workers)
        with self.running(work) as schedule:
            fastest = max(self.speeds)
            rows = divide(height, [round(_SHARE_STEPS * speed / fastest) for speed in self.speeds])
            if min(map(len, rows)) < FEWEST_ROWS:
                rows = divide(height, [1] * workers)
            strips = [[whole.narrow(-2, own.start * scale, len(own) * scale)] for own in rows]
            outputs = self.compute(schedule, method, Way.STRIPS, strips, arguments, tuple(rows))
        return torch.cat([strip for [strip] in outputs], dim=-2)

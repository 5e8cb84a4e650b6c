"""Runs a VAE on strips of rows, once a trial has shown that they give stock's result."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx
import comfy.ldm.modules.attention
import comfy.ldm.modules.diffusionmodules.model
import comfy.model_management
import torch
from torch import Tensor

from ...changes.ambient import apply_generators, read_generators
from ...layout.shares import divide_evenly
from ...monkeypatch import overridden
from ...parallel.group import Group
from ...parallel.lockstep import FAILED, FINISHED, OUT_OF_MEMORY, Lockstep, OutOfStep
from ...parallel.strips import Strips
from ...worker.sharded import ShardedModel
from .messages import VAECall

FEWEST_ROWS = 2
"""Of the latent, in a strip. Reflecting a row at the picture's edge takes the one beside it."""

_TRIAL_FRAMES = {"decode": 2, "encode": 9}
"""Enough for a second chunk in time, in a length that video VAEs accept."""
_TRIAL_COLUMNS = 3

Compute = Callable[[Tensor], Any]


class NoStrips(Exception):
    """Raised on all workers. Its text says why strips would not give stock's result."""


class StripRunner:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._proven: set[tuple[str, bool]] = set()
        """The methods that have passed their trial, for video or for a still."""

    def run(self, call: VAECall, compute: Compute, strip: Tensor, workers: Group) -> Tensor:
        proof = (call.method, strip.ndim == 5 and strip.shape[2] > 1)
        if proof not in self._proven:
            self._try(call, compute, strip, workers)
            self._proven.add(proof)
        return self._in_step(lambda: compute(strip), call.rows, workers)

    def _try(self, call: VAECall, compute: Compute, strip: Tensor, workers: Group) -> None:
        """Compares uneven strips of a small random input with the whole of it."""
        device = self._model.device
        scale = strip.shape[-2] // len(call.rows[workers.rank])
        rows = divide_evenly(FEWEST_ROWS * workers.size + 1, workers.size)
        own = rows[workers.rank]
        frames = [min(size, _TRIAL_FRAMES[call.method]) for size in strip.shape[2:-2]]
        shape = (1, strip.shape[1], *frames, rows[-1].stop * scale, _TRIAL_COLUMNS * scale)
        # The slope gives each strip other statistics, so that a missing exchange shows.
        slope = torch.linspace(-0.5, 0.5, shape[-2]).unsqueeze(-1)
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 0.5
        sample = (noise + slope).to(strip.dtype)
        generators = read_generators(device)

        def compute_whole() -> Tensor:
            whole: Tensor = compute(sample.clone())
            scale = whole.shape[-2] // rows[-1].stop
            return whole.narrow(-2, own.start * scale, len(own) * scale).float()

        expected = self._in_step(compute_whole, rows, workers, exchanges=False)
        apply_generators(generators, device)
        part = sample.narrow(-2, own.start * scale, len(own) * scale).clone()
        found = self._in_step(lambda: compute(part), rows, workers).float()
        apply_generators(generators, device)
        bound = _tolerance(strip.dtype, device) * expected.norm()
        is_right = found.shape == expected.shape and (found - expected).norm() <= bound
        if workers.any(not is_right):
            raise NoStrips("in a trial, its strips differed from the whole picture")

    def _in_step(
        self,
        compute: Callable[[], Tensor],
        rows: Sequence[range],
        workers: Group,
        exchanges: bool = True,
    ) -> Tensor:
        """Ends in the same way on all workers. See Note [Strips in step]."""
        lockstep = Lockstep(workers, self._model.stop_if_cancelled)
        strips = Strips(lockstep, rows)
        cause = "its code takes another path for a strip of another size"
        try:
            try:
                with (
                    self._adapted(strips, rows, workers) if exchanges else contextlib.nullcontext()
                ):
                    output = compute()
                statement = FINISHED
            except Exception as error:
                statement = OUT_OF_MEMORY if comfy.model_management.is_oom(error) else FAILED
                cause = f"a strip fails with {error!r:.200}"
            lockstep.end(statement)
        except OutOfStep as stop:
            if OUT_OF_MEMORY in stop.statements:
                raise torch.OutOfMemoryError from None
            raise NoStrips(cause) from None
        return output

    @contextlib.contextmanager
    def _adapted(self, strips: Strips, rows: Sequence[range], workers: Group) -> Iterator[None]:
        modules = self._model.skeleton.modules.values()
        with contextlib.ExitStack() as stack:
            for source in {sys.modules.get(type(module).__module__) for module in modules}:
                if cut := getattr(source, "strip_apply", None):
                    in_bands = functools.partial(_in_bands, strips, cut)
                    stack.enter_context(overridden(source, strip_apply=in_bands))
            for module in modules:
                if kernel := vars(module).get("optimized_attention"):
                    attend = functools.partial(_attend, strips, kernel)
                    stack.enter_context(overridden(module, optimized_attention=attend))
            if isinstance(self._model.skeleton.network, ltx.VideoVAE):
                # It cuts time into chunks of so many bytes, which must be the same frames on all.
                sizes = workers.numbers([ltx.get_max_chunk_size(workers.device)])
                size = min(sizes)[0] // rows[-1].stop * len(rows[workers.rank])
                stack.enter_context(overridden(ltx, get_max_chunk_size=lambda _: size))
            with strips:
                yield


def _attend(strips: Strips, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Any:
    """The strip's queries attend to all rows. Tensors are (batch, channels, ..., rows, columns)."""
    k, v = strips.gather(torch.stack([k, v]))
    if kernel is not comfy.ldm.modules.diffusionmodules.model.normal_attention:
        return kernel(q, k, v)
    # That one needs as many queries as keys. This is the same algorithm without that need.
    tokens = (tensor.flatten(2).transpose(1, 2) for tensor in (q, k, v))
    output = comfy.ldm.modules.attention.attention_split(*tokens, heads=1)
    return output.transpose(1, 2).reshape(q.shape)


def _in_bands(strips: Strips, cut: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`cut` is `strip_apply`, by which Qwen-Image 2.1's VAE saves memory in ComfyUI after 0.33."""
    call = inspect.signature(cut).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    given["fn"] = strips.for_bands(given["fn"], given["x"], given["halo"], given["scale"])
    return cut(*call.args, **call.kwargs)


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Above what another kernel's rounding gives. A GPU convolves float32 in TF32."""
    if dtype == torch.bfloat16:
        return 5e-2
    return 1e-4 if dtype == torch.float32 and device.type == "cpu" else 1e-2

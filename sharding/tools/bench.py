"""The demo and the benchmark: two workers against the stock loader, in a real ComfyUI."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from . import memory, speed, synthetic, weights_bench
from .server import Server
from .speed import Case

_MIB = 1 << 20
_BOUND = 1e-4

_FLUX2 = Case(
    "FLUX.2 fp8mixed + LoRA, 2,816 tokens",
    *("flux2.safetensors", "flux2_lora.safetensors", (1, 128, 48, 48), (1, 512, 512)),
)
_WAN = Case(
    "Wan scaled FP8 + LoRA, 3,072 tokens",
    *("wan.safetensors", "wan_lora.safetensors", (1, 16, 3, 64, 64), (1, 512, 4096)),
)

say = functools.partial(print, flush=True)


def run(comfyui: Path, rounds: int, parts: Container[str]) -> int:
    """Returns 1 if a result differs from stock's by more than the bound for CPUs."""
    kind = next((k for k in ("cuda", "xpu") if torch.get_device_module(k).device_count() > 1), "")
    layout = {"devices": f"{kind}:0,{kind}:1" if kind else "cpu,cpu", "ulysses": 2, "shard": 2}
    # fp32, so that the error shows the split and not 16-bit rounding.
    flags = ["--force-fp32"] if kind else ["--cpu"]
    other = {"cuda": ["--default-device", "1"], "xpu": ["--oneapi-device-selector", "level_zero:1"]}
    say(f"ComfyUI: {comfyui}")
    say("The weights are random, so there is no picture to look at: latents are compared.")
    if kind:
        say(f"Two workers on {layout['devices']}. Models this small cannot keep a GPU busy.")
    else:
        say("There are not two GPUs here. Two CPU workers run, and stock, each with one thread.")

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        models = Path(scratch, "models")
        _write_models(comfyui, models)

        def start(name: str, *flags: str) -> Server:
            server = Server(comfyui, Path(scratch, name), models, flags, {"OMP_NUM_THREADS": "1"})
            return stack.enter_context(server)

        ours, right = start("ours", *flags), True
        if "speed" in parts:
            stock, second = start("stock", *flags), start("second", *flags, *other.get(kind, []))
            right = _speed((ours, stock, second), models, layout, rounds) <= _BOUND
        if "memory" in parts:
            _memory(ours, memory.write_large(models, 22), layout)
            if kind:
                say("Private memory is RAM. The weights and buffers are on the GPUs.")
        if "weights" in parts:
            weights_bench.run(start("cpu", "--cpu") if kind else ours, models, say)
    return 0 if kind or right else 1


def _write_models(comfyui: Path, models: Path) -> None:
    synthetic.import_comfyui(comfyui)
    for case, shapes, form in (
        (_FLUX2, synthetic.flux2(512, 2, 2), "mixed"),
        (_WAN, synthetic.wan(512, 4), "scaled"),
    ):
        synthetic.write_checkpoint(models / "diffusion_models" / case.checkpoint, shapes, form)
        synthetic.write_lora(models / "loras" / str(case.lora), shapes, seed=1)


def _speed(
    servers: tuple[Server, Server, Server], models: Path, layout: dict[str, Any], rounds: int
) -> float:
    """Returns the largest error."""
    say(f"\nTwo steps at width 512 with four blocks, warm. Medians of {rounds} rounds.")
    say(f"{'':38}{'stock':>8}{'2 workers':>11}{'speed-up':>10}{'of ceiling':>12}", end="")
    say(f"{'weights/worker':>16}{'file':>10}{'error':>9}")
    errors = []
    for case in (_FLUX2, _WAN):
        result = speed.measure(case, layout, *servers, rounds)
        file = (models / "diffusion_models" / case.checkpoint).stat().st_size
        say(
            f"{case.title:38}{result.stock_seconds:6.2f} s{result.seconds:9.2f} s"
            f"{result.speed_up:9.2f}x{result.of_ceiling:12.0%}"
            f"{result.weight_bytes / _MIB:12.1f} MiB{file / _MIB:6.1f} MiB{result.error:9.1e}"
        )
        errors.append(result.error)
    say("The ceiling is half of stock's time while a second stock job loads the other device.")
    say(f"The error is the latent's relative L2 distance from stock's. Its bound is {_BOUND:g}.")
    say("On a CPU, stock makes a file's bf16 layers fp32, and so do the workers.")
    return float(torch.tensor(errors).max())  # unlike Python's, it keeps a NaN


def _memory(server: Server, file: Path, layout: dict[str, Any]) -> None:
    result, (blocks, outside) = memory.measure(server, file, layout), memory.stored_units(file)
    allowance = sum(blocks) // 2 + 2 * max(blocks) + outside
    say(f"\nMemory with a Wan of {result.file / _MIB:,.0f} MiB in scaled FP8, on two workers.")
    rows = {
        "A worker's weights": result.weights,
        "Its share, two gather buffers and the outer layers": allowance,
        "A worker's private memory grows by": result.worker_growth,
        "  and at its peak, with activations, by": result.worker_peak,
        "ComfyUI's private memory grows by": result.host_growth,
        "  and at its peak by": result.host_peak,
    }
    for title, size in rows.items():
        say(f"{title:52}{size / _MIB:7,.0f} MiB{size / result.file:7.3f} of the file")

"""The demo and the benchmark: two workers against the stock loader, in a real ComfyUI."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from pathlib import Path

import torch

from . import memory, speed, synthetic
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
_SMALL = Case("", "wan.safetensors", None, (1, 16, 1, 8, 8), (1, 16, 4096))
_LARGE = Case("", "wan_1gb.safetensors", None, _SMALL.latent, _SMALL.prompt)

say = functools.partial(print, flush=True)


def run(comfyui: Path, rounds: int) -> int:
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
        ours, stock, second = (
            stack.enter_context(
                Server(comfyui, Path(scratch, name), models, more, {"OMP_NUM_THREADS": "1"})
            )
            for name, more in (("a", flags), ("b", flags), ("c", [*flags, *other.get(kind, [])]))
        )
        say(f"\nTwo steps at width 512 with four blocks, warm. Medians of {rounds} rounds.")
        say(f"{'':38}{'stock':>8}{'2 workers':>11}{'speed-up':>10}{'of ceiling':>12}", end="")
        say(f"{'weights/worker':>16}{'file':>10}{'error':>9}")
        errors = []
        for case in (_FLUX2, _WAN):
            result = speed.measure(case, layout, ours, stock, second, rounds)
            _print_speed(case, result, (models / "diffusion_models" / case.checkpoint))
            errors.append(result.error)
        say("The ceiling is half of stock's time while a second stock job loads the other device.")
        say(
            f"The error is the latent's relative L2 distance from stock's. Its bound is {_BOUND:g}."
        )

        large = models / "diffusion_models" / _LARGE.checkpoint
        synthetic.write_checkpoint(large, synthetic.wan(1536, 22, ffn_dim=8960), "scaled")
        _print_memory(memory.measure(ours, _SMALL, _LARGE, large, layout), on_gpus=bool(kind))
    return 0 if kind or all(error <= _BOUND for error in errors) else 1


def _write_models(comfyui: Path, models: Path) -> None:
    synthetic.import_comfyui(comfyui)
    for case, shapes, form in (
        (_FLUX2, synthetic.flux2(512, 2, 2), "mixed"),
        (_WAN, synthetic.wan(512, 4), "scaled"),
    ):
        synthetic.write_checkpoint(models / "diffusion_models" / case.checkpoint, shapes, form)
        synthetic.write_lora(models / "loras" / str(case.lora), shapes, seed=1)


def _print_speed(case: Case, result: speed.Speed, file: Path) -> None:
    say(
        f"{case.title:38}{result.stock_seconds:6.2f} s{result.seconds:9.2f} s"
        f"{result.speed_up:9.2f}x{result.of_ceiling:12.0%}{result.weight_bytes / _MIB:12.1f} MiB"
        f"{file.stat().st_size / _MIB:6.1f} MiB{result.error:9.1e}"
    )


def _print_memory(result: memory.Memory, on_gpus: bool) -> None:
    say(f"\nMemory with a Wan of {result.file / _MIB:,.0f} MiB in scaled FP8, on two workers.")
    rows = {
        "A worker's weights": result.weights,
        "Its share, two gather buffers and the outer layers": result.allowance,
        "A worker's private memory grows by": result.worker_growth,
        "  and at its peak, with activations, by": result.worker_peak,
        "ComfyUI's private memory grows by": result.host_growth,
        "  and at its peak by": result.host_peak,
    }
    for title, size in rows.items():
        say(f"{title:52}{size / _MIB:7,.0f} MiB{size / result.file:7.2f} of the file")
    if on_gpus:
        say("Private memory is RAM. The weights and buffers are on the GPUs.")

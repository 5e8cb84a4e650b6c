"""The demo and the benchmark: the workers against the stock loader, in a real ComfyUI."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from ...layout import parse_devices
from ..harness import synthetic
from ..harness.server import Server, relative_error
from ..setup.workbench import ROOT
from . import exchange, memory, overhead, own_model, rivals, weights, whole_job
from .figures import Figures
from .speed import Case, Decoding, Rig, Settings, Timed

_MIB = 1 << 20
_BOUND = 1e-4
_WIDTH = 512
_BLOCKS = 4

_FLUX2 = Case(
    title="FLUX.2 fp8mixed + LoRA, 2,816 tokens",
    checkpoint="flux2.safetensors",
    lora="flux2_lora.safetensors",
    latent=(1, 128, 48, 48),
    prompt=(1, 512, 512),
)
WAN = Case(
    title="Wan scaled FP8 + LoRA, 3,072 tokens",
    checkpoint="wan.safetensors",
    lora="wan_lora.safetensors",
    latent=(1, 16, 3, 64, 64),
    prompt=(1, 512, 4096),
)
_H3 = Case(
    title="MiniMax H3 fp8mixed + LoRA, 3,072 tokens",
    checkpoint="h3.safetensors",
    lora="h3_lora.safetensors",
    latent=(1, 24, 3, 60, 60),
    sound=(1, 32, 2, 58),
    prompt=(1, 256, 640),
)
_KREA2 = Case(
    title="Krea 2 fp8mixed + LoRA, 2,816 tokens",
    checkpoint="krea2.safetensors",
    lora="krea2_lora.safetensors",
    latent=(1, 16, 1, 96, 96),
    prompt=(1, 512, 12 * 160),
)
_WAN_CFG = replace(WAN, title="The same Wan with CFG", cfg=3.0)
_IN_BF16 = (
    # Smaller, since a CPU without bf16 instructions multiplies about seven times slower in it.
    replace(
        _FLUX2,
        title="FLUX.2 fp8mixed + LoRA, 320 tokens",
        latent=(1, 128, 16, 16),
        prompt=(1, 64, 512),
        # Stock rounds a thousand times this to bf16. Its default, 3.5, would dwarf all other error.
        conditions={"guidance": 4.0},
    ),
    replace(
        WAN,
        title="Wan scaled FP8 + LoRA, 300 tokens",
        latent=(1, 16, 3, 20, 20),
        prompt=(1, 64, 4096),
    ),
)
_PATCHED = replace(WAN, title="Wan with chunks, a kernel override and NAG", is_patched=True)
_PATCHED_CFG = replace(_PATCHED, title="The same with CFG", cfg=_WAN_CFG.cfg)
_DECODING = Decoding(
    "Wan VAE in tiles, 25 frames of 320 x 320", "wan_vae.safetensors", (1, 16, 7, 40, 40)
)


def run(comfyui: Path, options: argparse.Namespace) -> int:
    """Returns 1 if a result is further from stock's than its bound. On a GPU, the bound for fp32
    is not held to."""
    synthetic.import_comfyui(comfyui)
    from ...host.machine import gpus  # it imports ComfyUI

    figures = Figures()
    parts = options.only
    demo = options.command == "demo"
    devices = parse_devices(options.devices, found := gpus(), cpu_mode=len(found) < 2)
    if demo:
        devices = devices[:2]
    on_cpu = devices[0] == "cpu"
    own = None if demo or not options.checkpoint else Path(options.checkpoint).absolute()
    case = own and own_model.case_for(own, options.latent, options.prompt)
    figures.say(
        f"ComfyUI: {comfyui.name}. torch {torch.__version__}. Workers: {', '.join(devices)}."
    )
    if not own:
        figures.say(
            "The weights are random, so there is no picture to look at: latents are compared."
        )
    if on_cpu:
        figures.say("Each CPU worker has one thread and the same memory pages as stock.")
    elif not own:
        figures.say("Models this small cannot keep a GPU busy. Try `bench --checkpoint FILE`.")

    if "exchange" in parts and not own:
        exchange.run(options.rounds, figures)
    within_bounds = True
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if "calls" in parts and not own:
            _from_tests("calls").run(comfyui, Path(scratch), figures)
        models = Path(scratch, "models")
        write_models(models)
        whole_job.write_models(models, [] if own else parts, _WIDTH, _BLOCKS)

        def start(device: str, purpose: str) -> Server:
            # Our small models in fp32, so that the error shows the split and not rounding.
            flags = ["--cpu"] if device == "cpu" else _on_gpu(device, found)
            if device != "cpu" and not own:
                flags.append("--force-fp32")
            print(f"Starting a ComfyUI for {purpose}.", flush=True)
            base = Path(tempfile.mkdtemp(dir=scratch))
            variables = {"OMP_NUM_THREADS": "1"}
            nodes = [Path(__file__).with_name("patch_nodes.py")]
            return stack.enter_context(
                Server(comfyui, base, models, flags, variables, nodes, own and own.parent)
            )

        if own or set(parts) - {"exchange", "calls"}:
            ours = start("cpu" if on_cpu else "", "the workers")
        if own or set(parts) - {"memory", "weights", "exchange", "calls"}:
            stock = start(devices[0], "the stock loader")
            others = [start(device, "the ceiling") for device in devices[1:]]
            rig = Rig(ours, stock, others, devices)
            if "overhead" in parts and not own:
                overhead.run(rig, WAN, _WIDTH, models, options.rounds, figures)
                overhead.first_call(rig, _H3, options.rounds, figures)
                overhead.checks(ours, models, rig.layout(ulysses=len(devices)), figures)
            cases = [(case, rig.layout(shard=0))] if case else list(_cases(rig, parts, demo))
            _speed(
                rig,
                cases,
                options.rounds,
                figures,
                with_rival=on_cpu and not demo,
                precision="" if own else ", in fp32",
            )
            if "speed" in parts and not own:
                within_bounds = compare_in_bf16(rig, figures)
            if "vae" in parts and on_cpu and not own:
                whole_job.vae_peaks(rig, start("cpu", "stock's peaks"), figures)
            if "text" in parts and not own:
                whole_job.text(rig, models, options.rounds, figures)
        if "memory" in parts and not own:
            _memory(ours, memory.write_large(models, 22), devices, figures)
        if "weights" in parts and not own:
            weights.run(ours if on_cpu else start("cpu", "CPU workers"), models, figures)
    if not demo:
        figures.write(Path(options.out))
    if on_cpu and not all(speed.error <= _BOUND for speed in figures.speeds):
        within_bounds = False
    if not within_bounds:
        print("\nA result is further from stock's than its bound. Please report this.")
    return 0 if within_bounds else 1


def _from_tests(name: str) -> ModuleType:
    sys.path.append(str(ROOT / "tests"))
    return importlib.import_module(f"benchmark.{name}")


def compare_in_bf16(rig: Rig, figures: Figures) -> bool:
    """Returns whether the split moves each result less than bf16 itself moves stock's."""
    titles = ("Job", "Ours from stock's bf16", "Stock's bf16 from its fp32", "Below that")
    figures.table("The same models, computing in bf16. Relative L2 distances.", *titles)
    within_bounds = True
    for case in _IN_BF16:
        narrow = replace(case, compute="bf16")
        wide = rig.stock.run(replace(case, compute="fp32").graph(None)).latent
        stock = rig.stock.run(narrow.graph(None)).latent
        ours = rig.ours.run(narrow.graph(rig.layout(ulysses=len(rig.devices)))).latent
        error = relative_error(ours, stock)
        bound = relative_error(stock, wide)
        figures.verdict(case.title, f"{error:.1e}", f"{bound:.1e}", met=error < bound)
        within_bounds = within_bounds and error < bound
    return within_bounds


def write_models(models: Path) -> None:
    h3 = synthetic.minimax_h3(_WIDTH, _BLOCKS, text_dim=640, token_refiner_num_layers=1)
    for case, shapes, form in (
        (_FLUX2, synthetic.flux2(_WIDTH, _BLOCKS // 2, _BLOCKS // 2), "mixed"),
        (WAN, synthetic.wan(_WIDTH, _BLOCKS), "scaled"),
        (_H3, h3, "mixed"),
        (_KREA2, synthetic.krea2(_WIDTH, _BLOCKS, txtdim=160), "mixed"),
    ):
        synthetic.write_checkpoint(models / "diffusion_models" / case.checkpoint, shapes, form)
        synthetic.write_lora(models / "loras" / str(case.lora), shapes, seed=1)
    synthetic.write_checkpoint(models / "vae" / _DECODING.vae, synthetic.wan_vae(8), "fp32")


def _on_gpu(device: str, found: Sequence[str]) -> list[str]:
    """ComfyUI's flags for one of the GPUs that were found, or with no `device`, for all of them:
    unless told, it sees only the first on Windows."""
    indices = [torch.device(name).index for name in ([device] if device else found)]
    if found[0].startswith("xpu"):
        return ["--oneapi-device-selector", f"level_zero:{indices[0]}"] if device else []
    # The flag replaces the user's own list, within which torch has counted.
    listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [listed.split(",")[index] if listed else str(index) for index in indices]
    return ["--cuda-device", ",".join(names)]


def _cases(rig: Rig, parts: list[str], demo: bool) -> Iterator[tuple[Timed, Settings]]:
    if "job" in parts:
        yield whole_job.WholeJob(), rig.layout(ulysses=len(rig.devices))
    if "speed" in parts:
        cases = (_FLUX2, WAN) if demo else (_FLUX2, WAN, _H3, _KREA2)
        yield from ((case, rig.layout(ulysses=len(rig.devices))) for case in cases)
        if not demo:
            yield _WAN_CFG, rig.layout()
    if "patches" in parts:
        yield _PATCHED, rig.layout(ulysses=len(rig.devices))
        yield _PATCHED_CFG, rig.layout()
    if "vae" in parts:
        yield from ((case, rig.layout()) for case in whole_job.UNTILED)
    if "decode" in parts:
        yield _DECODING, rig.layout()


def _speed(
    rig: Rig,
    cases: Sequence[tuple[Timed, Settings]],
    rounds: int,
    figures: Figures,
    with_rival: bool,
    precision: str,
) -> None:
    if not cases:
        return
    titles = ("Stock", "Shardweave", "Speed-up", "Of the ceiling", "Weights on a worker", "Error")
    figures.table(
        f"Warm jobs{precision}, of two steps unless named. Medians of {rounds} rounds.",
        "Job",
        *titles,
    )
    with_rival = with_rival and importlib.util.find_spec("diffusers") is not None
    rival = functools.partial(rivals.diffusers_speed_up, WAN, _WIDTH, _BLOCKS, len(rig.devices))
    for case, layout in cases:
        speed = rig.measure(case, layout, rounds, rival if with_rival and case is WAN else None)
        held = max(worker["weight_bytes"] for worker in rig.ours.status()["workers"]) / _MIB
        figures.speeds.append(speed)
        figures.row(
            case.title,
            f"{speed.stock_seconds:.2f} s",
            f"{speed.seconds:.2f} s",
            f"{speed.speed_up:.2f}x",
            "{:.0%} ({:.0%} to {:.0%})".format(speed.of_ceiling, *speed.spread),
            f"{held:,.1f} MiB" if isinstance(case, Case) else "",
            f"{speed.error:.1e}",
        )
    figures.say("\nThe ceiling is stock's time while stock jobs load the other devices, over their")
    figures.say("number. The error is the result's relative L2 distance from stock's.")
    for speed in filter(lambda speed: speed.rival, figures.speeds):
        figures.say(
            f"diffusers' context parallelism gave {speed.rival:.2f}x on a Wan of these sizes."
        )


def _memory(server: Server, file: Path, devices: tuple[str, ...], figures: Figures) -> None:
    layout = {"devices": ",".join(devices), "ulysses": len(devices), "shard": len(devices)}
    result = memory.measure(server, file, layout)
    (blocks, outside) = memory.stored_units(file)
    allowance = sum(blocks) // len(devices) + 2 * max(blocks) + outside
    caption = f"Memory with a Wan of {result.file / _MIB:,.0f} MiB in scaled FP8."
    if devices[0] != "cpu":
        caption += " Private memory is RAM: the weights and buffers are on the GPUs."
    figures.table(caption, "", "MiB", "Of the file")
    rows = {
        "A worker's weights": result.weights,
        "Its share, two gather buffers and the outer layers": allowance,
        "A worker's private memory grows by": result.worker_growth,
        "At its peak, with activations, by": result.worker_peak,
        "ComfyUI's private memory grows by": result.host_growth,
        "At its peak by (the target is under 0.05)": result.host_peak,
    }
    for title, size in rows.items():
        figures.row(title, f"{size / _MIB:,.0f}", f"{size / result.file:.3f}")

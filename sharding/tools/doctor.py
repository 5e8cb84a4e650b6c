"""Checks this machine's real devices, and prints a report for pasting into a bug report."""

from __future__ import annotations

import functools
import importlib.metadata
import pickle
import platform
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..cluster.pool import POOL
from ..errors import SetupError, ShardweaveError
from ..layout import parse_devices
from ..protocol import Launch
from ..rank import diagnosis
from . import synthetic
from .server import Server, relative_error
from .speed import Case

_BOUND = 1e-4
_CASE = Case("", "wan.safetensors", "lora.safetensors", (1, 16, 3, 18, 14), (1, 12, 4096))
_SLOW_LINK = 3e9
_REPORT = "Please report this, with this output."

say = functools.partial(print, flush=True)


def run(comfyui: Path, wanted: str, report: Path | None = None) -> int:
    """Returns 1 if any check fails. `wanted` is as the layout's `devices`."""
    synthetic.import_comfyui(comfyui)
    from ..host import machine

    _versions(comfyui)
    machine.check_versions()
    devices = parse_devices(wanted, gpus := machine.gpus(), cpu_mode=not gpus)
    checks: list[tuple[str, Callable[[], None]]] = [
        ("Workers", lambda: _workers(devices, machine.launch())),
        ("Collectives", _collectives),
        ("Sampling", lambda: _sampling(comfyui, devices)),
    ]
    for title, check in checks:
        say(f"\n{title}")
        try:
            check()
        except ShardweaveError as error:
            say(f"FAILED: {error}")
            return 1
    say("\nAll checks passed.")
    return 0


def _versions(comfyui: Path) -> None:
    release = runpy.run_path(str(comfyui / "comfyui_version.py"))["__version__"]
    say(f"{platform.platform()}, Python {platform.python_version()}, ComfyUI {release}")
    for package in ("torch", "ray", "comfy-kitchen", "cloudpickle", "gguf"):
        try:
            say(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            say(f"{package} is MISSING. Install the pack's requirements.txt, and ComfyUI's.")
    backends = [n for n in ("nccl", "xccl", "gloo") if torch.distributed.is_backend_available(n)]
    say(f"CUDA {torch.version.cuda}, ROCm {torch.version.hip}, back ends: {', '.join(backends)}")


def _on_workers(function: Callable[..., Any], **arguments: Any) -> list[Any]:
    return POOL.call("inspect", pickle.dumps(functools.partial(function, **arguments)), limit=120)


def _workers(devices: tuple[str, ...], launch: Launch) -> None:
    POOL.ensure(devices, launch)
    speeds = {size: link.speed for size, link in POOL.machine.links.items()}
    for size, speed in speeds.items():
        say(f"Link in groups of {size}: {speed / 1e9:.1f} GB/s")
    if devices[0] != "cpu" and min(speeds.values(), default=_SLOW_LINK) < _SLOW_LINK:
        say("That is slow. Check the PCIe slots, and leave the degrees to the planner.")
    for worker, found in zip(POOL.workers, _on_workers(diagnosis.machine), strict=True):
        peers = "does not apply" if found["peers"] is None else found["peers"] or "none"
        say(
            f"{worker.rank}: {worker.device} {worker.name}, "
            f"{POOL.machine.speeds[worker.rank] / 1e12:.3g} TFLOPS, "
            f"{worker.free_bytes / 2**30:.1f} GiB free, peer access: {peers}, "
            f"matmul in: {', '.join(found['abilities']) or 'standard floats only'}"
        )
        if not found["ring"]:
            say("   No attention kernel gives a right log-sum-exp here. Prefer ulysses to ring.")


def _collectives() -> None:
    if len(POOL.workers) == 1:
        say("One worker needs none.")
        return
    # Ours first: a refusal of a plain one may spoil the group.
    ours, plain = (_on_workers(diagnosis.try_collectives, plain=way) for way in (False, True))
    say(f"{'plain / as bytes':18}" + "".join(f"{name:>12}" for name in diagnosis.COLLECTIVES))
    for dtype in diagnosis.DTYPES:
        cells = (
            " / ".join("yes" if all(w[dtype, name] for w in way) else "no" for way in (plain, ours))
            for name in diagnosis.COLLECTIVES
        )
        say(f"{dtype:18}" + "".join(f"{cell:>12}" for cell in cells))
    say("Shardweave sends only bytes, so a plain 'no' does no harm.")
    if not all(all(worker.values()) for worker in ours):
        raise SetupError(
            "Bytes do not arrive as they were sent. On NVIDIA or AMD, set NCCL_P2P_DISABLE=1, or "
            "turn off ACS and the IOMMU in the firmware. Else set SHARDWEAVE_STAGE_THROUGH_CPU=1."
        )


def _sampling(comfyui: Path, devices: tuple[str, ...]) -> None:
    POOL.close()
    flags = ["--cpu"] if devices[0] == "cpu" else ["--force-fp32"]
    with tempfile.TemporaryDirectory() as scratch:
        models, shapes = Path(scratch, "models"), synthetic.wan(256, 4)
        synthetic.write_checkpoint(models / "diffusion_models" / _CASE.checkpoint, shapes, "scaled")
        synthetic.write_lora(models / "loras" / str(_CASE.lora), shapes, seed=1)
        with Server(comfyui, Path(scratch, "base"), models, flags) as server:
            stock = server.run(_CASE.graph(None)).latent
            sharded = {"devices": ",".join(devices), "shard": len(devices)}
            for layout in ({"ulysses": len(devices)}, {"ring": len(devices)}, {"offload": "cpu"}):
                latent = server.run(_CASE.graph({**sharded, **layout})).latent
                error, [(name, value)] = relative_error(latent, stock), layout.items()
                say(f"Random Wan, scaled FP8 and a LoRA, {name}={value}: {error:.1e} from stock")
                if not error <= _BOUND:
                    raise SetupError(f"That is over {_BOUND:g}. Avoid {name} for now. {_REPORT}")

"""What this ComfyUI runs on, and how it was started."""

from __future__ import annotations

import importlib.util
import pickle
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.model_management
import psutil
import torch

from ..checkpoint.inspection import Device
from ..cluster.pool import Pool
from ..errors import SetupError
from ..layout import XFUSER_KERNELS, parse_devices
from ..protocol.messages import Launch
from ..settings import cluster_address

OLDEST = {"torch": (2, 8), "ComfyUI": (0, 24)}


def check_versions() -> None:
    import comfyui_version

    for name, version in (("torch", torch.__version__), ("ComfyUI", comfyui_version.__version__)):
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
            needed = ".".join(map(str, OLDEST[name]))
            raise SetupError(f"Shardweave needs {name} {needed} or newer, but this is {version}.")


def require_kernel(name: str) -> None:
    if name in XFUSER_KERNELS and importlib.util.find_spec("xfuser") is None:
        raise SetupError(
            f"attention={name} needs xfuser, which is not installed. Run this, then restart "
            f'ComfyUI: "{sys.executable}" -m pip install xfuser'
        )


def gpus() -> list[str]:
    for kind in ("cuda", "xpu"):
        module = torch.get_device_module(kind)
        if module.is_available():
            return [f"{kind}:{index}" for index in range(module.device_count())]
    return []


def memories() -> list[Device]:
    """The memory of each device that `auto` takes."""
    if comfy.cli_args.args.cpu or not gpus():
        return [Device("RAM", psutil.virtual_memory().total)]
    cards = [torch.get_device_module(torch.device(n)).get_device_properties(n) for n in gpus()]
    return [Device(card.name, card.total_memory) for card in cards]


def device_list() -> list[dict[str, Any]]:
    """The devices that `auto` takes on this machine, for the layout node to list."""
    names = parse_devices("auto", gpus(), comfy.cli_args.args.cpu or not gpus())
    found = memories()
    if names[0] == "cpu":
        found = [Device("shared RAM", found[0].bytes)] * len(names)
    return [{"device": name, **asdict(each)} for name, each in zip(names, found, strict=True)]


def devices(text: str, pool: Pool) -> tuple[str, ...]:
    """Reads the layout's `devices`."""
    known = cluster_gpus(pool) if cluster_address() else gpus()
    return parse_devices(text, known, comfy.cli_args.args.cpu)


def cluster_gpus(pool: Pool) -> list[str]:
    """Only their count matters. They are taken to be of this machine's kind."""
    kind = next(iter(gpus()), "cuda").partition(":")[0]
    count = pool.cluster_gpus(comfy.model_management.throw_exception_if_processing_interrupted)
    return [f"{kind}:{index}" for index in range(count)]


def launch() -> Launch:
    root = Path(comfy.cli_args.__file__).absolute().parents[1]
    return Launch(str(root), pickle.dumps(vars(comfy.cli_args.args)))

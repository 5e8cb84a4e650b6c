"""torch's process-wide state that changes results: switches that nodes set, and the generators."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_SWITCHES = (
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_PRECISIONS = ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")


def read_flags() -> dict[str, Any]:
    flags = {name: _resolve(name) for name in _SWITCHES}
    if hasattr(torch.backends, "fp32_precision"):
        # From torch 2.9 on. Reading the older switches raises once a node has set these.
        names = [f"{backend}.fp32_precision" for backend in _PRECISIONS]
    else:
        names = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
    flags.update({name: _resolve(name) for name in names})
    flags.update({name: _resolve(f"cuda.{name}_sdp_enabled")() for name in _ATTENTION})
    flags["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return flags


def apply_flags(flags: dict[str, Any]) -> None:
    for name, present in read_flags().items():
        if (value := flags[name]) == present:
            continue
        if name == "deterministic":
            torch.use_deterministic_algorithms(value, warn_only=True)
        elif name in _ATTENTION:
            _resolve(f"cuda.enable_{name}_sdp")(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(_resolve(owner), attribute, value)


def _resolve(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.backends)


def read_generators(device: torch.device) -> dict[str, bytes]:
    states = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "xpu"):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def apply_generators(states: dict[str, bytes], device: torch.device) -> None:
    def state(kind: str) -> Tensor:
        return torch.frombuffer(bytearray(states[kind]), dtype=torch.uint8)

    torch.set_rng_state(state("cpu"))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(state(device.type), device)

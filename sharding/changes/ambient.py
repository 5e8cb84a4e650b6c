"""The process's state that changes results: torch's switches and modes, and the generators."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ..protocol import rejections
from .serialize import is_node_code
from .verdict import NeedsStock

_SWITCHES: tuple[str, ...] = (
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
if hasattr(torch.backends, "fp32_precision"):
    # From torch 2.9 on. Reading the older switches raises once a node has set these.
    _BACKENDS = ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
    _SWITCHES += tuple(f"{backend}.fp32_precision" for backend in _BACKENDS)
else:
    _SWITCHES += ("cuda.matmul.allow_tf32", "cudnn.allow_tf32")
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_FLAGS = (*_SWITCHES, *_ATTENTION, "deterministic")
_READ_SWITCHES = attrgetter(*_SWITCHES)
_ATTENTION_READERS = attrgetter(*(f"cuda.{name}_sdp_enabled" for name in _ATTENTION))


def require_plain() -> None:
    """Raises for the state of this thread that does not travel."""
    hooks = torch.nn.modules.module
    for hook in (*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()):
        raise NeedsStock("A node has put a hook on all of torch's modules.", hook)
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda", "xpu"))):
        raise NeedsStock("A node has turned on torch.autocast.")
    if torch.get_default_dtype() != torch.float32:
        raise NeedsStock("A node has changed torch's default dtype.")
    for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        if is_node_code(type(mode).__module__):
            raise NeedsStock("A node intercepts torch's operations.", mode)


def read_flags() -> tuple[Any, ...]:
    """The values of torch's switches, in an order that all processes share."""
    attention = [is_enabled() for is_enabled in _ATTENTION_READERS(torch.backends)]
    return *_READ_SWITCHES(torch.backends), *attention, torch.are_deterministic_algorithms_enabled()


def apply_flags(flags: tuple[Any, ...]) -> None:
    for name, value, present in zip(_FLAGS, flags, read_flags(), strict=True):
        if value == present:
            continue
        if name == "deterministic":
            torch.use_deterministic_algorithms(value, warn_only=True)
        elif name in _ATTENTION:
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(attrgetter(owner)(torch.backends), attribute, value)


def read_generators(device: torch.device) -> dict[str, bytes]:
    """torch's by their kinds of device, and Python's and numpy's."""
    others = {"python": random.getstate(), "numpy": numpy.random.get_state()}
    return _torch_generators(device) | {name: pickle.dumps(state) for name, state in others.items()}


def apply_generators(states: dict[str, bytes], device: torch.device) -> None:
    def state(kind: str) -> Tensor:
        return torch.frombuffer(bytearray(states[kind]), dtype=torch.uint8)

    torch.set_rng_state(state("cpu"))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(state(device.type), device)
    random.setstate(pickle.loads(states["python"]))
    numpy.random.set_state(pickle.loads(states["numpy"]))


@contextmanager
def drawing_nothing(device: torch.device) -> Iterator[None]:
    """On a worker, encloses a call that has come without ComfyUI's generators."""
    before = _torch_generators(device)
    yield
    if _torch_generators(device) != before:
        rejections.note("The model draws random numbers as it runs.")


class OnUnlikeCards(TorchDispatchMode):
    """Rejects the result if noise is drawn on the worker's device. Comparing the generator's state
    after the call would miss a patch's own generator, and one that it has set back."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch would compile no block under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        kind = self._device.type
        before = _torch_generators(self._device).get(kind)
        result = func(*args, **kwargs)  # attention has the tag too, for its dropout
        own = kwargs.get("generator")
        if (own and own.device.type == kind) or _torch_generators(self._device).get(kind) != before:
            rejections.note(
                "A patch draws noise, and unlike cards draw unlike numbers from a seed."
            )
        return result


def _torch_generators(device: torch.device) -> dict[str, bytes]:
    states = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "xpu"):
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}

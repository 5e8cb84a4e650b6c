"""Stand-ins for ComfyUI's functions that a split tensor cannot be followed through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.quant_ops

from ..monkeypatch import overridden
from ..parallel.tokens import operations
from ..parallel.tokens.call import SplitCall
from ..parallel.tokens.tensor import of_one_call, tensors_in


@contextmanager
def detouring(calls: Sequence[SplitCall]) -> Iterator[None]:
    with (
        overridden(comfy.quant_ops.ck, **_direct_kernels()),
        overridden(comfy.model_management, **_agreed_memory(calls)),
    ):
        yield


@functools.cache
def _direct_kernels() -> Mapping[str, Callable[..., Any]]:
    """comfy-kitchen's functions that call a back end around torch's dispatcher, such as the int8
    matmul. Each is tried as one operation."""

    def stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
        def by_trial(*args: Any, **kwargs: Any) -> Any:
            if split := of_one_call(tensors_in(args, kwargs)):
                # With itself, since a replica's own rows may be split by tokens.
                result = split[0].source.call.by_trial(by_trial, args, kwargs)
                if result is not NotImplemented:
                    return result
            return operations.on_all_tokens(function, function.__name__, args, kwargs)

        return by_trial

    return {
        name: stand_in(function)
        for name, function in vars(comfy.quant_ops.ck).items()
        if "get_implementation" in getattr(getattr(function, "__code__", None), "co_names", ())
        if not name.endswith("_")  # those write to their arguments
    }


def _agreed_memory(calls: Sequence[SplitCall]) -> dict[str, Callable[..., Any]]:
    """A model may keep a cache only where there is room. See Note [One program]."""

    def least(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = function(*args, **kwargs)
        if any(call.is_alone for call in calls):
            return own
        parts = own if isinstance(own, tuple) else (own,)
        numbers = [int(part) for part in parts]
        for call in calls:
            numbers = list(map(min, zip(*call.group.numbers(numbers), strict=True)))
        agreed = tuple(type(part)(number) for part, number in zip(parts, numbers, strict=True))
        return agreed if isinstance(own, tuple) else agreed[0]

    memory = vars(comfy.model_management)
    names = ("get_free_memory", "ensure_pin_budget")
    return {name: functools.partial(least, memory[name]) for name in names if name in memory}

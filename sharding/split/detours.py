"""Stand-ins for ComfyUI's functions that a split tensor cannot be followed through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..monkeypatch import comfyui
from .call import SplitCall
from .rules import operations
from .tensor import of_one_call, tensors_in


@contextmanager
def detouring(calls: Sequence[SplitCall]) -> Iterator[None]:
    least = functools.partial(_least, calls)
    with (
        comfyui.replacing_kitchen_kernels(_as_one_operation),
        comfyui.adjust_free_memory(lambda _, *free: least(*free)),
        comfyui.wrapping_pin_budget(lambda stock, *args, **kw: least(stock(*args, **kw))[0]),
    ):
        yield


def _as_one_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    def by_trial(*args: Any, **kwargs: Any) -> Any:
        if split := of_one_call(tensors_in(args, kwargs)):
            # With itself, since a replica's own rows may be split by tokens.
            result = split[0].source.call.by_trial(by_trial, args, kwargs)
            if result is not NotImplemented:
                return result
        return operations.on_all_tokens(function, function.__name__, args, kwargs)

    return by_trial


def _least(calls: Sequence[SplitCall], *own: Any) -> tuple[Any, ...]:
    """The least that any worker has of each number. See Note [One program]."""
    if any(call.is_alone for call in calls):
        return own
    numbers = [int(part) for part in own]
    for call in calls:
        numbers = list(map(min, zip(*call.group.numbers(numbers), strict=True)))
    return tuple(type(part)(number) for part, number in zip(own, numbers, strict=True))

"""Stand-ins for ComfyUI's functions that a split tensor cannot be followed through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..monkeypatch import comfyui, dynamo
from .call import SplitContext
from .rules import operations, trials
from .tensor import gather_to_one_split, tensors_in


@contextmanager
def following_splits(context: SplitContext) -> Iterator[None]:
    least = functools.partial(_least, context)
    with (
        comfyui.replacing_kitchen_kernels(_as_one_operation),
        comfyui.adjust_free_memory(lambda _, *free: least(*free)),
        comfyui.wrapping_pin_budget(lambda stock, *args, **kw: least(stock(*args, **kw))[0]),
    ):
        yield


def _as_one_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    def by_trial(*args: Any, **kwargs: Any) -> Any:
        if gather_to_one_split(tensors_in(args, kwargs)):
            # With itself, since a replica's own rows may be split by tokens.
            result = trials.run(by_trial, args, kwargs)
            if result is not NotImplemented:
                return result
        return operations.on_all_tokens(function, function.__name__, args, kwargs)

    return dynamo.untraced(by_trial)


@dynamo.untraced
def _least(context: SplitContext, *own: Any) -> tuple[Any, ...]:
    """The least that any worker has of each number. See Note [One program]."""
    if context.alone:
        return own
    numbers = [int(part) for part in own]
    for call in context.calls:
        numbers = list(map(min, zip(*call.group.numbers(numbers), strict=True)))
    return tuple(type(part)(number) for part, number in zip(own, numbers, strict=True))

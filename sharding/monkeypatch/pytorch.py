"""Each internal of torch that we replace, and why no public hook will do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from . import overridden


def drawing_tokens_with(function: Callable[..., Any]) -> AbstractContextManager[object]:
    """Cards of different types draw different numbers from one seed, and all workers must go on
    with the same token. ComfyUI's text models call `torch.multinomial` for it."""
    return overridden(torch, multinomial=function)


@contextmanager
def posing_as_an_accelerator(device: torch.device) -> Iterator[None]:
    """The benchmark runs diffusers' context parallelism on CPU workers, and that takes for granted
    that there is an accelerator."""
    with (
        overridden(torch._C, _get_accelerator=lambda: device),
        overridden(torch.accelerator, device_count=lambda: 1),
    ):
        yield

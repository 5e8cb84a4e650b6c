"""Compiles a model's blocks for stock's TorchCompileModel. They share their compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_VERSIONS = 64
"""The compiled versions of a function, for all kinds of block and sizes. torch's own limit is 8."""


class CompiledBlocks:
    def __init__(self, blocks: Sequence[torch.nn.Module]) -> None:
        self._blocks = blocks
        self._settings: dict[str, Any] | None = None
        self._forwards: dict[torch.nn.Module, Callable[..., Any]] = {}

    def forwards(
        self, settings: dict[str, Any] | None
    ) -> dict[torch.nn.Module, Callable[..., Any]]:
        """Compiles only `forward`, so that the hooks for weights and tokens stay outside."""
        if settings is None:
            return {}
        if settings != self._settings:
            config = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, _VERSIONS)
            compiler = functools.partial(torch.compile, **settings)
            self._settings = settings
            self._forwards = {block: compiler(block.forward) for block in self._blocks}
        return self._forwards

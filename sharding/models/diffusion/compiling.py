"""Compiles a model's blocks for stock's TorchCompileModel. They share their compiled code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_VERSIONS = 64
"""The compiled versions of a function, for all kinds of block and sizes. torch's own limit is 8."""


class CompiledBlocks:
    def __init__(self, blocks: Sequence[torch.nn.Module]) -> None:
        self._blocks = blocks
        self._compiled_for: object = None
        self._forwards: list[tuple[torch.nn.Module, Callable[..., Any]]] = []

    def forwards(
        self, settings: dict[str, Any] | None
    ) -> list[tuple[torch.nn.Module, Callable[..., Any]]]:
        """Compiles only `forward`, so that the hooks for weights and tokens stay outside. One that
        a patch has put on a block is left as it is."""
        if settings is None:
            return []
        blocks = [block for block in self._blocks if "forward" not in vars(block)]
        purpose = (settings, [block.forward for block in blocks])
        if purpose != self._compiled_for:
            config = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, _VERSIONS)
            self._compiled_for = purpose
            self._forwards = [(block, torch.compile(block.forward, **settings)) for block in blocks]
        return self._forwards

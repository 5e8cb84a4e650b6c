"""Splits a forward's tokens with hooks, so that ComfyUI's own code runs unchanged.

Between blocks a tensor keeps its full shape, with only this worker's rows valid: a hook cuts them
out before each block, and another puts them back, with no traffic. So whatever a forward does to
each token by itself between blocks (ControlNet and VACE additions, joining text and image) needs
no code here. The rows are gathered once, after the final layer.

Under a patch that looks at tokens between blocks, they are gathered after every block instead,
and each block is split, or not, by its own arguments.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import PlanError
from ..model.skeleton import Skeleton
from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from ..parallel.partition import Partition
from ..parallel.rules import Streams
from ..plans.vocabulary import Stage
from ..protocol import Reach
from .attention import OVERRIDE, SplitAttention

_OPTIONS = "transformer_options"


@dataclass
class Run:
    """The state of one forward."""

    groups: TokenGroups
    reach: Reach
    fill: float
    streams: Streams | None = None
    """Set while tensors hold only this worker's rows."""
    attention: SplitAttention | None = None
    """Set inside a block that is split."""
    patches: Any = None
    too_short: bool = False
    split: bool = False


class TokenSplitter:
    def __init__(self, skeleton: Skeleton) -> None:
        self._run: Run | None = None
        self._final = skeleton.plan.final
        for path, stage in {**skeleton.blocks, self._final.path: self._final}.items():
            if stage.arguments:
                self._hook(path, skeleton.network.get_submodule(path), stage)

    @contextmanager
    def splitting(self, groups: TokenGroups, reach: Reach, fill: float) -> Iterator[Run]:
        run = Run(groups, reach, fill)
        self._run = run if groups.tokens.size > 1 else None
        try:
            yield run
        finally:
            self._run = None
        if run.streams:
            raise PlanError(
                f"The forward ended without {self._final.path}, which joins the tokens."
            )

    def sharing_tokens(self) -> Group | None:
        """The workers among which the tokens are split at this moment."""
        return self._run.groups.tokens if self._run and self._run.streams else None

    def expect(self, arguments: dict[str, Any]) -> None:
        """Notes the patches that the host has vouched for."""
        if self._run:
            self._run.patches = _patches(arguments.get(_OPTIONS))

    def _hook(self, path: str, module: torch.nn.Module, stage: Stage) -> None:
        names = list(inspect.signature(module.forward).parameters)
        enter = functools.partial(self._enter, path, stage, names)
        module.register_forward_pre_hook(enter, with_kwargs=True)
        if stage.attention is not None:
            attention = module.get_submodule(stage.attention)
            attention.register_forward_pre_hook(lambda *_: self._mark(True))
            attention.register_forward_hook(lambda *_: self._mark(False))
        for name in stage.full_length:
            inner = module.get_submodule(name)
            inner.register_forward_pre_hook(self._lengthen)
            inner.register_forward_hook(self._shorten)
        module.register_forward_hook(functools.partial(self._leave, path, stage))

    def _enter(
        self, path: str, stage: Stage, names: list[str], _: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Any] | None:
        run = self._run
        if run is None or run.too_short or path in run.reach.whole:
            return None
        values = {**dict(zip(names, args, strict=False)), **kwargs}
        options = dict(values.get(_OPTIONS) or {})
        alone = run.reach.between_blocks
        if alone and stage is not self._final and _patches(options) != run.patches:
            return None  # a patch that replaces this block has put further patches inside it

        tokens = run.groups.tokens
        streams = run.streams or Streams(tokens.rank, tokens.size)
        streams.learn(stage.arguments, values)
        if run.streams is None and streams.shortest < tokens.size:
            run.too_short = not alone
            return None
        values.update(streams.cut(stage.arguments, values))
        run.streams, run.split = streams, True
        if stage.attention is not None:
            partition = streams.partition(stage.sequence)
            run.attention = SplitAttention(partition, run.groups, options.get(OVERRIDE))
            local = streams.cut(stage.options, options)
            values[_OPTIONS] = {**options, **local, OVERRIDE: run.attention}
        return tuple(values.pop(name) for name in names[: len(args)]), values

    def _leave(self, path: str, stage: Stage, _: Any, __: Any, output: Any) -> Any:
        run = self._run
        if run is None or run.streams is None:
            return None
        attention, run.attention = run.attention, None
        if attention and attention.calls != 1:
            raise PlanError(
                f"Self-attention in {path} ran through ComfyUI's attention function "
                f"{attention.calls} times, where the plan expects once. Use a layout with "
                "ulysses=1 and ring=1 for this model."
            )
        tensors = output if isinstance(output, tuple) else (output,)
        pairs = zip(map(run.streams.partition, stage.returns), tensors, strict=True)
        tokens = run.groups.tokens
        if run.reach.between_blocks or stage is self._final:
            wholes = [partition.gather(local, tokens) for partition, local in pairs]
            run.streams = None
        else:
            wholes = [partition.spread(local, tokens.rank, run.fill) for partition, local in pairs]
        return tuple(wholes) if isinstance(output, tuple) else wholes[0]

    def _mark(self, inside: bool) -> None:
        if self._run and self._run.attention:
            self._run.attention.is_self_attention = inside

    def _own_rows(self) -> tuple[Partition, Run] | None:
        run = self._run
        return (run.attention.partition, run) if run and run.attention else None

    def _lengthen(self, _: Any, args: Any) -> Any:
        if not (found := self._own_rows()):
            return None
        partition, run = found
        return partition.spread(args[0], run.groups.tokens.rank, run.fill), *args[1:]

    def _shorten(self, _: Any, __: Any, output: Any) -> Any:
        if not (found := self._own_rows()):
            return None
        partition, run = found
        return partition.take(output, run.groups.tokens.rank)


def _patches(options: Any) -> dict[str, list[int]]:
    patches = (options or {}).get("patches", {})
    return {kind: [*map(id, functions)] for kind, functions in patches.items() if functions}

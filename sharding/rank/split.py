"""Splits a forward's tokens with hooks, so that ComfyUI's own code runs unchanged.

Between blocks a tensor keeps its full shape, with only this worker's rows valid: a hook cuts them
out before each block, and another puts them back, with no traffic. So whatever a forward does to
each token by itself between blocks (ControlNet and VACE additions, joining text and image) needs
no code here. The rows are gathered once, after the final layer.

Under a patch that looks at tokens between blocks, they are gathered after every block instead,
and each block is split, or not, by its own arguments.

A `PlanError` is raised by all workers that share the tokens at the same point, before they trade.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError
from ..model.structure import quantizes_input
from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from ..parallel.partition import Partition
from ..parallel.rules import Streams, flattened
from ..plans.vocabulary import Plan, Stage
from ..protocol import Reach
from . import attention
from .attention import NOW, OVERRIDE, SELF, SPLIT_KEYS, SplitAttention

_OPTIONS = "transformer_options"
_FEWEST_EMBEDDED = 128
"""For fewer tokens, gathering an embedder's output takes longer than computing all of it."""


@dataclass
class Run:
    """The state of one forward."""

    groups: TokenGroups
    reach: Reach
    fill: float
    patches: Any
    """Those that the host has vouched for."""
    streams: Streams | None = None
    """Set while tensors hold only this worker's rows."""
    embedding: Partition | None = None
    too_short: bool = False
    split: bool = False


@dataclass(frozen=True)
class _Site:
    """One module of a stage."""

    path: str
    stage: Stage
    positional: list[str]
    known: set[str]
    takes_options: bool
    repeats: int
    gathers: bool


class TokenSplitter:
    def __init__(self, network: torch.nn.Module, plan: Plan | None) -> None:
        self._run: Run | None = None
        self._quantizes = any(map(quantizes_input, network.modules()))
        if plan is None:
            return
        stages: dict[str, Stage] = {p: k for p, k in plan.schedule(network).items() if k.arguments}
        last = {stage.path: path for path, stage in stages.items()}
        ends = {last[kind.path] for kind in plan.blocks if kind.gather and kind.path in last}
        if plan.final:
            stages[plan.final.path] = plan.final
        for path, stage in stages.items():
            gathers = path in ends or path == next(reversed(stages))
            self._hook(path, network.get_submodule(path), stage, gathers)
        for embedder in map(network.get_submodule, plan.embedders):
            embedder.register_forward_pre_hook(self._share_out)
            embedder.register_forward_hook(self._take_in)

    @contextmanager
    def splitting(
        self, groups: TokenGroups, reach: Reach, fill: float, arguments: dict[str, Any]
    ) -> Iterator[Run]:
        run = Run(groups, reach, fill, _patches(arguments.get(_OPTIONS)))
        self._run = run if groups.tokens.size > 1 else None
        try:
            yield run
        finally:
            self._run, NOW.split, NOW.role = None, None, ""
        if run.streams:
            raise PlanError("the forward ended before the layer after which tokens are gathered")

    def sharing_tokens(self) -> Group | None:
        """The workers among which the tokens are split at this moment."""
        run = self._run
        return run.groups.tokens if run and (run.streams or run.embedding) else None

    def _hook(self, path: str, module: torch.nn.Module, stage: Stage, gathers: bool) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        # ComfyUI's layers take `*args`, where torch's name the first one `input`.
        names = ["input" if p.kind is p.VAR_POSITIONAL else p.name for p in parameters]
        options = any(p.name == _OPTIONS or p.kind is p.VAR_KEYWORD for p in parameters)
        known = {_OPTIONS, *stage.whole.split(), *(n.partition(".")[0] for n in stage.arguments)}
        repeats = 1
        if stage.attention is not None:
            inner = module.get_submodule(stage.attention)
            repeats = getattr(inner, stage.repeats, 1)
            if not options:
                attention.reach_without_options(vars(sys.modules[type(inner).__module__]))
        roles = [(stage.attention, SELF), *((name, SPLIT_KEYS) for name in stage.split_keys)]
        for name, role in roles:
            if name:
                inner = module.get_submodule(name)
                inner.forward = functools.partial(attention.in_role, role, inner.forward)
        for inner in map(module.get_submodule, stage.full_length):
            inner.register_forward_pre_hook(self._lengthen)
            inner.register_forward_hook(self._shorten)
        site = _Site(path, stage, names, known, options, repeats, gathers)
        module.register_forward_pre_hook(functools.partial(self._enter, site), with_kwargs=True)
        module.register_forward_hook(functools.partial(self._leave, site))

    def _enter(self, site: _Site, _: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        run, stage = self._run, site.stage
        if run is None or run.too_short or site.path in run.reach.whole:
            return None
        values = {**dict(zip(site.positional, args, strict=False)), **kwargs}
        options = values.get(_OPTIONS) or {}
        alone = run.reach.between_blocks
        if alone and _OPTIONS in values and _patches(options) != run.patches:
            return None  # a patch that replaces this block has put further patches inside it
        for name in values.keys() - site.known:
            if not isinstance(values[name], bool | str | None):
                raise PlanError(f"{site.path} got an argument {name}, which the plan does not know")

        tokens = run.groups.tokens
        streams = run.streams or Streams(tokens.rank, run.groups.shares)
        streams.learn(stage.arguments, values)
        if run.streams is None and not streams.reach_everyone:
            run.too_short = not alone
            return None
        local = streams.cut(stage.arguments, values)
        run.streams, run.split = streams, True
        if stage.attention is not None:
            chained = options.get(OVERRIDE)
            NOW.split = SplitAttention(
                *(streams.partition(stage.sequence), run.groups),
                chained=NOW.outer if chained is attention.attend else chained,
                mask=streams.mask(stage.arguments, values),
                repeats=site.repeats,
                quantizes=self._quantizes,
            )
            NOW.role, NOW.self_attended = ("", False) if stage.attention else (SELF, True)
            if site.takes_options:
                local[_OPTIONS] = {
                    **streams.cut(stage.options, options),
                    OVERRIDE: attention.attend,
                }
        return tuple(local.pop(name) for name in site.positional[: len(args)]), local

    def _leave(self, site: _Site, _: Any, __: Any, output: Any) -> Any:
        run = self._run
        if run is None or run.streams is None:
            return None
        split, NOW.split, NOW.role = NOW.split, None, ""
        if split and split.calls != NOW.self_attended:
            raise PlanError(
                f"self-attention in {site.path} ran through ComfyUI's attention function "
                f"{split.calls} times, where the plan expects once"
            )
        tensors = output if isinstance(output, tuple) else (output,)
        if len(tensors) != len(site.stage.returns):
            raise PlanError(f"{site.path} returned {len(tensors)} values, which the plan does not")
        streams, tokens = run.streams, run.groups.tokens
        gathers = site.gathers or run.reach.between_blocks

        def lengthened(name: str, local: Tensor) -> Tensor:
            rule, partition = site.stage.layout_of(name), streams.partition(name)
            local = flattened(rule, local)
            if gathers:
                return streams.shaped(rule, partition.gather(local, tokens, rule.dim))
            return streams.shaped(rule, partition.spread(local, tokens.rank, run.fill, rule.dim))

        pairs = zip(site.stage.returns, tensors, strict=True)
        wholes = [lengthened(name, tensor) if name else tensor for name, tensor in pairs]
        if gathers:
            run.streams = None
        return tuple(wholes) if isinstance(output, tuple) else wholes[0]

    def _share_out(self, _: Any, args: Any) -> Any:
        run = self._run
        if run is None or run.streams or run.reach.between_blocks or args[0].ndim != 3:
            return None
        partition = Partition((args[0].shape[1],), run.groups.shares)
        worth = partition.total >= _FEWEST_EMBEDDED and partition.reaches_everyone
        run.embedding = partition if worth else None
        return run.embedding and (partition.take(args[0], run.groups.tokens.rank), *args[1:])

    def _take_in(self, _: Any, __: Any, output: Tensor) -> Tensor | None:
        if self._run is None or self._run.embedding is None:
            return None
        partition, self._run.embedding = self._run.embedding, None
        return partition.gather(output, self._run.groups.tokens)

    def _lengthen(self, _: Any, args: Any) -> Any:
        if not (self._run and NOW.split):
            return None
        worker = self._run.groups.tokens.rank
        return NOW.split.partition.spread(args[0], worker, self._run.fill), *args[1:]

    def _shorten(self, _: Any, __: Any, output: Any) -> Any:
        return NOW.split and NOW.split.partition.take(output, NOW.split.groups.tokens.rank)


def _patches(options: Any) -> dict[str, list[int]]:
    patches = (options or {}).get("patches", {})
    return {kind: [*map(id, functions)] for kind, functions in patches.items() if functions}

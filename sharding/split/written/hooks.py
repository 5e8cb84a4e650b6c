"""Cuts each block's arguments down to this worker's tokens, by a written plan's rules.

Between blocks a tensor keeps its full shape, with only this worker's tokens valid: a hook cuts them
out before each block, and another puts them back, with no traffic. So whatever a forward does to
each token by itself between blocks (ControlNet and VACE additions, joining text and image) needs
no code here. The tokens are gathered once, after the final layer.

All workers that share the tokens raise a `PlanError` at the same point, before they exchange.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import PlanError
from ...parallel.group import Group
from ...parallel.mesh import TokenGroups
from ...parallel.rules import Streams, flattened
from ...parallel.sequence.partition import Partition
from ...plans.vocabulary import Plan, Stage
from ...weights.structure import quantizes_input
from ..attention import OPTIONS
from ..embedders import FEWEST_EMBEDDED
from .attention import SELF_ATTENTION, SPLIT_KEYS, AttentionRouter, SplitAttention

_FOREIGN = math.nan
"""The value of the other workers' tokens between blocks. NaN shows up code that starts to mix
tokens there, and the call is then run again by the learned plan."""


@dataclass
class SplitForward:
    """The state of one forward."""

    groups: TokenGroups
    streams: Streams | None = None
    """The token streams, while tensors hold only this worker's tokens."""
    embedding: Partition | None = None
    """An embedder's tokens, while it runs on this worker's share of them."""
    is_too_short: bool = False
    was_split: bool = False


@dataclass(frozen=True)
class _HookedModule:
    """One module of a stage."""

    path: str
    stage: Stage
    parameters: list[str]
    known_arguments: set[str]
    repeats: int
    gathers: bool


class TokenSplitter:
    def __init__(self, network: torch.nn.Module, plan: Plan) -> None:
        self.router = AttentionRouter()
        self._forward: SplitForward | None = None
        self._quantizes = any(map(quantizes_input, network.modules()))
        blocks = plan.block_order(network)
        stages: dict[str, Stage] = {path: kind for path, kind in blocks.items() if kind.arguments}
        last_of_list = {stage.path: path for path, stage in stages.items()}
        gathering = {last_of_list.get(kind.path) for kind in plan.blocks if kind.gather}
        if plan.final:
            stages[plan.final.path] = plan.final
        for path, stage in stages.items():
            gathers = path in gathering or path == next(reversed(stages))
            self._hook(path, network.get_submodule(path), stage, gathers)
        for embedder in map(network.get_submodule, plan.embedders):
            embedder.register_forward_pre_hook(self._before_embedder)
            embedder.register_forward_hook(self._after_embedder)

    @contextmanager
    def splitting(self, groups: TokenGroups) -> Iterator[SplitForward]:
        """Encloses one forward, whose attention must be routed to `router`."""
        forward = SplitForward(groups)
        self._forward = forward
        try:
            yield forward
        finally:
            self._forward = None
            self.router.leave_block()
        if forward.streams:
            raise PlanError("the forward ended before the layer after which tokens are gathered")

    def sharing_tokens(self) -> Group | None:
        """The workers among which the tokens are split at this moment."""
        forward = self._forward
        if forward and (forward.streams or forward.embedding):
            return forward.groups.tokens
        return None

    def _hook(self, path: str, module: torch.nn.Module, stage: Stage, gathers: bool) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        repeats = 1
        if stage.attention is not None:
            attention = module.get_submodule(stage.attention)
            repeats = getattr(attention, stage.repeats, 1)
            if attention is not module:
                self.router.give_role(attention, SELF_ATTENTION)
        for inner in map(module.get_submodule, stage.split_keys):
            self.router.give_role(inner, SPLIT_KEYS)
        for inner in map(module.get_submodule, stage.full_length):
            inner.register_forward_pre_hook(self._lengthen)
            inner.register_forward_hook(self._shorten)
        with_rules = (name.partition(".")[0] for name in stage.arguments)
        hooked = _HookedModule(
            path=path,
            stage=stage,
            # ComfyUI's layers take `*args`, where torch's name the first one `input`.
            parameters=["input" if p.kind is p.VAR_POSITIONAL else p.name for p in parameters],
            known_arguments={OPTIONS, *stage.whole.split(), *with_rules},
            repeats=repeats,
            gathers=gathers,
        )
        module.register_forward_pre_hook(functools.partial(self._enter, hooked), with_kwargs=True)
        module.register_forward_hook(functools.partial(self._leave, hooked))

    def _enter(
        self, hooked: _HookedModule, _: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Any] | None:
        """Cuts a module's arguments down to this worker's tokens."""
        forward = self._forward
        stage = hooked.stage
        if not forward or forward.is_too_short:
            return None
        values = {**dict(zip(hooked.parameters, args, strict=False)), **kwargs}
        for name in values.keys() - hooked.known_arguments:
            if not isinstance(values[name], bool | str | None):
                raise PlanError(
                    f"{hooked.path} got an argument {name}, which the plan does not know"
                )

        streams = forward.streams or Streams(forward.groups.tokens.rank, forward.groups.shares)
        streams.learn(stage.arguments, values)
        if forward.streams is None and not streams.reach_everyone:
            forward.is_too_short = True
            return None
        local = streams.cut(stage.arguments, values)
        forward.streams = streams
        forward.was_split = True
        if stage.attention is not None:
            split = SplitAttention(
                path=hooked.path,
                partition=streams.partition(stage.sequence),
                groups=forward.groups,
                mask=streams.mask(stage.arguments, values),
                repeats=hooked.repeats,
                quantizes=self._quantizes,
            )
            self.router.enter_block(split, attends_itself=not stage.attention)
            if stage.options and values.get(OPTIONS):
                local[OPTIONS] = streams.cut(stage.options, values[OPTIONS])
        positional = tuple(local.pop(name) for name in hooked.parameters[: len(args)])
        return positional, local

    def _leave(self, hooked: _HookedModule, _: Any, __: Any, output: Any) -> Any:
        """Gives a module's outputs their full length again."""
        forward = self._forward
        if forward is None or forward.streams is None:
            return None
        split = self.router.split
        self.router.leave_block()
        if split and split.self_attention_calls != self.router.has_self_attended:
            raise PlanError(
                f"self-attention in {hooked.path} ran through ComfyUI's attention function "
                f"{split.self_attention_calls} times, where the plan expects once"
            )
        tensors = output if isinstance(output, tuple) else (output,)
        if len(tensors) != len(hooked.stage.returns):
            raise PlanError(
                f"{hooked.path} returned {len(tensors)} values, which the plan does not"
            )
        streams = forward.streams
        group = forward.groups.tokens

        def lengthened(name: str, local: Tensor) -> Tensor:
            rule = hooked.stage.layout_of(name)
            partition = streams.partition(name)
            local = flattened(rule, local)
            if hooked.gathers:
                return streams.shaped(rule, partition.gather(local, group, rule.dim))
            return streams.shaped(rule, partition.spread(local, group.rank, _FOREIGN, rule.dim))

        pairs = zip(hooked.stage.returns, tensors, strict=True)
        full = [lengthened(name, tensor) if name else tensor for name, tensor in pairs]
        if hooked.gathers:
            forward.streams = None
        return tuple(full) if isinstance(output, tuple) else full[0]

    def _before_embedder(self, _: Any, args: Any) -> Any:
        forward = self._forward
        tokens = args[0]
        if not forward or forward.streams or tokens.ndim != 3:
            return None
        partition = Partition((tokens.shape[1],), forward.groups.shares)
        if partition.total < FEWEST_EMBEDDED or not partition.reaches_everyone:
            return None
        forward.embedding = partition
        return partition.take(tokens, forward.groups.tokens.rank), *args[1:]

    def _after_embedder(self, _: Any, __: Any, output: Tensor) -> Tensor | None:
        forward = self._forward
        if forward is None or forward.embedding is None:
            return None
        partition = forward.embedding
        forward.embedding = None
        return partition.gather(output, forward.groups.tokens)

    def _lengthen(self, _: Any, args: Any) -> Any:
        split = self.router.split
        if self._forward is None or split is None:
            return None
        full = split.partition.spread(args[0], split.groups.tokens.rank, _FOREIGN)
        return full, *args[1:]

    def _shorten(self, _: Any, __: Any, output: Any) -> Any:
        split = self.router.split
        if split is None:
            return None
        return split.partition.take(output, split.groups.tokens.rank)

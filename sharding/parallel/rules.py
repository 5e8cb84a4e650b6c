"""Applies a plan's rules: cuts a module's arguments down to this worker's tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError
from ..layout.shares import Shares
from ..plans.vocabulary import Custom, Frames, Mask, Positions, Rule, Tokens
from .sequence.partition import Partition


@dataclass(frozen=True)
class Own:
    """One worker's tokens of some streams. A `Custom` rule is given this."""

    partition: Partition
    worker: int

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This worker's part of a tensor with one entry for each token along `dim`."""
        if tensor.shape[dim] != self.partition.total:
            raise PlanError(f"it has {tensor.shape[dim]} tokens, not {self.partition.total}")
        return self.partition.take(tensor, self.worker, dim)

    def run(self, frames: int) -> int:
        """A model repeats each frame's entry over an equal run of the tokens that it is given.
        This is the longest run that neither crosses a frame's edge nor overshoots a range."""
        edges = (edge for r in self.partition.ranges(self.worker) for edge in (r.start, r.stop))
        return math.gcd(-(-self.partition.total // frames), *edges)

    def frames(self, tensor: Tensor) -> Tensor:
        """From a tensor with one entry along dimension 1 for each frame, one for each `run`."""
        step = self.run(tensor.shape[1])
        frame = -(-self.partition.total // tensor.shape[1])
        ranges = self.partition.ranges(self.worker)
        starts = [torch.arange(r.start, r.stop, step, device=tensor.device) for r in ranges]
        return tensor.index_select(1, torch.cat(starts) // frame)

    def position(self, offset: int | None) -> int | None:
        """An offset into all tokens, as one into this worker's."""
        if offset is None:
            return None
        return self.partition.count_before(offset, self.worker)


class Streams:
    """The token streams seen so far, and one worker's share of them."""

    def __init__(self, worker: int, shares: Shares) -> None:
        self._worker = worker
        self._shares = shares
        self._grids: dict[str, tuple[int, ...]] = {}
        self._partitions: dict[str, Partition] = {}

    @property
    def reach_everyone(self) -> bool:
        return all(self.partition(name).reaches_everyone for name in self._grids)

    def learn(self, rules: Mapping[str, Rule], values: Mapping[str, Any]) -> None:
        """Takes the lengths of new streams from the arguments. Joined streams whose parts were
        never seen apart count as one."""
        for name, rule in rules.items():
            value = _get(values, name)
            if isinstance(rule, Tokens) and value is not None and not self._names(rule.streams):
                self._grids[rule.streams] = tuple(value.shape[rule.dim :][: rule.grid])

    def partition(self, streams: str) -> Partition:
        if streams not in self._partitions:
            if not (names := self._names(streams)):
                raise PlanError(f"no argument gave the length of the token stream {streams!r}")
            lengths = tuple(math.prod(self._grids[name]) for name in names)
            self._partitions[streams] = Partition(lengths, self._shares)
        return self._partitions[streams]

    def cut(self, rules: Mapping[str, Rule], values: Mapping[str, Any]) -> dict[str, Any]:
        """`values`, with the local form of each that has a rule."""
        local = dict(values)
        for name, rule in rules.items():
            if (value := _get(values, name)) is not None:
                try:
                    value = self._cut(rule, value)
                except PlanError as error:
                    raise PlanError(f"the argument {name} breaks its rule: {error}") from None
                argument, _, index = name.partition(".")
                if index:
                    parts = local[argument]
                    value = type(parts)([*parts[: int(index)], value, *parts[int(index) + 1 :]])
                local[argument] = value
        return local

    def mask(self, rules: Mapping[str, Rule], values: Mapping[str, Any]) -> Any:
        """Self-attention's mask over the full sequence, where a rule takes it out of the block."""
        for name, rule in rules.items():
            if isinstance(rule, Mask) and values.get(name) is not None:
                return rule.whole(values[name], self.partition(rule.streams).total)
        return None

    def shaped(self, rule: Tokens, flat: Tensor) -> Tensor:
        """All tokens, in the grid that they came in."""
        grid = self._grids[rule.streams] if rule.grid > 1 else (-1,)
        return torch.unflatten(flat, rule.dim, grid)

    def _names(self, streams: str) -> list[str]:
        for names in (streams.split("+"), [streams]):
            if all(name in self._grids for name in names):
                return names
        return []

    def _cut(self, rule: Rule, value: Any) -> Any:
        own = Own(self.partition(rule.streams), self._worker)
        if isinstance(rule, Mask):
            return None
        if isinstance(rule, Custom):
            return rule.cut(value, own)
        if isinstance(rule, Positions):
            return _local_positions(value, own)
        if not isinstance(value, Tensor):
            raise PlanError(f"it is a {type(value).__name__}, not a tensor")
        if isinstance(rule, Frames):
            return own.frames(value) if value.ndim == rule.ndim and value.shape[1] > 1 else value
        local = own.take(flattened(rule, value), rule.dim)
        if rule.grid == 1:
            return local
        run = own.run(value.shape[rule.dim])
        return torch.unflatten(local, rule.dim, (-1, *[1] * (rule.grid - 2), run))


def flattened(rule: Tokens, tensor: Tensor) -> Tensor:
    return tensor.flatten(rule.dim, rule.dim + rule.grid - 1)


def _get(values: Mapping[str, Any], name: str) -> Any:
    argument, _, index = name.partition(".")
    value = values.get(argument)
    return value[int(index)] if index and value is not None else value


def _local_positions(value: Any, own: Own) -> Any:
    if isinstance(value, int):
        return own.position(value)
    if not value or not isinstance(value[0], int):
        return [_local_positions(span, own) for span in value]
    return type(value)([*map(own.position, value[:2]), *value[2:]])

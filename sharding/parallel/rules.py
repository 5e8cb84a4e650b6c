"""Applies a plan's rules: cuts a module's arguments down to this worker's tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError
from ..plans.vocabulary import Frames, Positions, Rule, Tokens
from .partition import Partition


class Streams:
    """The token streams seen so far, and one worker's share of them."""

    def __init__(self, worker: int, workers: int) -> None:
        self._worker, self._workers = worker, workers
        self._lengths: dict[str, int] = {}

    @property
    def shortest(self) -> int:
        return min(self._lengths.values())

    def learn(self, rules: Mapping[str, Rule], values: Mapping[str, Any]) -> None:
        """Takes the lengths of new streams from the arguments. Joined streams whose parts were
        never seen apart count as one."""
        for name, rule in rules.items():
            value = values.get(name)
            if isinstance(rule, Tokens) and value is not None and not self._names(rule.streams):
                self._lengths[rule.streams] = value.shape[rule.dim]

    def partition(self, streams: str) -> Partition:
        names = self._names(streams)
        if not names:
            raise PlanError(f"No argument gave the length of the token stream {streams!r}.")
        return Partition(tuple(self._lengths[name] for name in names), self._workers)

    def cut(self, rules: Mapping[str, Rule], values: Mapping[str, Any]) -> dict[str, Any]:
        """The local form of each value that has a rule."""
        return {
            name: self._cut(name, rule, values[name])
            for name, rule in rules.items()
            if values.get(name) is not None
        }

    def _names(self, streams: str) -> list[str]:
        for names in (streams.split("+"), [streams]):
            if all(name in self._lengths for name in names):
                return names
        return []

    def _cut(self, name: str, rule: Rule, value: Any) -> Any:
        partition = self.partition(rule.streams)
        ranges = partition.ranges(self._worker)
        if isinstance(rule, Positions):
            return _local_positions(value, ranges)
        if isinstance(rule, Frames):
            per_frame = value.ndim == rule.ndim and value.shape[1] > 1
            return _local_frames(value, ranges, partition.total) if per_frame else value
        if value.shape[rule.dim] != partition.total:
            raise PlanError(
                f"The argument {name} has {value.shape[rule.dim]} tokens, but {rule.streams} has "
                f"{partition.total}. Use a layout with ulysses=1 and ring=1 for this model."
            )
        return partition.take(value, self._worker, rule.dim)


def _local_positions(value: Any, ranges: list[range]) -> Any:
    if not value or not isinstance(value[0], int):
        return [_local_positions(span, ranges) for span in value]
    ends = (sum(min(max(at - r.start, 0), len(r)) for r in ranges) for at in value[:2])
    return type(value)([*ends, *value[2:]])


def _local_frames(value: Tensor, ranges: list[range], total: int) -> Tensor:
    # The model repeats each entry over an equal run of the tokens that it is given. So pick the
    # longest run that neither crosses a frame's edge nor overshoots a range.
    run = -(-total // value.shape[1])
    step = math.gcd(run, *(edge for r in ranges for edge in (r.start, r.stop)))
    starts = [torch.arange(r.start, r.stop, step, device=value.device) for r in ranges]
    return value.index_select(1, torch.cat(starts) // run)

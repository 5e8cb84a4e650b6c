"""The cached form: the model's Python runs, and each operation is looked up by its tensors' specs.

An operation runs by the rules when it is first seen, is recorded the second time, and is replayed
from then on. A later step that takes another path simply has other keys.
"""

from __future__ import annotations

import functools
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..parallel.group import Group
from ..protocol import rejections
from .call import EVERY_LEVEL, Level, SplitContext, remember
from .records.record import Recording, Replay, describe, sharing
from .rules import operations
from .tensor import SplitTensor, is_split, tensors_in

_NUMBER = operator.attrgetter("number")
_SAMPLED_VALUES = 8
_UNLIKE_CARDS = 0.02
"""How far apart their rounding may take the size of a few values."""


@dataclass(slots=True)
class _Entry:
    checksum: int
    """Of what all workers must see alike. See Note [Stated paths]."""
    may_record: bool = False
    replay: Replay | None = None


class CachingContext(SplitContext):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._samples: dict[Level, list[Tensor]] = defaultdict(list)
        """Of the ordinary tensors that patches have combined with those of each level."""

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_deciding or self.alone:
            return operations.compute(func, args, kwargs)
        if self.calls[0].groups.tokens.paths.are_compared and _is_pointwise(func):
            self._sample(func, args)
        values = (*args, *kwargs.values()) if kwargs else args
        return self.run([func, *kwargs], values, (), operations.compute, func, args, kwargs)

    def run(
        self,
        key: list[Any],
        values: Sequence[Any],
        others: Sequence[Any],
        by_rules: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Gives `by_rules(*arguments)`, which may depend only on `key` and on the form of `values`.
        `others` are objects that it hands to kernels. The key's first entry has the name."""
        if self.is_deciding or self.alone:
            return by_rules(*arguments)
        name = key[0]
        tensors: list[Any] = []
        owners: list[Any] = []
        entry = None
        if describe(values, key, tensors, owners):
            whole_key = (self.key, *key, sharing(owners) if owners[1:] else ())
            records = self.decisions.records
            entry = records.get(whole_key)
            if entry is None:
                first = remember(records, whole_key, _Entry(_checksum(name, values)))
                self._note_path(first.checksum, tensors)
                result, first.may_record = self._decide(by_rules, arguments, tensors)
                return result
        if self.calls[0].groups.tokens.paths.are_compared:
            self._note_path(entry.checksum if entry else _checksum(name, values), tensors)
        if entry and entry.replay:
            self.counts["replayed"] += 1
            self.alone = EVERY_LEVEL
            try:
                return entry.replay(self, *tensors, *others)
            finally:
                self.alone = 0
        if not (entry and entry.may_record):
            return self._decide(by_rules, arguments, ())[0]

        entry.may_record = False
        recording = Recording(self, tensors, others)
        result = recording.run(functools.partial(by_rules, *arguments))
        if refusal := recording.recorder.refusal:
            self.refusals.append(f"{name.__name__}: {refusal}")
        else:
            self.counts["recorded"] += 1
            entry.replay = recording.replay()
        return result

    def finish(self, flag: bool = False) -> bool:
        """Ends the call on all workers together. Returns whether any has set its `flag`."""
        for call in self.calls:
            if call.level is Level.HEADS and not call.made:
                continue
            samples = self._samples[call.level]
            answers = call.finish(flag, len(samples))
            flag = any(answer[0] for answer in answers)
            if any(answer[1] != len(samples) for answer in answers):
                raise RuntimeError("The workers took different paths through the model.")
            if samples:
                _compare(samples, call.group)
        return flag

    def _decide(
        self, by_rules: Callable[..., Any], arguments: Sequence[Any], tensors: Sequence[Any]
    ) -> tuple[Any, bool]:
        """Also gives whether a record would pay. One that needs all tokens is slow in any case, and
        it may then do anything at all with them."""
        split = [(t, t.source) for t in tensors if type(t) is SplitTensor]
        self.counts["by the rules"] += 1
        self.is_deciding = True
        self.has_gathered = False
        try:
            result = by_rules(*arguments)
        finally:
            self.is_deciding = False
        stays_split = all(t.source is source and source.whole is None for t, source in split)
        gives_tensors = result is None or bool(tensors_in([result], {}))
        return result, stays_split and gives_tensors and not self.has_gathered

    def _note_path(self, checksum: int, tensors: Sequence[Any]) -> None:
        paths = self.calls[0].groups.tokens.paths
        if paths.are_compared:
            sources = [tensor.source for tensor in tensors if type(tensor) is SplitTensor]
            is_by_rows = bool(sources) and sources[0].call.level is Level.ROWS
            paths.note(checksum, *map(_NUMBER, sources), in_all_replicas=is_by_rows)

    def _sample(self, func: Any, args: Sequence[Any]) -> None:
        """A patch's path may show only in such values. They are read when the call has ended, since
        reading them now would wait for the device."""
        operands = args[1:] if func._schema.is_mutable else args
        if Tensor in map(type, operands) and self.find_patch():
            levels = (tensor.spec.level for tensor in args if type(tensor) is SplitTensor)
            samples = self._samples[min(levels, default=self.calls[0].level)]
            for tensor in operands:
                if type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel():
                    last = torch.atleast_1d(tensor[(-1,) * (tensor.ndim - 1)])[-_SAMPLED_VALUES:]
                    samples.append(last.float().norm())


def _compare(samples: Sequence[Tensor], group: Group) -> None:
    own = torch.stack([sample.to(group.device) for sample in samples])
    table = own.new_empty((group.size, len(own)))
    group.all_gather(table, own).wait()
    if not table.isclose(table[:1], rtol=_UNLIKE_CARDS, atol=1e-6, equal_nan=True).all():
        rejections.note("A patch has computed other values on one worker than on another.")


@functools.cache
def _is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags


def _checksum(function: Any, values: Sequence[Any]) -> int:
    return zlib.crc32(repr((function.__name__, _as_all_see(values))).encode())


def _as_all_see(value: Any) -> object:
    """What of an argument must be the same on all workers. Unlike cards may round a number that
    comes from a tensor in another way, so only its first digits count."""
    if isinstance(value, Tensor):
        return tuple(value.shape), is_split(value)
    if type(value) in (list, tuple):
        return [*map(_as_all_see, value)]
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, int | torch.dtype) else None

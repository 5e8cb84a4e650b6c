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
from .tensor import Source, SplitTensor, is_split, tensors_in

_NUMBER = operator.attrgetter("number")
_POINTWISE = torch.Tag.pointwise
_SAMPLED_VALUES = 8
_UNLIKE_CARDS = 0.02
"""How far apart their rounding may take the size of a few values."""


@dataclass(slots=True)
class _Entry:
    checksum: int
    """Of what all workers must see alike. See Note [Path checksums]."""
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
        if self.paths.are_compared and Tensor in map(type, args) and _POINTWISE in func.tags:
            self.sample(args[1:] if func._schema.is_mutable else args, args)
        values = (*args, *kwargs.values()) if kwargs else args
        return self.run([func._name, *kwargs], values, (), operations.compute, func, args, kwargs)

    def run(
        self,
        key: list[Any],
        values: Sequence[Any],
        others: Sequence[Any],
        by_rules: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Gives `by_rules(*arguments)`, which may depend only on `key` and on the form of `values`.
        `others` are objects that it hands to kernels. The key's first entry is its name."""
        if self.is_deciding or self.alone:
            return by_rules(*arguments)
        tensors: list[Any] = []
        owners: list[Any] = []
        entry = None
        is_new = False
        if describe(values, key, tensors, owners):
            whole_key = (self.key, *key, sharing(owners) if owners[1:] else ())
            entry = self.decisions.records.get(whole_key)
            if is_new := entry is None:
                entry = remember(self.decisions.records, whole_key, _Entry(_checksum(key, values)))
        if self.paths.are_compared:
            sources = [owner for owner in owners if isinstance(owner, Source)]
            self.paths.note(
                entry.checksum if entry else _checksum(key, values),
                *map(_NUMBER, sources),
                in_all_replicas=bool(sources) and sources[0].call.level is Level.ROWS,
            )
        if entry and entry.replay:
            self.counts["replayed"] += 1
            self.alone = EVERY_LEVEL
            try:
                return entry.replay(self, *tensors, *others)
            finally:
                self.alone = 0
        if not (entry and entry.may_record):
            result, would_pay = self._decide(by_rules, arguments, tensors)
            if entry and is_new:
                entry.may_record = would_pay
            return result

        entry.may_record = False
        recording = Recording(self, tensors, others)
        result = recording.run(functools.partial(by_rules, *arguments))
        if refusal := recording.recorder.refusal:
            self.refusals.append(f"{key[0]}: {refusal}")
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

    def sample(self, operands: Sequence[Any], args: Sequence[Any]) -> None:
        """A patch's path may show only in such values. They are read when the call has ended, since
        reading them now would wait for the device."""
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


def _checksum(key: Sequence[Any], values: Sequence[Any]) -> int:
    return zlib.crc32(repr((key[0], _as_all_see(values))).encode())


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


def _looked_up(name: str) -> Callable[..., Any]:
    """Has a method find its record itself. The way through torch's dispatcher and back into Python
    takes longer than the replay."""

    def method(self: SplitTensor, /, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(Tensor, name)
        context: Any = self.source.call.context
        if context.is_deciding or context.alone or self.source.whole is not None:
            return stock(self, *args, **kwargs)
        if name in _ARITHMETIC and context.paths.are_compared and Tensor in map(type, args):
            context.sample(args, (self, *args))
        values = (self, *args, *kwargs.values())
        by_rules = functools.partial(stock, self, *args, **kwargs)
        return context.run([name, stock, *kwargs], values, (), by_rules)

    return method


_ARITHMETIC = {
    "__add__", "__iadd__", "__radd__", "__sub__", "__mul__", "__imul__", "__rmul__", "add_", "mul_",
}  # fmt: skip
_SHAPING = {
    "__getitem__", "view", "reshape", "flatten", "permute", "transpose", "unsqueeze", "squeeze",
    "chunk", "split", "unbind", "contiguous", "float", "to", "type_as",
}  # fmt: skip
SHORTCUTS = {name: _looked_up(name) for name in _ARITHMETIC | _SHAPING}
"""Methods of a split tensor. Autocast changes none of them."""
for _name, _method in SHORTCUTS.items():
    setattr(SplitTensor, _name, _method)

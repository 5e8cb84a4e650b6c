"""Splits a batch's rows among replicas, for a call whose patches must see the whole batch.

A patch may mix rows, as NAG does, or tell the prompt from the negative prompt by their places. So
every replica runs the whole call, on split tensors that have the shape of all rows. Their own rows
may be split again, by tokens: each operation then passes through the rows' rules first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from .call import Culprit, SplitCall
from .rules import trials
from .tensor import at_least_one, is_split, tensors_in, whole

_ROW_BY_ROW = ("convolution", "upsample", "pool", "reflection_pad", "replication_pad", "group_norm")
"""Parts of the names of torch's layers for pictures, whose first argument is a batch."""
_ROWS_IN_TRIAL = 7


class RowCall(SplitCall):
    splits_rows = True

    def __init__(self, group: Group, rules: trials.Rules, rows: int, culprit: Culprit) -> None:
        alone = Group(None, group.device)
        groups = TokenGroups(tokens=group, ring=alone, ulysses=group, shares=(1,) * group.size)
        super().__init__(groups, rules, culprit=culprit)
        self.rows = rows

    def split_if_batch(self, tensor: Any) -> Any:
        """Cuts a tensor that seems to have the rows in front. The guess decides only the speed."""
        if is_split(tensor) or not isinstance(tensor, Tensor) or tensor.ndim < 3:
            return tensor
        if not tensor.is_floating_point() or not tensor.numel() or len(tensor) % self.rows:
            return tensor
        return self.split(whole(tensor, ""), 0)

    def by_trial(
        self, func: Any, args: Any, kwargs: dict[str, Any], written: Sequence[Tensor] = ()
    ) -> Any:
        name = func.overloadpacket.__name__ if getattr(func, "namespace", "") == "aten" else ""
        if any(part in name for part in _ROW_BY_ROW):
            return NotImplemented if written else self._picture_layer(func, name, args, kwargs)
        return trials.run(func, args, kwargs, written, _RowTrial)

    def _picture_layer(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        batch, *others = args
        others = whole(others, name)
        if not is_split(batch) or batch.axis or batch.ndim < 3:
            return NotImplemented
        own = at_least_one(batch.local, 0)
        if name == "native_group_norm":  # it is told the number of rows
            others[2] = len(own)
        result = func(own, *others, **kwargs)
        outputs = [self.wrap(t, 0, batch.partition) for t in tensors_in([result], {})]
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs)


class _RowTrial(trials.ShortTrial):
    fewest_tokens = _ROWS_IN_TRIAL

    def guesses(self) -> Iterator[trials.Guess]:
        # A kernel would read past a tensor that had fewer rows than the trial's others.
        yield tuple(
            tensor.axis if is_split(tensor) else 0 if tensor.shape[:1] == (self.total,) else None
            for tensor in self.tensors
        )

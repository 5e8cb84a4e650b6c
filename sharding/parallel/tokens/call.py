"""One call whose tokens are split. It makes the split tensors, and notes each gather."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ...errors import PatchError
from ..group import Group
from ..mesh import TokenGroups
from ..sequence.partition import Partition
from . import operations, ownership, trials
from .tensor import Order, Source, SplitTensor, in_order, order_of

T = TypeVar("T")

_MOST_RULES = 4096


class Code(NamedTuple):
    """Names a function in any process."""

    module: str
    line: int
    name: str

    @classmethod
    def of(cls, code: CodeType, variables: dict[str, Any]) -> Code:
        """`variables` are its file's. The code itself loses its file's name when it is pickled."""
        return cls(str(variables.get("__name__")), code.co_firstlineno, code.co_name)


Culprit = Callable[[], Code | None]
"""Gives the patch that is running, if one is."""


def nobody() -> None:
    """The culprit in a call that has no patches."""


class Gather(NamedTuple):
    cause: str
    """The operation that needed all tokens."""
    place: str
    tokens: int
    patch: Code | None


class SplitCall:
    splits_rows = False
    splits_heads = False

    def __init__(
        self, groups: TokenGroups, rules: trials.Rules, frame: int = 0, culprit: Culprit = nobody
    ) -> None:
        """`rules` must have been learned in this same group, and the call adds to them. With a
        `frame`, each worker gets a part of every so many tokens."""
        self.groups = groups
        self.rules = rules
        self.place = ""
        """Where in the model the call is, as its owner names it."""
        self.gathers: list[Gather] = []
        self.without_ring: Gather | None = None
        """The first attention that Ulysses has taken in Ring's place, for its kernel's sake."""
        self.frames: list[int] = []
        """The numbers of tokens that the model has treated as one frame."""
        self.streams: dict[int, Partition] = {}
        """The sequences that have been split, by their length."""
        self.is_alone = False
        """Whether a kernel is running on this worker's own tokens, out of step with the others."""
        self._frame = frame
        self._culprit = culprit
        self._sources = weakref.WeakValueDictionary[int, Source]()
        self._made = 0
        self._has_ended = False

    @property
    def group(self) -> Group:
        return self.groups.tokens

    @property
    def is_in_step(self) -> bool:
        """Whether all workers are running the same code, and so could meet in a collective."""
        return not (self._has_ended or self.is_alone)

    def split(self, tensor: Tensor, axis: int, partition: Partition | None = None) -> SplitTensor:
        """Cuts a tensor that every worker has in full. Nothing is sent."""
        partition = partition or self.partition_for(tensor.shape[axis])
        self.note_stream(partition)
        own = partition.part_of(tensor, self.group.rank, axis).clone()
        result = self.wrap(own, axis, partition, order_of(tensor))
        result.source.original = tensor
        return result

    def wrap(
        self, local: Tensor, axis: int, partition: Partition, order: Order = None
    ) -> SplitTensor:
        """Takes over `local`, which is new and has this worker's tokens along `axis`."""
        if not partition.count(self.group.rank):  # see `at_least_one`
            local = local.narrow(axis, 0, 0)
        local = in_order(local, order)
        source = Source(self, local, axis, partition, order)
        self._made += 1
        self._sources[self._made] = source
        return SplitTensor(source, local, axis, partition, (source.shape, source.strides))

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operations.compute(func, args, kwargs)

    def by_trial(
        self, func: Any, args: Any, kwargs: dict[str, Any], written: Sequence[Tensor] = ()
    ) -> Any:
        """Runs an operation that has no rule, or gives NotImplemented to have it gathered."""
        return trials.run(func, args, kwargs, written)

    def agreed(self, key: Hashable, trial: Callable[[], T | None]) -> T | None:
        """What a trial has found for that key, if it has found the same on all workers. Unlike
        cards may run unlike kernels. See Note [One program]."""
        if key not in self.rules:
            if len(self.rules) >= _MOST_RULES:
                self.rules.clear()
            with self.computing_alone():
                found = trial()
            answers = self.group.numbers([zlib.crc32(repr(found).encode())])
            self.rules[key] = found if all(answer == answers[0] for answer in answers) else None
        rule: T | None = self.rules[key]
        return rule

    def partition_for(self, length: int) -> Partition:
        return self.streams.get(length) or ownership.divided(
            length, self.groups.shares, self._frame
        )

    def note_stream(self, partition: Partition) -> None:
        self.streams[partition.total] = partition

    def note_join(self, lengths: Sequence[int]) -> None:
        """Tensors of those lengths were joined, along another dimension than the split one."""

    def note_frame(self, tokens: int) -> None:
        self.frames.append(tokens)

    def note_gather(self, cause: str, tokens: int) -> None:
        self.check_in_step(cause)
        self.gathers.append(Gather(cause, self.place, tokens, self._culprit()))

    def note_without_ring(self, tokens: int) -> None:
        if self.without_ring is None:
            self.without_ring = Gather("attention", self.place, tokens, self._culprit())

    def check_in_step(self, cause: str) -> None:
        """Call it before a collective."""
        if not self.is_in_step:
            raise PatchError(
                f"A patch has kept tokens, and uses them in {cause} inside an attention kernel or "
                "a layer, where the other workers cannot send theirs. Use a layout with one "
                "device."
            )

    @contextlib.contextmanager
    def computing_alone(self) -> Iterator[None]:
        before = self.is_alone
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = before

    def finish(self) -> None:
        """Gathers what the model or a patch has kept, since the next call may be split otherwise.
        What only some workers still have is garbage that their collector has not come to."""
        alive = {n: source for n, source in self._sources.items() if source.whole is None}
        answers = self.group.numbers([self._made, len(self.gathers), len(alive)])
        if any(answer[:2] != answers[0][:2] for answer in answers):
            raise RuntimeError("The workers took different paths through the model.")
        counts = [count for *_, count in answers]
        if min(counts):
            lists = self.group.numbers([*alive, *[0] * (max(counts) - len(alive))])
            for number in sorted(set(alive).intersection(*lists)):
                alive[number].gather("what is kept for the next call")

    def close(self) -> None:
        self._has_ended = True

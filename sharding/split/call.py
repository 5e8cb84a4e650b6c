"""One call whose tokens are split. It makes the split tensors, and notes each gather."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..errors import PatchError
from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from ..parallel.sequence.partition import Partition
from ..protocol import rejections
from .rules import operations, ownership, trials
from .tensor import Order, Source, SplitTensor, in_order, is_split, order_of

T = TypeVar("T")

_MOST_RULES = 4096
_SAMPLED_VALUES = 8
_UNLIKE_CARDS = 0.02
"""How far apart their rounding may take the size of a few values."""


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
        self._samples: list[Tensor] = []
        """Of the ordinary tensors that patches have combined with split ones."""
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
        source.number = self._made
        self._sources[self._made] = source
        return SplitTensor(source, local, axis, partition, (source.shape, source.strides))

    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        paths = self.groups.tokens.paths
        if paths.are_compared and self.is_in_step:
            step = (func.__name__, _as_all_see(args), _as_all_see([*kwargs.values()]))
            paths.note(step, in_all_replicas=self.splits_rows)
            if torch.Tag.pointwise in func.tags:
                self._sample(args[1:] if func._schema.is_mutable else args)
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
                "a layer, where the other workers cannot send theirs."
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
        answers = self.group.numbers(
            [self._made, len(self.gathers), len(self._samples), len(alive)]
        )
        if any(answer[:-1] != answers[0][:-1] for answer in answers):
            raise RuntimeError("The workers took different paths through the model.")
        if self._samples:
            self._compare_samples()
        counts = [count for *_, count in answers]
        if min(counts):
            lists = self.group.numbers([*alive, *[0] * (max(counts) - len(alive))])
            for number in sorted(set(alive).intersection(*lists)):
                alive[number].gather("what is kept for the next call")

    def close(self) -> None:
        self._has_ended = True

    def _sample(self, operands: Sequence[Any]) -> None:
        """A patch's path may show only in such values. They are read when the call has ended, since
        reading them now would wait for the device."""
        plain = [t for t in operands if type(t) is Tensor and t.is_floating_point() and t.numel()]
        if plain and self._culprit():
            for tensor in map(torch.atleast_1d, plain):
                last = tensor[(-1,) * (tensor.ndim - 1)][-_SAMPLED_VALUES:]
                self._samples.append(last.float().norm())

    def _compare_samples(self) -> None:
        own = torch.stack([sample.to(self.group.device) for sample in self._samples])
        table = own.new_empty((self.group.size, len(own)))
        self.group.all_gather(table, own).wait()
        if not table.isclose(table[:1], rtol=_UNLIKE_CARDS, atol=1e-6, equal_nan=True).all():
            rejections.note("A patch has computed other values on one worker than on another.")


def _as_all_see(value: Any) -> object:
    """What of an argument must be the same on all workers. Unlike cards may round a number that
    comes from a tensor in another way, so only its first digits count."""
    if isinstance(value, Tensor):
        return tuple(value.shape), value.source.number if is_split(value) else None
    if type(value) in (list, tuple):
        return [*map(_as_all_see, value)]
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, int | torch.dtype) else None

"""The state of one call whose tensors are split, and what its workers keep from call to call."""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..errors import PatchError
from ..parallel.group import Group
from ..parallel.mesh import TokenGroups
from ..parallel.paths import Paths
from ..parallel.sequence.partition import Partition
from .records.recorder import Recorder
from .rules import ownership
from .running_patch import Code, FindPatch, no_patch

T = TypeVar("T")

MOST_KEPT = 4096
"""Of trials' results, and of records. A model at one size has one or two hundred."""


class Level(enum.IntFlag):
    """What is split. A tensor that is split by rows may hold one that is split by tokens."""

    ROWS = 1
    TOKENS = 2
    HEADS = 4


EVERY_LEVEL = int(Level.ROWS | Level.TOKENS | Level.HEADS)


class Gather(NamedTuple):
    cause: str
    """The operation that needed all tokens."""
    place: str
    tokens: int
    patch: Code | None


class Decisions:
    """What one group of workers has decided about one model."""

    def __init__(self) -> None:
        self.trials: dict[Level, dict[Hashable, Any]] = defaultdict(dict)
        """All workers of a level have the same. See Note [One program]."""
        self.records: dict[Hashable, Any] = {}
        """Each worker has its own. See Note [Same transfers]."""


def remember(table: dict[Any, T], key: Hashable, value: T) -> T:
    """The oldest entry makes room, so that any number of sizes takes bounded memory."""
    if len(table) >= MOST_KEPT:
        del table[next(iter(table))]
    table[key] = value
    return value


class SplitContext(ABC):
    """What the levels of one call share."""

    def __init__(
        self, decisions: Decisions, find_patch: FindPatch = no_patch, settings: Hashable = None
    ) -> None:
        """`settings` are all else that the rules depend on."""
        self.decisions = decisions
        self.find_patch = find_patch
        self.paths = Paths()
        self.calls: list[SplitCall] = []
        """One for each level that is split, the outer one first."""
        self.by_level: dict[int, SplitCall] = {}
        self.key = ""
        """Stands for all state that the rules depend on, beside their arguments."""
        self.alone = 0
        """The levels whose workers are out of step, since a kernel runs on this one's part."""
        self.is_deciding = False
        """Whether an operation is running by the rules."""
        self.has_gathered = False
        """Whether it has had to gather."""
        self.recorder: Recorder | None = None
        self.counts = Counter[str]()
        """How much has run in each form."""
        self.refusals: list[str] = []
        """Why something could not be recorded, and so runs more slowly."""
        self._settings = settings

    @abstractmethod
    def compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one of torch's operations, of whose tensors at least one is split."""

    def update_key(self) -> None:
        self.key = sys.intern(repr((self._settings, [call.state() for call in self.calls])))

    def call_alone(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls a kernel or a layer on ordinary tensors. A record calls it again, and does not look
        inside."""
        before = self.alone
        self.alone = EVERY_LEVEL
        try:
            result: T = (self.recorder.call if self.recorder else _call)(function, *args, **kwargs)
            return result
        finally:
            self.alone = before

    def note(self, function: Callable[..., None], *args: Any) -> None:
        """Changes the call's state, and has a record do so too."""
        function(*args)
        if self.recorder:
            self.recorder.note(function, *args)

    def unrecorded(self) -> contextlib.AbstractContextManager[None]:
        """Encloses work that only serves to decide, and that a replay can do without."""
        return self.recorder.paused() if self.recorder else contextlib.nullcontext()

    def close(self) -> None:
        self.alone = EVERY_LEVEL


class SplitCall:
    """One level of a call: its workers, who owns which entries, and what has been gathered."""

    def __init__(
        self,
        context: SplitContext,
        groups: TokenGroups,
        level: Level = Level.TOKENS,
        frame: int = 0,
    ) -> None:
        """With a `frame`, each worker gets a part of every so many tokens."""
        self.context = context
        self.groups = groups
        self.level = level
        self.place = ""
        """Where in the model the call is."""
        self.gathers: list[Gather] = []
        self.without_ring: Gather | None = None
        """The first attention that Ulysses has taken in Ring's place, for its kernel's sake."""
        self.frames: list[int] = []
        """The numbers of tokens that the model has treated as one frame."""
        self.streams: dict[int, Partition] = {}
        """The sequences that have been split, by their length."""
        self.made = 0
        """How many sources there have been. All workers number them alike."""
        self.sources: dict[int, weakref.ref[Any]] = {}
        self._frame = frame
        context.paths = groups.tokens.paths
        context.calls.append(self)
        context.by_level[level] = self
        context.update_key()

    @property
    def group(self) -> Group:
        return self.groups.tokens

    @property
    def is_in_step(self) -> bool:
        """Whether all workers are running the same code, and so could meet in a collective."""
        return not self.context.alone & self.level

    def state(self) -> Any:
        groups = self.groups
        ways = (groups.ring.size, groups.shares, groups.fp8, groups.sends_in_chunks)
        return self.level, ways, self._frame, self.streams

    def agreed(self, key: Hashable, trial: Callable[[], T | None]) -> T | None:
        """What a trial has found for that key, if it has found the same on all workers. Unlike
        cards may run unlike kernels. See Note [One program]."""
        decisions = self.context.decisions
        trials = decisions.trials[self.level]
        if key not in trials:
            if len(trials) >= MOST_KEPT:
                trials.clear()
                decisions.records.clear()  # or a worker would replay while another runs a trial
            with self.context.unrecorded():
                with self.computing_alone():
                    found = trial()
                answers = self.group.numbers([zlib.crc32(repr(found).encode())])
            trials[key] = found if all(answer == answers[0] for answer in answers) else None
        rule: T | None = trials[key]
        return rule

    def partition_for(self, length: int) -> Partition:
        return self.streams.get(length) or ownership.divided(
            length, self.groups.shares, self._frame
        )

    def note_stream(self, partition: Partition) -> None:
        if self.streams.get(partition.total) != partition:
            self.context.note(
                SplitCall.set_streams, self, {**self.streams, partition.total: partition}
            )

    def set_streams(self, streams: dict[int, Partition]) -> None:
        self.streams = streams
        self.context.update_key()

    def note_join(self, lengths: Sequence[int]) -> None:
        """Tensors of those lengths were joined, along another dimension than the split one."""

    def note_frame(self, tokens: int) -> None:
        self.context.note(SplitCall._add_frame, self, tokens)

    def note_gather(self, cause: str, tokens: int) -> None:
        self.check_in_step(cause)
        self.context.note(SplitCall._add_gather, self, cause, tokens)

    def note_without_ring(self, tokens: int) -> None:
        self.context.note(SplitCall._go_without_ring, self, tokens)

    def skip(self, sources: int) -> None:
        self.made += sources

    def check_in_step(self, cause: str) -> None:
        """Call it before a collective."""
        if not self.is_in_step:
            raise PatchError(
                f"A patch has kept tokens, and uses them in {cause} inside an attention kernel or "
                "a layer, where the other workers cannot send theirs."
            )

    @contextlib.contextmanager
    def computing_alone(self) -> Iterator[None]:
        """Tokens and heads are split among the same workers."""
        context = self.context
        before = context.alone
        context.alone |= int(self.level if self.level is Level.ROWS else Level.TOKENS | Level.HEADS)
        try:
            yield
        finally:
            context.alone = before

    def finish(self, *more: int) -> list[list[int]]:
        """Gathers what the model or a patch has kept, since the next call may be split otherwise.
        What only some workers still have is garbage that their collector has not come to. Returns
        each worker's `more`, which travel along."""
        found = filter(None, map(weakref.ref.__call__, self.sources.values()))
        alive = {source.number: source for source in found if source.whole is None}
        answers = self.group.numbers([self.made, len(self.gathers), len(alive), *more])
        if any(answer[:2] != answers[0][:2] for answer in answers):
            raise RuntimeError("The workers took different paths through the model.")
        kept = set(alive) if min(answer[2] for answer in answers) else set()
        # To gather a replica's rows is to gather their tokens, so those workers must agree too.
        tokens = self.context.by_level.get(Level.TOKENS) if self.level is Level.ROWS else None
        kept = _in_all(kept, self.group) if kept else kept
        for number in sorted(_in_all(kept, tokens.group) if tokens else kept):
            alive[number].gather("what is kept for the next call")
        return [answer[3:] for answer in answers]

    def _add_frame(self, tokens: int) -> None:
        self.frames.append(tokens)

    def _add_gather(self, cause: str, tokens: int) -> None:
        self.gathers.append(Gather(cause, self.place, tokens, self.context.find_patch()))

    def _go_without_ring(self, tokens: int) -> None:
        if self.without_ring is None:
            self.without_ring = Gather("attention", self.place, tokens, self.context.find_patch())


def _in_all(numbers: set[int], group: Group) -> set[int]:
    counts = [count for [count] in group.numbers([len(numbers)])]
    if not min(counts):
        return set()
    return numbers.intersection(*group.numbers([*numbers, *[0] * (max(counts) - len(numbers))]))


def rows_call(context: SplitContext, replicas: Group) -> SplitCall:
    """`replicas` are the workers in this one's place in each."""
    groups = TokenGroups(replicas, Group(None, replicas.device), replicas, (1,) * replicas.size)
    return SplitCall(context, groups, Level.ROWS)


def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)

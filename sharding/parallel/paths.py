"""Finds out when a patch has led the workers of one program along different paths.

Note [Path checksums]: a patch may branch on something that differs among the workers, such as a
clock. They would then wait for each other in unlike collectives, for good. So under a patch, a
worker keeps a checksum of the steps that it has taken, and posts it to each peer of a transfer
before it starts that transfer. Nobody waits for a checksum: whichever of the two comes second sees
the first's, and raises if they differ. That ends all workers, which are out of step.

Comparing pairs alone would miss a circle of waits. So at each block, at each transfer among
replicas and at the end of the call, a worker posts its checksum to all that run the same program.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ..errors import PatchError

_SLOTS = 4096
"""For each pair of workers. Neither gets so many checksums ahead before it needs the other."""
_WORD = 1 << 32
_POLL_SECONDS = 0.002


class Board(Protocol):
    def post(self, peer: int, call: int, turn: int, checksum: int) -> int | None:
        """Gives the peer's checksum of that turn, if it has posted one. It never waits for it."""

    def post_end(self, peer: int, call: int, checksum: int) -> int | None:
        """The same for a call's failure. It may be repeated, until the peer has posted too."""


class Paths:
    def __init__(self, rank: int = 0, board: Board | None = None) -> None:
        self.are_compared = False
        self.transfers = 0
        """How many this worker has begun in the call, other than gathers of weights."""
        self._rank = rank
        self._board = board
        self._calls = Counter[int]()
        """How many this worker has shared with each other one, since not all get every request."""
        self._program: Sequence[int] = ()
        self._replica: Sequence[int] = ()
        self._turns = Counter[int]()
        self._of_program = 0
        self._of_replica = 0
        """Replicas have unlike rows, so what they do to their tokens has a checksum of its own."""
        self._have_parted = False

    def begin(self, program: Sequence[int], replica: Sequence[int]) -> None:
        """A call's workers do this for it, with the ranks that run the same code as their own,
        and those among them that have the same rows."""
        self._calls.update(program)
        self._program = [rank for rank in program if rank != self._rank]
        self._replica = replica
        self._turns.clear()
        self.transfers = 0
        self._of_program = 0
        self._of_replica = 0
        self._have_parted = False

    @contextlib.contextmanager
    def compared(self) -> Iterator[None]:
        """Encloses the part of a call in which a patch runs."""
        self.are_compared = bool(self._board and self._program)
        try:
            yield
            self.compare_with_all("the end")
        finally:
            self.are_compared = False

    def note(self, *numbers: int, in_all_replicas: bool = False) -> None:
        """Adds a step to the path. Python hashes integers alike in every process."""
        if in_all_replicas:
            self._of_program = hash((self._of_program, numbers)) % _WORD
        else:
            self._of_replica = hash((self._of_replica, numbers)) % _WORD

    def compare_with_all(self, step: object) -> None:
        if self.are_compared:
            self.compare(dict.fromkeys(self._program, step))

    def compare(self, steps: Mapping[int, object]) -> None:
        """Posts what this worker is about to do with each of those others, by their ranks."""
        assert self._board
        for peer, step in steps.items():
            if peer in self._program:
                own = self._checksum(step, peer)
                self._turns[peer] += 1
                theirs = self._board.post(peer, self._calls[peer], self._turns[peer], own)
                self._have_parted |= theirs not in (None, own)
        if self._have_parted:  # also later on, since a patch may have swallowed the error
            raise PatchError("A patch has made the workers take different paths through the model.")

    def all_end_with(self, failure: object, seconds: float) -> bool:
        """Whether all that run this program end the call so within that time, by the same path and
        after equally many transfers. No lane is used, since the others may be waiting on any."""
        deadline = time.monotonic() + seconds
        waiting = {peer: self._checksum((failure, self.transfers), peer) for peer in self._program}
        while self._board and waiting and time.monotonic() < deadline:
            for peer, own in list(waiting.items()):
                theirs = self._board.post_end(peer, self._calls[peer], own)
                if theirs == own:
                    del waiting[peer]
                elif theirs is not None:
                    return False
            time.sleep(_POLL_SECONDS)
        return not waiting

    def _checksum(self, step: object, peer: int) -> int:
        of_replica = self._of_replica if peer in self._replica else None
        return zlib.crc32(repr((step, of_replica)).encode(), self._of_program)


class _InMemory:
    """A ring of words from each worker to each other. A word holds a checksum, and its call."""

    def __init__(self, memory: Any, rank: int, workers: int) -> None:
        self._words = memoryview(memory).cast("Q")
        self._rank = rank
        self._workers = workers
        self._fence = threading.Lock()

    def post(self, peer: int, call: int, turn: int, checksum: int) -> int | None:
        lap, slot = divmod(turn, _SLOTS)
        stamp = (call << 8 | lap & 0xFF) % _WORD
        self._words[self._ring(self._rank, peer) + slot] = stamp * _WORD + checksum
        with self._fence:  # or a processor may read before it writes, and both miss the other
            word = self._words[self._ring(peer, self._rank) + slot]
        return word % _WORD if word // _WORD == stamp else None

    def post_end(self, peer: int, call: int, checksum: int) -> int | None:
        return self.post(peer, call, 0, checksum)  # the other turns count from 1

    def _ring(self, sender: int, receiver: int) -> int:
        return (sender * self._workers + receiver) * _SLOTS


class _InStore:
    """For workers that share no memory. torch's store keeps the first checksum of each turn."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank

    def post(self, peer: int, call: int, turn: int, checksum: int) -> int | None:
        key = f"path-{min(self._rank, peer)}-{max(self._rank, peer)}-{call}-{turn}"
        first = self._store.compare_set(key, "", f"{self._rank} {checksum}")
        rank, theirs = map(int, first.split())
        if rank == self._rank:
            return None
        self._store.delete_key(key)
        return theirs

    def post_end(self, peer: int, call: int, checksum: int) -> int | None:
        self._store.set(f"end-{self._rank}-{peer}-{call}", str(checksum))
        key = f"end-{peer}-{self._rank}-{call}"
        return int(self._store.get(key)) if self._store.check([key]) else None


def in_memory(share: Callable[[int], Sequence[Any]], rank: int, workers: int) -> Paths:
    """All workers must call this. `share` gives memory of a size, from each of them."""
    return Paths(rank, _InMemory(share(workers**2 * _SLOTS * 8)[0], rank, workers))


def in_store(store: Any, rank: int) -> Paths:
    return Paths(rank, _InStore(store, rank))

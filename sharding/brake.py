"""Stops a forward early on all workers, and leaves their groups in step.

Note [Two phases]: if each worker read a flag by itself, one could stop just as another enters a
collective. So first each reports how far it is, and holds there. Then all go as far as the
furthest, and stop. Blocks count within a replica, which shares their attention. Gathers count
among all workers, which launch the same ones in the same order (see Note [Laps]).
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace


class Cancelled(BaseException):
    """Not an `Exception`, so that no patch swallows it."""


@dataclass
class Position:
    replica: int = -1
    blocks: int = 0
    gathers: int = 0


class Brake:
    """`hold` and `release` come from another thread, and may overtake a call's `begin`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._call = -1
        self._position = Position()
        self._held = False
        self._everyone: Sequence[Position] = ()

    def begin(self, call: int) -> None:
        with self._changed:
            if call > self._call:
                self._call, self._position, self._held, self._everyone = call, Position(), False, ()

    def hold(self, call: int) -> Position:
        with self._changed:
            self.begin(call)
            self._held |= call == self._call
            return replace(self._position)

    def release(self, call: int, everyone: Sequence[Position]) -> None:
        with self._changed:
            if call == self._call:
                self._held, self._everyone = False, everyone
                self._changed.notify_all()

    def before_block(self, replica: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held)
            reached = [other.blocks for other in self._everyone if other.replica == replica]
            if self._everyone and self._position.blocks >= max(reached, default=0):
                raise Cancelled
            self._position.replica = replica
            self._position.blocks += 1

    def before_gather(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held)
            if self._everyone and self._position.gathers >= max(o.gathers for o in self._everyone):
                raise Cancelled
            self._position.gathers += 1

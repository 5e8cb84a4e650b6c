"""How workers outlive an exception, such as that for a prompt of the wrong width.

Note [Errors in step]: a group that is out of step can give wrong numbers with no error, so an
exception ends all workers, unless two things hold. First, no worker may be left waiting for the one
that raised: either all that run its program have raised at the same point, or it has told them to
stop. It then serves the other replicas' gathers to the end, and raises `StoppedInStep`. Second, the
pool has the request's workers exchange known bytes on every lane, within a time limit. A transfer
that was left half done would spoil those, and a GPU that has crashed would raise.

None of this says whose fault the exception was. Only stock can: see `host/mistakes.py`.
"""

from __future__ import annotations

import re


class StoppedInStep(BaseException):
    """Its `__cause__` has ended a request. No `Exception`, so that no model's code swallows it."""

    def __init__(self, weight: str = "") -> None:
        """`weight` is the key of the one whose merge has failed."""
        self.weight = weight


def wording(error: BaseException) -> str:
    """An exception without its numbers, which differ with a worker's share and its card."""
    return re.sub(r"\d+", "", f"{type(error).__name__}: {error}")

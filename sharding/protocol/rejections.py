"""How a worker says that its result may not be stock's.

An exception on one worker would leave the others waiting in a collective, and so cost a restart.
So the worker only notes that it rejects the result. The request runs to its end, and ComfyUI's
process then drops the result.
"""

from __future__ import annotations

from dataclasses import dataclass

Place = tuple[str, str]
"""A module or a class, as `pkgutil` resolves it, and the name of one of its attributes."""


@dataclass(frozen=True)
class Rejection:
    reason: str
    """A sentence for the user, such as "A patch reads the patcher's model_options."."""
    replaced: Place | None = None
    """The function that the worker has called, where ComfyUI's process has another one."""


@dataclass(frozen=True)
class Rejections:
    """What a worker replies in place of its result."""

    noted: tuple[Rejection, ...]


class RejectedResult(Exception):
    """Raised in ComfyUI's process for such a reply. The workers are still in step."""

    def __init__(self, rejections: list[Rejection]) -> None:
        super().__init__(rejections[0].reason)
        self.rejections = rejections


_NOTED: dict[Rejection, None] = {}


def note(reason: str, replaced: Place | None = None) -> None:
    _NOTED[Rejection(reason, replaced)] = None


def take() -> tuple[Rejection, ...]:
    """Those of the present request, which are then forgotten."""
    noted = tuple(_NOTED)
    _NOTED.clear()
    return noted

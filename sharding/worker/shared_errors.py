"""Finds out whether an exception has ended a call alike on all workers that run one program."""

from __future__ import annotations

import traceback

from ..parallel import mesh, sequence
from ..parallel.paths import Paths

_PACK = f"{__name__.rsplit('.', 2)[0]}."
_TRANSFERS = f"{mesh.__package__}."
_WAIT_SECONDS = 3.0
"""For the others to fail too. After a fault of one worker alone, they wait for it for good."""


def is_shared(error: Exception, paths: Paths) -> bool:
    """See Note [Errors in step]."""
    stack = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_globals.get("__name__", ""), line) for frame, line in stack]
    *_, innermost = (module for module, _ in frames if module.startswith(_PACK))
    if innermost.startswith(_TRANSFERS) and not innermost.startswith(sequence.__name__):
        return False  # a transfer has failed, or a gather has been left out
    # One worker may replay a record while another runs by the rules, so our own frames differ.
    place = [(module, line) for module, line in frames if module and not module.startswith(_PACK)]
    return paths.all_end_with((type(error).__name__, place), _WAIT_SECONDS)

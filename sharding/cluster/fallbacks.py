"""What the workers use after a back end has failed in any way, and what the user is told."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass, field

from .. import settings
from ..errors import WorkerError, WorkerLinkError, WorkerStuckError
from ..protocol.messages import PINNED_MEMORY, Timings
from .variables import NO_PEER_ACCESS, NO_SHARED_MEMORY

log = logging.getLogger("shardweave")

_NCCL_TRANSPORTS = (NO_PEER_ACCESS, NO_SHARED_MEMORY)
"""Each turns off one of NCCL's transports, the fastest first. Sockets are what is left."""
_IN_THE_BACKEND = re.compile(r"DistBackendError|distributed_c10d|ProcessGroup[NX]CCL|lib[nr]?ccl")
"""These show where an exception or a crash has happened, whatever its message."""
_CAUSE_LETTERS = 200
_COST = "The picture is the same, but a step may be slower."


@dataclass
class Fallback:
    """How the workers of one set of devices start, until the user presses Restart."""

    variables: dict[str, str] = field(default_factory=dict)
    """Those that the workers get beyond ComfyUI's own."""
    may_pin: bool = True
    """Whether their shared memory may be pinned."""
    timings: Timings | None = None
    """Those of an earlier start in this same way."""
    backend: str = ""
    """The back end that the latest workers have tried, by the name that users know."""
    failure: tuple[str, str] | None = None
    """The back end that has failed last, and how."""
    _untold: tuple[str, str, str] | None = None

    def after_failed_start(self, error: WorkerError) -> bool:
        """Prepares another start. Returns False where there is nothing left to fall back on."""
        if not self._step_down():
            return False
        log.info("Shardweave: %s has failed, so the workers start again. %s", self.backend, error)
        self.failure = (self.backend, _what_happened(error))
        options = [f"{name}={value}" for name, value in self.variables.items()]
        options += [] if self.may_pin else ["--disable-pinned-memory"]
        self._untold = (
            _titled(self.backend),
            f"It {self.failure[1]}, so the workers started again, and now exchange {self._way()}. "
            + _COST,
            f"To save that wait, start ComfyUI with {' and '.join(options)}.",
        )
        return True

    def recall_failure(self, backend: str, happened: str) -> None:
        """It happened in an earlier ComfyUI, whose notice the user may not have seen."""
        self.failure = (backend, happened)
        self._untold = (
            _titled(backend),
            f"It {happened} when it was last tried, so the workers exchange {self._way()}. {_COST}",
            "To try it again, press Restart in the GPUs panel.",
        )

    def after_failed_request(self, message: str) -> WorkerLinkError | None:
        """If the back end has failed in mid-job, prepares the next start, and gives the error by
        which stock takes over this job."""
        if not (_IN_THE_BACKEND.search(message) and self._step_down()):
            return None
        self.failure = (self.backend, "failed during a job")
        remedy = f"The next job uses all devices again, and they exchange {self._way()}."
        return WorkerLinkError(message, _titled(self.backend), remedy)

    def take_notice(self) -> tuple[str, str, str] | None:
        """Gives the cause, the cost and the remedy, once. Ask only after a start that worked,
        since a start that fails without the back end too has another cause."""
        notice = self._untold
        self._untold = None
        return notice

    def _step_down(self) -> bool:
        if not self.backend:
            return False
        self.timings = None
        if self.backend == PINNED_MEMORY:
            self.may_pin = False
            return True
        if not settings.unchecked_cluster_address():
            self.variables = {settings.BACKEND: "shared_memory"}
            return True
        if self.backend == "gloo":
            return False
        present = os.environ | self.variables
        transports = () if self.backend == "XCCL" else _NCCL_TRANSPORTS
        untried = [name for name in transports if present.get(name, "") in ("", "0")]
        self.variables = self.variables | {[*untried, settings.STAGE_THROUGH_CPU][0]: "1"}
        return True

    def _way(self) -> str:
        is_shared = settings.BACKEND in self.variables and self.may_pin
        return "through shared memory" if is_shared else "by a slower way"


def _titled(backend: str) -> str:
    return f"{backend}, the link between the GPUs"


def _what_happened(error: WorkerError) -> str:
    if isinstance(error, WorkerStuckError):
        return "hung"
    first_line = str(error).partition("\n")[0]
    if "corrupts data" in first_line:  # the words of `parallel.link_check`
        return "delivered other bytes than were sent"
    cause = re.sub(r"^.*?\(worker \d+.*?\) (failed: |died: )?", "", first_line)
    return f"failed ({cause[:_CAUSE_LETTERS].rstrip('. ')})"

"""What the pool needs of a transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ...protocol.messages import Callbacks, Launch, Rendezvous, Site, TimeLimits
from ...protocol.request import Frames, Reply

UNKNOWN_DEATH = "died, or its machine is cut off"


class Transport(ABC):
    """Starts worker processes, carries requests to them, and ends them.

    Several threads may `deliver` at once, to different workers. One at a time uses the rest, but
    `close` and `dead_ranks` may come from any. `stop` and `close` make each delivery end.
    """

    @abstractmethod
    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        """Starts a process for each device, with these further variables in its environment."""

    @abstractmethod
    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        """Takes over the processes once they have said where they run. Returns each one's device
        as its own machine names it, and where they are to find each other."""

    @abstractmethod
    def deliver(
        self, request: Frames, ranks: Sequence[int], limits: TimeLimits, callbacks: Callbacks
    ) -> dict[int, Reply]:
        """Returns those workers' replies by rank, or fewer if one of them is a fault."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the workers, and returns once their memory is free. `spawn` can follow."""

    @abstractmethod
    def close(self) -> None:
        """Ends all that this transport has started."""

    def can_regroup(self) -> bool:
        return False

    def regroup(self, former: Sequence[int | None]) -> None:
        """Takes each new rank's former one, or None for a process to be started as the others were.
        It first ends those that are left out. `attach` follows."""
        raise NotImplementedError

    def disown(self) -> None:
        """Lets go of the workers in a fork of this process, and leaves them running."""
        return

    def is_broken(self) -> bool:
        """Whether it can start no more workers."""
        return False

    def workers_are_alive(self) -> bool:
        """Whether all workers live and can be used. It is asked before each run."""
        return not self.is_broken()

    def dead_ranks(self) -> list[int]:
        """The workers that have ended, as far as that shows without asking them."""
        return []

    def gpu_count(self) -> int:
        """The GPUs of the cluster that it has joined."""
        return 0

    def explain_death(self, pid: int) -> str:
        """Words to follow the name of a worker that has died."""
        return UNKNOWN_DEATH

    def full_disk(self) -> str:
        """Sentences that name the disk of the workers' temporary files, if that is full."""
        return ""

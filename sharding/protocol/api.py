"""What ComfyUI's process can ask of the other processes, besides a worker's `WorkerApi`.

A caller names one of these methods in a `Request`, and the class that answers inherits it. So mypy
checks both ends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .cancel import Progress
from .messages import Endpoint, Launch, Rendezvous, Site, Steps, TimeLimits
from .request import Frames, Reply


class StartupApi(ABC):
    """A process that is not a worker yet: it has not imported torch."""

    @abstractmethod
    def describe(self, comfyui: str) -> Site:
        """Says where this process runs."""

    @abstractmethod
    def boot(self, devices: tuple[str, ...], rendezvous: Rendezvous, launch: Launch) -> None:
        """Joins the other workers. Later requests are for `WorkerApi`, until its `leave`."""


class ControlApi(ABC):
    """A worker's second thread, which answers even while the first waits in a collective."""

    @abstractmethod
    def ping(self) -> Heartbeat:
        """Shows that the worker is not frozen."""

    @abstractmethod
    def hold(self, number: int) -> Progress:
        """The first phase of cancelling the request of that number."""

    @abstractmethod
    def release(self, number: int, everyone: Sequence[Progress]) -> None:
        """The second phase. See Note [Two-phase cancel]."""


class BrokerApi(ABC):
    """The process that drives Ray."""

    @abstractmethod
    def gpu_count(self) -> int:
        """The GPUs of the cluster that the broker has joined."""

    @abstractmethod
    def start(self, devices: tuple[str, ...], environment: Mapping[str, str | None]) -> None:
        """Starts an actor for each device."""

    @abstractmethod
    def regroup(self, former: Sequence[int | None]) -> None:
        """See `Transport.regroup`."""

    @abstractmethod
    def endpoints(self) -> list[Endpoint]:
        """Waits for the new actors on this machine to start, and has each listen for ComfyUI."""

    @abstractmethod
    def actors_answer(self) -> bool:
        """Whether all of a cluster's actors answer a ping within a few seconds."""

    @abstractmethod
    def daemons_answer(self) -> bool:
        """Returns once Ray's own daemons have answered, which frozen ones never do."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the actors. Ray stays, and the reply shows that its daemons still answer."""

    @abstractmethod
    def deliver(
        self, number: int, request: Frames, ranks: Sequence[int], limits: TimeLimits
    ) -> dict[int, Reply]:
        """Has some of a cluster's actors run a request. Returns their replies by rank, or one fault
        alone. Several may run at once, so all messages to the broker and back are pairs that begin
        with a number: this one, or 0 for all other requests."""


GREETING = b"Shardweave's broker\n"
"""The broker's replies follow this. What comes before it was printed as its Python started."""

CANCEL = "cancel"
"""Sent to the broker during `deliver`. All other messages to it are requests, with one reply."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's answer to a ping. During `deliver` the broker sends these too, so that a long
    request is told from a frozen Ray."""

    steps: Steps | None


@dataclass(frozen=True)
class Deaths:
    """Sent unasked by the broker of a cluster: the workers that have died."""

    ranks: tuple[int, ...]

"""What the status route says of the components and their calls. See docs/reference.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from operator import add

from ..protocol.messages import CallCost


@dataclass(frozen=True)
class ComponentStatus:
    file: str
    whole_blocks: int
    sharded_blocks: int
    offloaded_blocks: int
    device_bytes: list[int]
    kind: str
    moved_bytes: int
    """The bytes of weights that were read, or moved between devices and RAM, since it was made."""
    read_bytes: int
    """Those of them that were read from the file."""


@dataclass(frozen=True)
class CallStatus:
    ulysses: int
    ring: int
    replicas: int
    attention_bytes: int
    gathered_bytes: int
    reason: str


@dataclass
class RunStatus:
    """Sums over a sampling run. Seconds are those of each call's busiest worker."""

    calls: int = 0
    compute_seconds: float = 0
    exchange_seconds: float = 0
    weights_seconds: float = 0
    transport_seconds: float = 0
    attention_bytes: int = 0
    token_bytes: int = 0
    gathered_bytes: int = 0
    transport_bytes: int = 0

    def add(self, costs: Sequence[CallCost], seconds: float, transport_bytes: int) -> None:
        """`seconds` are the call's, as ComfyUI's process saw it."""
        busiest = max(costs, key=lambda cost: cost.compute_seconds)
        on_worker = busiest.compute_seconds + busiest.exchange_seconds + busiest.weights_seconds
        self.calls += 1
        self.compute_seconds += busiest.compute_seconds
        self.exchange_seconds += busiest.exchange_seconds
        self.weights_seconds += busiest.weights_seconds
        self.transport_seconds += seconds - on_worker
        self.attention_bytes += sum(cost.attention_bytes for cost in costs)
        self.token_bytes += sum(cost.token_bytes for cost in costs)
        self.gathered_bytes += sum(cost.gathered_bytes for cost in costs)
        self.transport_bytes += transport_bytes

    def joined(self, other: RunStatus) -> RunStatus:
        return RunStatus(*map(add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        parts = {
            "attention exchange": (self.exchange_seconds, self.attention_bytes + self.token_bytes),
            "waiting for weights": (self.weights_seconds, self.gathered_bytes),
            "transport": (self.transport_seconds, self.transport_bytes),
        }
        words = (f"{s:.2f} s in {name} ({n / 2**20:,.1f} MiB)" for name, (s, n) in parts.items())
        return (
            f"{self.calls} calls took {self.compute_seconds:.2f} s in compute, {', '.join(words)}."
        )


@dataclass
class SamplerStatus:
    """All that one node has sampled with one model."""

    node: str
    file: str
    call: CallStatus | None = None
    """The latest."""
    run: RunStatus = field(default_factory=RunStatus)


@dataclass(frozen=True)
class ComparedCall:
    node: str
    one_gpu_seconds: float | None
    """None where one GPU has run out of memory, and then there is no distance either."""
    seconds: float
    distance: float | None
    """The relative L2 distance of the two results."""

"""What the status route says of the pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol import Spent


@dataclass
class WorkerStatus:
    rank: int
    pid: int
    device: str
    host: str = ""
    """Empty on the embedded pool."""
    name: str = ""
    total_bytes: int = 0
    weight_bytes: int = 0
    offloaded_bytes: int = 0
    free_bytes: int = 0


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

    def add(self, workers: Sequence[Spent], seconds: float, transported: int) -> None:
        """`seconds` are the call's, as ComfyUI's process saw it."""
        busiest = max(workers, key=lambda spent: spent.compute)
        self.calls += 1
        self.compute_seconds += busiest.compute
        self.exchange_seconds += busiest.exchange
        self.weights_seconds += busiest.weights
        self.transport_seconds += seconds - busiest.compute - busiest.exchange - busiest.weights
        self.attention_bytes += sum(spent.attention_bytes for spent in workers)
        self.token_bytes += sum(spent.token_bytes for spent in workers)
        self.gathered_bytes += sum(spent.gathered_bytes for spent in workers)
        self.transport_bytes += transported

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

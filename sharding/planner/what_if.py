"""What the planner would choose for a model file on a machine that the user only describes."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import LayoutError
from ..layout import Layout, divisors
from .explain import explain
from .inputs import Link, Machine, ModelSizes, PythonCost, Room, Workload
from .search import Decision, choose

_RESERVE = 1.2 * 2**30
"""What ComfyUI leaves free on a card."""
_ACTIVATIONS = 24
"""Tensors of the model's width that a forward holds for each token, roughly."""
_NETWORK_LATENCY = 200e-6


@dataclass(frozen=True)
class HypotheticalMachine:
    gibibytes: tuple[float, ...]
    teraflops: tuple[float, ...] = (100.0,)
    link: float = 12.0
    """Gigabytes a second between the cards of a host."""
    hosts: int = 1
    network: float = 1.2
    """Gigabytes a second between hosts."""
    operation_seconds: float = 10e-6
    """An estimate of what Python takes to launch one operation on a GPU."""

    def __post_init__(self) -> None:
        cards = len(self.gibibytes)
        if len(self.teraflops) not in (1, cards):
            raise LayoutError(f"There are {cards} cards, so give one speed, or {cards}.")
        if cards % self.hosts:
            raise LayoutError(f"{cards} cards cannot be divided evenly among {self.hosts} hosts.")

    @property
    def machine(self) -> Machine:
        cards = len(self.gibibytes)
        per_host = cards // self.hosts
        near = Link(self.link * 1e9)
        far = Link(self.network * 1e9, latency=_NETWORK_LATENCY)
        speeds = tuple(speed * 1e12 for speed in self.teraflops)
        return Machine(
            speeds=speeds * (cards // len(speeds)),
            links={size: far if per_host % size else near for size in divisors(cards)[1:]},
            workers_per_host=per_host,
            python=PythonCost(self.operation_seconds),
        )

    def predict(
        self, sizes: ModelSizes, tokens: int, rows: int, may_trace: bool = True
    ) -> tuple[Decision, str]:
        """Returns the planner's decision, and its reason."""
        layout = Layout(tuple(f"cuda:{index}" for index in range(len(self.gibibytes))))
        piece_bytes = _ACTIVATIONS * tokens * sizes.width * sizes.wire_itemsize
        work = Workload(pieces=(rows,), tokens=tokens, piece_bytes=piece_bytes, may_trace=may_trace)
        free = tuple(size * 2**30 - _RESERVE for size in self.gibibytes)
        decision = choose(self.machine, sizes, layout, work, Room(free, reserve=_RESERVE))
        return decision, explain(decision, self.machine, layout, work)

"""What the planner would choose for a model file on a machine that is only described."""

from __future__ import annotations

from dataclasses import dataclass

from .costs import Link, Machine, Sizes, Work
from .errors import LayoutError
from .layout import Layout, divisors
from .planner import Decision, Room, plan
from .reasons import explain

_RESERVE = 1.2 * 2**30
"""What ComfyUI leaves free on a card."""
_ACTIVATIONS = 24
"""Tensors of the model's width that a forward holds for each token, roughly."""
_FAR_LATENCY = 200e-6


@dataclass(frozen=True)
class Described:
    gibibytes: tuple[float, ...]
    teraflops: tuple[float, ...] = (100.0,)
    link: float = 12.0
    """Gigabytes a second between the cards of a host."""
    hosts: int = 1
    network: float = 1.2

    def __post_init__(self) -> None:
        cards = len(self.gibibytes)
        if len(self.teraflops) not in (1, cards):
            raise LayoutError(f"There are {cards} cards, so give one speed, or {cards}.")
        if cards % self.hosts:
            raise LayoutError(f"{cards} cards cannot be dealt evenly to {self.hosts} hosts.")

    @property
    def machine(self) -> Machine:
        cards = len(self.gibibytes)
        near, far = Link(self.link * 1e9), Link(self.network * 1e9, _FAR_LATENCY)
        together = cards // self.hosts
        links = {size: far if together % size else near for size in divisors(cards)[1:]}
        speeds = tuple(speed * 1e12 for speed in self.teraflops)
        return Machine(speeds * (cards // len(speeds)), links, together)

    def predict(self, sizes: Sizes, tokens: int, rows: int) -> tuple[Decision, str]:
        layout = Layout(tuple(f"cuda:{index}" for index in range(len(self.gibibytes))))
        work = Work((rows,), tokens, row_bytes=_ACTIVATIONS * tokens * sizes.width * sizes.item)
        room = Room(tuple(size * 2**30 - _RESERVE for size in self.gibibytes), _RESERVE)
        decision = plan(self.machine, sizes, layout, work, room)
        return decision, explain(decision, self.machine, layout, work)

"""What each card has done, and when, during one job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from ..protocol.messages import CallCost

SLICES = 60
_NEXT_TO_NOTHING = 0.1
_ACTIVITIES = ("busy", "exchanging", "waiting_for_weights")


class Card(NamedTuple):
    rank: int
    device: str
    name: str


class Timeline:
    """Times are seconds since the epoch. A worker reports only its sums for a call, so those are
    spread evenly over the call."""

    def __init__(self) -> None:
        self._spans: dict[Card, list[tuple[float, float, float, float, float]]] = {}
        """For each request, its start and its end, and the seconds of each activity."""
        self._present: list[Card] = []
        self.ended = 0.0
        self.has_calls = False
        """Whether the workers have computed, and not only moved weights."""

    def use(self, cards: Sequence[Card]) -> None:
        """Names the workers that answer from now on."""
        self._present = list(cards)
        for card in cards:
            self._spans.setdefault(card, [])

    def add_call(self, began: float, ended: float, costs: Mapping[int, CallCost]) -> None:
        """`costs` are by rank."""
        for card in (card for card in self._present if card.rank in costs):
            cost = costs[card.rank]
            spent = (cost.compute_seconds, cost.exchange_seconds, cost.weights_seconds)
            self._spans[card].append((began, ended, *spent))
        self.ended = max(self.ended, ended)
        self.has_calls = True

    def add_placing(self, began: float, ended: float, ranks: Sequence[int] = ()) -> None:
        """With no `ranks`, it is on all workers."""
        for card in (card for card in self._present if not ranks or card.rank in ranks):
            self._spans[card].append((began, ended, 0, 0, ended - began))
        self.ended = ended

    def ranks_at_work(self) -> list[int]:
        """All but those that had next to no part in their latest request."""
        latest = ((card.rank, self._spans.get(card, [])[-1:]) for card in self._present)
        return [
            rank
            for rank, spans in latest
            if all(sum(spent) >= _NEXT_TO_NOTHING * (end - start) for start, end, *spent in spans)
        ]

    def status(self, began: float, ended: float) -> list[dict[str, Any]]:
        """For each card, the seconds of each activity, and its share of each of `SLICES` equal
        parts of that time."""
        edges = numpy.linspace(began, max(ended, began + 1e-3), SLICES + 1)
        cards = []
        for card, spans in self._spans.copy().items():
            seconds = _seconds_between(edges, numpy.array([(began, began, 0, 0, 0), *spans]))
            totals = dict(zip(_ACTIVITIES, seconds.sum(axis=0).tolist(), strict=True))
            totals["idle"] = max(0, ended - began - sum(totals.values()))
            shares = (seconds / (edges[1] - edges[0])).clip(0, 1).round(2)
            cards.append({**card._asdict(), "seconds": totals, "slices": shares.tolist()})
        return cards


def _seconds_between(edges: Any, spans: Any) -> Any:
    """Reads each activity's running total at the edges. It grows only within a span."""
    after = spans[:, 2:].cumsum(axis=0)
    totals = numpy.stack([after - spans[:, 2:], after], axis=1).reshape(-1, len(_ACTIVITIES))
    times = spans[:, :2].reshape(-1)
    return numpy.diff([numpy.interp(edges, times, total) for total in totals.T]).T

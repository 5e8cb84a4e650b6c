"""The degrees of parallelism: replicas, Ring and Ulysses."""

from __future__ import annotations

from typing import NamedTuple


class Degrees(NamedTuple):
    """How the workers are grouped for one call. The product is the number of workers.

    Ranks count through `ulysses` fastest, so that its all-to-all stays among neighbours.
    """

    replicas: int
    ring: int
    ulysses: int

    @property
    def tokens(self) -> int:
        """How many workers share one replica's tokens."""
        return self.ring * self.ulysses

    def __str__(self) -> str:
        return f"ulysses={self.ulysses} ring={self.ring} replicas={self.replicas}"


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def all_degrees(workers: int) -> list[Degrees]:
    """Every way to group that many workers."""
    return [
        Degrees(replicas=replicas, ring=ring, ulysses=workers // replicas // ring)
        for replicas in divisors(workers)
        for ring in divisors(workers // replicas)
    ]

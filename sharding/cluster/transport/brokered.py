"""The transport for workers on an existing Ray cluster. Requests go through the broker and Ray."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ...protocol.api import BrokerApi
from ...protocol.messages import Callbacks, Launch, Rendezvous, Site, TimeLimits
from ...protocol.request import Frames, Reply, Request
from ..client import BrokerClient
from ..sites import check_alike
from .base import Transport


class BrokeredTransport(Transport):
    def __init__(self, address: str) -> None:
        self._broker = BrokerClient(address)
        self._numbers = itertools.count(1)

    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        self._broker.start_workers(devices, variables)

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        check_alike(sites, launch.comfyui)
        kind = devices[0].partition(":")[0]
        reserved = tuple(kind if kind == "cpu" else f"{kind}:{site.gpu}" for site in sites)
        return reserved, Rendezvous(host=sites[0].host, port=sites[0].port)

    def deliver(
        self, request: Frames, ranks: Sequence[int], limits: TimeLimits, callbacks: Callbacks
    ) -> dict[int, Reply]:
        number = next(self._numbers)
        delivery = Request(BrokerApi.deliver, number, request, ranks, limits)
        return self._broker.ask(delivery, limits.silence, callbacks, number=number)

    def stop(self) -> None:
        self._broker.stop_workers()

    def close(self) -> None:
        self._broker.close()

    def disown(self) -> None:
        self._broker.disown()

    def is_broken(self) -> bool:
        return self._broker.is_broken()

    def workers_are_alive(self) -> bool:
        return bool(self._broker.ask_or_close(Request(BrokerApi.actors_answer)))

    def dead_ranks(self) -> list[int]:
        return list(self._broker.deaths.ranks)

    def gpu_count(self) -> int:
        return self._broker.ask(Request(BrokerApi.gpu_count))

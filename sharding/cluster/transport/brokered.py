"""Workers that the broker starts, and requests that go through it and Ray, as on a cluster."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence

from ...errors import WorkerError
from ...protocol.api import BrokerApi
from ...protocol.messages import Launch, Onlooker, Rendezvous, Site, TimeLimits
from ...protocol.request import Frames, Reply, Request, Result
from .. import temporary
from ..client import BrokerClient
from ..sites import check_alike
from ..variables import for_workers
from .base import Transport

_ANSWER_SECONDS = 10


class BrokeredTransport(Transport):
    def __init__(self, address: str) -> None:
        self._broker = BrokerClient(address)
        self._numbers = itertools.count()

    def spawn(self, devices: tuple[str, ...], variables: Mapping[str, str]) -> None:
        temporary.require_space(self._broker.folder.parent)
        on_cluster = bool(self._broker.address)
        inherited = for_workers(os.environ, on_cpu=devices[0] == "cpu", on_cluster=on_cluster)
        environment = {**inherited, **variables}
        self._broker.ask(Request(BrokerApi.start, devices, environment))
        self._broker.note_processes()

    def deliver(self, request: Frames, limits: TimeLimits, onlooker: Onlooker) -> dict[int, Reply]:
        return self._broker.supervise(next(self._numbers), request, limits, onlooker)

    def stop(self) -> None:
        if not self.is_broken():
            self._ask_or_close(Request(BrokerApi.stop))

    def close(self) -> None:
        self._broker.close()

    def disown(self) -> None:
        self._broker.disown()

    def is_broken(self) -> bool:
        return bool(self._broker.ended_process()) or self._broker.has_lost_files()

    def _ask_or_close(self, request: Request[BrokerApi, Result]) -> Result | None:
        """A Ray that is frozen is ended, and the pool starts another."""
        try:
            return self._broker.ask(request, _ANSWER_SECONDS)
        except WorkerError:
            self.close()
            return None


class ClusterTransport(BrokeredTransport):
    """Workers on an existing Ray cluster."""

    def attach(
        self, sites: Sequence[Site], devices: tuple[str, ...], launch: Launch
    ) -> tuple[tuple[str, ...], Rendezvous]:
        check_alike(sites, launch.comfyui)
        kind = devices[0].partition(":")[0]
        reserved = tuple(kind if kind == "cpu" else f"{kind}:{site.gpu}" for site in sites)
        return reserved, Rendezvous(host=sites[0].host, port=sites[0].port)

    def workers_are_alive(self) -> bool:
        return not self.is_broken() and bool(self._ask_or_close(Request(BrokerApi.actors_answer)))

    def dead_ranks(self) -> list[int]:
        return list(self._broker.deaths.ranks)

    def gpu_count(self) -> int:
        return self._broker.ask(Request(BrokerApi.gpu_count))

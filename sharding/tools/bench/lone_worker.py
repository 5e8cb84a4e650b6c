"""Has one real worker play the first rank of N, with its collectives answered from its own data.

The worker then does one device's share of a step, for any N. Its results are meaningless.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...cluster.pool import Pool
from ...layout import divisors
from ...parallel.group import Group
from ...parallel.mesh import Mesh
from ...planner.inputs import Link
from ...planner.what_if import HypotheticalMachine
from ...protocol.messages import Rendezvous
from ...worker.worker import Worker


def echo(group: Group, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> list[Any]:
    """A back end that answers with what was sent. So the numbers stay ordinary ones, which take
    the usual time to compute with, and the workers always seem to agree."""
    any_message = next(iter(sends.values()), None)
    for peer, place in receives.items():
        message = sends.get(peer, any_message)
        if message is None:
            place.zero_()
        elif message.nbytes == place.nbytes:
            place.copy_(message)
        else:
            for part in place.split(message.nbytes):
                part.copy_(message[: part.nbytes])
    return []


class EchoGroup(Group):
    def __init__(self, size: int, device: torch.device, timed: Any) -> None:
        super().__init__(None, device, timed=timed, size=size)
        self.post = echo


class EchoMesh(Mesh):
    def __init__(self, workers: int, device: torch.device) -> None:
        super().__init__(Rendezvous(), rank=0, workers=1, device=device)
        self.workers = workers
        self.members = range(workers)

    def _form(self, purpose: str, size: int, neighbours: Sequence[int]) -> Group:
        timed = self.weights_time if purpose == "shard" else self.exchange_time
        return EchoGroup(size, self.device, timed)


def play_all_ranks(pool: Pool) -> None:
    """From now on the pool starts only the first worker of a layout, and repeats its answers."""

    def ensure(devices: tuple[str, ...], *args: Any, **kwargs: Any) -> None:
        if devices == pool.devices:
            return
        count = len(devices)
        Pool.ensure(pool, devices[:1], *args, **kwargs)
        pool.run_function(pickle.dumps(functools.partial(_become_one_of, count)))
        pool.devices = devices
        pool.workers = [replace(pool.workers[0], rank=rank) for rank in range(count)]
        pool.machine = replace(
            pool.machine,
            speeds=pool.machine.speeds * count,
            links=dict.fromkeys(divisors(count)[1:], Link(HypotheticalMachine.link * 1e9)),
            workers_per_host=count,
        )

    def call(*args: Any, ranks: Sequence[int] | None = None, **kwargs: Any) -> list[Any]:
        return Pool.call(pool, *args, **kwargs) * len(ranks or pool.workers)

    vars(pool).update(ensure=ensure, call=call)


def _become_one_of(workers: int, worker: Worker) -> None:
    worker.mesh = EchoMesh(workers, worker.device)

"""Workers on an existing Ray cluster: reserving their devices, and reaching them through Ray."""

from __future__ import annotations

import os
import shlex
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import LayoutError
from ..protocol.api import ControlApi, Heartbeat
from ..protocol.messages import Launch, Rendezvous, Site
from ..protocol.request import Fault, Frames, Reply, Request
from .actor import Actor
from .sites import software
from .supervisor import Channel

CONTROL = "control"
"""Ray's name for the actors' second thread."""

_INLINE_BYTES = 1 << 16
_RESERVE_SECONDS = 20
_PING_SECONDS = 5.0
_ALL_VISIBLE = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ONEAPI_DEVICE_SELECTOR",
    "ZE_AFFINITY_MASK",
)
"""Ray would show each worker only its own GPU, and NCCL needs the others for peer access."""


def join(address: str, folder: str) -> None:
    """The pack's code goes along, so that it need not be installed on the other machines."""
    variables = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in _ALL_VISIBLE}
    package = os.path.join(folder, "shardweave")
    runtime: dict[str, Any] = {"py_modules": [package], "env_vars": variables}
    # Ray hands a machine's Python to the shell unquoted. Such a path must then be every machine's.
    if (python := shlex.quote(sys.executable)) != sys.executable:
        runtime["py_executable"] = python
    ray.init(address=address, log_to_driver=False, runtime_env=runtime)


def reserve(devices: tuple[str, ...]) -> tuple[PlacementGroup, list[dict[str, Any]]]:
    """Returns each worker's options, with the workers of one machine next to each other."""
    kind = "CPU" if devices[0] == "cpu" else "GPU"
    group = ray.util.placement_group([{kind: 1.0} for _ in devices], strategy="PACK")
    if not group.wait(_RESERVE_SECONDS):
        ray.util.remove_placement_group(group)
        total = ray.cluster_resources().get(kind, 0)
        free = ray.available_resources().get(kind, 0)
        raise LayoutError(
            f"The layout needs {len(devices)} {kind}s, but {free:g} of the cluster's {total:g} are "
            "free. Name fewer devices, or wait for its other jobs."
        )
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    sizes = Counter(nodes.values())
    bundles = sorted(nodes, key=lambda bundle: (-sizes[nodes[bundle]], nodes[bundle], bundle))
    strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles)
    return group, [{f"num_{kind.lower()}s": 1, "scheduling_strategy": s} for s in strategies]


class ClusterActor(Actor):
    _listener: socket.socket | None = None

    def describe(self, comfyui: str) -> Site:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        port = 0
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        if self._rank == 0:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, 0), family=family)
            port = self._listener.getsockname()[1]
        return replace(
            super().describe(comfyui),
            host=host,
            gpu=_reserved_gpu(),
            port=port,
            software=software(comfyui),
        )

    def boot(self, devices: tuple[str, ...], rendezvous: Rendezvous, launch: Launch) -> None:
        if self._listener:
            rendezvous = replace(rendezvous, listener=self._listener.detach())
        super().boot(devices, rendezvous, launch)


class RayChannel(Channel):
    def __init__(
        self,
        actors: Mapping[int, Any],
        number: int,
        request: Frames,
        beat: Callable[[Heartbeat], None],
    ) -> None:
        """Sends the request. `beat` is called for as long as Ray's own calls return."""
        self.ranks = tuple(actors)
        self.number = number
        self._actors = actors
        self._beat = beat
        shared = ray.put(request) if sum(map(len, request)) > _INLINE_BYTES else request
        self._pending = {actor.run.remote(number, shared): n for n, actor in actors.items()}

    def control(self, rank: int, request: Request[ControlApi, Any]) -> None:
        self._pending[_control(self._actors[rank], request)] = rank

    def receive(self, seconds: float) -> Iterator[tuple[int, Any]]:
        for done in ray.wait(list(self._pending), timeout=seconds)[0]:
            yield self._pending.pop(done), _fetch(done)

    def still_waiting(self, latest: Heartbeat) -> None:
        self._beat(latest)


class DeathWatch:
    """Pings idle workers, and waits for none. One that is frozen has a single ping pending."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._pings = list(map(_ping, actors))

    def dead_ranks(self) -> tuple[int, ...]:
        dead = []
        for rank, ping in enumerate(self._pings):
            if not ray.wait([ping], timeout=0)[0]:
                continue
            if _has_died(ping):
                dead.append(rank)
            else:
                self._pings[rank] = _ping(self._actors[rank])
        return tuple(dead)


def all_answer(actors: Sequence[Any]) -> bool:
    pings = list(map(_ping, actors))
    answered, silent = ray.wait(pings, num_returns=len(pings), timeout=_PING_SECONDS)
    return not silent and not any(map(_has_died, answered))


def _control(actor: Any, request: Request[ControlApi, Any]) -> Any:
    return actor.control.options(concurrency_group=CONTROL).remote(request)


def _ping(actor: Any) -> Any:
    return _control(actor, Request(ControlApi.ping))


def _has_died(ping: Any) -> bool:
    return isinstance(_fetch(ping), Reply)


def _fetch(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayActorError as error:
        return Reply(fault=Fault.DIED, details=str(error))
    except ray.exceptions.RayError as error:
        return Reply(fault=Fault.RAISED, details=str(error))


def _reserved_gpu() -> int:
    """torch's index of the GPU that Ray has reserved for this process.

    Ray names it as the machine's list of visible devices does, and torch counts within that list.
    Each vendor keeps that list in another variable and form, and Ray has no public call for it."""
    reserved = [str(name) for name in ray.get_gpu_ids()] or ["0"]
    vendor: Any = get_accelerator_manager_for_resource("GPU")
    names: list[str] = vendor.get_current_process_visible_accelerator_ids() or []
    return names.index(reserved[0]) if reserved[0] in names else int(reserved[0])

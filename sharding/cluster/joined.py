"""Workers on an existing Ray cluster: reserving their devices, and letting them find each other."""

from __future__ import annotations

import os
import socket
from collections import Counter
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import LayoutError
from ..protocol.messages import Launch, Rendezvous, Site
from .actor import Actor
from .sites import software

_RESERVE_SECONDS = 20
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
    runtime = {"py_modules": [os.path.join(folder, "shardweave")], "env_vars": variables}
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
        return Site(
            pid=os.getpid(),
            host=host,
            gpu=_reserved_gpu(),
            port=port,
            software=software(comfyui),
        )

    def boot(self, devices: tuple[str, ...], rendezvous: Rendezvous, launch: Launch) -> None:
        if self._listener:
            rendezvous = replace(rendezvous, listener=self._listener.detach())
        super().boot(devices, rendezvous, launch)


def _reserved_gpu() -> int:
    """torch's index of the GPU that Ray has reserved for this process.

    Ray names it as the machine's list of visible devices does, and torch counts within that list.
    Each vendor keeps that list in another variable and form, and Ray has no public call for it."""
    reserved = [str(name) for name in ray.get_gpu_ids()] or ["0"]
    vendor: Any = get_accelerator_manager_for_resource("GPU")
    names: list[str] = vendor.get_current_process_visible_accelerator_ids() or []
    return names.index(reserved[0]) if reserved[0] in names else int(reserved[0])

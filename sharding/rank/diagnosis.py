"""What `shardweave doctor` has each worker find out."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoint.dtypes import NARROW
from ..parallel import collectives
from ..parallel.kernels import partial_kernel
from ..parallel.views import as_bytes, empty_bytes, from_bytes

if TYPE_CHECKING:
    from .worker import Worker

DTYPES = ("float32", "bfloat16", "float16", *sorted(NARROW))
COLLECTIVES = ("all_gather", "broadcast", "scatter", "all_to_all", "send")


def machine(worker: Worker) -> dict[str, Any]:
    device, peers = worker.device, None
    module = torch.get_device_module(device)
    if hasattr(module, "can_device_access_peer"):
        others = set(range(module.device_count())) - {device.index}
        peers = sorted(n for n in others if module.can_device_access_peer(device.index, n))
    return {
        "peers": peers,
        "abilities": worker.abilities(),
        "ring": partial_kernel(device, torch.float16, 128) is not None,
    }


def try_collectives(worker: Worker, plain: bool) -> dict[tuple[str, str], bool]:
    """Whether each collective carries each dtype bit for bit."""
    results = {}
    for dtype in DTYPES:
        for name in COLLECTIVES:
            try:
                right = _carries(worker, name, getattr(torch, dtype), _plain if plain else _ours)
            except (RuntimeError, TypeError, ValueError):  # alike on all, before anything is sent
                right = False
            results[dtype, name] = right
    return results


def _carries(worker: Worker, name: str, dtype: torch.dtype, run: Callable[..., Any]) -> bool:
    """Each worker fills its tensor with its rank plus one. All must end with the first's."""
    mesh = worker.mesh
    own = from_bytes(empty_bytes(64, mesh.device).fill_(mesh.rank + 1), dtype, [-1])
    return bool((as_bytes(run(name, own, mesh.rank, mesh.workers)) == 1).all())


def _ours(name: str, own: Tensor, rank: int, workers: int) -> Any:
    if name == "all_gather":
        return collectives.all_gather(own)[0]
    if name == "broadcast":
        return collectives.broadcast(own, 0)
    if name == "scatter":
        return collectives.scatter([own] * workers, 0)
    if name == "all_to_all":
        return collectives.all_to_all([own] * workers)[0]
    for other in range(1, workers) if rank == 0 else ():
        collectives.send(own, other)
    return collectives.recv(0) if rank else own


def _plain(name: str, own: Tensor, rank: int, workers: int) -> Any:
    def repeated() -> Tensor:
        return from_bytes(as_bytes(own).repeat(workers), own.dtype, [workers, -1])

    out = repeated()
    if name == "all_gather":
        dist.all_gather(list(out), own)
    elif name == "broadcast":
        dist.broadcast(out, 0)
    elif name == "scatter":
        dist.scatter(out[0], list(repeated()) if rank == 0 else None, 0)
    elif name == "all_to_all":
        dist.all_to_all_single(out, repeated())
    elif rank:
        dist.recv(out, 0)
    else:
        for other in range(1, workers):
            dist.send(out, other)
    return out[0]

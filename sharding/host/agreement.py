"""Makes sure that all workers compute alike, whatever their devices and machines."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.header import digest, refuse
from ..cluster.view import PoolView
from ..errors import LayoutError, SetupError
from ..layout import XFUSER_KERNELS
from ..planner.costs import merging_together_pays
from ..protocol.messages import Dtypes, MergeGroup
from ..protocol.request import Request
from ..worker.interface import WorkerApi

log = logging.getLogger("shardweave")


def common_fast_formats(pool: PoolView, is_affected: bool) -> list[str]:
    """Multiplying in FP8 rounds the activations, so all workers must do it, or none. The user is
    told where the model `is_affected`."""
    by_worker = pool.call(Request(WorkerApi.fast_formats))
    common = []
    for name in sorted({name for formats in by_worker for name in formats}):
        lacking = [f"{w.rank} ({w.device})" for w in pool.workers if name not in by_worker[w.rank]]
        if not lacking:
            common.append(name)
        elif is_affected:
            log.warning(
                "Shardweave: worker %s has no %s matmul, so all widen those layers to compute.",
                ", ".join(lacking),
                name,
            )
    return common


def common_dtypes(pool: PoolView, by_worker: Sequence[Dtypes]) -> Dtypes:
    if len(set(by_worker)) == 1:
        return by_worker[0]
    found = (f"{w.device}: {dtype_name(by_worker[w.rank].compute)}" for w in pool.workers)
    raise LayoutError(
        f"ComfyUI picks different dtypes on these devices ({', '.join(found)}). Name devices of "
        "one generation, or start ComfyUI with --fp16-unet or --bf16-unet."
    )


def merge_group(pool: PoolView, neighbours: int, own_device: torch.device) -> MergeGroup:
    """Who merges LoRAs, where that many `neighbours` could share the work.

    FP8 is rounded by the device's generator, whose numbers depend on the card's size. So among
    unlike cards only those merge that are like ComfyUI's own, on which stock would.
    """
    workers = pool.workers
    own = next((worker for worker in workers if worker.device == str(own_device)), workers[0])
    alike = tuple(worker.rank for worker in workers if worker.name == own.name)
    if len(alike) < len(workers):
        return MergeGroup(size=len(workers), merging_ranks=alike)
    size = neighbours if merging_together_pays(pool.machine, neighbours) else 1
    return MergeGroup(size=size, merging_ranks=tuple(range(size)))


def check_copies(pool: PoolView, path: str) -> None:
    ours = digest(path)
    digests = pool.call(Request(WorkerApi.file_digest, path))
    for worker, theirs in zip(pool.workers, digests, strict=True):
        if theirs != ours:
            cause = f"on the machine {worker.host} ({theirs}) is not the one that is here ({ours})"
            refuse(path, cause, f"Copy this one to {path} there.")


def check_kernel(pool: PoolView, name: str, dtype: torch.dtype) -> None:
    if name not in XFUSER_KERNELS:
        return
    causes = pool.call(Request(WorkerApi.try_attention_kernel, name, dtype))
    for worker, cause in zip(pool.workers, causes, strict=True):
        if cause:
            raise SetupError(
                f"attention={name} does not run in {dtype_name(dtype)} on {worker.device}: "
                f"{cause}. It needs {XFUSER_KERNELS[name][1]}, on a GPU that it supports. Install "
                "that with ComfyUI's Python, or use attention=default."
            )

"""Makes sure that all workers compute alike, whatever their devices and machines."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.header import digest, refuse
from ..cluster.pool import POOL
from ..costs import merging_together_pays
from ..errors import LayoutError, SetupError
from ..layout import XFUSER_KERNELS
from ..protocol import Mergers

log = logging.getLogger("shardweave")


def common_abilities() -> list[str]:
    """Multiplying in FP8 rounds the activations, so all workers must do it, or none."""
    abilities = POOL.call("abilities")
    for name in sorted({name for able in abilities for name in able}):
        pairs = zip(POOL.workers, abilities, strict=True)
        if lacking := ", ".join(f"{w.rank} ({w.device})" for w, able in pairs if name not in able):
            message = (
                "Shardweave: worker %s has no %s matmul, so all widen those layers to compute."
            )
            log.warning(message, lacking, name)
    return sorted(set.intersection(*map(set, abilities)))


def mergers(together: int, own_device: torch.device) -> Mergers:
    """Who merges LoRAs, where `together` workers could share that work.

    FP8 is rounded by the device's generator, whose numbers depend on the card's size. So among
    unlike cards only those merge that are like ComfyUI's own, on which stock would.
    """
    workers = POOL.workers
    own = next((worker for worker in workers if worker.device == str(own_device)), workers[0])
    alike = tuple(worker.rank for worker in workers if worker.name == own.name)
    if len(alike) < len(workers):
        return Mergers(size=len(workers), ranks=alike)
    size = together if merging_together_pays(POOL.machine, together) else 1
    return Mergers(size=size, ranks=tuple(range(size)))


def check_copies(path: str) -> None:
    ours = digest(path)
    for worker, theirs in zip(POOL.workers, POOL.call("digest", path), strict=True):
        if theirs != ours:
            cause = f"on the machine {worker.host} ({theirs}) is not the one that is here ({ours})"
            refuse(path, cause, f"Copy this one to {path} there.")


def refuse_dtypes(dtypes: Sequence[tuple[Any, Any]]) -> NoReturn:
    """Each worker's are those of its weights and, if it differs, of its compute."""
    pairs = zip(POOL.workers, dtypes, strict=False)
    found = ", ".join(f"{w.device}: {dtype_name(cast or dtype)}" for w, (dtype, cast) in pairs)
    raise LayoutError(
        f"ComfyUI picks different dtypes on these devices ({found}). Name devices of one "
        "generation, or start ComfyUI with --fp16-unet or --bf16-unet."
    )


def check_kernel(name: str, dtype: Any) -> None:
    if name in XFUSER_KERNELS and (cause := max(POOL.call("why_no_kernel", name, dtype))):
        raise SetupError(
            f"attention={name} does not run {cause}. It needs {XFUSER_KERNELS[name][1]}, on a GPU "
            "that it supports. Install that with ComfyUI's Python, or use attention=default."
        )

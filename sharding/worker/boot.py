"""Turns a fresh process into a worker that behaves as the user's ComfyUI does."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import TYPE_CHECKING

import psutil
import torch

from ..parallel.mesh import Mesh
from ..protocol.cancel import CancelBarrier
from ..protocol.messages import Launch, Rendezvous
from ..settings import stages_through_cpu
from ..tensors import heap

if TYPE_CHECKING:
    from .worker import Worker


def boot(
    rank: int,
    devices: tuple[str, ...],
    rendezvous: Rendezvous,
    launch: Launch,
    barrier: CancelBarrier,
) -> Worker:
    device = torch.device(devices[rank])
    if device.type == "cpu":
        heap.keep_tensors_apart()
        _never_preempt()
    else:
        # Importing comfy.model_management touches the current GPU, so ours must be that by then.
        torch.get_device_module(device).set_device(device)
    _share_cores(len(devices))

    # It also reads ComfyUI's flags, which a process not started by main.py does not have.
    sys.path.insert(0, launch.comfyui)
    from comfy.cli_args import args

    vars(args).update(pickle.loads(launch.flags))
    args.cpu = device.type == "cpu"
    args.cuda_malloc = False  # as the allocator is: see `cluster.variables.native_allocator`
    from .worker import Worker

    return Worker(Mesh(rendezvous, rank, len(devices), device, stages_through_cpu()), barrier)


def join_again(worker: Worker, workers: int, rendezvous: Rendezvous) -> None:
    """For a worker that has left its mesh. See `WorkerApi.leave`."""
    _share_cores(workers)
    rank = worker.new_ranks[worker.mesh.rank]
    worker.mesh = Mesh(rendezvous, rank, workers, worker.device, stages_through_cpu())


def _share_cores(workers: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _cores() // workers))


def _never_preempt() -> None:
    """Keeps this thread, and the link's, which inherit it, from pushing others aside as they wake.

    With no core to spare, they would stop the thread that woke them: ComfyUI before it has called
    the other workers, or a sender that holds the lock on which gloo's thread then spins.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _cores() -> int:
    """Physical cores, as torch itself counts them, but no more than this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)

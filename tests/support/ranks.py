"""Runs a function on several real gloo workers, with neither ComfyUI nor Ray.

They are forked, since importing torch takes longer than any of these tests.
"""

import multiprocessing
import multiprocessing.connection
import os
import sys

import torch

from shardweave.sharding.parallel.mesh import Mesh
from shardweave.sharding.protocol import Meeting

torch.set_num_threads(1)  # a pool of OpenMP threads would not survive the fork


def run_on_workers(function, workers, folder, staged=False):
    """`function` takes a `Mesh`. Returns each worker's result, as text."""

    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        mesh = Mesh(Meeting(str(folder / "store")), rank, workers, torch.device("cpu"), staged)
        with torch.inference_mode():
            (folder / str(rank)).write_text(str(function(mesh)))
        torch.distributed.barrier()

    fork = multiprocessing.get_context("fork")
    waiting = processes = [fork.Process(target=work, args=[rank]) for rank in range(workers)]
    for process in processes:
        process.start()
    try:
        while waiting := [process for process in waiting if process.exitcode != 0]:
            assert not any(process.exitcode for process in waiting), "See the captured stderr."
            assert multiprocessing.connection.wait([p.sentinel for p in waiting], 300), "A hang."
    finally:
        for process in processes:
            process.kill()
    return [(folder / str(rank)).read_text() for rank in range(workers)]

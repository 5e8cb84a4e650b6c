"""Runs a function on several real gloo workers, with no Ray.

They are forked, since importing torch takes longer than most of what they do. So this needs Linux
or macOS.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import SetupError, WorkerError
from ..parallel.mesh import Mesh
from ..protocol import Meeting

_SECONDS = 600


def run_on_workers(
    function: Callable[[Mesh], Any], workers: int, staged: bool = False
) -> list[Any]:
    """Returns each worker's result."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise SetupError("This forks its workers, which Windows cannot. Run it under WSL.")
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, str(rank)) for rank in range(workers)]

        def work(rank: int) -> None:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
            torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
            try:
                mesh = Mesh(Meeting(f"{scratch}/store"), rank, workers, torch.device("cpu"), staged)
                with torch.inference_mode():
                    files[rank].write_bytes(pickle.dumps(function(mesh)))
                mesh.shard_group(workers).any(False)
            except BaseException:
                files[rank].write_text(traceback.format_exc(), encoding="utf-8")
                os._exit(1)

        fork = multiprocessing.get_context("fork")
        waiting = processes = [fork.Process(target=work, args=[rank]) for rank in range(workers)]
        try:
            for process in processes:
                process.start()
            while waiting := [process for process in waiting if process.exitcode != 0]:
                if failed := [files[r] for r, process in enumerate(processes) if process.exitcode]:
                    told = (file.read_text("utf-8", "replace") for file in failed if file.exists())
                    raise WorkerError("A worker failed.\n\n" + "\n".join(told))
                if not multiprocessing.connection.wait([p.sentinel for p in waiting], _SECONDS):
                    raise WorkerError(f"The workers have not finished after {_SECONDS} s.")
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
        return [pickle.loads(file.read_bytes()) for file in files]

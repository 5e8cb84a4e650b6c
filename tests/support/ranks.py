"""Runs a function on several real gloo workers, with neither ComfyUI nor Ray.

    python ranks.py FILE FUNCTION WORKERS STORE

The workers are forked from one fresh process, so that torch is imported once.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
from pathlib import Path


def run_on_workers(function, workers, folder):
    """`function` takes a `Mesh`. Returns what the workers printed."""
    arguments = [function.__code__.co_filename, function.__name__, str(workers), folder / "store"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    done = subprocess.run(
        [sys.executable, __file__, *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def main(file, name, workers, store):
    sys.path[0] = str(Path(__file__).parents[1])
    runpy.run_path(str(Path(__file__).parents[2] / "__main__.py"))["register"]()
    import torch

    from shardweave.sharding.parallel.mesh import Mesh

    function = runpy.run_path(file)[name]
    assert not {"comfy", "ray"} & set(sys.modules)

    def work(rank):
        mesh = Mesh(store, rank, int(workers), torch.device("cpu"))
        with torch.inference_mode():
            result = function(mesh)
        torch.distributed.barrier()
        os.write(1, f"{result}\n".encode())

    fork = multiprocessing.get_context("fork")
    waiting = [fork.Process(target=work, args=[rank], daemon=True) for rank in range(int(workers))]
    for process in waiting:
        process.start()
    while waiting:
        if not multiprocessing.connection.wait([p.sentinel for p in waiting], timeout=300):
            sys.exit("The workers hang.")
        if any(process.exitcode for process in waiting):
            sys.exit(1)  # ends the others, which may be waiting for it
        waiting = [process for process in waiting if process.exitcode != 0]


if __name__ == "__main__":
    main(*sys.argv[1:])

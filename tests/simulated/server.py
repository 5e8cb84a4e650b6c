"""Imports torch and ComfyUI once, on simulated cards, and forks a fresh process for each job."""

import gc
import importlib
import os
import pickle
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from . import aimdo, driver
from .cards import ARC_B60, GIB, RTX_3090
from .faults import Crash, Fault
from .gpu import Gpu
from .jobs import Host
from .pool import FORK, SimulatedPool, SimulatedTransport, as_fault, leave_large_tensors_unread

_RAM_BYTES = 128 * GIB
_PRELOADED = (
    "torch._dynamo",  # torch would import it in each process, to infer the first result's shape
    "nodes",
    "shardweave.sharding.loading.loaders",
    "shardweave.sharding.loading.stock_vae",
    "shardweave.sharding.worker.boot",
    "shardweave.sharding.worker.worker",
)


def main():
    _, _, comfyui, kind = sys.argv
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.path.insert(0, comfyui)
    gc.disable()
    ram = psutil.virtual_memory()._replace(total=_RAM_BYTES, available=_RAM_BYTES * 3 // 4)
    psutil.virtual_memory = lambda: ram
    gpu = Gpu([{"cuda": RTX_3090, "xpu": ARC_B60}[kind]])
    importlib.import_module(_PRELOADED[0])
    driver.install(gpu)
    for name in _PRELOADED:
        importlib.import_module(name)
    # Its CUDA kernels need a driver. Its eager code, which other cards run, takes more memory.
    sys.modules["comfy_kitchen"].registry.disable("cuda")
    sys.modules["comfy.utils"].set_progress_bar_enabled(False)
    leave_large_tensors_unread()
    gc.freeze()
    gc.enable()
    while sys.stdin.buffer.peek(1):
        pickle.dump(_in_new_process(gpu, pickle.load(sys.stdin.buffer)), replies)
        replies.flush()
    os._exit(0)


def _in_new_process(gpu, request):
    receiver, sender = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        host = FORK.Process(target=_host, args=(gpu, request, Path(folder), sender))
        host.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            return Crash("ComfyUI's process died")
        finally:
            host.join()


def _host(gpu, request, folder, sender):
    from shardweave.sharding.host.runtime import Runtime

    machine, job = pickle.loads(request)
    transport = SimulatedTransport(gpu, machine, folder)
    runtime = Runtime(SimulatedPool(transport))
    try:
        transport.watch_host()
        if gpu.card.kind == "cuda":  # it is ComfyUI's default there, and does not exist for Intel
            aimdo.turn_on(gpu)
        with torch.inference_mode():
            transport.report.result = job(Host(runtime, folder, gpu, transport.report))
        gpu.raise_late_faults()
        sender.send(transport.report)
    except Fault as fault:
        sender.send(fault if str(fault).startswith("Worker") else as_fault(fault, "ComfyUI"))
    except Exception as error:
        sender.send(as_fault(error, "ComfyUI"))
    finally:
        runtime.pool.lock.acquire()  # for good, or the thread that unloads a model would call
        transport.close()

"""A transport whose workers are forks, so that a pool starts with no Ray and imports nothing."""

import contextlib
import importlib
import multiprocessing
import os
import threading
import uuid

import psutil
import torch

from shardweave.sharding.cluster import privacy, processes
from shardweave.sharding.cluster.actor import LocalActor
from shardweave.sharding.cluster.transport import Transport
from shardweave.sharding.cluster.transport.direct import Sockets
from shardweave.sharding.errors import WorkerError
from shardweave.sharding.layout.seats import regrouped
from shardweave.sharding.protocol.messages import Rendezvous

CAN_FORK = "fork" in multiprocessing.get_all_start_methods()


class Template:
    """A copy of this process as it is now, from which every worker is forked.

    So a worker inherits nothing that nodes do later, just as one of Ray's does not.
    """

    def __enter__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = _fork(_serve_forks, theirs, self._pipe)
        theirs.close()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def fork_worker(self, rank, variables):
        """Returns where it listens."""
        ours, theirs = multiprocessing.Pipe()
        with ours, theirs:
            self._pipe.send((theirs, rank, variables))
            return ours.recv()


class ForkTransport(Transport):
    def __init__(self, template, folder):
        self._template = template
        self._folder = folder
        self._workers = []
        self._sockets = None
        self._is_closed = False

    def spawn(self, devices, variables):
        self._variables = {**variables, "GLOO_SOCKET_IFNAME": privacy.loopback()}
        self._variables["OMP_NUM_THREADS"] = "1"
        self._sockets = Sockets(check=lambda: None)
        self.regroup([None] * len(devices))

    def can_regroup(self):
        return True

    def regroup(self, former):
        processes.end([worker for rank, worker in enumerate(self._workers) if rank not in former])
        ranks = [rank for rank, old in enumerate(former) if old is None]
        endpoints = [self._template.fork_worker(rank, self._variables) for rank in ranks]
        new = (psutil.Process(endpoint.pid) for endpoint in endpoints)
        self._workers = regrouped(self._workers, former, new)
        if self._is_closed:  # by another thread, which could not see these yet
            self.stop()
            raise WorkerError("The workers were ended as they started.")
        self._sockets.regroup(former, endpoints)

    def attach(self, sites, devices, launch):
        return devices, Rendezvous(file=str(self._folder / uuid.uuid4().hex))

    def deliver(self, request, ranks, limits, callbacks):
        sockets = self._sockets
        return sockets.deliver(request, ranks, limits, callbacks) if sockets else {}

    def stop(self):
        workers, self._workers = self._workers, []
        sockets, self._sockets = self._sockets, None
        processes.end(workers)
        if sockets:
            sockets.close()

    def close(self):
        self._is_closed = True
        self.stop()


def _fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _serve_forks(pipe, other_end):
    other_end.close()  # so that this process ends with the tests, even if those are killed
    importlib.import_module("shardweave.sharding.worker.worker")
    with contextlib.suppress(EOFError):
        while True:
            theirs, rank, variables = pipe.recv()
            with theirs:
                _fork(_work, theirs, rank, variables)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


def _work(pipe, rank, variables):
    torch.set_num_threads(1)
    pipe.send(LocalActor(rank, variables).listen())
    threading.Event().wait()  # its threads end the process once their sockets close

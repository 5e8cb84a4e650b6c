"""Runs a job on a simulated machine. This is all that a test's own process uses."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .cards import Card
from .faults import Crash, Fault

_START = (
    "import runpy, sys; runpy.run_path(sys.argv[1] + '/__main__.py')['register'](); "
    "sys.path.insert(0, sys.argv[1] + '/tests'); import simulated.server; simulated.server.main()"
)


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]
    link: float = 12
    """Gigabytes a second, as the planner is told."""
    backends: tuple[str, ...] = ("nccl", "xccl", "gloo")
    """Those that torch was built with. Windows has only gloo."""
    shares_memory: bool = False
    """Whether the workers take that back end. Their own timings could not choose here."""
    plant: Callable[[int], None] | None = None
    """Changes a worker's code before it starts. It is given the rank."""
    holds_to_reservations: bool = True
    """Turn it off for a job with several models: a reservation counts only the latest."""
    may_leave: bool = False
    """Whether a model may be left to stock. Otherwise that is a fault."""
    may_raise: bool = False
    """Whether the workers may stop in step with an exception. Otherwise that is a fault too."""


class Simulator(contextlib.ExitStack):
    """Keeps a server for each kind of card, since ComfyUI settles on one as it is imported."""

    def __init__(self, comfyui):
        super().__init__()
        self._comfyui = comfyui
        self._servers = {}

    def run(self, machine, job):
        """Calls `job` in a new ComfyUI process. Returns a `pool.Report`, or raises a `Fault`."""
        kind = machine.cards[0].kind
        if kind not in self._servers:
            self._servers[kind] = self._start(kind)
        server = self._servers[kind]
        pickle.dump(pickle.dumps((machine, job)), server.stdin)
        server.stdin.flush()
        try:
            reply = pickle.load(server.stdout)
        except EOFError:
            raise Crash(f"the simulator ended with status {server.wait()}") from None
        if isinstance(reply, Fault):
            raise reply
        return reply

    def _start(self, kind):
        root = Path(__file__).resolve().parents[2]
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(
            [sys.executable, "-c", _START, root, self._comfyui, kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables},
        )
        return self.enter_context(server)  # closing its input ends it

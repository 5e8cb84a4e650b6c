"""The rows of the part `day` on the pool's start, and on what idle workers cost."""

from __future__ import annotations

import re
import shutil
import subprocess
import time
from statistics import median
from unittest import mock

import psutil

from shardweave.sharding.pack import ROOT
from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.bench.shared_setup import Bench
from shardweave.sharding.tools.harness import server as harness
from shardweave.sharding.tools.harness.server import Server

_BEFORE = "9d269f3"
"""The last commit at which Ray ran its agents, and every start timed the links."""
_TIDYING_SECONDS = 11
"""ComfyUI collects its garbage up to ten seconds after a job."""
_IDLE_SECONDS = 20


def pools_start(bench: Bench) -> None:
    """After Free, so with Ray's. Each server's first start compiles the pack, and is left out."""
    archive = bench.scratch / "before.tar"
    subprocess.run(["git", "archive", "-o", archive, _BEFORE], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, bench.scratch / "before")
    with mock.patch.object(harness, "ROOT", bench.scratch / "before"):
        earlier = bench.server("cpu" if bench.on_cpu else "", f"commit {_BEFORE}")
    layout = bench.pair.layout(ulysses=len(bench.devices))

    def seconds(server: Server) -> float:
        server.request("/shardweave/free", {})
        server.run(memory.SMALL.graph(layout))
        return float(re.findall(r"started workers on .* in ([\d.]+) s", server.log())[-1])

    with earlier:
        _, *rounds = [(seconds(earlier), seconds(bench.ours)) for _ in range(1 + bench.rounds)]
    before, now = map(median, zip(*rounds, strict=True))
    share = median(ours / theirs for theirs, ours in rounds)
    cell = f"{now:.1f} s, or {share:.2f} of the {before:.1f} s at commit {_BEFORE}"
    bench.figures.row("The pool's start", "", cell, "0.5")


def idle_use(bench: Bench) -> None:
    """ComfyUI's own process counts too, with all that it has started."""
    servers = (bench.pair.stock, bench.ours)
    assert bench.ours.status()["pool"]["state"] == "running"
    time.sleep(_TIDYING_SECONDS)
    before = list(map(_processor_seconds, servers))
    time.sleep(_IDLE_SECONDS)
    used = (_processor_seconds(each) - had for each, had in zip(servers, before, strict=True))
    cells = (f"{seconds / _IDLE_SECONDS:.1%}" for seconds in used)
    bench.figures.row("Idle use of a core, by all our processes", *cells, "1%")


def _processor_seconds(server: Server) -> float:
    root = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (root, *root.children(recursive=True)))

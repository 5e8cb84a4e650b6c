"""The rows on the first job of a fresh ComfyUI, with stock's loaders and the switch on."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from shardweave.sharding.tools.bench import whole_job
from shardweave.sharding.tools.bench.shared_setup import Bench
from shardweave.sharding.tools.bench.speed import Case
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import Server

_MOST_IDLE_SECONDS = 60
_QUIET = 0.1
"""The share of a core below which a ComfyUI and its workers count as idle."""


def first_step(bench: Bench, case: Case) -> None:
    whole_job.write_t5(bench.models)
    fresh = replace(bench, nodes=[Path(__file__).with_name("first_step_nodes.py")])
    rounds = [_one_round(fresh, case) for _ in range(bench.rounds)]
    for index, moment in enumerate(("begins", "has ended")):
        seconds = (median(times[index] for times in side) for side in zip(*rounds, strict=True))
        title = f"In the first job, from Run until the first step {moment}"
        bench.figures.row(title, *(f"{each:.1f} s" for each in seconds), "Stock's")


def _one_round(bench: Bench, case: Case) -> tuple[list[float], list[float]]:
    with bench.server(bench.devices[0], "stock's first job") as stock:
        on_stock = _first_job(stock, case)
    with bench.server("cpu" if bench.on_cpu else "", "our first job") as ours:
        settings = {"all_workflows": True, "devices": ",".join(bench.devices)}
        ours.request("/shardweave/settings", settings)
        times = _first_job(ours, case)
        assert {"text encoding", "sampling"} <= ours.status()["last_job"]["stages"].keys()
    return on_stock, times


def _first_job(server: Server, case: Case) -> list[float]:
    """The encoder is too narrow for the model, so its result only has to be there."""
    graph = Graph()
    model = graph.stock(case.checkpoint)
    clip = graph.add("CLIPLoader", **whole_job.T5)
    encoded = graph.add("CLIPTextEncode", clip=clip, text="a wooden boat on a misty river")
    prompt = graph.prompt(case.prompt, 1)
    latent = graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=1),
        guider=graph.add("BasicGuider", model=model, conditioning=prompt),
        sampler=graph.add("TimedEuler", after=encoded),
        sigmas=graph.value({"tensor": [1.0, 0.0]}),
        latent_image=case.add_latent(graph),
    )
    _await_quiet(server)
    run = time.time()
    log = server.run(graph.save(latent)).log
    return [float(moment) - run for moment in re.findall(r"Sampling at ([\d.]+)", log)]


def _await_quiet(server: Server) -> None:
    """Once nothing works, a longer wait would change nothing."""
    root = psutil.Process(server.pid)
    before = 0.0
    for _ in range(_MOST_IDLE_SECONDS):
        used = 0.0
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
        if abs(used - before) < _QUIET and server.status()["pool"]["state"] != "starting":
            return
        before = used
        time.sleep(1)

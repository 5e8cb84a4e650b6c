"""Runs the parts in this folder for `sharding/tools/bench/command.py`."""

import functools
import importlib.util
from dataclasses import replace
from pathlib import Path

from shardweave.sharding.tools.bench.cases import BLOCKS, H3, WAN, WAN_CFG, WIDTH
from shardweave.sharding.tools.harness.graph import Graph

from . import calls, day, exchange, overhead, queued, rivals, text, upscale, vae, weights

_PATCHED = replace(WAN, title="Wan with chunks, a kernel override and NAG", is_patched=True)
_PATCHED_CFG = replace(_PATCHED, title="The same with CFG", cfg=WAN_CFG.cfg)


def run_early(bench, parts):
    """Those that need idle cores, or servers whose heaps are still small."""
    bench.nodes.append(Path(__file__).with_name("patch_nodes.py"))
    if "exchange" in parts:
        exchange.run(bench.rounds, bench.figures)
    if "overhead" in parts:
        rig = bench.rig
        overhead.run(rig, WAN, WIDTH, bench.models, bench.rounds, bench.figures)
        overhead.first_call(rig, H3, bench.rounds, bench.figures)
        layout = rig.layout(ulysses=len(bench.devices))
        overhead.checks(bench.ours, bench.models, layout, bench.figures)


def rivals_of(bench):
    if not bench.on_cpu or importlib.util.find_spec("diffusers") is None:
        return {}
    sizes = (WIDTH, BLOCKS, len(bench.devices))
    return {WAN.title: functools.partial(rivals.diffusers_speed_up, WAN, *sizes)}


def run_late(bench, parts):
    if "patches" in parts:
        # NAG's node runs a layer itself, in which stock would still have an earlier job's LoRA.
        for server in (bench.ours, bench.rig.stock):
            graph = Graph()
            server.run(graph.save(graph.latent((1, 1, 1, 1))))  # so the model is loaded anew
        split = bench.rig.layout(ulysses=len(bench.devices))
        bench.time([(_PATCHED, split), (_PATCHED_CFG, bench.rig.layout())])
    if "queue" in parts:
        queued.run(bench)
    if "vae" in parts:
        vae.in_strips(bench)
    if "decode" in parts:
        vae.in_tiles(bench)
    if "upscale" in parts:
        upscale.run(bench)
    if "text" in parts:
        text.run(bench.rig, bench.models, bench.rounds, bench.figures)
    if "weights" in parts:
        server = bench.ours if bench.on_cpu else bench.start("cpu", "CPU workers")
        weights.run(server, bench.models, bench.figures)
    if "day" in parts:
        day.run(bench)


def run_last(bench, parts):
    """The tests' models shrink ComfyUI's classes in this process, so no file is written after."""
    if "calls" in parts:
        calls.run(bench.comfyui, bench.scratch, bench.figures)

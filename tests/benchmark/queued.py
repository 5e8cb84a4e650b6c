"""A queue on the workers, against a separate stock ComfyUI on each device with its share of it.

The jobs differ only in their seeds, so both sides find all else in ComfyUI's cache. The servers
have the same flags, threads and memory pages, and none of them sends previews.
"""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import torch

from shardweave.sharding.tools.bench import cases
from shardweave.sharding.tools.bench.shared_setup import MIB
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph, randn
from shardweave.sharding.tools.harness.server import relative_error
from support.small_models import MODELS

JOBS_EACH = 4
LIST_EACH = 2
_SEEDS = itertools.count()
_WAN_IN_FP32 = cases.in_fp32(cases.WAN).checkpoint


@dataclass(frozen=True)
class Work:
    title: str
    checkpoint: str
    latent: tuple
    prompt: tuple

    def graph(self, layout, *seeds, steps=4):
        """Several seeds make a list. A `layout` of None takes stock's loader."""
        graph = Graph()
        name = self.checkpoint
        model = graph.stock(name) if layout is None else graph.sharded(name, layout)
        prompt = graph.value([[randn(*self.prompt), {}]], cached=True)
        latent = graph.value({"samples": randn(*self.latent)}, cached=True)
        [seed, *more] = seeds
        if more:
            entries = (graph.add("PrimitiveInt", value=each) for each in seeds)
            seed = graph.add("CreateList", **{f"inputs.input{n}": e for n, e in enumerate(entries)})
        inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
        samples = graph.sample(model=model, seed=seed, steps=steps, **inputs)
        return graph.save(graph.add("RebatchLatents", latents=samples, batch_size=len(seeds)))


UNET = Work("A UNet at CFG 1", "unet.safetensors", (1, 4, 32, 32), (1, 77, 768))
WAN = Work("Wan, 1,024 tokens", _WAN_IN_FP32, (1, 16, 1, 64, 64), (1, 77, 4096))


def run(bench):
    # The UNet has the width of SD 1.5, but two levels of one block each.
    shapes = MODELS["sd15"].shapes(**MODELS["sd15"].full, channel_mult=[1, 1])
    synthetic.write_checkpoint(bench.models / "diffusion_models" / UNET.checkpoint, shapes, "fp32")
    rig = bench.rig
    figures = bench.figures
    count = JOBS_EACH * len(rig.devices)
    figures.table(
        f"{count} queued jobs of four steps, against {len(rig.devices)} stock ComfyUIs with "
        f"{JOBS_EACH} each. Medians of {bench.rounds} rounds.",
        "", "Stock", "Shardweave", "Of its speed", "Target", "Weights on a worker", "Error",
    )  # fmt: skip
    watched = {work: _queues(bench, work) for work in (UNET, WAN)}
    _list(bench, UNET)
    figures.table("One job's time.", "", "It takes", "Against", "Ratio", "Target")
    for work, pairs in watched.items():
        _ratio(figures, f"{work.title}: the slowest of the queue, against one worker", pairs)
    _ratio(figures, f"{WAN.title}: a lone job, against `side_by_side` off", _lone(bench, WAN))


def _queues(bench, work):
    """Gives, for each round, the time of the slowest queued job, and that of one on one worker."""
    rig = bench.rig
    stocks = [rig.stock, *rig.others]
    kinds = {"whole": (rig.layout(shard=1), "95%"), "sharded": (rig.layout(), "88%")}
    rounds = defaultdict(list)
    watched = []
    _warm_up(rig, stocks, work, None)
    for _ in range(bench.rounds):
        seeds = list(itertools.islice(_SEEDS, JOBS_EACH * len(stocks)))
        theirs = _at_once(rig, zip(itertools.cycle(stocks), (work.graph(None, s) for s in seeds)))
        for kind, (layout, _) in kinds.items():
            _warm_up(rig, [rig.ours] * len(stocks), work, layout)
            ours = _at_once(rig, [(rig.ours, work.graph(layout, seed)) for seed in seeds])
            rounds[kind].append(_figures(rig, ours, theirs))
            if kind == "whole":
                slowest = max(job.seconds for job in ours)
        # With one row, only one of the replicas computes.
        one_worker = rig.layout(shard=1, replicas=len(stocks))
        _warm_up(rig, [rig.ours], work, one_worker)
        watched.append((slowest, _alone(rig, work, one_worker)))
    for kind, (_, target) in kinds.items():
        _row(bench.figures, f"{work.title}, {kind} weights", rounds[kind], target)
    return watched


def _list(bench, work):
    """The ceiling is a shorter list on each stock ComfyUI."""
    rig = bench.rig
    stocks = [rig.stock, *rig.others]
    layout = rig.layout(shard=1)
    _warm_up(rig, stocks, work, None)
    _warm_up(rig, [rig.ours] * len(stocks), work, layout)
    rounds = []
    for _ in range(bench.rounds):
        shares = [list(itertools.islice(_SEEDS, LIST_EACH)) for _ in stocks]
        theirs = _at_once(rig, zip(stocks, (work.graph(None, *s) for s in shares), strict=True))
        ours = _at_once(rig, [(rig.ours, work.graph(layout, *itertools.chain(*shares)))])
        rounds.append(_figures(rig, ours, theirs))
    _row(bench.figures, f"{work.title}, a list of {LIST_EACH * len(stocks)} seeds", rounds, "90%")


def _lone(bench, work):
    rig = bench.rig
    layout = rig.layout(shard=0)
    _warm_up(rig, [rig.ours], work, layout)

    def seconds(is_on):
        rig.ours.request("/shardweave/settings", {"side_by_side": is_on})
        return _alone(rig, work, layout)

    # On, off, off and on again, so that a drift in the machine's speed favours neither.
    times = ([seconds(is_on) for is_on in (True, False, False, True)] for _ in range(bench.rounds))
    return [((a + d) / 2, (b + c) / 2) for a, b, c, d in times]


def _warm_up(rig, servers, work, layout):
    _at_once(rig, [(server, work.graph(layout, next(_SEEDS), steps=2)) for server in servers])


def _alone(rig, work, layout):
    return _at_once(rig, [(rig.ours, work.graph(layout, next(_SEEDS)))])[0].seconds


def _at_once(rig, jobs):
    """Queues each graph on its server."""
    jobs = list(jobs)
    rig.settle()
    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(lambda job: job[0].run(job[1]), jobs))


def _span(jobs):
    """From the start of the first to the end of the last."""
    events = (event for job in jobs for event in job.events if isinstance(event, dict))
    times = [event["data"]["timestamp"] for event in events if "timestamp" in event["data"]]
    return (max(times) - min(times)) / 1000


def _figures(rig, ours, theirs):
    latents = (torch.cat([job.latent for job in jobs]) for jobs in (ours, theirs))
    error = max(map(relative_error, *latents))
    held = max(worker["weight_bytes"] for worker in rig.ours.status()["workers"])
    return _span(theirs), _span(ours), _span(theirs) / _span(ours), held, error


def _row(figures, title, rounds, target):
    theirs, ours, share, held, error = zip(*rounds, strict=True)
    figures.row(
        title,
        f"{median(theirs):.2f} s",
        f"{median(ours):.2f} s",
        f"{median(share):.0%} ({min(share):.0%} to {max(share):.0%})",
        target,
        f"{max(held) / MIB:,.1f} MiB",
        f"{max(error):.1e}",
    )


def _ratio(figures, title, pairs):
    seconds = (f"{median(each):.2f} s" for each in zip(*pairs, strict=True))
    figures.row(title, *seconds, f"{median(a / b for a, b in pairs):.2f}", "1.00")

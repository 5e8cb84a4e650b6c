"""What other libraries achieve on CPU workers: diffusers' token split, and torch's sharding."""

from __future__ import annotations

import functools
import importlib
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch

from shardweave.sharding.monkeypatch.pytorch import posing_as_an_accelerator
from shardweave.sharding.parallel.fsdp.prefetch import Prefetcher
from shardweave.sharding.parallel.fsdp.shard import Shard
from shardweave.sharding.parallel.mesh import Mesh
from shardweave.sharding.tensors.weights import Weight, slots_of
from shardweave.sharding.tools.bench.speed import Case
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from shardweave.sharding.tools.harness.synthetic import HEAD_WIDTH


def diffusers_speed_up(case: Case, width: int, blocks: int, workers: int) -> float:
    """Its context parallelism against its own time on one worker, for two forwards of a Wan."""
    diffusers = importlib.import_module("diffusers")
    sizes = {"num_attention_heads": width // HEAD_WIDTH, "ffn_dim": 4 * width, "num_layers": blocks}
    kind = diffusers.WanTransformer3DModel
    config = diffusers.ContextParallelConfig

    def work(mesh: Mesh) -> float:
        diffusers.logging.set_verbosity_error()  # its notes would land in our table
        warnings.simplefilter("ignore", FutureWarning)
        torch.manual_seed(0)
        model = kind(**sizes).eval()
        latent = torch.randn(case.latent)
        prompt = torch.randn(case.prompt)

        def forward(x: torch.Tensor) -> object:
            return model(x, torch.tensor([500]), prompt, return_dict=False)

        def two_forwards(taking_part: bool) -> float:
            forward(latent[..., :8, :8])
            return _timed(mesh, lambda: [forward(latent) for _ in range(2) if taking_part])

        alone = two_forwards(mesh.rank == 0)
        with posing_as_an_accelerator(mesh.device):
            model.enable_parallelism(config=config(ulysses_degree=workers))
        return alone / two_forwards(True)

    return float(run_on_workers(work, workers)[0])


def gathering_seconds(workers: int, rounds: int) -> tuple[float, float]:
    """Our time and torch FSDP2's, for a block of 32 MiB. It is bf16, which gloo can send."""
    ours, theirs = run_on_workers(functools.partial(_gather, rounds=rounds), workers)[0]
    return ours, theirs


def _gather(mesh: Mesh, rounds: int) -> tuple[float, float]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def block() -> torch.nn.Module:
        layers = (torch.nn.Linear(1024, 2048, dtype=torch.bfloat16) for _ in range(8))
        return torch.nn.Sequential(*layers).requires_grad_(False)

    weights = {slot: Weight.of(slot.get()) for slot in slots_of(block()).values()}
    shard = Shard(weights, mesh.shard_group(mesh.workers), offloaded=False)
    prefetcher = Prefetcher([shard])

    def ours() -> None:
        with torch.inference_mode(), prefetcher.running():
            prefetcher.use(shard)

    with torch.inference_mode(False), torch.no_grad():
        theirs = fully_shard(block(), mesh=init_device_mesh("cpu", (mesh.workers,)))

        def torchs() -> None:
            theirs.unshard()
            theirs.reshard()

        times = [[_timed(mesh, work) for work in (ours, torchs)] for _ in range(rounds + 1)][1:]
    return median(mine for mine, _ in times), median(other for _, other in times)


def _timed(mesh: Mesh, work: Callable[[], object]) -> float:
    everyone = mesh.shard_group(mesh.workers)
    everyone.any(False)
    began = time.perf_counter()
    work()
    everyone.any(False)
    return time.perf_counter() - began

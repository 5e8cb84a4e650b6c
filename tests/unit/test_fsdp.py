"""Weights are cut into byte ranges, and come back bit for bit."""

import random
from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.checkpoint.dtypes import NARROW
from shardweave.sharding.errors import PatchError
from shardweave.sharding.parallel.fsdp.prefetch import Prefetcher
from shardweave.sharding.parallel.fsdp.shard import Shard
from shardweave.sharding.tensors.views import ALIGNMENT, as_bytes, from_bytes
from shardweave.sharding.tensors.weights import Part, Weight, slots_of
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
DTYPES = [getattr(torch, name) for name in (*sorted(NARROW), "bfloat16", "float32", "int8")]
SHAPES = [(7, 333), (2, 1500), (), (1,), (0, 4)]


def random_block(seed):
    """A module with its slots cleared, and the weights that belong in them."""
    generator = torch.Generator().manual_seed(seed)
    module = torch.nn.Module()
    for number, (dtype, shape) in enumerate((d, s) for d in DTYPES for s in SHAPES):
        size = torch.Size(shape).numel() * dtype.itemsize
        data = torch.randint(256, [size], dtype=torch.uint8, generator=generator)
        parameter = torch.nn.Parameter(from_bytes(data, dtype, shape), requires_grad=False)
        parameter.label = number
        module.register_parameter(f"w{number}", parameter)
    weights = {slot: Weight.of(slot.get()) for slot in slots_of(module).values()}
    for slot in weights:
        slot.clear()
    return module, weights


def blocks_in_any_order(mesh):
    """Between forwards, blocks go to RAM, get unequal shares, or become whole."""
    everyone = mesh.shard_group(mesh.workers)
    checked = 0
    moves = random.Random(0)
    alone = mesh.shard_group(1)
    for size in (n for n in range(1, mesh.workers + 1) if mesh.workers % n == 0):
        group = mesh.shard_group(size)
        rng = random.Random(mesh.rank)
        blocks = [random_block(seed)[1] for seed in range(5)]
        shards = [Shard(weights, group, offloaded=False) for weights in blocks]
        for _ in range(10):
            for shard in moves.sample(shards, 3):
                shares = (1, *moves.choices([0, 1, 5], k=size - 1))
                places = [(everyone, True), (group, False), (group, False, shares), (alone, False)]
                shard.move(*moves.choice(places))
            if not (fetched := [shard for shard in shards if shard.needs_fetch]):
                continue
            prefetcher = Prefetcher(fetched)
            with prefetcher.running():
                for index in rng.choices(range(5), k=rng.choice([0, 3, 7])):
                    if shards[index].needs_fetch:
                        prefetcher.use(shards[index])
                    assert_whole(blocks[index])
                    checked += 1
            prefetcher.close()
    return checked > 0


def assert_whole(weights):
    for number, (slot, weight) in enumerate(weights.items()):
        got = slot.get()
        wanted = weight.parts[0].source
        assert (got.dtype, got.shape, got.label) == (wanted.dtype, wanted.shape, number)
        assert torch.equal(as_bytes(got), as_bytes(wanted))


@pytest.mark.parametrize("workers", [3, 4])
def test_workers_may_skip_repeat_or_use_no_blocks(workers):
    assert run_on_workers(blocks_in_any_order, workers) == [True] * workers


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_each_worker_reads_only_its_own_range(monkeypatch, workers):
    _, weights = random_block(0)
    reads = []
    read = Part.read

    def traced(part, start, into):
        reads[-1] += into.numel()
        read(part, start, into)

    monkeypatch.setattr(Part, "read", traced)
    for rank in range(workers):
        reads.append(0)
        shard = Shard(weights, SimpleNamespace(rank=rank, size=workers, device=CPU), False)
        assert reads[-1] <= shard.data.numel() == shard.gathered_bytes // workers
        assert shard.data.numel() % ALIGNMENT == 0
    assert sum(reads) == sum(weight.nbytes for weight in weights.values())


def test_a_weight_that_is_elsewhere_raises_when_used():
    layer = torch.nn.Linear(4, 3)
    slots_of(layer)["weight"].clear()
    assert layer.state_dict()["weight"].shape == (3, 4)
    with pytest.raises(PatchError, match="uses the weight weight outside its block"):
        layer(torch.ones(4))

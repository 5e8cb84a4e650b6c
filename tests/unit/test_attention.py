"""Split attention equals unsplit attention, for seeded random sizes, masks and layouts."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from shardweave.sharding.layout import Degrees, Layout, divisors
from shardweave.sharding.layout import shares as shares_module
from shardweave.sharding.parallel.sequence import kernels
from shardweave.sharding.parallel.sequence.attention import (
    attention_to_split_keys,
    split_attention,
)
from shardweave.sharding.parallel.sequence.exchange import from_fp8, to_fp8
from shardweave.sharding.parallel.sequence.partition import Partition
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers

CASES = 120
CPU = torch.device("cpu")


def random_mask(rng, batch, heads, tokens):
    shape = [rng.choice([1, size]) for size in (batch, heads, tokens)] + [tokens]
    shape = shape[rng.choice([0, 2]) :]
    kind = rng.choice(["none", "none", "additive", "boolean", "whole_shares"])
    if kind == "additive":
        return torch.randn(shape)
    if kind == "boolean":
        return (torch.rand(shape) < 0.5) | (torch.arange(tokens) == 0)
    if kind == "whole_shares":  # no query sees any key of the first workers
        return torch.zeros(shape).masked_fill(torch.arange(tokens) < tokens - 1, -torch.inf)
    return None


def random_cases(mesh):
    choices = [d for d in Layout(("cpu",) * mesh.workers).choices() if d.tokens > 1]
    for seed in range(CASES):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        degrees = choices[seed % len(choices)]
        shares = tuple(rng.randint(1, 3) if seed % 3 == 0 else 1 for _ in range(mesh.workers))
        groups = mesh.token_groups(degrees, shares)
        lengths = tuple(rng.randint(sum(shares), 30) for _ in range(rng.randint(1, 3)))
        partition = Partition(lengths, groups.shares)
        worker = groups.tokens.rank
        shares_module._CHUNK_BYTES = rng.choice([1, 1 << 20])
        batch = rng.randint(1, 3)
        heads = rng.randint(1, 9)
        width = rng.choice([8, 32])
        qkv = torch.randn(3, batch, heads, partition.total, width) * rng.choice([1, 3])
        repeats = rng.choice([1, *divisors(heads)])
        qkv[1:] = qkv[1:, :, ::repeats].repeat_interleave(repeats, 2)
        q, k, v = (partition.take(tensor, worker, 2) for tensor in qkv)
        mask = random_mask(rng, batch, heads, partition.total)
        kernel = kernels.partial_kernel(CPU, torch.float32, width)
        partial = rng.choice([None, lambda q, k, v, kernel=kernel: kernel(q, k, v, None)])

        got = split_attention(
            *(q, k[:, ::repeats], v[:, ::repeats], partition, groups, attend),
            partial=partial,
            mask=mask,
            in_order=rng.random() < 0.2,
        )
        wanted = partition.take(attend(*qkv, mask), worker, 2)
        assert got.shape == wanted.shape
        error = (got - wanted).norm() / wanted.norm()
        assert error < 2e-6, f"seed {seed}, {degrees}: {error}"

        few = qkv[0, :, :, :3]
        got = attention_to_split_keys(few, k, v, partition, groups, attend, partial)
        wanted = attend(few, *qkv[1:])
        assert (got - wanted).norm() / wanted.norm() < 2e-6, f"seed {seed}, {degrees}"
    return seed + 1


@pytest.mark.by_default("3-False", "4-True")
@pytest.mark.parametrize(
    ("workers", "staged"), [(2, False), (3, False), (4, True), (6, False), (8, False)]
)
def test_split_attention_equals_unsplit(workers, staged):
    assert run_on_workers(random_cases, workers, staged) == [CASES] * workers


def events_of(mesh, degrees, name, merges):
    groups = mesh.token_groups(degrees)
    events = []
    shares_module._CHUNK_BYTES = 1
    exchange = getattr(groups, name).exchange

    def traced(*tensors):
        events.append("send")
        pending = exchange(*tensors)
        wait = pending.wait
        pending.wait = lambda: (events.append("wait"), wait())
        return pending

    def partial(q, k, v, *_):
        events.append("attend")
        return kernels.partial_kernel(CPU, torch.float32, 8)(q, k, v, None)

    getattr(groups, name).exchange = traced
    partition = Partition((12,), groups.shares)
    qkv = torch.randn(3, 1, 6, 4, 8)
    merging = partial if merges else None
    split_attention(*qkv, partition, groups, lambda *a: partial(*a)[0], partial=merging)
    return " ".join(events)


@pytest.mark.parametrize(
    ("degrees", "name", "merges", "expected"),
    [
        (Degrees(1, 3, 1), "ring", True, "send attend wait send attend wait attend"),
        (
            *(Degrees(1, 3, 1), "ring", False),
            "send send wait attend send wait attend send wait attend wait attend",
        ),
        (
            Degrees(1, 1, 3),
            "ulysses",
            True,
            "send send wait attend send wait attend send wait wait",
        ),
    ],
)
@pytest.mark.quick
def test_attention_runs_while_the_next_part_travels(degrees, name, merges, expected):
    found = run_on_workers(lambda mesh: events_of(mesh, degrees, name, merges), 3)
    assert found == [expected] * 3


def chunk_events(mesh, heads, **options):
    """Each worker has 4 tokens. An event is the queries that a kernel gets, or the heads sent."""
    groups = replace(mesh.token_groups(Degrees(1, 1, 3)), **options)
    events = []
    shares_module._CHUNK_BYTES = 1
    exchange = groups.ulysses.exchange

    def traced(outgoing, incoming):
        name = f"{next(iter(outgoing.values())).shape[2]}"
        events.append(f"send{name}")
        pending = exchange(outgoing, incoming)
        wait = pending.wait
        pending.wait = lambda: (events.append(f"wait{name}"), wait())
        return pending

    def kernel(q, *others):
        events.append(f"attend{q.shape[2]}")
        return attend(q, *others)

    groups.ulysses.exchange = traced
    qkv = torch.randn(3, 1, heads, 4, 8)
    split_attention(*qkv, Partition((12,), groups.shares), groups, kernel)
    return " ".join(events)


def test_heads_that_are_not_sent_in_chunks_travel_at_once():
    def events(mesh):
        return chunk_events(mesh, 9, sends_in_chunks=False)

    assert run_on_workers(events, 3) == ["send9 wait9 attend12 send3 wait3"] * 3


def query_by_query(q, k, v, mask=None):
    """With AMX, torch's kernel also adds in another order for another number of queries."""
    return torch.cat([attend(query, k, v, mask) for query in q.split(1, 2)], 2)


def identical_in_16_bits(mesh):
    shares_module._CHUNK_BYTES = 1
    qkv = torch.randn(3, 2, 9, 150, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = []
    for degrees in (Degrees(1, 1, 4), Degrees(1, 4, 1), Degrees(1, 2, 2)):
        groups = mesh.token_groups(degrees)
        partition = Partition((23, 127), groups.shares)
        wanted = partition.take(query_by_query(*qkv), mesh.rank, 2)
        own = [partition.take(tensor, mesh.rank, 2) for tensor in qkv]
        found.append(torch.equal(split_attention(*own, partition, groups, query_by_query), wanted))
    return found


@pytest.mark.quick
def test_joined_streams_are_added_up_in_the_models_order():
    assert run_on_workers(identical_in_16_bits, 4) == [[True] * 3] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_on_the_wire_is_within_half_a_step_of_each_vector(dtype):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(5, 2, 3, 128, generator=generator) * torch.logspace(-6, 4, 3)[:, None]
    tensor[0] = 0
    tensor = tensor.to(dtype).transpose(0, 1)
    data = to_fp8(tensor)
    assert (data.dtype, data.shape) == (torch.uint8, (2, 5, 3, 132))
    step = tensor.abs().float().maximum(tensor.abs().amax(-1, keepdim=True) * 2**-14) / 16
    assert ((from_fp8(data) - tensor).abs() <= step * 1.001).all()
    assert torch.equal(to_fp8(from_fp8(data))[..., :128], data[..., :128])  # as Ring passes it on


@pytest.mark.parametrize(
    "spoil",
    [torch.zeros_like, lambda lse: lse * 1.442695, lambda lse: lse.mT, lambda lse: lse.missing],
    ids=["zeros", "base_2", "transposed", "raises"],
)
def test_a_kernel_with_a_wrong_log_sum_exp_is_not_trusted(spoil):
    [right] = kernels.CANDIDATES["cpu"]

    def wrong(*arguments):
        out, lse = right(*arguments)
        return out, spoil(lse)

    for dtype in (torch.float32, torch.bfloat16):
        assert kernels.is_right(right, CPU, dtype, 128)
        assert not kernels.is_right(wrong, CPU, dtype, 128)

"""Split attention equals unsplit attention, for seeded random sizes, masks and layouts."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from shardweave.sharding.layout import Layout
from shardweave.sharding.parallel import kernels
from shardweave.sharding.parallel.attention import split_attention
from shardweave.sharding.parallel.partition import Partition
from support.ranks import run_on_workers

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
        groups = mesh.token_groups(degrees)
        lengths = tuple(rng.randint(degrees.tokens, 30) for _ in range(rng.randint(1, 3)))
        partition, worker = Partition(lengths, degrees.tokens), groups.tokens.rank
        batch, heads, width = rng.randint(1, 3), rng.randint(1, 9), rng.choice([8, 32])
        qkv = torch.randn(3, batch, heads, partition.total, width) * rng.choice([1, 3])
        mask = random_mask(rng, batch, heads, partition.total)
        kernel = kernels.partial_kernel(CPU, torch.float32, width)
        partial = rng.choice([None, lambda q, k, v, kernel=kernel: kernel(q, k, v, None)])

        got = split_attention(
            *(partition.take(tensor, worker, 2) for tensor in qkv),
            *(partition, groups, attend),
            partial=partial,
            mask=mask,
            in_order=rng.random() < 0.2,
        )
        wanted = partition.take(attend(*qkv, mask), worker, 2)
        assert got.shape == wanted.shape
        error = (got - wanted).norm() / wanted.norm()
        assert error < 2e-6, f"seed {seed}, {degrees}: {error}"
    return seed + 1


@pytest.mark.parametrize(
    ("workers", "staged"), [(2, False), (3, False), (4, True), (6, False), (8, False)]
)
def test_split_attention_equals_unsplit(workers, staged, tmp_path):
    assert run_on_workers(random_cases, workers, tmp_path, staged) == [str(CASES)] * workers


def ring_events(mesh):
    groups = mesh.token_groups(Layout(("cpu",) * 3, ring=3).choices()[0])
    events, pass_on = [], groups.ring.pass_on

    def traced(*tensors):
        events.append("send")
        pending = pass_on(*tensors)
        wait = pending.wait
        pending.wait = lambda: (events.append("wait"), wait())
        return pending

    def partial(q, k, v):
        events.append("attend")
        return kernels.partial_kernel(CPU, torch.float32, 8)(q, k, v, None)

    groups.ring.pass_on = traced
    split_attention(*torch.randn(3, 1, 2, 4, 8), Partition((12,), 3), groups, None, partial=partial)
    return ",".join(events)


def test_ring_attends_while_the_next_keys_travel(tmp_path):
    expected = "send,attend,wait,send,attend,wait,attend"
    assert run_on_workers(ring_events, 3, tmp_path) == [expected] * 3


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

"""Devices and degrees are read as people write them."""

import random
from itertools import product
from operator import truediv

import pytest

from shardweave.sharding.errors import LayoutError
from shardweave.sharding.layout import Layout, parse_devices
from shardweave.sharding.layout.shares import divide_heads

pytestmark = pytest.mark.quick

GPUS = ["cuda:0", "cuda:1", "cuda:2"]


def layout(workers, **degrees):
    return Layout(("cpu",) * workers, **degrees)


@pytest.mark.parametrize("text", [" 1, 0 ", "CUDA:1;cuda:0", "1 0", "cuda: 1,0,", "1\n0"])
def test_spellings_give_the_same_workers_in_order(text):
    assert parse_devices(text, GPUS, cpu_mode=False) == ("cuda:1", "cuda:0")


def test_devices_past_the_limit_are_refused():
    assert len(parse_devices("cpu," * 64, GPUS, cpu_mode=False)) == 64
    with pytest.raises(LayoutError, match="500 entries, over the limit of 64"):
        parse_devices("cpu," * 500, GPUS, cpu_mode=False)


def test_auto_is_every_gpu_or_two_cpu_workers():
    assert parse_devices("auto", GPUS, cpu_mode=False) == tuple(GPUS)
    assert parse_devices(" Auto", GPUS, cpu_mode=True) == ("cpu", "cpu")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("0,7", "'7', which does not exist"), ("0,cuda:0", "cuda:0 twice"), ("0,cpu", "mixes kinds")],
)
def test_bad_devices_get_a_list_of_the_real_ones(text, cause):
    with pytest.raises(LayoutError, match=f"{cause}.*cuda:0, cuda:1, cuda:2"):
        parse_devices(text, GPUS, cpu_mode=False)


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"ulysses": 3}, "multiple of 3 workers, but devices names 4.*ulysses=4 ring=1 replicas=1"),
        ({"ulysses": 1, "ring": 2, "replicas": 1}, "needs 2 workers, but devices names 4"),
        ({"shard": 3}, "These work: shard=1, 2, 4"),
        ({"ring": -1}, "ring=-1 is negative"),
    ],
)
def test_an_impossible_layout_lists_those_that_work(degrees, message):
    with pytest.raises(LayoutError, match=message):
        layout(4, **degrees)


def test_no_other_division_of_the_heads_ends_sooner():
    assert list(map(len, divide_heads(40, (15, *[16] * 7)))) == [5] * 8
    rng = random.Random(0)
    for _ in range(200):
        heads = rng.randint(1, 12)
        shares = [rng.randint(1, 16) for _ in range(rng.randint(1, 3))]
        ranges = divide_heads(heads, shares)
        assert [head for own in ranges for head in own] == list(range(heads))
        others = (c for c in product(range(heads + 1), repeat=len(shares)) if sum(c) == heads)
        best = min(max(map(truediv, counts, shares)) for counts in others)
        assert max(map(truediv, map(len, ranges), shares)) == best

"""Devices and degrees are read as people write them, and planned for each call."""

import itertools

import pytest

from shardweave.sharding.errors import LayoutError
from shardweave.sharding.layout import Degrees, Layout, parse_devices
from shardweave.sharding.planner import TokenSplit, plan_round

GPUS = ["cuda:0", "cuda:1", "cuda:2"]


def layout(workers, **degrees):
    return Layout(("cpu",) * workers, **degrees)


@pytest.mark.parametrize("text", [" 1, 0 ", "CUDA:1;cuda:0", "1 0", "cuda: 1,0,", "1\n0"])
def test_spellings_give_the_same_workers_in_order(text):
    assert parse_devices(text, GPUS, cpu_mode=False) == ("cuda:1", "cuda:0")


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


@pytest.mark.parametrize(
    ("workers", "heads", "rows", "expected"),
    [
        (2, 48, 1, Degrees(1, 1, 2)),
        (2, 48, 2, Degrees(2, 1, 1)),
        (4, 48, 2, Degrees(2, 1, 2)),
        (3, 40, 2, Degrees(1, 3, 1)),
        (8, 12, 1, Degrees(1, 2, 4)),
    ],
)
def test_rows_come_first_then_ulysses_then_ring(workers, heads, rows, expected):
    assert plan_round(layout(workers), heads, [rows]).degrees == expected


def test_every_plan_uses_all_workers_and_keeps_the_given_numbers():
    for workers, heads, rows in itertools.product(range(1, 9), (1, 6, 40), range(1, 6)):
        for choice in layout(workers).choices():
            for kept in itertools.product((0, 1), repeat=3):
                given = {
                    k: v * on for (k, v), on in zip(choice._asdict().items(), kept, strict=True)
                }
                plan = plan_round(layout(workers, **given), heads, [rows])
                assert plan.degrees.replicas * plan.degrees.tokens == workers
                assert all(v in (0, getattr(plan.degrees, k)) for k, v in given.items())
                assert 1 <= plan.parts[0] <= min(rows, plan.degrees.replicas)


def test_a_patch_can_forbid_the_token_split():
    assert plan_round(layout(4, ulysses=4), 8, [1], TokenSplit.NONE).degrees.tokens == 1

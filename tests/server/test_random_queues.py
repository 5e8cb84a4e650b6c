"""Whatever is queued, and whatever the user does meanwhile, it ends as it does on stock."""

import random
from dataclasses import replace

import pytest

from support import mixes
from support.comfy import Comfy
from support.mixes import Recipe
from support.queues import Way, check, compare, on_stock, play, ran_early
from support.workbench import NEWEST

WAYS = ("switch", "whole", "sharded")


def way_of(name, workers=2):
    return Way(workers, {"switch": None, "whole": 1, "sharded": workers}[name])


def test_a_short_random_queue_ends_as_stocks_does(comfy):
    queue = mixes.mix(random.Random(0), 12, kills=0)
    assert ran_early(compare(comfy, queue, way_of("switch")))


@pytest.mark.thorough
@pytest.mark.every_release
@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.workers(3))])
@pytest.mark.parametrize("way", WAYS)
def test_a_random_queue_ends_as_stocks_does(comfy, way, workers):
    rng = random.Random(f"{way} {workers}")
    queue = mixes.mix(rng, 40)
    while sum(bool(recipe.patch) for recipe in queue) >= 20:  # those have to run in turn
        queue = mixes.mix(rng, 40)
    queue += [mixes.Recipe(mixes.UNET, seed) for seed in range(100, 106)]  # after all mishaps
    early = ran_early(compare(comfy, queue, way_of(way, workers)))
    assert sum(number < 40 for number in early) >= 4
    assert max(early) >= 40


@pytest.mark.thorough
@pytest.mark.parametrize("flag", ["--cache-classic", "--cache-lru=30", "--cache-none"])
def test_each_cache_mode_gives_stocks_queue(library, tmp_path, flag):
    """The other tests have the default mode. Here stock runs before the pack has done anything."""
    ways = [way_of("switch"), way_of("sharded")]
    queues = [mixes.mix(random.Random(f"{flag} {way.shard}"), 15, kills=0) for way in ways]
    with Comfy(NEWEST, tmp_path, library, flags=[flag]) as comfy:
        stocks = [on_stock(comfy, *pair) for pair in zip(queues, ways, strict=True)]
        assert comfy.request("/replaced_by_us") == []
        for queue, way, stock in zip(queues, ways, stocks, strict=True):
            ours = play(comfy, queue, way)
            check(ours, stock)
            if flag == "--cache-none":
                assert flag in str(ours.turns[0].status["notices"])
            else:
                assert ran_early(ours.turns)


CHANGES = {
    "seed": ({}, {}),
    "prompt": ({}, {"words": 100}),
    "size": ({}, {"size": (80, 112)}),
    "steps": ({}, {"steps": 5}),
    "LoRA strength": ({"lora": 1.0}, {"lora": 0.5}),
    "shift": ({"model": mixes.WAN}, {"shift": 3.0}),
    "chain": ({"chain": True, "node": "KSamplerAdvanced"}, {}),
    **{node: ({"node": node}, {}) for node in mixes.NODES[1:]},
}
"""How the first of two jobs differs from a plain one, and the second from the first."""


@pytest.mark.thorough
@pytest.mark.parametrize(("way", "model"), [("switch", mixes.WAN), ("sharded", mixes.UNET)])
@pytest.mark.parametrize("change", CHANGES)
def test_what_people_queue_runs_early(comfy, change, way, model):
    """Sharded jobs go in step, so the planner may rather split each of two unlike Wan jobs."""
    both, second = CHANGES[change]
    first = Recipe(**{"model": model, "steps": 12, **both})
    queue = [first, replace(first, seed=1, **second)]
    if way == "sharded" and change in ("prompt", "size"):  # the larger would hold the watched up
        queue.reverse()
    turns = compare(comfy, queue, way_of(way))
    if (change, way) == ("LoRA strength", "sharded"):
        assert "The jobs have different LoRAs" in str(turns[0].status["notices"])
    else:
        assert ran_early(turns) == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("node", mixes.NODES)
def test_a_list_is_spread_through_any_sampler(comfy, node):
    [turn] = compare(comfy, [Recipe(node=node, entries=4, grain=True)], way_of("switch"))
    assert turn.early_calls


@pytest.mark.thorough
def test_with_the_setting_off_nothing_runs_early(comfy):
    queue = [Recipe(seed=seed, entries=entries) for seed, entries in enumerate((1, 1, 2))]
    turns = compare(comfy, queue, Way(side_by_side=False))
    assert [turn.status["early_calls"] for turn in turns] == [0, 0, 0]

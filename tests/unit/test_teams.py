"""How the planner shares the cards among queued jobs, on machines that are only described."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from shardweave.sharding.layout import Layout
from shardweave.sharding.models.diffusion.slowdowns import Slowdowns
from shardweave.sharding.planner.inputs import ModelSizes, Room, TokenSplit, Workload, joined
from shardweave.sharding.planner.search import choose
from shardweave.sharding.planner.teams import how_many, teams_of
from shardweave.sharding.planner.what_if import HypotheticalMachine
from shardweave.sharding.split.constraints import PatchConstraints
from shardweave.sharding.split.findings import SplitReport

pytestmark = pytest.mark.quick

GIB = 2**30
FITS = ModelSizes((351_000_000,) * 40, 240_000_000, 14_040_000_000, 5120, 40)
TOO_LARGE = ModelSizes((560_000_000,) * 56, 1_600_000_000, 31_400_000_000, 6144, 48)
IMAGE = Workload(tokens=4_608, piece_bytes=GIB)
LONG_VIDEO = Workload(tokens=32_760, piece_bytes=24 * GIB)
UNET_WITH_CFG = replace(IMAGE, split=TokenSplit.NONE, pieces=(2,))


def plan(cards, sizes, works, loras=None, shard=0, **machine):
    machine = HypotheticalMachine((24,) * cards, **machine).machine
    layout = Layout(("cpu",) * cards, shard=shard)
    room = Room((22 * GIB,) * cards)
    count = how_many(machine, sizes, layout, works, loras or [0] * len(works), room)
    return choose(machine, sizes, layout, joined(works[:count]), room)


def teams(*args, **kwargs):
    """For each team, its workers and its jobs."""
    return [(team.ranks, tuple(team.seats)) for team in teams_of(plan(*args, **kwargs))]


def test_a_lone_job_is_split_and_a_queue_runs_side_by_side():
    assert plan(4, FITS, [IMAGE]).schedule.degrees.tokens == 4
    assert teams(4, FITS, [IMAGE] * 4) == [((rank,), (rank,)) for rank in range(4)]


@pytest.mark.parametrize("works", [[IMAGE] * 2, [LONG_VIDEO] * 4, [UNET_WITH_CFG] * 2])
def test_four_cards_work_in_two_pairs_for_two_jobs_or_where_a_job_needs_two(works):
    assert teams(4, FITS, works) == [((0, 1), (0,)), ((2, 3), (1,))]


def test_two_jobs_on_three_cards_are_split_in_turn():
    assert teams(3, FITS, [IMAGE] * 2) == [((0, 1, 2), (0,))]


def test_a_card_that_a_short_queue_leaves_idle_is_not_blamed_on_an_automatic_layout():
    decision = plan(3, FITS, [IMAGE] * 2, link=0.36)
    layout = Layout(("cpu",) * 3)
    facts = (PatchConstraints(), SplitReport(), None, False, False)
    [notice] = Slowdowns(mock.Mock(), layout, decision, *facts)._idle()
    assert notice.slowdown.startswith("Only 2 pictures or prompts ran side by side, so 1 of 3")
    assert notice.remedy.startswith("Queue several jobs")


def test_a_model_that_fits_no_card_stays_sharded_and_its_jobs_share_each_gather():
    decision = plan(2, TOO_LARGE, [IMAGE] * 2)
    assert decision.placement.sharded
    assert (decision.lacking, decision.placement.offloaded) == (0, set())
    assert teams(2, TOO_LARGE, [IMAGE] * 2) == [((0, 1), (0, 1))]


def test_jobs_with_other_loras_never_gather_together():
    assert len(teams(2, FITS, [IMAGE] * 2, loras=[0, 1])) == 2
    assert teams(2, TOO_LARGE, [IMAGE] * 2, loras=[0, 1]) == [((0, 1), (0,))]
    in_pairs = teams(4, TOO_LARGE, [IMAGE] * 4, loras=[0, 0, 1, 1], shard=2)
    assert in_pairs == [((0, 1), (0, 1)), ((2, 3), (2, 3))]


def test_the_watched_job_has_the_fastest_card():
    assert teams(2, FITS, [IMAGE] * 2, teraflops=(25, 70)) == [((1,), (0,)), ((0,), (1,))]


def test_the_watched_job_never_goes_in_step_with_a_larger_job_or_a_slower_card():
    larger = replace(IMAGE, tokens=4 * IMAGE.tokens)
    assert len(teams(2, FITS, [IMAGE, larger])) == 2
    assert teams(2, TOO_LARGE, [IMAGE, larger]) == [((0, 1), (0,))]
    assert teams(2, TOO_LARGE, [IMAGE] * 2, teraflops=(70, 25)) == [((0, 1), (0,))]


def test_teams_are_apart_and_hold_all_that_their_jobs_need():
    rng = random.Random(0)
    for _ in range(20):
        cards = rng.choice([2, 3, 4, 6])
        work = rng.choice([IMAGE, LONG_VIDEO, UNET_WITH_CFG])
        sizes = rng.choice([FITS, TOO_LARGE, replace(TOO_LARGE, blocks=TOO_LARGE.blocks * 3)])
        decision = plan(cards, sizes, [work] * rng.randint(1, cards), link=rng.choice([1, 12]))
        groups = [block.shard for block in decision.placement.by_block(cards)]
        found = teams_of(decision)
        ranks = [rank for team in found for rank in team.ranks]
        assert len(ranks) == len(set(ranks))
        for team in found:
            for replica in sum(team.seats.values(), ()):
                for rank in decision.schedule.members(replica):
                    peers = {w for n in groups for w in range(cards) if w // n == rank // n}
                    assert peers <= set(team.ranks)

"""Only what does not fit is sharded, and only what does not fit even so is offloaded."""

from dataclasses import replace
from itertools import pairwise

import pytest

from shardweave.sharding.planner.placement import BlockPlacement, Placement

pytestmark = pytest.mark.quick

MODEL = Placement(blocks=(100,) * 8, outside=10, shard=2)


def test_auto_offloads_the_fewest_blocks_that_make_it_fit():
    assert MODEL.least_offloaded([610] * 2, "auto").offloaded == set()
    assert MODEL.least_offloaded([609] * 2, "auto").offloaded == {0}
    assert MODEL.least_offloaded([410] * 2, "auto").offloaded == {0, 2, 4, 6}
    assert len(MODEL.least_offloaded([0] * 2, "auto").offloaded) == 8


def test_off_and_cpu_do_not_depend_on_the_room():
    assert MODEL.least_offloaded([0] * 2, "off").offloaded == set()
    assert MODEL.least_offloaded([1e9] * 2, "cpu").resting_bytes() == 10


def test_unsharded_blocks_need_buffers_only_once_one_is_offloaded():
    whole = Placement(MODEL.blocks, 10, shard=1)
    assert whole.least_offloaded([810], "auto").sampling_bytes() == 810
    assert len(whole.least_offloaded([809], "auto").offloaded) == 3


def test_blocks_for_which_there_is_room_stay_whole():
    assert MODEL.most_whole([810] * 2).sharded == []
    assert MODEL.most_whole([809] * 2).sharded == [0, 1, 2, 4, 6]
    assert MODEL.most_whole([610] * 2).whole == set()


def test_a_small_card_gets_a_small_share_in_place_of_offloading():
    placement = MODEL.least_offloaded([900, 400], "auto")
    assert (placement.offloaded, placement.lacking([900, 400])) == (set(), 0)
    assert placement.resting_bytes(0) + placement.resting_bytes(1) in range(818, 821)
    assert placement.by_block(2)[0] == BlockPlacement(2, (64, 17))


def test_each_further_block_that_is_sharded_or_offloaded_moves_no_other():
    steps = [*map(MODEL.with_whole, range(8, 0, -1)), *map(MODEL.with_offloaded, range(9))]
    for one, other in pairwise(steps):
        assert sum(a != b for a, b in zip(one.by_block(2), other.by_block(2), strict=True)) == 1
        assert other.resting_bytes() < one.resting_bytes()


def test_making_room_on_one_worker_moves_only_its_own_bytes_and_no_more_than_needed():
    before = MODEL.with_whole(3)
    after = before.evicting([220, 0])
    assert after.ram_bytes(0, 2) == before.resting_bytes(0) - after.resting_bytes(0) == 250
    assert (after.ram_bytes(1, 2), after.resting_bytes(1)) == (0, before.resting_bytes(1))
    assert [replace(block, evicted=frozenset()) for block in after.by_block(2)] == before.by_block(
        2
    )
    assert after.evicting([40, 0]).ram_bytes(0, 2) in (300, 350)
    assert before.evicting([551, 0]) is None


def test_without_ram_room_is_made_by_sharding():
    assert len(MODEL.with_whole(8).sharding([120, 0]).sharded) == 3
    assert MODEL.with_whole(2).sharding([120, 0]) is None


def test_a_worker_that_holds_all_streams_by_itself_and_the_others_need_no_buffers():
    placement = Placement.on_one(MODEL.blocks, 10, 1, 2).least_offloaded(
        [10, 610], "auto", lone_worker=1
    )
    assert (len(placement.offloaded), placement.lacking([10, 610], lone_worker=1)) == (4, 0)
    assert [placement.holds_all(worker, 2) for worker in (0, 1)] == [False, True]
    assert [placement.ram_bytes(worker, 2) for worker in (0, 1)] == [0, 400]

"""Only what does not fit is offloaded."""

from itertools import pairwise

from shardweave.sharding.placement import Placement

MODEL = Placement(blocks=(100,) * 8, outside=10, shard=2)


def test_auto_offloads_the_fewest_blocks_that_make_it_fit():
    assert MODEL.within(610, "auto").offloaded == set()
    assert MODEL.within(609, "auto").offloaded == {0}
    assert MODEL.within(410, "auto").offloaded == {0, 2, 4, 6}
    assert len(MODEL.within(0, "auto").offloaded) == 8


def test_off_and_cpu_do_not_depend_on_the_room():
    assert MODEL.within(0, "off").offloaded == set()
    assert MODEL.within(1e9, "cpu").resting_bytes == 10


def test_unsharded_blocks_need_buffers_only_once_one_is_offloaded():
    whole = Placement(MODEL.blocks, 10, shard=1)
    assert whole.within(810, "auto").sampling_bytes == 810
    assert len(whole.within(809, "auto").offloaded) == 3


def test_a_change_of_room_moves_no_other_block():
    assert all(a.offloaded < b.offloaded for a, b in pairwise(MODEL.ladder("auto")))

"""Only what does not fit is sharded, and only what does not fit even so is offloaded."""

from itertools import pairwise

from shardweave.sharding.placement import Home, Placement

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
    assert placement.homes(2)[0] == Home(2, (64, 17))


def test_each_rung_moves_one_block_and_no_other():
    rungs = list(MODEL.with_whole(8).ladder("auto"))
    assert len(rungs) == 17
    for one, other in pairwise(rungs):
        assert sum(a != b for a, b in zip(one.homes(2), other.homes(2), strict=True)) == 1
        assert other.resting_bytes() < one.resting_bytes()

import pytest

from shardweave.sharding.host.timeline import SLICES, Card, Timeline
from shardweave.sharding.protocol.messages import CallCost

pytestmark = pytest.mark.quick


def test_each_slice_has_what_its_card_did_in_that_time():
    timeline = Timeline()
    timeline.use([Card(0, "cuda:0", "fast"), Card(1, "cuda:1", "slow")])
    timeline.add_placing(110, 120)
    timeline.add_call(130, 150, {0: CallCost(10, 8, 0, 0, 0, 0), 1: CallCost(16, 0, 2, 0, 0, 0)})
    fast, slow = timeline.status(100, 100 + SLICES)
    idle = [[0, 0, 0]] * 10
    assert fast["slices"] == [*idle, *[[0, 0, 1]] * 10, *idle, *[[0.5, 0.4, 0]] * 20, *idle]
    assert slow["slices"][30] == [0.8, 0, 0.1]
    assert slow["seconds"] == pytest.approx(
        {"busy": 16, "exchanging": 0, "waiting_for_weights": 12, "idle": 32}
    )


def test_a_card_that_had_no_part_in_its_latest_call_is_not_at_work():
    timeline = Timeline()
    timeline.use([Card(0, "cuda:0", ""), Card(1, "cuda:1", "")])
    assert timeline.ranks_at_work() == [0, 1]
    timeline.add_call(0, 10, {0: CallCost(9, 0, 0, 0, 0, 0), 1: CallCost(0.1, 0, 0, 0, 0, 0)})
    assert timeline.ranks_at_work() == [0]
    timeline.add_call(10, 20, {1: CallCost(5, 4, 0, 0, 0, 0)})
    assert timeline.ranks_at_work() == [0, 1]

"""A text encoder and a VAE each group the workers by a schedule of their own."""

import pytest

from shardweave.sharding.layout import Layout
from shardweave.sharding.models.text_encoder.schedule import choose_pipeline
from shardweave.sharding.models.vae.messages import Way
from shardweave.sharding.models.vae.schedule import VAEWorkload, choose_for_vae
from shardweave.sharding.planner.inputs import Machine, ModelSizes, Room, Workload
from shardweave.sharding.planner.search import Problem

pytestmark = pytest.mark.quick


def problem(blocks, work):
    """Three workers, each with room for 100 bytes."""
    sizes = ModelSizes(blocks, outside=10, parameters=1, width=1, heads=1)
    machine = Machine((1.0,) * 3, {}, 3)
    return Problem(machine, sizes, Layout(("cpu",) * 3), work, Room((100,) * 3), None, False)


def working_together(schedule):
    return [list(schedule.members(replica)) for replica in schedule.busy_replicas]


def test_a_text_encoder_has_one_stage_on_each_worker():
    decision = choose_pipeline(problem((40,) * 6, Workload(piece_bytes=10)))
    assert (decision.schedule.stages, working_together(decision.schedule)) == (3, [[0, 1, 2]])
    assert (decision.placement.holders, decision.lacking) == ((0, 0, 1, 1, 2, 2), 0)


@pytest.mark.parametrize(
    ("work", "groups", "shortfall"),
    [
        (VAEWorkload(way=Way.STRIPS, piece_bytes=95), [[0, 1, 2]], (5, 5, 5)),
        (VAEWorkload(way=Way.APART, piece_bytes=95), [[0], [1], [2]], (5, 5, 5)),
        (VAEWorkload(way=Way.APART, has_one_piece=True, piece_bytes=95), [[0]], (5, 0, 0)),
        (Workload(tokens=4096), [[0, 1, 2]], (0, 0, 0)),
    ],
    ids=["strips", "tiles", "one_worker", "before_any_call"],
)
def test_a_vae_needs_room_only_on_the_workers_that_compute(work, groups, shortfall):
    decision = choose_for_vae(problem((), work))
    assert (working_together(decision.schedule), decision.shortfall) == (groups, shortfall)

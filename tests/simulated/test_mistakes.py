"""A mistake, and a fault of the workers alone, with dynamic VRAM (NVIDIA) and without it."""

from functools import partial

import pytest

from simulated.cards import ARC_B60, RTX_3090
from simulated.jobs import SHORT_WAN
from simulated.machine import Machine

JOB = SHORT_WAN.but(latent=(1, 16, 1, 12, 10), lora=True).on(ulysses=2, shard=2)
CARDS = pytest.mark.parametrize("card", [RTX_3090, ARC_B60], ids=["nvidia", "intel"])


def around_a_mistake(host):
    """Gives the error, what ComfyUI then holds on its card, and the loads after the first job."""
    model = JOB.load(host)
    JOB.sample(model)
    loads = len(host.report.of("store"))
    with pytest.raises(RuntimeError) as raised:
        JOB.but(prompt=(1, 512, 768)).sample(model)
    error = type(raised.value)
    del raised
    JOB.sample(model)
    return error, host.gpu.taken_bytes()[0], len(host.report.of("store")) - loads


@pytest.mark.by_default("nvidia-torch")
@pytest.mark.parametrize("shares_memory", [False, True], ids=["torch", "shared"])
@CARDS
def test_a_wrong_prompt_loads_nothing_and_leaves_no_transfer_behind(simulate, card, shares_memory):
    machine = Machine((card,) * 2, shares_memory=shares_memory, may_raise=True)
    report = simulate(machine, around_a_mistake)
    error, in_comfyui, loads = report.result
    assert (error, loads, report.warnings) == (RuntimeError, 0, [])
    assert in_comfyui < 1 << 20
    assert len(report.of("recover")) == 1


def fail_in_cross_attention(_):
    import comfy.ldm.wan.model

    comfy.ldm.wan.model.WanT2VCrossAttention.forward = lambda *_, **__: 1 / 0


def sample_twice(has_room, host):
    from shardweave.sharding.host import mistakes

    mistakes._has_room = lambda _: has_room
    return JOB.but(steps=2)(host)


@pytest.mark.by_default("nvidia-False")
@pytest.mark.parametrize("has_room", [True, False])
@CARDS
def test_stock_takes_over_a_step_that_fails_only_on_the_workers(simulate, card, has_room):
    machine = Machine((card,) * 2, plant=fail_in_cross_attention, may_leave=True, may_raise=True)
    report = simulate(machine, partial(sample_twice, has_room))
    [notice] = report.left_to_stock
    assert "ZeroDivisionError" in notice
    assert report.result == JOB.latent

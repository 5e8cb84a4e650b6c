"""Whole jobs with every block of full-size models, and ComfyUI's own process beside them.

Each passes only if the simulation finds no fault, and every peak is within its reservation.
"""

from functools import partial

import pytest

from simulated.cards import ARC_B60, GIB, RTX_3090, RTX_4090
from simulated.jobs import FLUX2_DEV, H3, KREA2, WAN_14B, WAN_720P, encode_prompt
from simulated.machine import Machine

ENCODER_GIB = 17
NO_PINNING = -1
"""ComfyUI's cap under `--disable-pinned-memory`, and on Intel."""


def weights_on_cards(report):
    """After loading, and before any buffer for gathering exists."""
    return [worker.held for worker in report.of("store")[-1]]


def test_f1_flux2_dev_fp8mixed_with_a_lora_runs_on_four_intel_cards(simulate):
    report = simulate(Machine((ARC_B60,) * 4), FLUX2_DEV.but(lora=True, decoder="stock"))
    assert report.result == (1, 1024, 1024, 3)
    assert report.warnings == []
    [decision] = report.decisions
    assert len(decision.placement.blocks) == 56
    assert decision.schedule.degrees.tokens == 4
    assert decision.placement.sharded
    assert not decision.placement.offloaded
    assert sum(decision.placement.blocks) < 31 * GIB  # still FP8
    assert {backend for backend, _ in report.transfers} == {"xccl"}


def test_f2_wan_14b_fp8_is_sharded_on_two_cards_with_no_fp8_collective_or_matmul(simulate):
    job = WAN_14B.but(steps=2, decoder="stock").on(ulysses=2, shard=2)
    report = simulate(Machine((RTX_3090,) * 2), job)
    assert report.result == (81, 480, 832, 3)
    assert report.warnings == []
    assert [len(decision.placement.sharded) for decision in report.decisions] == [40, 40]
    assert report.transfers["nccl", "all_gather"] >= 2 * 40
    assert max(weights_on_cards(report)) < 7 * GIB  # half of 13.3, as nothing was widened


@pytest.mark.by_default("krea2-2")
@pytest.mark.parametrize("cards", [2, pytest.param(4, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("job", [H3, KREA2], ids=["h3", "krea2"])
def test_a_family_with_no_written_plan_is_split_within_its_reservation(simulate, job, cards):
    report = simulate(Machine((RTX_4090,) * cards), job)
    assert report.result == job.latent
    assert report.warnings == []
    assert report.decisions[-1].schedule.degrees.tokens == cards


def test_both_replicas_work_on_wan_at_720p_with_cfg(simulate):
    job = WAN_14B.but(latent=WAN_720P, cfg=5.0).on(replicas=2)
    report = simulate(Machine((RTX_3090,) * 2), job)
    [decision] = report.decisions
    assert decision.schedule.busy_replicas == (0, 1)
    assert all(worker.peak > worker.weights + 5 * GIB for worker in report.of("forward")[0])


@pytest.mark.parametrize(
    ("cfg", "busy"), [(1.0, 1), pytest.param(4.0, 2, marks=pytest.mark.thorough)]
)
def test_over_gloos_slow_link_flux2_streams_from_ram_instead(simulate, cfg, busy):
    windows = Machine((RTX_4090,) * 2, link=0.36, backends=("gloo",))
    report = simulate(windows, FLUX2_DEV.but(cfg=cfg))
    [decision] = report.decisions
    assert decision.placement.offloaded
    assert len(report.of("store")) == 1 + 56  # the file is read once
    assert sum(worker.peak > worker.weights + GIB / 2 for worker in report.of("forward")[0]) == busy
    assert sum(worker.sent for worker in report.of("forward")[0]) < GIB / 10


def with_a_new_prompt(job, pin_limit, host):
    """Samples, lets a text encoder have the first card, and samples again."""
    import comfy.model_management

    comfy.model_management.MAX_PINNED_MEMORY = pin_limit
    model = job.load(host)
    job.sample(model)
    encoder = encode_prompt(ENCODER_GIB)
    loaded = encoder.loaded_size()
    job.sample(model)
    return loaded


@pytest.mark.by_default("intel")
@pytest.mark.parametrize(
    ("card", "pin_limit"),
    [
        pytest.param(RTX_3090, 4 * GIB, id="nvidia"),
        # There ComfyUI by itself would take the first worker's memory for free.
        pytest.param(ARC_B60, NO_PINNING, id="intel"),
        pytest.param(RTX_3090, NO_PINNING, id="no-pinning", marks=pytest.mark.thorough),
    ],
)
def test_a_text_encoder_moves_only_what_it_needs_and_pins_what_is_allowed(
    simulate, card, pin_limit
):
    small = WAN_14B.but(latent=(1, 16, 1, 12, 10))
    job = partial(with_a_new_prompt, small.on(ulysses=2, shard=1), pin_limit)
    report = simulate(Machine((card,) * 2), job)
    assert report.result == ENCODER_GIB * GIB
    loaded = report.of("store")[-1]
    *_, evicted, restored = report.of("place")
    # ComfyUI asks for a tenth more than the weights, and for its reserve.
    asked = 1.1 * ENCODER_GIB * GIB + 1.2 * GIB - (card.total_memory - loaded[0].held)
    assert asked <= loaded[0].held - evicted[0].held < asked + 1.5 * GIB
    assert pin_limit - GIB < evicted[0].pinned <= max(pin_limit, 0)
    assert (evicted[1].held, evicted[1].pinned) == (loaded[1].held, 0)
    assert [(usage.held, usage.pinned) for usage in restored] == [(loaded[0].held, 0)] * 2


def with_two_experts(job, host):
    """As Wan 2.2 samples, for two videos."""
    experts = [job.but(stem=stem).load(host) for stem in ("high", "low")]
    for model in experts * 2:
        job.sample(model)


@pytest.mark.thorough
@pytest.mark.parametrize("card", [RTX_3090, ARC_B60], ids=["nvidia", "intel"])
def test_two_experts_with_loras_take_turns_without_being_read_again(simulate, card):
    machine = Machine((card,) * 2, holds_to_reservations=False)
    report = simulate(machine, partial(with_two_experts, WAN_14B.but(lora=True)))
    assert report.warnings == []
    assert len(report.decisions) == 4
    assert len(report.of("store")) == 2 * (1 + 40)

"""Weights that change their layout, or rest in RAM, at their real sizes on simulated cards."""

from functools import partial
from unittest import mock

import pytest

from simulated import files
from simulated.cards import ARC_B60, GIB, RTX_3060, RTX_3090
from simulated.jobs import SHORT_WAN, WAN_14B, load_clip, load_vae
from simulated.machine import Machine

pytestmark = pytest.mark.thorough

WAN = WAN_14B.but(latent=(1, 16, 3, 60, 104), lora=True)


def stores(host):
    return len(host.report.of("store"))


def without_smart_memory(job, host):
    """For each of two jobs, gives the stores so far, and what each worker then holds and pins."""
    import comfy.model_management
    import nodes

    clip = load_clip(host, files.t5_xxl, "chroma")
    model = job.load(host)
    vae = load_vae(host, job.vae)
    found = []
    for text in ("a red fox", "an old pine"):
        with (
            mock.patch("comfy.model_management.DISABLE_SMART_MEMORY", True),
            mock.patch("shardweave.sharding.loading.entry_points.running_job"),
        ):
            nodes.CLIPTextEncode().encode(clip, text)
            nodes.VAEDecode().decode(vae, job.sample(model))
            comfy.model_management.unload_all_models()
        found.append((stores(host), [(u.held, u.pinned) for u in host.report.calls[-1][1]]))
    return found


@pytest.mark.parametrize("card", [RTX_3090, ARC_B60], ids=["nvidia", "intel"])
@pytest.mark.parametrize(
    "job", [SHORT_WAN.but(latent=(1, 16, 1, 12, 10), traces=True), WAN], ids=["short", "full"]
)
def test_without_smart_memory_the_cards_are_empty_and_nothing_is_read_again(simulate, job, card):
    machine = Machine((card,) * 2, holds_to_reservations=False)
    report = simulate(machine, partial(without_smart_memory, job.but(steps=3).on(ulysses=2)))
    (first, _), (second, left) = report.result
    assert (second, left, report.warnings) == (first, [(0, 0)] * 2, [])


def make_room_on_the_first_card(host):
    """Gives the models' status before and after."""
    import comfy.model_management as memory

    host.runtime.start_workers(host.devices())
    job = SHORT_WAN.but(latent=(1, 16, 1, 12, 10)).on(devices=("cuda:1",))
    model = job.load(host)
    job.sample(model)
    before = host.runtime.residents.statuses()
    memory.free_memory(100 * GIB, memory.get_torch_device())
    return before, host.runtime.residents.statuses()


def test_a_model_on_another_card_stays_when_comfyui_needs_its_own(simulate):
    before, after = simulate(Machine((RTX_3090,) * 2), make_room_on_the_first_card).result
    assert after == before
    assert after[0].device_bytes[1] > GIB


def three_segments(host):
    """Gives the stores so far after each segment, and how often a card has run over."""
    experts = [WAN.but(stem=stem).load(host) for stem in ("high", "low")]
    counts = []
    for _ in range(3):
        for expert in experts:
            WAN.sample(expert)
        counts.append(stores(host))
    return counts, host.gpu.overflows


def test_two_experts_that_do_not_fit_together_are_stored_once(simulate):
    report = simulate(Machine((RTX_3060,) * 2, holds_to_reservations=False), three_segments)
    assert (report.result, report.warnings) == (([2 * 41] * 3, 0), [])
    assert not any(decision.placement.offloaded for decision in report.decisions)


def in_each_layout(layouts, host):
    """Gives the stores so far, and the GiB on the first card, after each. The model has 13.3."""
    models = []
    found = []
    for layout in layouts:
        models.append(WAN.on(**layout).load(host))
        WAN.sample(models[-1])
        found.append((stores(host), round(host.report.calls[-1][1][0].held / GIB)))
    return found


def test_a_change_of_layout_moves_the_weights_and_leaves_no_copy(simulate):
    layouts = [{"shard": 2}, {"shard": 1, "ring": 2}, {"offload": "cpu"}, {"shard": 2}]
    report = simulate(Machine((RTX_3090,) * 2), partial(in_each_layout, layouts))
    assert (report.result, report.warnings) == ([(41, 7), (41, 13), (41, 0), (41, 7)], [])

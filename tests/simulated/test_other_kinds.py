"""Text encoders and VAEs at their real sizes, on the workers of simulated cards."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.tools.harness import synthetic
from simulated import files
from simulated.cards import ARC_B60, GIB, RTX_3060, RTX_3090
from simulated.jobs import SHORT_FLUX2, SHORT_WAN, WAN_14B, load_clip, load_vae
from simulated.machine import Machine

MACHINES = [
    pytest.param(Machine((RTX_3090,) * 2), id="nvidia"),
    pytest.param(Machine((ARC_B60,) * 3), id="intel", marks=pytest.mark.thorough),
    pytest.param(
        Machine((RTX_3090,) * 2, backends=("gloo",)), id="windows", marks=pytest.mark.thorough
    ),
]


def decode_and_encode(job, host):
    import nodes

    vae = load_vae(host, job.vae)
    [pictures] = nodes.VAEDecode().decode(vae, {"samples": torch.zeros(job.latent)})
    [latent] = nodes.VAEEncode().encode(vae, pictures)
    return tuple(latent["samples"].shape)


@pytest.mark.by_default("flux2-nvidia")
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "job", [SHORT_FLUX2, SHORT_WAN.but(latent=(1, 16, 3, 60, 104))], ids=["flux2", "wan"]
)
def test_all_cards_take_a_strip_within_their_reservation(simulate, job, machine):
    report = simulate(machine, partial(decode_and_encode, job))
    assert (report.result, report.warnings) == (job.latent, [])
    for usages in report.of("decode"):
        assert all(usage.sent and usage.peak > usage.weights + GIB / 8 for usage in usages)


def encode_and_generate(host):
    clip = load_clip(host, files.qwen3_4b, "lumina2")
    tokens = clip.tokenize("a red fox " * 100)
    [[conditioning, _]] = clip.encode_from_tokens_scheduled(tokens)
    words = clip.generate(tokens, do_sample=False, max_length=2)
    return conditioning.shape[-1], str(conditioning.device), len(words)


@pytest.mark.parametrize("machine", MACHINES)
def test_each_card_runs_its_layers_of_a_text_encoder_within_its_reservation(simulate, machine):
    too_small_alone = tuple(replace(card, gibibytes=9) for card in machine.cards)
    report = simulate(replace(machine, cards=too_small_alone), encode_and_generate)
    assert (report.result, report.warnings) == ((2560, "cpu", 2), [])
    layers = 6.8 * GIB
    embedding = 0.73 * GIB
    for usage in report.of("encode")[0]:
        assert usage.held == pytest.approx(embedding + layers / len(machine.cards), rel=0.05)


def select_devices(device, host):
    import nodes
    from comfy_execution.utils import CurrentNodeContext
    from comfy_extras import nodes_multigpu as stock

    from shardweave.sharding.loading import selection

    def select(kind, loaded):
        node = {"class_type": f"Select{kind}Device", "inputs": {"device": device}}
        selection.running_job = lambda: SimpleNamespace(graph={"1": node})
        with CurrentNodeContext("job", "1"):
            return getattr(stock, f"Select{kind}DeviceNode").execute(loaded, device)[0]

    host.gpu.may_use_any_card = True  # the sampler's own tensors go to the selected one
    host.runtime.start_workers(host.devices())
    job = SHORT_WAN.but(latent=(1, 16, 1, 12, 10))
    clip = load_clip(host, files.qwen3_4b, "lumina2")
    clip = select("CLIP", clip)
    nodes.CLIPTextEncode().encode(clip, "a fox")
    model = select("Model", job.load(host))
    vae = select("VAE", load_vae(host, job.vae))
    nodes.VAEDecode().decode(vae, job.sample(model))
    return {m.kind: [*map(bool, m.device_bytes)] for m in host.runtime.residents.statuses()}


@pytest.mark.parametrize(
    ("device", "holders"),
    [
        ("gpu:1", [False, True]),
        pytest.param("gpu:0", [True, False], marks=pytest.mark.thorough),
        pytest.param("default", [True, True], marks=pytest.mark.thorough),
    ],
)
def test_stocks_nodes_that_select_a_device_put_each_kind_there(simulate, device, holders):
    machine = Machine((RTX_3090,) * 2, holds_to_reservations=False)
    report = simulate(machine, partial(select_devices, device))
    assert report.result == dict.fromkeys(("diffusion", "text_encoder", "vae"), holders)
    for call in ("encode", "forward", "decode"):
        assert {len(usages) for usages in report.of(call)} == {sum(holders)}
    assert any("Select Model Device: It keeps" in w for w in report.warnings) != all(holders)


def generate_on_the_second_card(host):
    from comfy_extras import nodes_multigpu as stock

    host.gpu.may_use_any_card = True
    host.runtime.start_workers(host.devices())
    clip = stock.SelectCLIPDeviceNode.execute(load_clip(host, files.qwen3_4b, "lumina2"), "gpu:1")
    clip[0].generate(clip[0].tokenize("a fox"), do_sample=False, max_length=1)
    return [[*map(bool, each.device_bytes)] for each in host.runtime.residents.statuses()]


@pytest.mark.thorough
def test_an_encoder_generates_on_the_selected_card_though_it_fits_comfyuis_own(simulate):
    machine = Machine((RTX_3090,) * 2, holds_to_reservations=False)
    assert simulate(machine, generate_on_the_second_card).result == [[False, True]]


def sample_beside_an_encoder(card, host):
    import nodes

    host.runtime.start_workers(host.devices())
    clip = load_clip(host, files.qwen3_4b, "lumina2", devices=(card,))
    nodes.CLIPTextEncode().encode(clip, "a fox")
    [before] = host.runtime.residents.statuses()
    job = WAN_14B.but(latent=(1, 16, 1, 12, 10))
    job = job.on(devices=("cuda:2", "cuda:0"), ulysses=2, shard=2)
    model = job.load(host)
    job.sample(model)
    after = {each.kind: each for each in host.runtime.residents.statuses()}
    return before, after.get("text_encoder"), after["diffusion"]


@pytest.mark.thorough
@pytest.mark.parametrize("card", ["cuda:1", "cuda:2"])
def test_an_encoder_gives_way_only_to_a_model_on_its_own_card(simulate, card):
    machine = Machine((RTX_3060,) * 3, holds_to_reservations=False)
    before, after, model = simulate(machine, partial(sample_beside_an_encoder, card)).result
    assert (model.offloaded_blocks, model.device_bytes[1]) == (0, 0)
    if card == "cuda:1":
        assert after == before
    else:
        assert not after or after.device_bytes[2] < before.device_bytes[2]


def sample_before_and_after_a_card_leaves(host):
    from shardweave.sharding.host import machine

    host.runtime.start_workers(host.devices())
    job = SHORT_WAN.but(latent=(1, 16, 1, 12, 10))
    job = job.on(devices=("cuda:1", "cuda:0"), ulysses=2, shard=2)
    model = job.load(host)
    job.sample(model)
    stores = len(host.report.of("store"))
    host.runtime.pool.ensure(("cuda:0", "cuda:1"), machine.launch())
    job.sample(model)
    return len(host.report.of("store")) - stores


@pytest.mark.thorough
def test_workers_that_join_again_keep_their_weights_and_unpin_their_old_lanes(simulate):
    machine = Machine((RTX_3090,) * 3, shares_memory=True)
    report = simulate(machine, sample_before_and_after_a_card_leaves)
    assert report.result == 0
    before, after = (usages[0].pinned for usages in report.of("forward"))
    assert 2 * before == 3 * after > 0


def select_the_cpu(host):
    import nodes
    from comfy_extras import nodes_multigpu as stock

    job = SHORT_WAN.but(latent=(1, 16, 1, 12, 10))
    clip = load_clip(host, partial(synthetic.t5, "base"), "stable_audio")
    nodes.CLIPTextEncode().encode(stock.SelectCLIPDeviceNode.execute(clip, "cpu")[0], "a fox")
    job.sample(stock.SelectModelDeviceNode.execute(job.load(host), "cpu")[0])
    return host.gpu.peak


@pytest.mark.thorough
def test_a_model_that_a_node_has_put_on_the_cpu_is_left_to_stock(simulate):
    report = simulate(Machine((RTX_3090,) * 2, may_leave=True), select_the_cpu)
    clip, model = report.left_to_stock
    assert "clip.safetensors" in clip
    assert "has put it on the CPU" in model
    assert (report.result, report.calls) == (0, [])


def two_prompts(job, host):
    """Gives the bytes that the second moves, by kind."""
    import nodes

    clip = load_clip(host, files.t5_xxl, "chroma")
    model = job.load(host)
    vae = load_vae(host, job.vae)
    moved = []
    for text in ("a red fox", "an old pine"):
        nodes.CLIPTextEncode().encode(clip, text)
        nodes.VAEDecode().decode(vae, job.sample(model))
        moved.append({each.kind: each.moved_bytes for each in host.runtime.residents.statuses()})
    return {kind: size - moved[0].get(kind, 0) for kind, size in moved[1].items()}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "cards",
    [(RTX_3090,) * 2, pytest.param((RTX_3060,) * 4, marks=pytest.mark.thorough)],
    ids=["2x24", "4x12"],
)
def test_a_new_prompt_moves_nothing_of_a_whole_wan_14b_job(simulate, cards):
    job = WAN_14B.but(latent=(1, 16, 9, 60, 104))
    report = simulate(Machine(cards, holds_to_reservations=False), partial(two_prompts, job))
    assert report.result == {"diffusion": 0, "text_encoder": 0, "vae": 0}
    assert report.warnings == []


@pytest.mark.thorough
def test_on_two_cards_of_12_gib_only_the_text_encoder_moves(simulate):
    job = WAN_14B.but(latent=(1, 16, 9, 60, 104))
    machine = Machine((RTX_3060,) * 2, holds_to_reservations=False)
    report = simulate(machine, partial(two_prompts, job))
    assert [kind for kind, size in report.result.items() if size] == ["text_encoder"]
    assert report.result.keys() == {"diffusion", "text_encoder", "vae"}
    assert any("stream from RAM" in warning for warning in report.warnings)

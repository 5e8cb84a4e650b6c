"""Models share the pool, offload what does not fit, and give their memory back."""

import contextlib

import pytest
import torch

from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import BOUND, ULYSSES, UNSPLIT, cpus
from support.scene import WAN, third_party
from support.startup.sitecustomize import FREE_BYTES, TOTAL_BYTES

SMALL = WAN.but(latent=(1, 16, 1, 6, 10))
BLOCK = 16 * 256**2
"""The bytes of its matrices in one block."""


@contextlib.contextmanager
def room_for(comfy, models):
    """Workers whose devices hold that many of the small Wan, while it samples."""
    comfy.forget()
    comfy.ours(SMALL, UNSPLIT)
    [[_, size]] = comfy.request("/host")["sizes"]
    memory.unload(comfy)
    comfy.probe("limit_memory", room=int(models * size))
    try:
        yield
    finally:
        comfy.probe("limit_memory", room=None)


def held(comfy, what="weight_bytes"):
    return [worker[what] for worker in comfy.status()["workers"]]


@pytest.mark.parametrize(
    "host", ["server", pytest.param("serverless", marks=pytest.mark.serverless)]
)
def test_in_the_tests_comfyui_and_its_workers_see_a_fixed_amount_of_ram(comfy, host):
    comfy.ours(SMALL, UNSPLIT)
    assert comfy.request("/ram") == [TOTAL_BYTES, FREE_BYTES]
    assert held(comfy, "total_bytes") == [TOTAL_BYTES // 2] * 2
    assert held(comfy, "free_bytes") == [FREE_BYTES // 2] * 2


def two_experts(comfy, library, seed):
    """As Wan 2.2 chains its two models, each with a LoRA."""
    graph = Graph()
    for load in (graph.stock, lambda name: graph.sharded(name, UNSPLIT)):
        prompt = graph.prompt(SMALL.prompt, 1)
        latent = graph.latent(SMALL.latent)
        for expert, denoise in enumerate((1.0, 0.5)):
            model = load(library.checkpoint("wan", "scaled", expert))
            model = graph.lora(model, library.lora("wan", expert))
            inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
            latent = graph.sample(model=model, seed=seed, denoise=denoise, **inputs)
        graph.save(latent)
    assert torch.equal(*comfy.run(graph).latents)


@pytest.mark.by_default("1.1-1")
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize(("room", "kept"), [(2.1, 2), (1.1, 1)])
def test_two_experts_stay_loaded_if_they_fit_and_swap_if_not(comfy, library, room, kept):
    with room_for(comfy, room):
        pids = comfy.pids()
        two_experts(comfy, library, seed=1)
        comfy.probe("count_merges")
        two_experts(comfy, library, seed=2)
        assert (comfy.pids(), comfy.probe("count_merges")) == (pids, [{}, {}])
        assert sum(any(model["device_bytes"]) for model in comfy.status()["models"]) == kept
        in_ram = [size // 2 * (2 - kept) for size in held(comfy)]
        assert held(comfy, "offloaded_bytes") == in_ram


@pytest.mark.serverless
@pytest.mark.by_default("4-2")
@pytest.mark.parametrize(
    ("workers", "shard"),
    [
        pytest.param(workers, shard, marks=pytest.mark.workers(workers))
        for workers, shard in ((1, 1), (2, 1), (2, 2), (4, 2))
    ],
)
def test_offloaded_blocks_give_stocks_latent_from_one_copy_in_ram(comfy, workers, shard):
    comfy.forget()
    result = comfy.compare(WAN.but(loras=1, cfg=3.0), cpus(workers, shard=shard, offload="cpu"))
    assert result.error <= BOUND
    blocks, outside = memory.stored_units(
        comfy.library.path(comfy.library.checkpoint("wan", "scaled"))
    )
    assert sum(held(comfy, "offloaded_bytes")) == pytest.approx(sum(blocks), rel=0.02)
    on_device = held(comfy)[0] - held(comfy, "offloaded_bytes")[0]
    assert on_device == pytest.approx(outside, rel=0.02)


@pytest.mark.by_default("2-0.95-1")
@pytest.mark.parametrize(("shard", "room", "blocks"), [(2, 0.95, 1), (1, 0.99, 3)])
def test_auto_offloads_only_what_does_not_fit_and_takes_it_back(comfy, shard, room, blocks):
    scene = SMALL.but(loras=1)
    layout = cpus(2, replicas=2, shard=shard)
    with room_for(comfy, room):
        result = comfy.compare(scene, layout)
        assert result.identical
        assert f"{blocks} of 4 blocks do not fit" in result.job.log
        assert held(comfy, "offloaded_bytes")[0] == pytest.approx(blocks * BLOCK / 2, rel=0.1)
    comfy.probe("count_merges")
    assert comfy.compare(scene, layout).identical
    assert (held(comfy, "offloaded_bytes"), comfy.probe("count_merges")) == ([0, 0], [{}, {}])


def test_offload_off_offloads_nothing(comfy):
    with room_for(comfy, 0.5):
        assert comfy.compare(SMALL, {**UNSPLIT, "offload": "off"}).identical
        assert held(comfy, "offloaded_bytes") == [0, 0]


@pytest.mark.every_release
def test_comfyui_evicts_as_much_of_the_model_as_it_needs(comfy):
    comfy.forget()
    before = comfy.ours(SMALL, UNSPLIT).latent
    [[loaded, _]] = comfy.request("/host")["sizes"]
    [weights, _] = held(comfy)
    assert loaded == pytest.approx(weights, rel=0.02)

    comfy.request("/make_room", {"bytes": loaded // 4})
    [[left, _]] = comfy.request("/host")["sizes"]
    [offloaded, _] = held(comfy, "offloaded_bytes")
    assert loaded // 4 <= offloaded < loaded // 2
    assert left == pytest.approx(loaded - offloaded, rel=0.02)
    assert (held(comfy)[1], held(comfy, "offloaded_bytes")[1]) == (weights, 0)  # nothing else moved
    assert torch.equal(comfy.ours(SMALL, UNSPLIT).latent, before)
    assert held(comfy, "offloaded_bytes") == [0, 0]

    comfy.request("/make_room", {"bytes": 2 * loaded})
    assert held(comfy, "offloaded_bytes") == held(comfy) == [weights, weights]
    assert torch.equal(comfy.ours(SMALL, UNSPLIT).latent, before)


@pytest.mark.by_default("-1-0", "2.5-2")
@pytest.mark.parametrize(("cap", "pinned"), [(-1, 0), (2.5, 2), (9, 4)])
def test_workers_pin_no_more_than_comfyuis_cap_and_it_counts_their_pins(comfy, cap, pinned):
    """A cap of -1 is that of --disable-pinned-memory. Caps and pins are in blocks."""
    total = "comfy.model_management:TOTAL_PINNED_MEMORY"
    comfy.ours(SMALL, UNSPLIT)
    memory.unload(comfy)
    with comfy.setting("comfy.model_management:MAX_PINNED_MEMORY", cap * BLOCK):
        assert comfy.compare(SMALL, {**UNSPLIT, "offload": "cpu"}).identical
    assert sum(held(comfy, "offloaded_bytes")) == pytest.approx(4 * BLOCK, rel=0.1)
    assert sum(comfy.probe("pinned_bytes")) == comfy.value(total)
    assert comfy.value(total) == pytest.approx(pinned * BLOCK, rel=0.1)
    memory.unload(comfy)
    assert comfy.value(total) == 0


@pytest.mark.parametrize(("rows", "replicas"), [(1.1, 2), (0.8, 1)])
def test_stock_batches_its_prompts_if_each_replica_has_room_for_one(comfy, rows, replicas):
    """`rows` is the room on each device, in activations of one prompt."""
    estimate = 10 << 30
    scene = WAN.but(cfg=3.0, steps=1)
    with room_for(comfy, 1):
        comfy.probe("limit_memory", room=int(rows * estimate))
        result = comfy.compare(scene.but(rewire=third_party("needs_10_gib_a_row")), UNSPLIT, scene)
    assert result.error <= BOUND
    assert result.call["replicas"] == replicas


@pytest.mark.every_release(thorough=True)
def test_weights_outlast_their_loader_and_rest_in_ram_until_unload_models(comfy):
    """On the server, whose cache and button `test_own_weights.py` lacks."""
    scene = SMALL.but(loras=1, steps=1)
    comfy.ours(scene, ULYSSES)
    [before] = comfy.status()["models"]
    comfy.probe("count_merges")
    with comfy.setting("comfy.model_management:DISABLE_SMART_MEMORY", True):
        for layout in (UNSPLIT, cpus(2, ring=2)):
            assert comfy.compare(scene, layout).error <= BOUND
    [after] = comfy.status()["models"]
    assert (after["read_bytes"], after["device_bytes"]) == (before["read_bytes"], [0, 0])
    assert comfy.probe("count_merges") == [{}, {}]
    memory.unload(comfy)
    assert held(comfy) == [0, 0]


def test_changing_models_and_loras_leaves_no_tensor_behind(comfy):
    comfy.ours(SMALL, ULYSSES)
    pids = memory.unload(comfy)
    before = comfy.probe("holdings")
    latents = {}
    for form, loras in [(form, n) for form in ("scaled", "gguf", "nvfp4") for n in (0, 2, 0)]:
        latent = comfy.ours(SMALL.but(form=form, loras=loras, steps=1), ULYSSES).latent
        assert torch.equal(latents.setdefault((form, loras), latent), latent)
    assert memory.unload(comfy) == pids
    assert comfy.probe("holdings") == before
    assert before[0]["models"] == []


def test_the_benchmark_unloads_though_comfyui_sleeps_through_the_request(comfy):
    comfy.request("/miss_flags", {"miss": True})
    try:
        comfy.ours(SMALL, ULYSSES)
        assert all(held(comfy))
        memory.unload(comfy)
        assert held(comfy) == [0, 0]
    finally:
        comfy.request("/miss_flags", {"miss": False})


def test_loading_and_merging_show_progress(comfy):
    comfy.forget()
    for loras in (0, 1):
        events = comfy.ours(SMALL.but(loras=loras), ULYSSES).events
        reports = [e["data"] for e in events if isinstance(e, dict) and e["type"] == "progress"]
        units = [report["value"] for report in reports if report["max"] == 5]
        assert (units[0], units[-1]) == (1, 5)


@pytest.mark.serverless
def test_a_worker_that_runs_out_of_memory_says_what_to_change(comfy):
    with pytest.raises(JobFailed, match=r"ran out of memory\. Set offload to cpu") as failure:
        comfy.ours(SMALL.but(rewire=third_party("runs_out_of_memory")), ULYSSES)
    assert "This error means you ran out of memory" in str(failure.value)  # ComfyUI's own words
    assert comfy.compare(SMALL, ULYSSES).error <= BOUND

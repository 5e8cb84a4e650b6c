"""Weights belong to their file: they outlast a loader, and rest in RAM once they must make room."""

import importlib.util

import pytest
import torch
from comfy import model_management

from shardweave.sharding.tools.harness.graph import Graph
from support import encoders, switch, twins, vaes
from support.comfy import RING, ULYSSES, UNSPLIT, cpus
from support.scene import WAN

pytestmark = pytest.mark.serverless

SMALL = WAN.but(latent=(1, 16, 1, 6, 10), steps=1)
NO_MERGES = [{}, {}]
NO_SMART_MEMORY = ("comfy.model_management:DISABLE_SMART_MEMORY", True)


@pytest.fixture(autouse=True)
def nothing_loaded(comfy):
    comfy.start_workers(2)
    comfy.forget()
    model_management.unload_all_models()


def whole_job(library):
    def workflow(graph, loaders):
        network = "short_flux2_for_small_mistral"
        file = library.checkpoint(network, "mixed")
        model = loaders.load("UNETLoader", unet_name=file, weight_dtype="default")
        model = graph.lora(model, library.lora(network, 0))
        clip = encoders.load(loaders, library, ["mistral"])
        vae = loaders.load("VAELoader", vae_name=vaes.write(library, "flux2"))
        text = graph.add("CLIPTextEncode", clip=clip, text=graph.value("a red fox"))
        inputs = {"positive": text, "negative": text, "latent_image": graph.latent((1, 128, 7, 3))}
        samples = graph.sample(model=model, steps=1, **inputs)
        graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))

    return workflow


def wan(library, graph, loaders, lora=0, expert=0, weight_dtype="default"):
    file = library.checkpoint("wan", "scaled", expert)
    model = loaders.load("UNETLoader", unet_name=file, weight_dtype=weight_dtype)
    return graph.lora(model, library.lora("wan", lora))


def sample(graph, model):
    text = graph.prompt(SMALL.prompt, 1)
    inputs = {"positive": text, "negative": text, "latent_image": graph.latent(SMALL.latent)}
    graph.save(graph.sample(model=model, steps=1, **inputs))


def totals(comfy, field):
    """By kind, over the models that the workers hold."""
    models = comfy.status()["models"]
    return {m["kind"]: sum(o[field] for o in models if o["kind"] == m["kind"]) for m in models}


def ids(comfy):
    """Those of the workers' models. One that is loaded anew gets another, and new counters."""
    first, second = (worker["models"] for worker in comfy.probe("holdings"))
    assert first == second
    return first


def copies(comfy):
    return len(ids(comfy))


def on_devices(comfy):
    return [w["weight_bytes"] - w["offloaded_bytes"] for w in comfy.status()["workers"]]


def blocks(comfy):
    """Where the diffusion model's blocks are."""
    [model] = (m for m in comfy.status()["models"] if m["kind"] == "diffusion")
    return [place for place in ("whole", "sharded", "offloaded") if model[f"{place}_blocks"]]


@pytest.mark.by_default("LRU")
@pytest.mark.parametrize("cache", ["CLASSIC", "LRU", "NONE"])
def test_no_widget_of_the_layout_reads_or_merges_anything_again(comfy, library, cache):
    workflow = whole_job(library)
    stock = twins.ours(comfy, workflow, None)
    changes = [
        (RING, "sharded", []),
        ({**RING, "shard": 1}, "whole", ["diffusion"]),
        ({**ULYSSES, "offload": "cpu"}, "offloaded", ["diffusion", "text_encoder"]),
        ({**ULYSSES, "offload": "off"}, "sharded", ["diffusion", "text_encoder"]),
    ]
    if importlib.util.find_spec("xfuser") and cache == "CLASSIC":
        changes.append(({**ULYSSES, "attention": "xfuser_sdpa"}, "sharded", []))
    with comfy.caching(cache):
        twins.ours(comfy, workflow, ULYSSES)
        before = (comfy.pids(), totals(comfy, "read_bytes"))
        loaded = ids(comfy)
        assert len(loaded) == 3 and all(before[1].values())
        comfy.probe("count_merges")
        for layout, place, moving in changes:
            moved = totals(comfy, "moved_bytes")
            switch.check(twins.ours(comfy, workflow, layout), stock)
            assert (comfy.pids(), totals(comfy, "read_bytes")) == before
            now = totals(comfy, "moved_bytes")
            assert sorted(kind for kind in now if now[kind] != moved[kind]) == moving
            assert blocks(comfy) == [place]
            assert comfy.status()["last_call"]["ring"] == layout.get("ring", 1)
        assert (ids(comfy), comfy.probe("count_merges")) == (loaded, NO_MERGES)
        residents = importlib.import_module("shardweave.nodes.runtime").RUNTIME.residents
        model = max(residents.loaded(), key=lambda weights: weights.component.precedence)
        assert len(residents.rest_of_job(model)) == 2  # it leaves room for each only once


def test_the_wire_is_that_of_the_latest_layout_and_moves_nothing(comfy):
    scene = WAN.but(loras=1, steps=3)
    exact = comfy.ours(scene, ULYSSES).latent
    before = (ids(comfy), totals(comfy, "moved_bytes"))
    assert not torch.equal(comfy.ours(scene, {**ULYSSES, "wire": "fp8"}).latent, exact)
    assert torch.equal(comfy.ours(scene, ULYSSES).latent, exact)
    assert (ids(comfy), totals(comfy, "moved_bytes")) == before


@pytest.mark.by_default("CLASSIC")
@pytest.mark.parametrize("cache", ["CLASSIC", "LRU"])
def test_a_second_loader_takes_the_firsts_weights_unless_its_loras_differ(comfy, library, cache):
    def loaders_with(*loras):
        def workflow(graph, loaders):
            for number, lora in enumerate(loras):
                if loaders.are_ours:  # ComfyUI would take two equal loaders for one
                    loaders = twins.Loaders(graph, {**loaders.layout, "replicas": number})
                sample(graph, wan(library, graph, loaders, lora))

        return workflow

    with comfy.caching(cache):
        twins.compare(comfy, loaders_with(0), ULYSSES)
        before = (comfy.pids(), totals(comfy, "moved_bytes"), ids(comfy))
        twins.compare(comfy, loaders_with(0, 0), ULYSSES)
        assert (comfy.pids(), totals(comfy, "moved_bytes"), ids(comfy)) == before

        twins.compare(comfy, loaders_with(0, 1), ULYSSES)
        comfy.probe("count_merges")
        twins.compare(comfy, loaders_with(1, 0), RING)
        assert (copies(comfy), comfy.probe("count_merges")) == (2, NO_MERGES)


@pytest.mark.by_default("0")
@pytest.mark.parametrize("second_lora", [0, 1])
def test_two_loaders_of_one_file_in_one_sampler_are_each_merged_once(comfy, library, second_lora):
    def workflow(graph, loaders):
        first = wan(library, graph, loaders)
        if loaders.are_ours:
            loaders = twins.Loaders(graph, {**loaders.layout, "shard": 1})
        second = wan(library, graph, loaders, second_lora)
        if not loaders.are_ours:  # or both would be one loader's
            graph.nodes[str(int(second[0]) - 1)]["inputs"]["unet_name"] = alias
        prompts = {"positive": graph.prompt(SMALL.prompt, 1), "cfg": 3.0}
        prompts["negative"] = graph.prompt(SMALL.prompt, 2)
        inputs = {
            "guider": graph.add("DualModelGuider", model=first, model_negative=second, **prompts),
            "noise": graph.add("RandomNoise", noise_seed=1),
            "sampler": graph.add("KSamplerSelect", sampler_name="euler"),
            "sigmas": graph.add("ManualSigmas", sigmas="1, 0.6, 0.3, 0"),
            "latent_image": graph.latent(SMALL.latent),
        }
        graph.save(graph.add("SamplerCustomAdvanced", **inputs))

    alias = "the same wan.safetensors"
    library.path(alias).write_bytes(library.path(library.checkpoint("wan", "scaled")).read_bytes())
    comfy.probe("count_merges")
    twins.compare(comfy, workflow, ULYSSES)
    assert max(max(merges.values()) for merges in comfy.probe("count_merges")) == 2
    twins.compare(comfy, workflow, RING)
    assert (copies(comfy), comfy.probe("count_merges")) == (2, NO_MERGES)


@pytest.mark.thorough
def test_stocks_loaders_under_the_switch_share_with_ours(comfy, library):
    workflow = whole_job(library)
    stock = twins.ours(comfy, workflow, None)
    twins.ours(comfy, workflow, cpus(2))
    before = (totals(comfy, "read_bytes"), ids(comfy))
    switch.turn(comfy, True, "cpu,cpu")
    try:
        for layout in (None, ULYSSES):
            job = twins.ours(comfy, workflow, layout)
            switch.check(job, stock)
            assert switch.stages(comfy, job) == switch.ALL_STAGES
            assert (totals(comfy, "read_bytes"), ids(comfy)) == before
    finally:
        switch.turn(comfy, False)
        twins.ours(comfy, workflow, ULYSSES)  # a job with no node of ours would end the workers


def test_weights_that_no_loader_of_the_job_could_take_are_freed(comfy, library):
    def job(layout, **settings):
        graph = Graph()
        sample(graph, wan(library, graph, twins.Loaders(graph, layout), **settings))
        comfy.run(graph)
        return [model["file"] for model in comfy.status()["models"]]

    first, second = (library.checkpoint("wan", "scaled", expert) for expert in (0, 1))
    assert job(ULYSSES) == [first]
    assert job(ULYSSES, expert=1) == [second]
    comfy.probe("count_merges")
    assert job(ULYSSES, expert=1, weight_dtype="fp8_e5m2") == [second]
    assert all(comfy.probe("count_merges")) and copies(comfy) == 1
    assert job(None, expert=1) == []


def test_without_smart_memory_weights_rest_in_ram_until_unload_models(comfy, library):
    workflow = whole_job(library)
    stock = twins.ours(comfy, workflow, None)
    with comfy.setting(*NO_SMART_MEMORY):
        twins.ours(comfy, workflow, cpus(2))
        before = (totals(comfy, "read_bytes"), ids(comfy))
        comfy.probe("count_merges")
        for layout in (cpus(2), RING):
            assert (on_devices(comfy), blocks(comfy)) == ([0, 0], ["offloaded"])
            assert {sum(model["device_bytes"]) for model in comfy.status()["models"]} == {0}
            switch.check(twins.ours(comfy, workflow, layout), stock)
    assert (totals(comfy, "read_bytes"), ids(comfy)) == before
    assert comfy.probe("count_merges") == NO_MERGES
    assert comfy.probe("pinned_bytes") == [0, 0]
    model_management.unload_all_models()
    assert (comfy.status()["models"], copies(comfy)) == ([], 0)


def test_weights_that_ram_has_no_room_for_are_unloaded_with_a_notice(comfy):
    headroom = "shardweave.sharding.host.accounts:_RAM_HEADROOM"
    with comfy.setting(*NO_SMART_MEMORY), comfy.setting(headroom, 19 << 30):
        comfy.ours(SMALL, ULYSSES)
    [notice] = comfy.status()["notices"]
    assert "too little RAM is free" in notice["slowdown"]
    assert (notice["file"], copies(comfy)) == (comfy.library.checkpoint("wan", "scaled"), 0)


@pytest.fixture
def room_for_one(comfy):
    comfy.ours(SMALL, UNSPLIT)
    [model] = comfy.status()["models"]
    model_management.unload_all_models()
    comfy.probe("limit_memory", room=int(1.1 * model["device_bytes"][0]) + (3 << 20))
    yield
    comfy.probe("limit_memory", room=None)


def in_turn(library, experts):
    def workflow(graph, loaders):
        models = [wan(library, graph, loaders, expert, expert) for expert in (0, 1)]
        text = graph.prompt(SMALL.prompt, 1)
        latent = graph.latent(SMALL.latent)
        for expert in experts:
            inputs = {"positive": text, "negative": text, "latent_image": latent}
            latent = graph.sample(model=models[expert], steps=1, denoise=0.7, **inputs)
        graph.save(latent)

    return workflow


def test_two_experts_that_do_not_fit_together_are_merged_once(comfy, library, room_for_one):
    comfy.probe("count_merges")
    twins.compare(comfy, in_turn(library, [0, 1] * 3), UNSPLIT)
    assert [set(merges.values()) for merges in comfy.probe("count_merges")] == [{2}, {2}]
    assert sorted(any(m["device_bytes"]) for m in comfy.status()["models"]) == [False, True]


def test_a_resting_model_leaves_ram_that_has_run_short(comfy, library, room_for_one):
    twins.ours(comfy, in_turn(library, [0, 1]), UNSPLIT)
    assert copies(comfy) == 2
    with comfy.setting("shardweave.sharding.host.accounts:_RAM_HEADROOM", 21 << 30):
        twins.compare(comfy, in_turn(library, [1]), UNSPLIT)
    assert copies(comfy) == 1
    assert any("too little RAM" in notice["slowdown"] for notice in comfy.status()["notices"])

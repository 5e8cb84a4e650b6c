"""A mistake gives stock's own error, and costs the workers nothing. No other fault is taken for
one, and after each the next job gives stock's result."""

import contextlib
import functools
import gc
import importlib
import os
import time

import cloudpickle
import pytest
import torch

from shardweave.sharding.errors import WorkerInStepError
from shardweave.sharding.protocol.in_step import StoppedInStep
from shardweave.sharding.protocol.request import Request
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from shardweave.sharding.worker.interface import WorkerApi
from support import encoders, odd_files, switch, twins, vaes
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT, cpus, wait_until
from support.families import CONVOLVING, FAMILIES, require
from support.scene import FLUX2, WAN, rand, third_party

pytestmark = pytest.mark.serverless

SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)
NARROW = SCENE.but(prompt=(1, 12, 768))
SDXL = CONVOLVING["SDXL"].but(steps=1)


def with_negative(*shape):
    def rewire(wires):
        wires.negative = wires.graph.prompt(shape, seed=2)

    return SCENE.but(cfg=3.0, rewire=rewire)


def patched(scene):
    return scene.but(cfg=3.0, rewire=third_party("sage"))


def in_parallel(scene):
    return scene.but(rewire=lambda wires: wires.sample("ShardweaveSampler", count=2))


MISTAKES = {
    "prompt": (SCENE, NARROW),
    "latent": (FLUX2.but(loras=1), FLUX2.but(loras=1, latent=(1, 16, 9, 7))),
    "in_a_block": (SDXL, SDXL.but(prompt=(1, 7, 48))),
    "negative": (with_negative(1, 7, 4096), with_negative(1, 7, 768)),
    "patched": (patched(SCENE), patched(NARROW)),
}
LAYOUTS = [
    pytest.param(ULYSSES, id="ulysses"),
    pytest.param(RING, id="ring"),
    pytest.param(UNSPLIT, id="replicas"),
    pytest.param(cpus(2, replicas=2, shard=1), id="whole"),
    pytest.param(cpus(1, offload="cpu"), id="offloaded", marks=pytest.mark.workers(1)),
    pytest.param(cpus(4, replicas=2, shard=4), id="four", marks=pytest.mark.workers(4)),
]


@pytest.fixture(autouse=True)
def no_earlier_models(comfy):
    """A failed job's traceback holds its model until a server collects garbage, after each job."""
    comfy.forget()
    gc.collect()


def held(comfy):
    status = comfy.status()
    workers = [(worker["pid"], worker["weight_bytes"]) for worker in status["workers"]]
    return workers, [model["moved_bytes"] for model in status["models"]]


def error_of(comfy, graph):
    with pytest.raises(JobFailed) as failure:
        comfy.run(graph)
    details = failure.value.details
    return [details[name] for name in ("node_type", "exception_type", "exception_message")]


def stocks_error(comfy, scene):
    return error_of(comfy, comfy.add_stock(Graph(), scene))


def our_error(comfy, scene, layout):
    return error_of(comfy, comfy.add_ours(Graph(), scene, layout))


def costs_nothing(comfy, right, wrong, layout):
    stock = comfy.stock(right)
    expected = stocks_error(comfy, wrong)
    comfy.ours(right, layout)
    before = held(comfy)
    assert before[1]
    assert our_error(comfy, wrong, layout) == expected
    assert not comfy.left_to_stock()
    assert not any(comfy.request("/host")["held"])
    assert torch.dist(comfy.ours(right, layout).latent, stock) <= BOUND * stock.norm()
    assert held(comfy) == before
    return expected


@pytest.mark.by_default(
    "prompt-ulysses", "latent-replicas", "in_a_block-whole", "negative-replicas", "patched-replicas"
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gives_stocks_error_and_loads_nothing_again(comfy, mistake, layout):
    if mistake == "in_a_block" and {"ulysses", "ring"} & layout.keys():
        layout = cpus(2, shard=2)  # a UNet's tokens are not split
    *_, message = costs_nothing(comfy, *MISTAKES[mistake], layout)
    assert mistake == "latent" or '"Load CLIP"' in message  # ComfyUI's hint


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_a_wrong_prompt_costs_no_family_anything(comfy, name):
    right = FAMILIES[name].but(steps=1)
    require(comfy, right)
    wrong = right.but(prompt=(*right.prompt[:-1], 56))
    with contextlib.suppress(JobFailed):
        comfy.stock(wrong)
        pytest.skip("It does not read the prompt's tensor.")
    costs_nothing(comfy, right, wrong, cpus(2, shard=2) if name in CONVOLVING else ULYSSES)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["scaled", "int8", "gguf"])
def test_a_mistake_costs_nothing_with_a_gpus_kernels_and_dynamic_vram(comfy, form):
    right, wrong = (scene.but(form=form) for scene in (SCENE, NARROW))
    with comfy.like_a_gpu(compute="bfloat16", fp8_matmul=True, dynamic_vram=True, kernels=True):
        expected = stocks_error(comfy, wrong.but(form=form.replace("gguf", "gguf_decoded")))
        latent = comfy.ours(right, ULYSSES).latent
        before = held(comfy)
        assert our_error(comfy, wrong, ULYSSES) == expected
        assert torch.equal(comfy.ours(right, ULYSSES).latent, latent)
        assert held(comfy) == before


def test_a_mistake_in_the_parallel_sampler_loads_nothing_again(comfy):
    latent = comfy.ours(in_parallel(SCENE), UNSPLIT).latent
    before = held(comfy)
    assert '"Load CLIP"' in our_error(comfy, in_parallel(NARROW), UNSPLIT)[2]
    assert torch.equal(comfy.ours(in_parallel(SCENE), UNSPLIT).latent, latent)
    assert held(comfy) == before


def test_a_mistake_loads_nothing_again_with_the_switch(comfy):
    expected = stocks_error(comfy, NARROW)
    switch.turn(comfy, True, "cpu,cpu")
    try:
        latent = comfy.run(comfy.add_stock(Graph(), SCENE, cached=False)).latent
        before = held(comfy)
        assert before[1]
        assert stocks_error(comfy, NARROW) == expected
        assert torch.equal(comfy.run(comfy.add_stock(Graph(), SCENE, cached=False)).latent, latent)
        assert held(comfy) == before
    finally:
        switch.turn(comfy, False)
        comfy.forget()


@pytest.mark.by_default("prompt")
@pytest.mark.parametrize("mistake", ["prompt", "latent"])
def test_a_mistake_loads_nothing_again_under_cache_lru(comfy, mistake, monkeypatch):
    execution = importlib.import_module("execution")
    caching = (execution.CacheType.LRU, {"lru": 30, "ram": 0, "ram_inactive": 0})
    monkeypatch.setattr(comfy, "_executor", execution.PromptExecutor(comfy._server, *caching))
    costs_nothing(comfy, *MISTAKES[mistake], ULYSSES)
    comfy._executor.reset()


def test_a_lora_that_cannot_be_merged_gives_stocks_error_and_the_workers_stay(comfy):
    wrong = SCENE.but(rewire=third_party("does_not_fit_a_weight"))
    expected = stocks_error(comfy, wrong)
    before = comfy.ours(SCENE, ULYSSES).latent
    workers, _ = held(comfy)
    assert our_error(comfy, wrong, ULYSSES) == expected
    assert not comfy.left_to_stock()
    comfy.probe("count_merges")
    assert torch.equal(comfy.ours(SCENE, ULYSSES).latent, before)
    assert held(comfy)[0] == workers
    merged = {key.split(".")[2] for keys in comfy.probe("count_merges") for key in keys}
    assert merged == {"2"}  # the block that has failed


@pytest.mark.by_default("VAEDecode")
@pytest.mark.parametrize("node", ["VAEDecode", "VAEDecodeTiled"])
def test_a_vae_stays_loaded_after_a_wrong_latent(comfy, library, node):
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}

    def decoding(channels, layout):
        graph = Graph()
        vae = twins.Loaders(graph, layout).load("VAELoader", vae_name=vaes.write(library, "flux1"))
        settings = tiles if node == "VAEDecodeTiled" else {}
        samples = graph.latent((1, channels, 11, 5))
        return graph.save_image(graph.add(node, samples=samples, vae=vae, **settings))

    expected = error_of(comfy, decoding(4, None))
    image = comfy.run(decoding(16, cpus(2))).latent
    before = held(comfy)
    assert error_of(comfy, decoding(4, cpus(2))) == expected
    assert not comfy.left_to_stock()
    assert torch.equal(comfy.run(decoding(16, cpus(2))).latent, image)
    assert held(comfy) == before


def plant_a_fault(worker, place):
    """In the latest model's last module whose path ends so."""
    *_, model = worker.models.values()
    modules = model.skeleton.modules
    *_, last = (path for path in modules if path.endswith(place))

    def fail(*_):
        raise ValueError("a planted fault")

    modules[last].register_forward_pre_hook(fail)


def on_workers(function, *arguments):
    pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
    with by_value():
        return pool.run_function(cloudpickle.dumps(lambda worker: function(worker, *arguments)))


@contextlib.contextmanager
def by_value():
    module = importlib.import_module(__name__)
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


@pytest.mark.parametrize("place", [".mlp", ".final_layer_norm"], ids=["block", "outside"])
def test_an_encoders_pipeline_outlives_an_exception(comfy, library, place):
    def workflow(graph, loaders):
        inputs = {"clip_name": encoders.write(library, "clip_l"), "type": "stable_diffusion"}
        encoders.encode(graph, loaders.load("CLIPLoader", **inputs), "a red fox")

    right = twins.ours(comfy, workflow, cpus(2)).latent
    pids = comfy.pids()
    on_workers(plant_a_fault, place)
    with comfy.leaving():
        assert torch.equal(twins.ours(comfy, workflow, cpus(2)).latent, right)
    assert "a planted fault" in comfy.left_to_stock()[0]["details"]
    comfy.forget()
    assert torch.equal(twins.ours(comfy, workflow, cpus(2)).latent, right)
    assert comfy.pids() == pids


@pytest.mark.parametrize("has_room", [True, False])
def test_an_exception_that_stock_does_not_raise_ends_in_stocks_picture(
    comfy, has_room, monkeypatch
):
    """The patch counts its calls, so it must see the failed step once. With no room for a block,
    stock takes over in the middle of that step."""
    monkeypatch.setattr("shardweave.sharding.host.mistakes._has_room", lambda _: has_room)
    comfy.start_workers(2)
    pids = comfy.pids()
    with comfy.leaving():
        result = comfy.compare(
            SCENE.but(steps=3, rewire=third_party("fails_on_all_workers")), ULYSSES
        )
    assert result.error <= BOUND
    [notice] = comfy.left_to_stock()
    assert "KeyError" in notice["details"]
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    assert comfy.pids() == pids


def test_stock_generates_a_text_that_fails_only_on_the_workers(comfy, library):
    def workflow(graph, loaders):
        clip = loaders.load(
            "CLIPLoader", clip_name=encoders.write(library, "qwen3"), type="lumina2"
        )
        inputs = {"prompt": graph.value("a red fox"), "max_length": 4, "sampling_mode": "off"}
        graph.save(graph.add("TextAsLatent", text=graph.add("TextGenerate", clip=clip, **inputs)))

    right = twins.ours(comfy, workflow, cpus(2)).latent
    on_workers(plant_a_fault, ".mlp")
    with comfy.leaving():
        assert torch.equal(twins.ours(comfy, workflow, cpus(2)).latent, right)
    assert "a planted fault" in comfy.left_to_stock()[0]["details"]


def test_a_controlnet_counts_in_full_where_stock_must_begin_a_step_twice(
    comfy, library, monkeypatch
):
    """The repeat runs out of memory in the last block, by when a UNet has taken the outputs."""

    def control(wires):
        file = odd_files.difference_controlnet(library)
        loaded = wires.graph.add("ControlNetLoader", control_net_name=file)
        inputs = {"control_net": loaded, "image": wires.value(rand(1, 64, 48, 3)), "strength": 1.0}
        wires.positive = wires.graph.add("ControlNetApply", conditioning=wires.positive, **inputs)

    layers = importlib.import_module("shardweave.sharding.host.layers").HostLayers
    turn_to = layers._turn_to

    def with_no_room_for_the_last(self, block):
        if block and not self._unread_blocks:
            raise torch.OutOfMemoryError
        turn_to(self, block)

    monkeypatch.setattr(layers, "_turn_to", with_no_room_for_the_last)
    scene = CONVOLVING["SD1.5"].but(form="fp32", latent=(1, 4, 8, 6), steps=1, rewire=control)
    right = comfy.ours(scene, UNSPLIT).latent
    on_workers(plant_a_fault, "time_embed")
    with comfy.leaving():
        assert torch.equal(comfy.ours(scene, UNSPLIT).latent, right)
    assert comfy.left_to_stock()


def test_workers_that_all_run_out_of_memory_stay(comfy):
    comfy.start_workers(2)
    pids = comfy.pids()
    *_, message = our_error(comfy, SCENE.but(rewire=third_party("runs_out_of_memory")), ULYSSES)
    assert message.startswith("A GPU ran out of memory.")
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    assert comfy.pids() == pids


@contextlib.contextmanager
def replacing_the_workers(comfy):
    """New ones start with no job, and the next job gives stock's result on them."""
    comfy.start_workers(2)
    old = comfy.pids()
    yield
    wait_until(lambda: comfy.status()["pool"]["state"] == "running", 60)
    new = comfy.pids()
    assert len({*old, *new}) == 4
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    assert comfy.pids() == new


@pytest.mark.by_default("fails_at_unlike_points-ulysses")
@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize("patch", ["fails_on_one_worker", "fails_at_unlike_points"])
def test_a_fault_that_is_not_shared_ends_the_workers(comfy, patch, layout):
    with replacing_the_workers(comfy), comfy.leaving():
        result = comfy.compare(SCENE.but(cfg=3.0, rewire=third_party(patch)), layout)
    assert result.error <= BOUND


@pytest.mark.thorough
def test_one_worker_that_runs_out_of_memory_ends_them_all(comfy):
    scene = SCENE.but(rewire=third_party("runs_out_of_memory_on_one_worker"))
    with replacing_the_workers(comfy):
        assert our_error(comfy, scene, ULYSSES)[2].startswith("A GPU ran out of memory.")


def test_workers_that_fail_alike_but_are_out_of_step_are_ended(comfy):
    expected = stocks_error(comfy, NARROW)
    with replacing_the_workers(comfy):
        comfy.probe("leave_a_stray_message")
        assert our_error(comfy, NARROW, ULYSSES) == expected


def stop_in_step(_):
    raise StoppedInStep from ValueError("a mistake")


def wait_for(path, _):
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()


def test_an_exception_in_one_request_leaves_another_on_other_workers_unharmed(comfy, tmp_path):
    comfy.start_workers(2)
    pids = comfy.pids()
    pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
    with by_value():
        functions = (functools.partial(wait_for, str(tmp_path / "go")), stop_in_step)
        slow, faulty = (Request(WorkerApi.run_function, cloudpickle.dumps(f)) for f in functions)
    other = pool.send(slow, ranks=[1])
    with pytest.raises(WorkerInStepError, match="a mistake"):
        pool.send(faulty, ranks=[0]).results()
    (tmp_path / "go").touch()
    assert other.results() == pids[1:]
    assert comfy.pids() == pids

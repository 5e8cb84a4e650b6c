"""*Use all GPUs for every workflow*: the same graph, with the switch off as the oracle."""

import functools
import importlib
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.cluster import processes
from shardweave.sharding.errors import WorkerError
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.synthetic_gguf import write_gguf
from support import checkpoints, encoders, switch, twins, vaes
from support.comfy import BOUND, Comfy, cpus, wait_until
from support.models import SHAPES
from support.scene import WAN
from support.switch import ALL_STAGES, check, run, stages, turn
from support.workbench import NEWEST

pytestmark = pytest.mark.serverless


@pytest.fixture
def off(comfy):
    """The switch is off before and after, and nothing is cached."""
    comfy.forget()
    yield
    turn(comfy, False)
    comfy.request("/forget_kept", {})
    run(comfy, keeping_the_workers(lambda graph: graph.save(graph.latent((1, 1, 1, 1)))))


def keeping_the_workers(workflow):
    """The first job with the switch off ends them, unless it has a node of ours."""
    return lambda graph: (workflow(graph), graph.layout({}))


def prompt(graph, clip, text="a red fox"):
    return graph.add("CLIPTextEncode", clip=clip, text=graph.value(text))


def sampled(graph, model, clip, latent, **settings):
    prompts = {"positive": prompt(graph, clip), "negative": prompt(graph, clip, "")}
    return graph.sample(model=model, latent_image=latent, **prompts, **settings)


def save_picture(graph, samples, vae):
    graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))


def flux2(library, graph):
    network = "short_flux2_for_small_mistral"
    model = graph.lora(graph.stock(library.checkpoint(network, "mixed")), library.lora(network, 0))
    clip = encoders.load(twins.Loaders(graph), library, ["mistral"])
    vae = graph.add("VAELoader", vae_name=vaes.write(library, "flux2"))
    save_picture(graph, sampled(graph, model, clip, graph.latent((1, 128, 7, 3)), steps=1), vae)


def wan22(library, graph):
    """Its two experts have the same names and shapes. The small encoder is too narrow for them."""
    encoders.encode(graph, encoders.load(twins.Loaders(graph), library, ["umt5"]), "a red fox")
    text = graph.prompt(WAN.prompt, 1)
    latent = graph.latent(WAN.latent)
    for seed in (0, 1):
        model = graph.stock(library.checkpoint("wan22_i2v", "scaled", seed))
        latent = graph.sample(model=model, positive=text, negative=text, latent_image=latent)
    save_picture(graph, latent, graph.add("VAELoader", vae_name=library.wan_vae()))


def ltx2(library, graph):
    file = checkpoints.ltx2(library)
    node, _ = graph.add("CheckpointLoaderSimple", ckpt_name=file)
    gemma = encoders.write(library, "gemma3_12b")
    clip = graph.add("LTXAVTextEncoderLoader", text_encoder=gemma, ckpt_name=file, device="default")
    audio_vae = graph.add("LTXVAudioVAELoader", ckpt_name=file)
    inputs = {"frames_number": 9, "frame_rate": 25, "batch_size": 1, "audio_vae": audio_vae}
    tracks = {
        "video_latent": graph.latent((1, 128, 2, 7, 3)),
        "audio_latent": graph.add("LTXVEmptyLatentAudio", **inputs),
    }
    both = sampled(graph, [node, 0], clip, graph.add("LTXVConcatAVLatent", **tracks))
    apart, _ = graph.add("LTXVSeparateAVLatent", av_latent=both)
    save_picture(graph, [apart, 0], [node, 2])
    sound = graph.add("LTXVAudioVAEDecode", samples=[apart, 1], audio_vae=audio_vae)
    graph.save(graph.add("TensorsAsLatent", value=sound))


def sdxl(library, graph):
    node, _ = graph.add("CheckpointLoaderSimple", ckpt_name=checkpoints.sdxl(library))
    samples = sampled(graph, [node, 0], [node, 1], graph.latent((1, 4, 11, 7)), cfg=3.0)
    save_picture(graph, samples, [node, 2])


def wan(library, way=None, name=None, loras=0):
    """Samples a model of stock's loader, or of one in `custom_nodes/own_loaders.py`."""
    name = name or library.checkpoint("wan", "bf16")

    def workflow(graph):
        model = graph.add("OwnLoader", way=way, name=name) if way else graph.stock(name)
        graph.save(WAN.but(steps=1, loras=loras).sample(graph, library, model, cached=False))

    return workflow


def on_workers(comfy):
    return sum(worker["weight_bytes"] for worker in comfy.status()["workers"])


def state_of_wan(library):
    return load_file(library.path(library.checkpoint("wan", "bf16")))


def in_two_files(library, folder, state):
    keys = sorted(state)
    halves = ({key: state[key] for key in keys[start::2]} for start in (0, 1))
    paths = (library.path(f"half_{n}.safetensors", folder) for n in (0, 1))
    return " ".join(synthetic.save(*pair).name for pair in zip(paths, halves, strict=True))


@pytest.mark.thorough
def test_over_http_with_the_variable_unchanged_graphs_give_stocks_results(library, tmp_path):
    workflows = [lambda g, f=family: f(library, g) for family in (flux2, wan22, ltx2, sdxl)]
    with Comfy(NEWEST, tmp_path / "off", library) as server:
        stocks = [run(server, workflow) for workflow in workflows]
    with Comfy(NEWEST, tmp_path / "on", library, {"SHARDWEAVE_ALL_WORKFLOWS": "1"}) as server:
        for workflow, stock in zip(workflows, stocks, strict=True):
            job = run(server, workflow)
            check(job, stock)
            assert stages(server, job) == ALL_STAGES
        history = server.request("/history").values()
        assert "Shardweave" not in str([entry["prompt"] for entry in history])
        assert not server.request("/host")["ray"]


def test_nothing_is_replaced_or_started_until_the_switch_is_on(library, tmp_path):
    with Comfy(NEWEST, tmp_path / "base", library) as server:
        turn(server, False, "cpu,cpu")
        stock = run(server, wan(library))
        server.status()
        assert server.request("/replaced_by_us") == []
        assert server.processes() == []
        turn(server, True, "cpu")  # which needs no workers
        with server.leaving():
            check(run(server, wan(library)), stock, bound=0)
        assert "load_models_gpu" in server.request("/replaced_by_us")


@pytest.mark.by_default("sdxl")
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("family", [flux2, wan22, ltx2, sdxl])
def test_each_job_runs_where_the_switch_says_with_one_copy_of_the_weights(
    comfy, off, library, family
):
    def workflow(graph):
        family(library, graph)

    before = comfy.request("/weights_in_ram")
    stock = run(comfy, workflow)
    whole = comfy.request("/weights_in_ram") - before
    for number, is_on in enumerate((True, False, True)):
        turn(comfy, is_on)
        job = run(comfy, workflow)
        check(job, stock, BOUND if is_on else 0)
        assert not number or "1" in switch.cached(job)
        assert stages(comfy, job) == (ALL_STAGES if is_on else set())
        assert bool(on_workers(comfy)) == is_on
        assert not number or bool(comfy.pids()) == is_on
        in_ram = comfy.request("/weights_in_ram") - before
        assert in_ram < 0.01 * whole if is_on else in_ram <= whole
    assert not comfy.left_to_stock()


def test_turning_it_on_runs_no_node_again_whose_output_holds_no_model(comfy, off, library):
    def workflow(graph):
        model = graph.stock(library.checkpoint("wan", "bf16"))
        graph.save(WAN.but(steps=1).sample(graph, library, model, cached=True))

    run(comfy, workflow)
    turn(comfy, True)
    assert not stages(comfy, run(comfy, workflow))


@pytest.mark.by_default("with_its_own_reader", "renamed", "from_two_files")
@pytest.mark.parametrize(
    "way", ["by_path", "by_state_dict", "with_its_own_reader", "renamed", "from_two_files"]
)
def test_another_packs_loader_is_borrowed(comfy, off, library, way):
    name = None
    if way == "renamed":
        backwards = {key[::-1]: tensor for key, tensor in state_of_wan(library).items()}
        name = synthetic.save(library.path("backwards.safetensors"), backwards).name
    elif way == "from_two_files":
        name = in_two_files(library, "diffusion_models", state_of_wan(library))
    stock = run(comfy, wan(library, way, name, loras=1))
    turn(comfy, True)
    job = run(comfy, wan(library, way, name, loras=1))
    check(job, stock)
    assert "sampling" in stages(comfy, job)
    assert [model["file"].count(".safetensors") for model in comfy.status()["models"]] == [
        2 if way == "from_two_files" else 1
    ]


def test_a_vae_from_two_files_is_borrowed(comfy, off, library):
    names = in_two_files(library, "vae", vaes.weights("sd"))

    def workflow(graph):
        save_picture(graph, graph.latent((1, 4, 16, 8)), graph.add("OwnVAELoader", names=names))

    stock = run(comfy, workflow)
    turn(comfy, True)
    job = run(comfy, workflow)
    check(job, stock)
    assert "VAE decode" in stages(comfy, job)


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("editing_one_value", "has changed or made the weight blocks.1.ffn.0.weight"),
        ("editing_in_place", "has changed or made the weight head.head.bias"),
        ("editing_afterwards", "has changed the weight blocks.1.ffn.0.weight"),
        ("with_its_own_layers", "with layers of its own"),
        ("kept_and_edited", "built or changed by a pack's own code"),
    ],
)
def test_a_loader_that_edits_is_left_to_stock_exactly_and_each_job_says_so(
    comfy, off, library, way, reason
):
    unedited = run(comfy, wan(library))
    stock = run(comfy, wan(library, way))
    assert not torch.equal(stock.latent, unedited.latent)
    turn(comfy, True)
    for _ in range(2):
        with comfy.leaving():
            job = run(comfy, wan(library, way))
        check(job, stock, bound=0)
        [notice] = comfy.left_to_stock()
        assert reason in notice["slowdown"]
        assert "sampling" not in stages(comfy, job)


@pytest.mark.parametrize("replaced", [None, "load_torch_file", "convert_old_quants"])
def test_stocks_loaders_cost_no_extra_read_unless_a_pack_comes_between(
    comfy, off, library, monkeypatch, replaced
):
    def editing(stock, *args, **kwargs):
        state, metadata = stock(*args, **kwargs)
        max(state.values(), key=torch.numel).mul_(2)
        return state, metadata

    def workflow(graph):
        if replaced == "convert_old_quants":  # which only the loader of text encoders calls
            encoders.encode(graph, encoders.load(twins.Loaders(graph), library, ["umt5"]), "a fox")
        else:
            wan(library)(graph)
        if not replaced:
            sdxl(library, graph)

    utils = importlib.import_module("comfy.utils")
    if replaced:
        monkeypatch.setattr(utils, replaced, functools.partial(editing, getattr(utils, replaced)))
    provenance = importlib.import_module("shardweave.sharding.weights.provenance")
    compare = mock.Mock(side_effect=provenance._same_bytes)
    monkeypatch.setattr(provenance, "_same_bytes", compare)
    stock = run(comfy, keeping_the_workers(workflow))
    turn(comfy, True)
    with comfy.leaving():
        check(run(comfy, workflow), stock)
    assert bool(comfy.left_to_stock()) == compare.called == bool(replaced)


def test_a_model_that_a_pack_has_kept_from_before_is_borrowed(comfy, off, library):
    before = comfy.request("/weights_in_ram")
    stock = run(comfy, wan(library, "kept", loras=1))
    for is_on in (True, False, True):
        turn(comfy, is_on)
        job = run(comfy, keeping_the_workers(wan(library, "kept", loras=1)))
        check(job, stock, BOUND if is_on else 0)
        assert ("sampling" in stages(comfy, job)) == is_on
        assert (comfy.request("/weights_in_ram") <= before) == is_on


def test_a_gguf_packs_model_is_borrowed_and_is_that_packs_own_when_off(comfy, off, library):
    path = library.path("wan-Q8_0.gguf")
    write_gguf(path, SHAPES["wan"](), ["Q8_0", "BF16", "F16"])
    workflow = keeping_the_workers(wan(library, "packed", path.name))
    stock = run(comfy, workflow)
    for is_on in (True, False, True):
        turn(comfy, is_on)
        job = run(comfy, workflow)
        check(job, stock, switch.GGUF_BOUND if is_on else 0)
        assert ("sampling" in stages(comfy, job)) == is_on


@pytest.mark.thorough
def test_under_dynamic_vram_it_goes_on_off_and_on(comfy, off, library):
    workflow = wan(library, loras=1)
    run(comfy, workflow)  # the files are written now, while this process's layers still have shapes
    with comfy.like_a_gpu(dynamic_vram=True):
        stock = run(comfy, workflow)
        turn(comfy, True)
        job = run(comfy, workflow)
        check(job, stock)
        assert "sampling" in stages(comfy, job)
        turn(comfy, False)
        check(run(comfy, keeping_the_workers(workflow)), stock, bound=0)


@pytest.mark.thorough
def test_a_cached_model_moves_to_new_devices_and_a_layout_wins(comfy, off, library):
    workflow = wan(library, "by_path")
    stock = run(comfy, workflow)

    def beside_a_layout(graph):
        workflow(graph)
        comfy.add_ours(graph, WAN.but(steps=1), cpus(2))

    turn(comfy, True, "cpu,cpu,cpu")
    check(run(comfy, workflow), stock)
    assert len(comfy.pids()) == 3
    job = run(comfy, beside_a_layout)
    assert "1" in switch.cached(job)
    del job.latents[1]
    check(job, stock)
    assert [len(model["device_bytes"]) for model in comfy.status()["models"]] == [2, 2]
    assert comfy.status()["notices"] == []


def test_with_one_device_the_job_runs_on_stock_with_a_notice(comfy, off, library):
    stock = run(comfy, wan(library))
    turn(comfy, True, "cpu")
    with comfy.leaving():
        job = run(comfy, wan(library))
    check(job, stock, bound=0)
    [notice] = comfy.left_to_stock()
    assert "only one GPU" in notice["slowdown"]
    assert not stages(comfy, job)
    turn(comfy, True)
    assert "sampling" in stages(comfy, run(comfy, wan(library)))


def test_where_the_workers_cannot_start_only_the_first_job_tries(comfy, off, library, monkeypatch):
    pool = importlib.import_module("shardweave.nodes.runtime").RUNTIME.pool
    tries = []

    def fail():
        tries.append(None)
        raise WorkerError("Ray did not start.")

    def workflow(graph):
        wan(library)(graph)
        vae = graph.add("VAELoader", vae_name=vaes.write(library, "sd"))
        save_picture(graph, graph.latent((1, 4, 16, 8)), vae)

    stock = run(comfy, workflow)
    pool.close()
    with monkeypatch.context() as patch, comfy.leaving():
        patch.setattr(pool, "_connect", fail)
        turn(comfy, True)
        wait_until(lambda: pool.state == "stopped", 10)
        tries.remove(None)  # that in the background, as the switch was turned on
        for _ in range(2):
            check(run(comfy, workflow), stock, bound=0)
            [notice] = comfy.left_to_stock()
            assert "could not start" in notice["slowdown"]
            assert notice["details"] == "Ray did not start."
    assert len(tries) == 1
    turn(comfy, False)
    turn(comfy, True)
    assert stages(comfy, run(comfy, workflow)) == {"sampling", "VAE decode"}


@pytest.mark.thorough
def test_stock_finishes_a_job_whose_worker_dies_and_the_next_has_workers(
    comfy, off, library, monkeypatch
):
    stock = run(comfy, wan(library))
    turn(comfy, True)
    run(comfy, wan(library))
    sampling = importlib.import_module("shardweave.sharding.models.diffusion.forward").SamplingRun
    call = sampling.carry_out
    worker = psutil.Process(comfy.pids()[1])

    def kill_and_call(*args):
        monkeypatch.undo()
        processes.end([worker])
        return call(*args)

    monkeypatch.setattr(sampling, "carry_out", kill_and_call, raising=False)
    with comfy.leaving():
        check(run(comfy, wan(library)), stock, bound=0)
    [notice] = comfy.left_to_stock()
    assert "died" in notice["details"]
    assert "sampling" in stages(comfy, run(comfy, wan(library)))


@pytest.mark.by_default("False")
@pytest.mark.parametrize("stays_on", [True, False])
def test_a_file_that_is_written_over_is_loaded_again(comfy, off, library, stays_on):
    first, second = (library.checkpoint("wan", "bf16", seed) for seed in (0, 1))
    stock = run(comfy, wan(library, name=second))
    path = library.path("written_over.safetensors")
    path.write_bytes(library.path(first).read_bytes())
    turn(comfy, True)
    run(comfy, wan(library, name=path.name))
    with path.open("r+b") as file:
        file.write(library.path(second).read_bytes())
    turn(comfy, stays_on)
    check(run(comfy, keeping_the_workers(wan(library, name=path.name))), stock)

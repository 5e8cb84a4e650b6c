"""A job with every loader swapped: checkpoints, one plan for memory, one pool, and faults."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support import checkpoints, encoders, twins, vaes
from support.comfy import cpus, wait_until

POOLS = [pytest.param(n, marks=pytest.mark.workers(n)) for n in (2, 3)]
TWINS = [
    "CheckpointLoaderSimple",
    *(f"{count}CLIPLoader" for count in ("", "Dual", "Triple", "Quadruple")),
    "LTXAVTextEncoderLoader",
    "VAELoader",
    "LTXVAudioVAELoader",
]


def prompt(graph, clip, text="a red fox"):
    return graph.add("CLIPTextEncode", clip=clip, text=graph.value(text))


def picture(graph, model, clip, vae, latent, text="a red fox", **settings):
    prompts = {"positive": prompt(graph, clip, text), "negative": prompt(graph, clip, "")}
    samples = graph.sample(model=model, latent_image=graph.latent(latent), **prompts, **settings)
    graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))


def flux2(library, text="a red fox", network="short_flux2_for_small_mistral"):
    def workflow(graph, loaders):
        file = library.checkpoint(network, "mixed")
        model = loaders.load("UNETLoader", unet_name=file, weight_dtype="default")
        clip = loaders.load(
            "CLIPLoader", clip_name=encoders.write(library, "mistral"), type="flux2"
        )
        vae = loaders.load("VAELoader", vae_name=vaes.write(library, "flux2"))
        picture(graph, model, clip, vae, (1, 128, 7, 3), text, steps=1)

    return workflow


def large_flux2(library, text="a red fox"):
    """Its diffusion model is as large as its encoder."""
    return flux2(library, text, "flux2_for_small_mistral")


def notices(comfy):
    return comfy.status()["notices"]


def by_kind(comfy):
    return {model["kind"]: model for model in comfy.status()["models"]}


@pytest.mark.every_release
@pytest.mark.parametrize("stock", TWINS)
def test_a_twin_has_stocks_inputs_and_outputs_and_then_a_layout(comfy, stock):
    def inputs(node):
        groups = comfy.nodes[node]["input"]
        return [
            (group, name, more[0]["options"] if kind == "COMBO" else kind)
            for group in ("required", "optional")
            for name, (kind, *more) in groups.get(group, {}).items()
        ]

    def without_gguf(options):
        return (
            [o for o in options if not o.endswith(".gguf")]
            if isinstance(options, list)
            else options
        )

    *ours, layout = inputs(f"Shardweave{stock}")
    assert [(group, name, without_gguf(kind)) for group, name, kind in ours] == inputs(stock)
    assert layout == ("optional", "layout", "SHARDWEAVE_LAYOUT")
    assert comfy.nodes[f"Shardweave{stock}"]["output"] == comfy.nodes[stock]["output"]


@pytest.mark.by_default("3")
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("workers", POOLS)
def test_an_sdxl_checkpoint_gives_stocks_picture(comfy, library, workers):
    def workflow(graph, loaders):
        node, _ = loaders.load("CheckpointLoaderSimple", ckpt_name=checkpoints.sdxl(library))
        picture(graph, *([node, n] for n in range(3)), (1, 4, 11, 7), cfg=3.0)

    twins.compare(comfy, workflow, cpus(workers))
    status = comfy.status()
    assert sorted(by_kind(comfy)) == ["diffusion", "text_encoder", "vae"]
    idle = [notice for notice in notices(comfy) if "GPUs stayed idle" in notice["slowdown"]]
    assert notices(comfy) == idle
    assert len(idle) == (workers > 2)  # a UNet has only its two rows to split
    assert {"text encoding", "sampling", "VAE decode"} <= status["last_job"]["stages"].keys()
    assert comfy.request("/host")["held"] == [0, 0, 0]
    for rank, worker in enumerate(status["workers"]):
        planned = sum(model["device_bytes"][rank] for model in status["models"])
        assert worker["weight_bytes"] == pytest.approx(planned, rel=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize("workers", POOLS)
def test_ltx23_takes_its_projection_and_both_vaes_from_the_one_file(comfy, library, workers):
    file = checkpoints.ltx2(library)

    def workflow(graph, loaders):
        node, _ = loaders.load("CheckpointLoaderSimple", ckpt_name=file)
        gemma = encoders.write(library, "gemma3_12b")
        inputs = {"text_encoder": gemma, "ckpt_name": file, "device": "default"}
        text = prompt(graph, loaders.load("LTXAVTextEncoderLoader", **inputs))
        audio_vae = loaders.load("LTXVAudioVAELoader", ckpt_name=file)
        inputs = {"frames_number": 9, "frame_rate": 25, "batch_size": 1}
        tracks = {
            "video_latent": graph.latent((1, 128, 2, 7, 3)),
            "audio_latent": graph.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, **inputs),
        }
        latent = graph.add("LTXVConcatAVLatent", **tracks)
        both = graph.sample(model=[node, 0], positive=text, negative=text, latent_image=latent)
        apart, _ = graph.add("LTXVSeparateAVLatent", av_latent=both)
        graph.save_image(graph.add("VAEDecode", samples=[apart, 0], vae=[node, 2]))
        sound = graph.add("LTXVAudioVAEDecode", samples=[apart, 1], audio_vae=audio_vae)
        graph.save(graph.add("TensorsAsLatent", value=sound))

    twins.compare(comfy, workflow, cpus(workers, ulysses=workers))
    kinds = sorted(model["kind"] for model in comfy.status()["models"])
    assert kinds == ["diffusion", "text_encoder", "vae", "vae"]
    [notice] = notices(comfy)
    assert "One worker does the decode, since it does not work on pictures" in notice["details"]


def test_a_saved_checkpoint_holds_its_merges(comfy, library):
    def workflow(graph, loaders):
        node, _ = loaders.load("CheckpointLoaderSimple", ckpt_name=checkpoints.sdxl(library))
        model = graph.add("ModelMergeAdd", model1=[node, 0], model2=[node, 0])
        clip = graph.add("CLIPMergeAdd", clip1=[node, 1], clip2=[node, 1])
        parts = {"model": model, "clip": clip, "vae": [node, 2]}
        graph.add("CheckpointSave", **parts, filename_prefix="saved_whole")

    for layout in (None, cpus(2)):
        with comfy.leaving():
            twins.ours(comfy, workflow, layout)
    assert comfy.left_to_stock()[0]["cause"].startswith("CheckpointSave (node")
    stock, ours = map(load_file, sorted(comfy.base.glob("output/saved_whole*")))
    assert_close(ours, stock, rtol=0, atol=0)


def test_a_checkpoint_with_no_encoder_or_vae_gives_what_stock_gives(comfy, library):
    name = library.checkpoint("wan_1_head", "bf16", kind="checkpoints")
    for output, message in ((1, "clip input is invalid"), (2, "VAE is invalid")):
        graph = Graph()
        node, _ = graph.add("ShardweaveCheckpointLoaderSimple", ckpt_name=name)
        if output == 1:
            graph.save(graph.add("TensorsAsLatent", value=prompt(graph, [node, 1])))
        else:
            graph.save_image(
                graph.add("VAEDecode", samples=graph.latent((1, 4, 8, 8)), vae=[node, 2])
            )
        with pytest.raises(JobFailed, match=message):
            comfy.run(graph)


@contextlib.contextmanager
def too_small_for_either(comfy, library, workers):
    """Leaves each worker less room than the encoder's file takes, or the diffusion model's."""
    encoder = library.path(encoders.write(library, "mistral"), "text_encoders")
    model = library.path(library.checkpoint("flux2_for_small_mistral", "mixed"))
    comfy.start_workers(workers)
    comfy.forget()
    comfy.probe("limit_memory", room=int(0.98 * min(f.stat().st_size for f in (encoder, model))))
    try:
        yield
    finally:
        comfy.probe("limit_memory", room=None)


@pytest.mark.workers(3)
def test_models_that_each_exceed_a_worker_all_stay_and_a_new_prompt_moves_nothing(comfy, library):
    with too_small_for_either(comfy, library, 3):
        twins.ours(comfy, large_flux2(library), cpus(3, ulysses=3))
        before = by_kind(comfy)
        twins.compare(comfy, large_flux2(library, "an old pine"), cpus(3, ulysses=3))
        assert sorted(before) == ["diffusion", "text_encoder", "vae"]
        assert by_kind(comfy) == before
        assert [worker["offloaded_bytes"] for worker in comfy.status()["workers"]] == [0, 0, 0]
        assert notices(comfy) == []


@pytest.mark.thorough
def test_where_not_all_fit_the_encoder_streams_and_the_diffusion_model_stays(comfy, library):
    """Two workers cannot hold two models that each exceed one."""
    with too_small_for_either(comfy, library, 2):
        twins.ours(comfy, large_flux2(library), cpus(2, ulysses=2))
        before = by_kind(comfy)["diffusion"]
        twins.compare(comfy, large_flux2(library, "an old pine"), cpus(2, ulysses=2))
        assert before["offloaded_blocks"] == 0
        assert by_kind(comfy)["diffusion"] == before
        [notice] = notices(comfy)
    assert notice["cause"] == "mistral-fp16.safetensors"
    assert "stream from RAM" in notice["details"]


@pytest.mark.workers(3)
def test_loaders_with_no_layout_share_the_pool_of_the_one_that_has_it(comfy, library):
    comfy.start_workers(3)
    pids = comfy.pids()
    graph = Graph()
    flux2(library)(graph, twins.Loaders(graph, {}))
    [loader] = (node for node in graph.nodes.values() if node["class_type"] == "ShardweaveLoader")
    loader["inputs"]["layout"] = graph.layout(cpus(3))
    comfy.run(graph)
    assert comfy.pids() == pids
    assert [len(model["device_bytes"]) for model in comfy.status()["models"]] == [3, 3, 3]


LOADERS = {
    "text_encoders": ("CLIPLoader", "clip_name", {"type": "wan"}),
    "vae": ("VAELoader", "vae_name", {}),
    "checkpoints": ("CheckpointLoaderSimple", "ckpt_name", {}),
}


@pytest.mark.parametrize("folder", LOADERS)
def test_a_missing_truncated_or_wrong_file_is_named(comfy, library, folder):
    kind, field, settings = LOADERS[folder]
    vae = library.path(library.wan_vae(), "vae").read_bytes()
    lora = library.path(library.lora("wan", 0), "loras").read_bytes()
    model = library.path(library.checkpoint("wan_1_head", "bf16")).read_bytes()
    cases = {"cut": (vae[:-100], "is cut off"), "lora": (lora, "is a LoRA, not a")}
    if folder != "checkpoints":
        cases["model"] = (model, r"is a diffusion model \(Wan\), not a")
    if folder != "vae":
        cases["vae"] = (vae, "is a VAE, not a.*models/vae")
    for stem, (data, cause) in {**cases, "gone": (None, "")}.items():
        path = library.path(f"{stem}.safetensors", folder)
        if data:
            path.write_bytes(data)
        graph = Graph()
        loaded = graph.add(f"Shardweave{kind}", **{field: path.name}, **settings)
        graph.save(graph.add("TensorsAsLatent", value=loaded))
        with pytest.raises(JobFailed, match=f"{path.name}.*{cause}"):
            comfy.run(graph)
        path.unlink(missing_ok=True)


def long_encode(library, tokens=2000):
    def workflow(graph, loaders):
        clip = loaders.load(
            "CLIPLoader", clip_name=encoders.write(library, "gemma3"), type="lumina2"
        )
        clip = graph.add("SpellingTokens", clip=clip)
        inputs = {"prompt": graph.value("a fox"), "max_length": tokens, "sampling_mode": "off"}
        graph.save(graph.add("TextAsLatent", text=graph.add("TextGenerate", clip=clip, **inputs)))

    return workflow


def test_generating_text_moves_the_nodes_progress_bar(comfy, library):
    job = twins.ours(comfy, long_encode(library, tokens=100), cpus(2))
    bars = [event["data"] for event in job.events if event["type"] == "progress"]
    done = [bar["value"] for bar in bars if bar["max"] == 100]
    assert done == sorted(done)
    assert 0 < done[0] < 100


def long_decode(library):
    def workflow(graph, loaders):
        vae = loaders.load("VAELoader", vae_name=library.wan_vae())
        graph.save_image(graph.add("VAEDecode", samples=graph.latent((1, 16, 60, 41, 40)), vae=vae))

    return workflow


def begin(comfy, workflow, workers, background):
    """Gives a future of the job, once the workers are in the middle of it."""
    comfy.start_workers(workers)
    comfy.forget()
    wait_until(lambda: not comfy.status()["models"], 10)
    job = background.submit(twins.ours, comfy, workflow, cpus(workers))
    wait_until(lambda: comfy.status()["models"] or job.done(), 120)
    worker = psutil.Process(comfy.pids()[1])
    start = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > start + 0.7 or job.done(), 120)
    return job


STAGES = pytest.mark.parametrize("long", [long_encode, long_decode])
SIZES = pytest.mark.parametrize(
    "workers", [2, pytest.param(3, marks=[pytest.mark.workers(3), pytest.mark.thorough])]
)


@pytest.mark.by_default("2-long_encode")
@STAGES
@SIZES
def test_a_cancel_keeps_the_workers_and_unload_models_then_frees_them(
    comfy, library, long, workers
):
    with ThreadPoolExecutor(1) as background:
        job = begin(comfy, long(library), workers, background)
        pids = comfy.pids()
        comfy.request("/free", {"unload_models": True})
        began = time.monotonic()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result()
    assert time.monotonic() - began < 10
    wait_until(lambda: [w["weight_bytes"] for w in comfy.status()["workers"]] == [0] * workers, 20)
    twins.compare(comfy, flux2(library), cpus(workers))
    assert comfy.pids() == pids


@pytest.mark.thorough
@STAGES
@SIZES
def test_a_worker_that_is_killed_is_named_and_the_next_job_runs(comfy, library, long, workers):
    with ThreadPoolExecutor(1) as background:
        job = begin(comfy, long(library), workers, background)
        os.kill(comfy.pids()[1], signal.SIGKILL)
        with pytest.raises(JobFailed, match=r"worker 1, .* died"):
            job.result()
    twins.compare(comfy, flux2(library), cpus(workers))


@pytest.mark.by_default("2-long_decode")
@STAGES
@SIZES
def test_free_is_refused_in_the_middle_and_the_job_goes_on(comfy, library, long, workers):
    with ThreadPoolExecutor(1) as background:
        job = begin(comfy, long(library), workers, background)
        with pytest.raises(OSError, match="409"):
            comfy.request("/shardweave/free", {})
        assert not job.done()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result()

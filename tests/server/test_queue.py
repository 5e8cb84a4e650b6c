"""Which nodes of waiting jobs run early, and that a wrong guess costs only time.

`test_random_queues.py` covers what people queue, on a real server. These jobs run in the tests'
process, so that a test can act between two of them, and see what is kept.
"""

import functools
import gc
import json
import weakref
from collections import Counter
from dataclasses import replace

import numpy
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from shardweave.sharding.tools.harness.server import relative_error
from support import mixes, vaes
from support.comfy import BOUND, cpus
from support.forks import CAN_FORK
from support.mixes import Recipe
from support.own_executor import OURS, UNET, causes, early, inputs_of, scheduler_file, through
from support.queues import Way

pytestmark = [pytest.mark.serverless, pytest.mark.skipif(not CAN_FORK, reason="It needs fork.")]


@pytest.fixture
def encoded(queue, monkeypatch):
    """The running job's number each time that a prompt with words is encoded."""
    import comfy.sd

    numbers = []
    stock = comfy.sd.CLIP.tokenize

    def tokenize(clip, text, *args, **kwargs):
        [(_, job_id, *_)] = queue.queue.currently_running.values()
        numbers.extend([queue.ids.index(job_id)] if text else [])
        return stock(clip, text, *args, **kwargs)

    monkeypatch.setattr(comfy.sd.CLIP, "tokenize", tokenize)
    return numbers


@pytest.mark.parametrize("way", [OURS, Way()], ids=["loaders", "switch"])
def test_another_prompt_is_encoded_once_early_and_not_booked_to_the_running_job(
    queue, encoded, way
):
    first = Recipe(node="SamplerCustomAdvanced")
    jobs = [first, replace(first, seed=1, words=9, lora=0.5, shift=3.0)]
    assert early(queue.compare(jobs, way, before=encoded.clear)) == [1]
    assert encoded == [0, 0]

    made = []
    queue.play(jobs, way, after=lambda _: made.append(queue.runtime.last_job.repeats.made))
    assert made[0] == 3  # its own two prompts and its sampler


@pytest.mark.parametrize("node", mixes.NODES[::3])
def test_a_job_that_is_queued_in_mid_run_joins_in(queue, node, monkeypatch):
    import comfy.samplers

    first = Recipe(node=node, steps=6)
    later = [replace(first, seed=1), replace(first, seed=2, lora=0.5)]
    stocks = queue.play([first, *later], replace(OURS, on_stock=True))
    for job, stock in zip(later, stocks[1:], strict=True):
        late = [job]
        function = comfy.samplers.KSamplerX0Inpaint.__call__

        def queue_it(*args, late=late, function=function, **kwargs):
            if late:
                queue.add_from_another_thread(late.pop())
            return function(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(comfy.samplers.KSamplerX0Inpaint, "__call__", queue_it)
            _, turn = queue.play([first])
        assert turn.taken
        assert relative_error(turn.latents[0], stock.latents[0]) <= BOUND


def test_an_input_picture_is_encoded_early_and_read_again_in_its_turn(queue):
    def paint(name, seed):
        pixels = numpy.random.default_rng(seed).integers(0, 255, (64, 64, 3), numpy.uint8)
        Image.fromarray(pixels).save(queue.comfy.base / "input" / name)

    def from_picture(name):
        def edit(graph):
            vae = graph.add("VAELoader", vae_name=vaes.write(queue.comfy.library, "sd"))
            image = graph.add("LoadImage", image=name)
            size = graph.add("GetImageSize", image=image)
            settings = {"upscale_method": "bilinear", "crop": "disabled", "height": 64}
            image = graph.add("ImageScale", image=image, width=size, **settings)
            latent = graph.add("VAEEncode", pixels=image, vae=vae)
            inputs_of(graph, "KSampler").update(latent_image=latent, denoise=0.5)

        return UNET, edit

    def paint_all():
        paint("a.png", 1)
        paint("b.png", 2)

    jobs = [from_picture("a.png"), from_picture("b.png")]
    assert early(queue.compare(jobs, before=paint_all)) == [1]
    assert not early(queue.compare(jobs, before=paint_all, after=lambda _: paint("b.png", 3)))


def test_a_lora_that_is_written_over_meanwhile_is_read_again(queue):
    library = queue.comfy.library
    path = library.folder / "loras" / "training.safetensors"

    def write(seed):
        save_file(
            load_file(path.with_name(library.lora(mixes.WAN, seed))), path.with_suffix(".new")
        )
        path.with_suffix(".new").replace(path)

    def use_it(graph):
        inputs_of(graph, "LoraLoaderModelOnly")["lora_name"] = path.name

    jobs = [Recipe(), (Recipe(lora=1.0), use_it)]
    assert not early(queue.compare(jobs, before=lambda: write(0), after=lambda _: write(1)))
    path.unlink()


@pytest.mark.parametrize("target", ["latent", "prompt", "model", "schedule", "encoder"])
@pytest.mark.parametrize("node", ["KSampler", "SamplerCustom"])
@pytest.mark.by_default(
    "KSampler-latent",
    "KSampler-model",
    "KSampler-schedule",
    "KSampler-encoder",
    "SamplerCustom-schedule",
)
def test_a_change_in_place_just_before_the_turn_is_not_lost(queue, node, target):
    def Meddle(value):
        if target == "latent":
            value["samples"].add_(1)
        elif target == "prompt":
            value[0][0].mul_(-3)
        elif target == "model":
            value.set_model_sampler_post_cfg_function(lambda args: args["denoised"] * 0.5)
        elif target == "schedule":
            value.model.model_sampling.sigmas.mul_(0.5)
        else:
            value.cond_stage_model.clip_l.transformer.text_model.final_layer_norm.eps = 50.0
        return ()

    def meddle(graph):  # ComfyUI runs an output node as soon as it can
        names = {"latent": "latent_image", "prompt": "positive", "encoder": "clip"}
        inputs = inputs_of(graph, node) | inputs_of(graph, "CLIPTextEncode")
        graph.add("Meddle", value=inputs[names.get(target, "model")])

    queue.add_node(Meddle, "value", OUTPUT_NODE=True, RETURN_TYPES=())
    jobs = [replace(UNET, node=node), (replace(UNET, node=node, seed=1, words=9, steps=4), meddle)]
    assert not early(queue.compare(jobs))


def test_only_the_branch_that_a_switch_chooses_runs_early(queue, encoded):
    def switched(graph):
        sampler = inputs_of(graph, "KSampler")
        unused = graph.add("CLIPTextEncode", **inputs_of(graph, "CLIPTextEncode") | {"text": "no"})
        other = graph.add("KSampler", **sampler | {"positive": unused})
        choice = graph.add("PrimitiveBoolean", value=True)
        for inputs, name, off in (
            (sampler, "positive", unused),
            (inputs_of(graph, "SaveLatent"), "samples", other),
        ):
            inputs[name] = graph.add(
                "ComfySwitchNode", switch=choice, on_true=inputs[name], on_false=off
            )

    jobs = [(Recipe(), switched), (Recipe(seed=1, words=9), switched)]
    assert early(queue.compare(jobs, before=encoded.clear)) == [1]
    assert encoded == [0, 0]


@pytest.mark.parametrize("case", ["lent", "other inputs", "always runs"])
def test_another_packs_node_lends_its_result_and_never_runs_early(queue, case):
    calls = Counter()

    def note(what):
        [(_, job_id, *_)] = queue.queue.currently_running.values()
        calls[what, queue.ids.index(job_id)] += 1

    def Stranger(value, number):
        note("run")
        return (value,)

    def is_changed(**_):
        note("asked")
        return float("nan") if case == "always runs" else 1

    queue.add_node(Stranger, "value", "number", IS_CHANGED=staticmethod(is_changed))
    numbers = (0, int(case == "other inputs"))
    jobs = [
        (Recipe(seed=seed), through("Stranger", "positive", number=number))
        for seed, number in enumerate(numbers)
    ]
    turns = queue.compare(jobs, before=calls.clear)
    assert (calls["run", 0], calls["asked", 0]) == (1, 1)
    assert early(turns) == ([1] if case == "lent" else [])
    assert [causes(turn) for turn in turns] == [[] if case == "lent" else ["Stranger"], []]


def test_a_sampler_whose_function_a_pack_has_replaced_keeps_its_turn(queue, monkeypatch):
    import nodes

    stock = nodes.KSampler.sample
    monkeypatch.setattr(nodes.KSampler, "sample", lambda *a, **k: stock(*a, **k))
    turns = queue.compare([Recipe(), Recipe(seed=1)])
    assert not early(turns)
    assert causes(turns[0]) == ["KSampler"]


def test_stocks_nodes_are_judged_by_their_schemas(comfy):
    import nodes

    may = """CLIPTextEncode TextEncodeQwenImageEditPlus CLIPSetLastLayer LoraLoader FluxGuidance
    ModelSamplingFlux CFGNorm BasicGuider BasicScheduler Flux2Scheduler RandomNoise LoadImage
    GetImageSize VAEEncode WanImageToVideo ReferenceLatent LatentUpscaleBy ComfySwitchNode
    PrimitiveInt ComfyMathExpression CLIPVisionEncode ResizeImageMaskNode CreateList LTXVAddGuide"""
    may_not = """SaveImage PreviewAny UNETLoader CheckpointLoaderSimple VAELoader ControlNetLoader
    TextGenerate TrainLoraNode ModelMergeSimple TorchCompileModel SelectModelDevice SAM3_Detect
    GLSLShader ImageUpscaleWithModel KSampler SamplerCustomAdvanced ShardweaveLoader RandomValue"""
    judge = scheduler_file("node_rules").may_run_early
    names = f"{may} {may_not}".split()
    assert [name for name in names if judge(nodes.NODE_CLASS_MAPPINGS[name])] == may.split()


def test_a_node_that_draws_random_numbers_keeps_its_turn(queue):
    def noisy(graph):
        vae = graph.add("VAELoader", vae_name=vaes.write(queue.comfy.library, "sd"))
        sampler = inputs_of(graph, "KSampler")
        image = graph.add("EmptyImage", width=64, height=64, batch_size=1, color=0)
        image = graph.add("ImageAddNoise", image=image, seed=sampler["seed"], strength=0.5)
        sampler["latent_image"] = graph.add("VAEEncode", pixels=image, vae=vae)

    turns = queue.compare([(replace(UNET, seed=seed), noisy) for seed in range(2)])
    assert not early(turns)
    assert "ImageAddNoise" in causes(turns[0])


def test_a_lora_that_comfyui_has_kept_from_an_older_job_is_used(queue):
    def after(number):
        if not number:
            queue.add(Recipe(seed=1, lora=1.0))
            queue.add(Recipe(seed=2, lora=0.5))

    queue.cache = "LRU"
    assert early(queue.compare([Recipe(lora=0.5)], after=after)) == [2]


@pytest.mark.thorough
def test_an_encoder_on_other_devices_waits_for_its_turn(queue):
    def on_three(graph):
        inputs_of(graph, "ShardweaveCLIPLoader")["layout"] = graph.layout(cpus(3))

    def after(number):
        sizes.append(len(queue.runtime.pool.workers))
        if not number:
            queue.add(Recipe(seed=1))
            queue.add((Recipe(seed=2, words=9), on_three))

    sizes = []
    queue.cache = "LRU"
    turns = queue.play([(Recipe(), on_three)], after=after)
    assert ([turn.error for turn in turns], sizes) == ([""] * 3, [3, 2, 3])


def test_without_a_cache_only_lists_run_side_by_side_and_waiting_jobs_are_told(queue):
    queue.cache = "NONE"
    turns = queue.compare([Recipe(), Recipe(seed=1), Recipe(seed=2, entries=2)])
    assert early(turns) == [2]
    assert [causes(turn) for turn in turns] == [["--cache-none"], ["--cache-none"], []]


def test_the_first_job_waits_for_one_prompt_on_two_cards(queue, encoded, monkeypatch):
    """Also where the later jobs turn out to need another pack's node."""
    monkeypatch.setattr(scheduler_file("hand_over"), "_SPARE_SHARE", 0)
    recipes = [Recipe(seed=words, words=words) for words in range(3, 7)]
    held_back = [(r, through("SideEffect", "latent_image", name=str(r.seed))) for r in recipes]
    for jobs in (recipes, held_back):
        encoded.clear()
        queue.play(jobs)
        assert encoded.count(0) == 2


def test_with_an_executor_that_we_do_not_know_jobs_run_in_turn(queue, monkeypatch):
    import execution

    queue.play([Recipe()])
    ours = execution.get_output_data
    names = ("prompt_id", "unique_id", "obj", "input_data_all")

    @functools.wraps(ours)
    def by_name(*args, **kwargs):
        return ours(**dict(zip(names, args, strict=True)), **kwargs)

    monkeypatch.setattr(execution, "get_output_data", by_name)
    turns = queue.compare([Recipe(), Recipe(seed=1)])
    assert not early(turns)
    assert [causes(turn) for turn in turns] == [["Queue"], []]


def test_an_error_in_an_early_node_shows_only_in_its_own_turn(queue):
    turns = queue.compare([Recipe(), Recipe(seed=1, fault="damaged LoRA"), Recipe(seed=2)])
    assert [bool(turn.error) for turn in turns] == [False, True, False]
    assert not turns[0].notices


def test_early_work_survives_a_cancel_of_the_job_whose_guider_it_shares(queue, monkeypatch):
    import comfy.samplers
    import nodes

    first = Recipe(node="SamplerCustomAdvanced", steps=20)
    jobs = [first, replace(first, seed=1)]
    _, stock = queue.play(jobs, replace(OURS, on_stock=True))
    step = comfy.samplers.KSamplerX0Inpaint.__call__
    steps = Counter()

    def cancel_in_time(*args, **kwargs):
        steps[kwargs["seed"]] += 1
        if (kwargs["seed"], steps[0]) == (0, 5):
            nodes.interrupt_processing()
        return step(*args, **kwargs)

    monkeypatch.setattr(comfy.samplers.KSamplerX0Inpaint, "__call__", cancel_in_time)
    cancelled, turn = queue.play(jobs)
    assert not cancelled.latents
    assert (turn.taken, steps[1]) == (1, 20)
    assert relative_error(turn.latents[0], stock.latents[0]) <= BOUND


def test_an_encoder_on_stock_serves_early_though_comfyui_keeps_no_model(
    queue, encoded, monkeypatch
):
    def stocks_encoder(graph):
        graph.nodes["1"]["class_type"] = "CLIPLoader"

    monkeypatch.setattr("comfy.model_management.DISABLE_SMART_MEMORY", True)
    jobs = [(Recipe(seed=steps, steps=steps, words=steps), stocks_encoder) for steps in (2, 9)]
    assert early(queue.compare(jobs, before=encoded.clear)) == [1]
    assert encoded == [0, 0]


def test_our_sampler_runs_early_too(queue):
    def ours(graph):
        node = next(node for node in graph.nodes.values() if node["class_type"] == "KSampler")
        node["class_type"] = "ShardweaveSampler"
        node["inputs"]["count"] = 1

    jobs = [(Recipe(seed=steps, steps=steps, chain=True), ours) for steps in (30, 1)]
    first, second = queue.compare(jobs)
    assert (first.taken, second.taken) == (0, 2)


@pytest.mark.parametrize("act", ["delete", "clear", "free", "setting", "other model"])
def test_early_work_does_not_outlive_its_use(queue, act):
    """The second job is still paused when the first ends. Only it holds its LoRA's `MODEL`."""
    left = []

    def paused():
        gc.collect()
        kind = scheduler_file("tasks").Task
        return [each for each in gc.get_objects() if type(each) is kind and each.pending]

    def Look():
        gc.collect()
        left.append((thread.is_alive(), model()))
        return ()

    def after(number):
        nonlocal model, thread
        if number:
            return
        [task] = paused()
        model = weakref.ref(task.model)
        thread = task._coroutine._thread
        del task
        if act == "delete":
            queue.queue.delete_queue_item(lambda item: item[1] == queue.ids[1])
        elif act == "clear":
            queue.queue.wipe_queue()
        elif act == "free":
            queue.executor.reset()
        elif act == "setting":
            queue.comfy.request("/shardweave/settings", {"side_by_side": False})
        if act in ("setting", "other model"):
            graph = {"1": {"class_type": "Look", "inputs": {}}}
            if act == "setting":
                graph = json.loads(json.dumps(queue.queue.queue[0][2])) | {"0": graph["1"]}
            queue.queue.put((-1, "in front", graph, {}, [min(graph)], {}))
        else:
            Look()

    model = thread = None
    queue.add_node(Look, OUTPUT_NODE=True, RETURN_TYPES=())
    assert not early(queue.play([Recipe(steps=2), Recipe(steps=30, lora=0.5)], after=after))
    assert left == [(False, None)]


@pytest.mark.parametrize(("bound", "value"), [("MOST_JOBS", 1), ("MOST_BYTES", 1)])
def test_early_results_are_bounded(queue, monkeypatch, bound, value):
    jobs = [Recipe(steps=40), *(Recipe(seed=seed, steps=1) for seed in (1, 2))]
    assert early(queue.play(jobs)) == [1, 2]
    monkeypatch.setattr(scheduler_file("lookahead"), bound, value)
    assert early(queue.play(jobs)) == [1]

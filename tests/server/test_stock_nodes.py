"""Stock nodes on the MODEL wire work unchanged."""

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support import compatibility
from support.comfy import BOUND, ULYSSES, UNSPLIT, cpus
from support.compatibility import COMPILES, GATHERS, NO_EFFECT, WORKS
from support.families import CONVOLVING
from support.scene import FLUX1, FLUX2, WAN

TESTED = {**WORKS, **compatibility.IN_0_33}
UNET_INPUTS = {
    "HyperTile": {"tile_size": 32, "swap_size": 1},
    "UNetCrossAttentionMultiply": {"q": 1.5, "out": 0.5},
    "UNetSelfAttentionMultiply": {"q": 1.5, "out": 0.5},
    "ModelSamplingDiscrete": {"sampling": "v_prediction"},
}
"""For the nodes whose defaults change nothing."""


def with_node(comfy, name, scene=None):
    def rewire(wires):
        inputs = compatibility.default_inputs(comfy.nodes[name])
        inputs |= {key: wires.model for key in ("model", "model1") if key in inputs}
        given = TESTED[name].inputs if name in TESTED else UNET_INPUTS.get(name, {})
        inputs |= {k: v(wires) if callable(v) else v for k, v in given.items()}
        wires.model = wires.graph.add(name, **inputs)
        return scene.rewire and scene.rewire(wires)

    scene = scene or TESTED[name].scene
    return scene.but(rewire=rewire)


@pytest.mark.every_release
def test_every_model_node_has_a_verdict(comfy):
    found = {
        name
        for name, node in comfy.nodes.items()
        if compatibility.takes_and_gives_a_model(node)
        if not node["python_module"].startswith("custom_nodes")
    }
    others = (*compatibility.ON_UNETS, *compatibility.ON_QWEN, *compatibility.UNTESTED)
    listed = [*WORKS, *compatibility.LEFT_TO_STOCK, *compatibility.SELECTING, *others]
    assert len(listed) == len(set(listed))
    assert found == {*listed, *compatibility.IN_0_33} & set(comfy.nodes)
    assert comfy.release != "0.30" or found == set(listed)


@pytest.mark.by_default(
    "LoraLoaderBypass",
    "ModelSamplingFlux",
    "CFGZeroStar",
    "SkipLayerGuidanceDiT",
    "WanContextWindowsManual",
    "ScaleROPE",
    "USOStyleReference",
    "ModelMergeSimple",
    "wanBlockSwap",
)
@pytest.mark.parametrize("name", TESTED)
def test_a_node_gives_stocks_latent(comfy, name):
    if name in compatibility.IN_0_33 and name not in comfy.nodes:
        pytest.skip(f"This ComfyUI has no {name}.")
    entry = TESTED[name]
    scene = with_node(comfy, name)
    graph = comfy.add_stock(Graph(), entry.scene)
    comfy.add_stock(
        graph, entry.scene if entry.cost == COMPILES else scene
    )  # compiling takes minutes
    job = comfy.run(comfy.add_ours(graph, scene, ULYSSES))
    plain, stock, ours = job.latents
    assert relative_error(ours, stock) <= BOUND
    inert = entry.cost in (COMPILES, NO_EFFECT) or name in ("ModelComputeDtype", "WanAnimate2Cache")
    assert (relative_error(stock, plain) > 10 * BOUND) != inert
    assert comfy.status()["last_call"]["ulysses"] == 2
    assert ("needs all tokens" in job.log) == (entry.cost == GATHERS)


@pytest.mark.serverless
@pytest.mark.thorough
@pytest.mark.parametrize("name", compatibility.ON_UNETS)
def test_a_unets_node_gives_stocks_latent(comfy, name):
    scene = CONVOLVING["SD1.5"].but(latent=(1, 4, 16, 16), cfg=3.0)
    result = comfy.compare(with_node(comfy, name, scene), UNSPLIT)
    assert result.error <= BOUND
    assert relative_error(result.stock, comfy.stock(scene)) > 10 * BOUND


def test_nag_mixes_rows_that_are_on_two_replicas(comfy):
    result = comfy.compare(with_node(comfy, "NAGuidance"), UNSPLIT)
    assert result.error <= BOUND
    assert result.degrees == {"replicas": 2}
    [notice] = comfy.status()["notices"]
    assert notice["cause"].startswith("NAGuidance")
    assert "needs all rows" in notice["details"]


@pytest.mark.by_default("EasyCache")
@pytest.mark.parametrize("name", ["EasyCache", "LoraLoaderBypass", "WanContextWindowsManual"])
def test_a_node_works_with_cfg_on_two_replicas(comfy, name):
    result = comfy.compare(with_node(comfy, name, WORKS[name].scene.but(cfg=3.0)), cpus(2))
    assert result.error <= BOUND
    assert result.degrees == {"replicas": 2}


def test_the_kv_cache_starts_empty_in_each_run(comfy):
    for seed in (1, 2):
        scene = with_node(comfy, "FluxKVCache", WORKS["FluxKVCache"].scene.but(seed=seed))
        assert comfy.compare(scene, ULYSSES).error <= BOUND


def test_our_model_can_be_merged_into_a_stock_one(comfy, library):
    def merge(wires):
        other = wires.graph.stock(library.checkpoint("wan", "bf16", 1))
        wires.model = wires.graph.add(
            "ModelMergeSimple", model1=other, model2=wires.model, ratio=0.5
        )

    assert comfy.compare(WAN.but(form="bf16", loras=1, rewire=merge), ULYSSES).identical


@pytest.mark.by_default("BasicGuider", "PerpNegGuider")
@pytest.mark.parametrize("guider", ["BasicGuider", "CFGGuider", "DualCFGGuider", "PerpNegGuider"])
def test_sampler_custom_advanced_works_with_a_guider(comfy, guider):
    def custom(wires):
        add = wires.graph.add
        yes = wires.positive
        no = wires.negative
        inputs = {
            "BasicGuider": {"conditioning": yes},
            "CFGGuider": {"positive": yes, "negative": no, "cfg": 3.0},
            "DualCFGGuider": {
                "cond1": yes,
                "cond2": no,
                "negative": no,
                "style": "regular",
                "cfg_conds": 3.0,
                "cfg_cond2_negative": 2.0,
            },
            "PerpNegGuider": {
                "positive": yes,
                "negative": no,
                "cfg": 3.0,
                "neg_scale": 1.0,
                "empty_conditioning": add("ConditioningZeroOut", conditioning=no),
            },
        }[guider]
        return add(
            "SamplerCustomAdvanced",
            noise=add("RandomNoise", noise_seed=1),
            guider=add(guider, model=wires.model, **inputs),
            sampler=add("KSamplerSelect", sampler_name="euler"),
            sigmas=add("BasicScheduler", model=wires.model, scheduler="beta", steps=2, denoise=1.0),
            latent_image=wires.latent,
        )

    assert comfy.compare(FLUX1.but(rewire=custom), None).error <= BOUND


def hook_lora(strengths):
    """A LoRA on the prompt alone, whose strength changes after the first step."""

    def rewire(wires):
        add = wires.graph.add
        frames = {}
        for strength, start in zip(strengths, (0.0, 0.3), strict=True):
            frame = add("CreateHookKeyframe", strength_mult=strength, start_percent=start, **frames)
            frames = {"prev_hook_kf": frame}
        name = wires.library.lora(wires.scene.model, 1)
        hooks = add("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
        wires.positive = add(
            "ConditioningSetProperties",
            cond_NEW=wires.positive,
            strength=1.0,
            set_cond_area="default",
            hooks=add("SetHookKeyframes", hooks=hooks, hook_kf=frame),
        )

    return rewire


@pytest.mark.by_default("bf16")
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("form", ["bf16", "fp8_e4m3fn"])
def test_a_hook_scheduled_lora_follows_its_keyframes(comfy, form):
    dtype = "default" if form == "bf16" else form
    scene = WAN.but(form=form, weight_dtype=dtype, loras=1, cfg=3.0)
    result = comfy.compare(scene.but(rewire=hook_lora((1.0, 0.3))), ULYSSES)
    assert result.error <= BOUND
    constant = comfy.stock(scene.but(rewire=hook_lora((1.0, 1.0))))
    assert relative_error(result.stock, constant) > 10 * BOUND
    assert comfy.compare(scene, ULYSSES).error <= BOUND


def test_a_hooks_lora_on_scaled_fp8_equals_the_same_lora_from_a_loader(comfy, library):
    """Stock cannot apply hooks to these layers at all."""

    def loader(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("flux2", 1))

    hooked = FLUX2.but(rewire=hook_lora((1.0, 1.0)))
    assert comfy.compare(hooked, ULYSSES, FLUX2.but(rewire=loader)).error <= BOUND

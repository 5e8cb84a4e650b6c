"""The branches that GPUs take, with real values: 16 bits, FP8 matmul and dynamic VRAM."""

import pytest
import torch

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support import encoders, twins
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT, cpus
from support.compatibility import WORKS
from support.quantized import QUANTIZED
from support.scene import FLUX2, WAN, rand, third_party

MIXED_WAN = WAN.but(form="mixed")
"""Its layers use FP8 matmul where there is one, unlike those of a scaled file."""
NVIDIA = {"compute": "bfloat16", "fp8_matmul": True, "dynamic_vram": True}
thorough = pytest.mark.thorough


def warm_stock_and_ours(comfy, scene, *layouts):
    """Under dynamic VRAM, stock's first pass may compute with weights that it has yet to round."""
    comfy.run(comfy.add_stock(Graph(), scene.but(steps=1), cached=False))
    graph = comfy.add_stock(Graph(), scene, cached=False)
    for layout in layouts:
        comfy.add_ours(graph, scene, layout)
    return comfy.run(graph).latents


@pytest.mark.by_default("wan-bf16")
@pytest.mark.parametrize(
    ("scene", "branches"),
    [
        pytest.param(FLUX2, {"fp8_matmul": True}, id="flux2-fp8_matmul"),
        pytest.param(FLUX2, NVIDIA, id="flux2-nvidia", marks=thorough),
        pytest.param(WAN, {"compute": "float16"}, id="wan-fp16"),
        pytest.param(MIXED_WAN, {"compute": "bfloat16"}, id="wan-bf16"),
        pytest.param(FLUX2, {"compute": "bfloat16"}, id="flux2-bf16", marks=thorough),
        pytest.param(FLUX2, {"compute": "float16"}, id="flux2-fp16", marks=thorough),
        pytest.param(MIXED_WAN, {"fp8_matmul": True}, id="wan-fp8_matmul", marks=thorough),
        pytest.param(MIXED_WAN, NVIDIA, id="wan-nvidia", marks=thorough),
    ],
)
def test_a_split_is_closer_to_stock_than_stock_is_to_fp32(comfy, scene, branches):
    # bf16 cannot hold FLUX's usual guidance times 1000, which alone would be most of the bound.
    scene = scene.but(loras=1, cfg=3.0, steps=1, conditions={"guidance": 4.0})
    with comfy.like_a_gpu(dynamic_vram=branches.get("dynamic_vram", False)):
        [in_fp32] = warm_stock_and_ours(comfy, scene)
    with comfy.like_a_gpu(**branches):
        stock, ulysses, ring = warm_stock_and_ours(comfy, scene, ULYSSES, RING)
        replicas = comfy.ours(scene, UNSPLIT).latent
        assert comfy.status()["last_call"]["replicas"] == 2
    assert relative_error(stock, in_fp32) > 10 * BOUND  # the branches were taken
    for ours in (ulysses, ring, replicas):
        assert relative_error(ours, stock) < relative_error(stock, in_fp32)


@pytest.mark.by_default("nvidia")
@pytest.mark.parametrize("branches", [{"fp8_matmul": True}, NVIDIA], ids=["fp32", "nvidia"])
def test_with_fp8_matmul_a_split_of_the_tokens_adds_nothing(comfy, branches):
    """Any difference in a last bit would flip the rounding of an activation, and grow."""
    with comfy.like_a_gpu(**branches):
        stock, *ours = warm_stock_and_ours(comfy, FLUX2.but(loras=1, steps=1), ULYSSES, RING)
    assert all(torch.equal(latent, stock) for latent in ours)


def test_replicas_give_the_bits_that_stock_does_for_one_prompt_at_a_time(comfy):
    with comfy.like_a_gpu(compute="bfloat16", batch=False):
        result = comfy.compare(WAN.but(form="bf16", cfg=3.0), UNSPLIT)
    assert result.degrees == {"replicas": 2}
    assert result.identical


@pytest.mark.serverless
@pytest.mark.workers(4)
def test_ulysses_and_ring_together_add_nothing_in_16_bits(comfy):
    with comfy.like_a_gpu(workers=4, **NVIDIA):
        layout = cpus(4, ulysses=2, ring=2, shard=4)
        assert torch.equal(*warm_stock_and_ours(comfy, FLUX2.but(loras=1, steps=1), layout))


def with_adapters_and_differences(wires):
    """On matrices, on a bias, and on a norm, which is small enough to be merged in another way."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"ffn.0.diff_b": [1024], "norm3.diff": [256]}
    tensors = {
        f"diffusion_model.blocks.1.{key}": torch.randn(shape, generator=generator)
        for key, shape in shapes.items()
    }
    path = wires.library.path("bias-and-norm.safetensors", "loras")
    if not path.exists():
        synthetic.save(path, tensors)
    for name in (path.name, wires.library.adapters("wan")):
        wires.model = wires.graph.lora(wires.model, name)


@pytest.mark.by_default("scaled-default-branches0", "bf16-fp8_e4m3fn_fast-branches3")
@pytest.mark.parametrize(
    ("form", "weight_dtype", "branches"),
    [
        ("scaled", "default", {}),
        ("fp8_matrices", "default", {"compute": "float16"}),
        ("fp8_matrices", "default", NVIDIA),
        ("bf16", "fp8_e4m3fn_fast", NVIDIA),
        ("fp8_matrices", "fp8_e4m3fn_fast", NVIDIA),
        pytest.param("bf16", "fp8_e5m2", {}, marks=thorough),
        pytest.param("fp32", "default", NVIDIA, marks=thorough),
        *(pytest.param(form, "default", {}, marks=thorough) for form in QUANTIZED),
    ],
)
def test_weights_are_those_of_dynamic_vram(comfy, form, weight_dtype, branches):
    scene = WAN.but(form=form, weight_dtype=weight_dtype, steps=1)
    with comfy.like_a_gpu(**{**branches, "dynamic_vram": True}):
        for rewire in (None, with_adapters_and_differences):
            assert torch.equal(*warm_stock_and_ours(comfy, scene.but(rewire=rewire), UNSPLIT))


@pytest.mark.every_release
def test_dynamic_vram_rounds_a_lora_in_a_way_of_its_own(comfy):
    scene = WAN.but(loras=1, steps=1)
    without = comfy.stock(scene)
    with comfy.like_a_gpu(dynamic_vram=True):
        stock, ours = warm_stock_and_ours(comfy, scene, UNSPLIT)
    assert torch.equal(ours, stock)
    assert relative_error(stock, without) > 100 * BOUND


def test_a_run_with_hooks_leaves_dynamic_vram_as_stocks_does(comfy, library):
    def hooked(wires):
        strengths = {"strength_model": 1.0, "strength_clip": 0.0}
        hooks = wires.graph.add("CreateHookLora", lora_name=library.lora("wan", 1), **strengths)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        wires.positive = wires.graph.add(
            "ConditioningSetProperties", cond_NEW=wires.positive, **settings
        )

    scene = WAN.but(form="fp8_e4m3fn", weight_dtype="fp8_e4m3fn", loras=1, rewire=hooked, steps=1)
    with comfy.like_a_gpu(dynamic_vram=True):
        assert comfy.compare(scene, UNSPLIT).identical
        from_wide = comfy.compare(scene.but(form="bf16"), UNSPLIT)
    assert from_wide.identical
    assert relative_error(from_wide.stock, comfy.stock(scene.but(form="bf16"))) > 100 * BOUND


def test_with_fast_and_a_flag_that_widens_fp8_it_is_still_multiplied_in_fp8(comfy):
    scene = WAN.but(form="fp8_matrices", loras=1, steps=1)
    with comfy.like_a_gpu(**NVIDIA, flags=["bf16_unet"]):
        [wide] = warm_stock_and_ours(comfy, scene)
    with comfy.like_a_gpu(**NVIDIA, flags=["bf16_unet"], fast=True):
        stock, ours = warm_stock_and_ours(comfy, scene, UNSPLIT)
    assert torch.equal(ours, stock)
    assert relative_error(stock, wide) > 10 * BOUND


def test_under_dynamic_vram_a_chosen_compute_dtype_keeps_fp8_matmul_as_in_stock(comfy):
    def rewire(wires):
        wires.patch("ModelComputeDtype", dtype="bf16")

    with comfy.like_a_gpu(fp8_matmul=True, dynamic_vram=True):
        scene = MIXED_WAN.but(loras=1, rewire=rewire, steps=1)
        assert torch.equal(*warm_stock_and_ours(comfy, scene, ULYSSES))


def test_under_dynamic_vram_comfyuis_process_has_the_workers_model(comfy):
    scene = WAN.but(form="bf16", weight_dtype="fp8_e4m3fn", steps=1)
    with comfy.like_a_gpu(dynamic_vram=True):
        comfy.ours(scene, UNSPLIT)
        status = comfy.status()
    [planned, _] = status["models"][0]["device_bytes"]
    assert planned == pytest.approx(status["workers"][0]["weight_bytes"], rel=0.05)


def test_under_dynamic_vram_a_layer_runs_in_comfyuis_process(comfy):
    scene = WAN.but(form="bf16", rewire=third_party("text_on_the_host"), steps=1)
    with comfy.like_a_gpu(dynamic_vram=True):
        assert comfy.compare(scene, UNSPLIT).identical


def test_under_dynamic_vram_a_patch_may_hold_a_vae_that_has_encoded(comfy):
    name = "WanUni3CControlnetApply"

    def rewire(wires):
        inputs = {key: make(wires) for key, make in WORKS[name].inputs.items()}
        encoded = wires.graph.add(
            "VAEEncode", pixels=wires.value(rand(9, 144, 112, 3)), vae=inputs["vae"]
        )
        wires.patch(name, **inputs, strength=1.0, start_percent=0.0, end_percent=1.0)
        wires.latent = encoded

    with comfy.like_a_gpu(dynamic_vram=True):
        stock, ours = warm_stock_and_ours(comfy, WORKS[name].scene.but(rewire=rewire), ULYSSES)
    assert relative_error(ours, stock) <= BOUND


@pytest.mark.serverless
@pytest.mark.parametrize("is_merged", [False, True])
def test_under_dynamic_vram_an_fp32_clip_is_rounded_but_not_its_positions(
    comfy, library, is_merged
):
    def workflow(graph, loaders):
        clip = encoders.load(loaders, library, ["clip_l"], form="fp32")
        clip = graph.add("CLIPMergeAdd", clip1=clip, clip2=clip) if is_merged else clip
        encoders.encode(graph, clip, "a red fox")

    with comfy.like_a_gpu(dynamic_vram=True):
        twins.ours(comfy, workflow, None)  # so that stock is warm
        twins.compare(comfy, workflow, cpus(2), bound=0)

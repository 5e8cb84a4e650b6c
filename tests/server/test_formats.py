"""Sharding alone changes no bit, whatever the file's format."""

import itertools
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support import encoders, twins
from support.comfy import BOUND, ULYSSES, UNSPLIT, cpus
from support.families import QWEN, SD3, qwen_controlnet
from support.quantized import LATER_FORMAT, QUANTIZED
from support.scene import FLUX2, WAN
from support.variants import VARIANTS

pytestmark = pytest.mark.serverless

FP8_AND_WIDER = ("bf16", "fp16", "fp8_e4m3fn", "fp8_e5m2", "scaled", "mixed", "mixed_inline")
FORMS = (*FP8_AND_WIDER, *QUANTIZED, "gguf")
DTYPE_FLAGS = {
    "fp32_unet": ["fp8_matrices"],
    "fp64_unet": ["fp8_e4m3fn"],
    "bf16_unet": ["mixed"],
    "fp16_unet+force_fp16": ["fp8_matrices"],
    "fp8_e4m3fn_unet": ["scaled"],
    "fp8_e5m2_unet": ["fp8_e4m3fn"],
    "fp8_e8m0fnu_unet": ["mixed"],
}
"""As ComfyUI's `args` name them, each with the formats that it meets in the default run."""
SPLIT_BOUNDS = {"gguf": 5e-3}
"""Where they are not the usual one."""


def with_adapters(wires):
    wires.model = wires.graph.lora(wires.model, wires.library.adapters(wires.scene.model))


def errors_of(comfy, form, layout, families=(FLUX2, WAN)):
    """For each family, without and with LoRA, LoKr, LoHa and DoRA."""
    graph = Graph()
    for family, rewire in itertools.product(families, (None, with_adapters)):
        oracle = scene = family.but(form=form, rewire=rewire, steps=1)
        if form == "gguf":
            oracle = scene.but(form="gguf_decoded")
        comfy.add_ours(comfy.add_stock(graph, oracle), scene, layout)
    job = comfy.run(graph)
    stock = job.latents[::2]
    ours = job.latents[1::2]
    assert all(relative_error(*stock[at : at + 2]) > 0.1 for at in range(0, len(stock), 2))
    assert "not loaded" not in job.log
    assert "ERROR" not in job.log
    return [*map(relative_error, ours, stock)]


@pytest.mark.by_default(*(f"{form}-{('wan', 'flux2')[n % 2]}" for n, form in enumerate(FORMS)))
@pytest.mark.parametrize("family", [FLUX2, WAN], ids=["flux2", "wan"])
@pytest.mark.parametrize("form", FORMS)
def test_sharding_a_format_changes_no_bit(comfy, form, family):
    assert errors_of(comfy, form, UNSPLIT, [family]) == [0, 0]


@pytest.mark.by_default("fp8_e5m2")
@pytest.mark.parametrize("form", ["fp8_e4m3fn", "fp8_e5m2"])
def test_a_plain_fp8_file_that_is_kept_as_fp8_changes_no_bit(comfy, form):
    families = [family.but(weight_dtype=form) for family in (FLUX2, WAN)]
    assert errors_of(comfy, form, UNSPLIT, families) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("flag", "form"),
    [
        pytest.param(flag, form, marks=() if form in quick else pytest.mark.thorough)
        for flag, quick in DTYPE_FLAGS.items()
        for form in (*FORMS, "fp8_matrices")
        if form != "gguf" and (flag != "fp64_unet" or form in FP8_AND_WIDER)
    ],
)
def test_a_dtype_flag_changes_no_bit_from_stock_under_that_flag(comfy, flag, form):
    # Stock has no rotary embedding in float64.
    family = SD3 if flag == "fp64_unet" else WAN
    with comfy.like_a_gpu(flags=flag.split("+")):
        graph = Graph()
        for rewire in (None, with_adapters):
            scene = family.but(form=form, rewire=rewire, steps=1)
            comfy.add_ours(comfy.add_stock(graph, scene), scene, UNSPLIT)
        latents = comfy.run(graph).latents
    for stock, ours in zip(latents[::2], latents[1::2], strict=True):
        assert stock.isfinite().all()
        assert torch.equal(ours, stock)


@pytest.mark.by_default("fp8_e4m3fn_unet")
@pytest.mark.parametrize("flag", [flag for flag in DTYPE_FLAGS if flag != "fp64_unet"])
def test_gguf_is_never_rounded_to_fp8(comfy, flag):
    scene = WAN.but(form="gguf", rewire=with_adapters, steps=1)
    flags = flag.split("+")
    with comfy.like_a_gpu(flags=[name for name in flags if not name.startswith("fp8")]):
        stock = comfy.stock(scene.but(form="gguf_decoded"))
    with comfy.like_a_gpu(flags=flags):
        job = comfy.ours(scene.but(weight_dtype="fp8_e4m3fn"), UNSPLIT)
    assert torch.equal(job.latent, stock)
    assert "weight_dtype has no effect on a GGUF file" in job.log


@pytest.mark.by_default("mixed", "gguf")
@pytest.mark.every_release
@pytest.mark.parametrize("form", [*FP8_AND_WIDER, "nvfp4", "gguf"])
def test_a_format_works_with_ulysses_on_every_release(comfy, form):
    errors = errors_of(comfy, form, ULYSSES, [WAN])
    assert all(error <= SPLIT_BOUNDS.get(form, BOUND) for error in errors)


@pytest.mark.by_default("nvfp4")
@pytest.mark.workers(3)
@pytest.mark.parametrize("form", FORMS)
def test_a_format_works_with_the_tokens_split_three_ways(comfy, form):
    errors = errors_of(comfy, form, cpus(3, shard=3))
    assert all(error <= SPLIT_BOUNDS.get(form, BOUND) for error in errors)


def test_a_format_that_comfyui_gains_later_changes_no_bit(comfy, library):
    tensors = {}
    for key, tensor in load_file(library.path(library.checkpoint("wan", "int8"))).items():
        if key.endswith("comfy_quant"):
            tensor = torch.tensor(list(b'{"format": "later_int8"}'), dtype=torch.uint8)
        tensors[key.replace("weight_scale", "weight_s_rel")] = tensor
    path = synthetic.save(library.path("later format.safetensors"), tensors)
    scene = WAN.but(model=path.name, steps=1)
    with pytest.raises(JobFailed, match=r"quantization 'later_int8'.*Update ComfyUI"):
        comfy.ours(scene, UNSPLIT)
    with comfy.edited([LATER_FORMAT]):
        assert comfy.compare(scene, UNSPLIT).identical
    assert "missing" not in comfy.inspect(path.name).replace("No scale is missing", "")


def test_a_lora_on_one_fused_layer_of_an_int8_model(comfy, library):
    def lora(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("flux2", 0, "blocks.1.linear1"))

    result = comfy.compare(FLUX2.but(form="int8", rewire=lora), UNSPLIT)
    assert result.identical
    assert relative_error(result.stock, comfy.stock(FLUX2.but(form="int8"))) > 100 * BOUND


def test_a_control_lora_widens_the_input_layer_of_a_gguf_model(comfy):
    scene = VARIANTS["FLUX.1 control LoRA"]
    assert comfy.compare(scene.but(form="gguf"), UNSPLIT, scene.but(form="gguf_decoded")).identical


@pytest.mark.parametrize("loras", [0, 1])
def test_fp8_tensors_stay_fp8_in_a_block_that_is_mostly_wider(comfy, library, loras):
    tensors = load_file(library.path(library.checkpoint("wan", "bf16")))
    narrow = [key for key in tensors if key.endswith("ffn.0.weight")]
    tensors |= {key: tensors[key].to(torch.float8_e4m3fn) for key in narrow}
    tensors |= {key: tensors[key].float() for key in tensors if "norm" in key}
    name = synthetic.save(library.path(f"three-dtypes-{loras}.safetensors"), tensors).name

    def lora(wires):
        if loras:
            wires.model = wires.graph.lora(wires.model, library.lora("wan", 0))

    result = comfy.compare(WAN.but(model=name, rewire=lora), UNSPLIT)
    assert result.identical
    sizes = [t.numel() * (1 if k in narrow else 4) for k, t in tensors.items() if "blocks" in k]
    assert result.call["gathered_bytes"] == pytest.approx(sum(sizes), rel=0.005)


@pytest.mark.by_default("fp8_matrices", "scaled")
@pytest.mark.parametrize("form", ["fp8_e4m3fn", "fp8_matrices", "scaled", "mixed"])
def test_fp8_blocks_are_not_widened(comfy, form):
    comfy.ours(WAN.but(form="fp32"), UNSPLIT)
    wide = comfy.status()["last_call"]["gathered_bytes"]
    comfy.ours(WAN.but(form=form, loras=1), UNSPLIT)
    # An eighth of fp8mixed is bf16, which stock makes fp32 on a CPU.
    limit = 0.36 if form == "mixed" else 0.26
    assert comfy.status()["last_call"]["gathered_bytes"] < limit * wide


def test_one_file_with_two_weight_dtypes_is_two_models(comfy):
    graph = Graph()
    for dtype in ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"):
        scene = WAN.but(form="bf16", weight_dtype=dtype)
        comfy.add_ours(comfy.add_stock(graph, scene), scene, UNSPLIT)
    latents = comfy.run(graph).latents
    assert all(map(torch.equal, latents[::2], latents[1::2]))
    assert not torch.equal(latents[1], latents[3])


@pytest.mark.by_default("1")
@pytest.mark.parametrize("loras", [0, 1])
def test_scales_may_be_bf16_of_one_element(comfy, library, loras):
    tensors = load_file(library.path(library.checkpoint("wan", "mixed_inline")))
    for key in [key for key in tensors if key.endswith("ffn.0.weight_scale")]:
        tensors[key] = tensors[key].bfloat16().reshape(1)
    name = synthetic.save(library.path(f"odd-scales-{loras}.safetensors"), tensors).name

    def lora(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("wan", 0), loras)

    assert comfy.compare(WAN.but(model=name, rewire=lora), UNSPLIT).identical


@pytest.mark.by_default("3")
@pytest.mark.parametrize(
    "workers", [pytest.param(n, marks=pytest.mark.workers(n)) for n in (1, 2, 3)]
)
def test_a_lora_below_one_fp8_step_rounds_as_in_stock(comfy, library, workers):
    def lora(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("wan", 0, "ffn.0", gain=0.005))

    result = comfy.compare(WAN.but(rewire=lora), cpus(workers, replicas=workers, shard=workers))
    assert result.identical
    assert not torch.equal(result.stock, comfy.stock(WAN))


def test_a_file_replaced_under_its_name_gives_the_new_weights(comfy, library):
    target = library.path("replaced.safetensors")
    for seed in (0, 1):
        source = library.checkpoint("wan", "scaled", seed)
        os.replace(shutil.copy(library.path(source), library.path("incoming")), target)
        result = comfy.compare(WAN.but(model=target.name), UNSPLIT, WAN.but(model=source))
        assert result.identical


@pytest.mark.by_default("copy over", "delete")
@pytest.mark.parametrize("change", ["copy over", "truncate", "delete", "rename over"])
def test_a_file_that_changes_between_two_samplers_is_never_blended(comfy, library, change):
    original, other = (library.path(library.checkpoint("wan", "scaled", seed)) for seed in (0, 1))
    target = shutil.copy(original, library.path(f"{change}.safetensors"))

    def second_sampler_with_a_lora(wires):
        wires.latent = wires.sample()
        if wires.scene.model == target.name:
            files = {"target": str(target), "source": str(other)}
            wires.latent = wires.graph.add("ChangeFile", after=wires.latent, how=change, **files)
        wires.model = wires.graph.lora(wires.model, library.lora("wan", 0))

    oracle = WAN.but(rewire=second_sampler_with_a_lora)
    scene = oracle.but(model=target.name)
    if change in ("delete", "rename over"):  # whoever has it open keeps the old contents
        assert comfy.compare(scene, UNSPLIT, oracle).identical
        return
    comfy.ours(WAN, UNSPLIT)
    pids = comfy.pids()
    with pytest.raises(JobFailed, match=f"^{target.name} changed on disk"):
        comfy.ours(scene, UNSPLIT)
    shutil.copy(other, target)
    assert comfy.compare(WAN.but(model=target.name), UNSPLIT, WAN.but(model=other.name)).identical
    assert comfy.pids() == pids


def changing_before_first_use(graph, loaded, how, target, source):
    """The output of a loader, once that has been done to its file."""
    return graph.add("ChangeFile", after=loaded, how=how, target=str(target), source=str(source))


@pytest.mark.by_default("rename over", "truncate")
@pytest.mark.parametrize("change", ["delete", "rename over", "truncate"])
def test_files_that_change_before_the_workers_open_them_are_never_mixed_up(comfy, library, change):
    other = library.path(library.checkpoint("wan", "scaled", 1))
    originals = {
        "diffusion_models": library.checkpoint("wan", "scaled"),
        "text_encoders": encoders.write(library, "clip_l"),
        "vae": library.wan_vae(),
    }
    name = f"early {change}.safetensors"
    for kind, original in originals.items():
        shutil.copy(library.path(original, kind), library.path(name, kind))

    def workflow(graph, loaders):
        def load(node, kind, field, **inputs):
            if not loaders.are_ours:
                return loaders.load(node, **{field: originals[kind]}, **inputs)
            loaded = loaders.load(node, **{field: name}, **inputs)
            return changing_before_first_use(graph, loaded, change, library.path(name, kind), other)

        model = load("UNETLoader", "diffusion_models", "unet_name", weight_dtype="default")
        graph.save(WAN.but(steps=1).sample(graph, library, model, cached=False))
        clip = load("CLIPLoader", "text_encoders", "clip_name", type="stable_diffusion")
        conditioning = graph.add("CLIPTextEncode", clip=clip, text="a fox")
        graph.save(graph.add("TensorsAsLatent", value=conditioning))
        vae = load("VAELoader", "vae", "vae_name")
        graph.save_image(graph.add("VAEDecode", samples=graph.latent((1, 16, 1, 3, 4)), vae=vae))

    comfy.start_workers(2)
    pids = comfy.pids()
    if change == "truncate":
        with pytest.raises(JobFailed, match=f"^{name} changed on disk"):
            twins.ours(comfy, workflow, UNSPLIT)
    else:
        twins.compare(comfy, workflow, UNSPLIT, bound=0)
    assert comfy.pids() == pids


@pytest.mark.parametrize("loader", ["VAELoader", "ShardweaveVAELoader"])
def test_a_vae_whose_file_is_deleted_decodes_in_tiles_as_in_stock(comfy, library, loader):
    target = library.path(f"deleted after {loader}.pt", "vae")
    torch.save(load_file(library.path(library.wan_vae(), "vae")), target)
    graph = Graph()
    inputs = {"tile_size": 64, "overlap": 32, "temporal_size": 12, "temporal_overlap": 4}
    inputs["samples"] = graph.latent((1, 16, 1, 9, 5))
    vae = graph.add("VAELoader", vae_name=library.wan_vae())
    graph.save_image(graph.add("VAEDecodeTiled", vae=vae, **inputs))
    layout = {} if loader == "VAELoader" else {"layout": graph.layout(cpus(2))}
    vae = graph.add(loader, vae_name=target.name, **layout)
    vae = changing_before_first_use(graph, vae, "delete", target, "")
    graph.save_image(graph.add("ShardweaveVAEDecode", vae=vae, **inputs))
    comfy.start_workers(2)
    pids = comfy.pids()
    with comfy.leaving():
        assert torch.equal(*comfy.run(graph).latents)
    assert bool(comfy.left_to_stock()) == (loader == "VAELoader")  # it cannot be read again
    assert not target.exists()
    assert comfy.pids() == pids


def test_a_patch_that_holds_a_vae_keeps_the_file_that_was_loaded(comfy, library):
    target = shutil.copy(library.path(library.wan_vae(), "vae"), library.path("held.sft", "vae"))

    def rewire(wires):
        qwen_controlnet("patch", "ShardweaveVAELoader", size=(64, 48))(wires)
        nodes = wires.graph.nodes.values()
        [loader] = (node for node in nodes if node["class_type"] == "ShardweaveVAELoader")
        loader["inputs"]["vae_name"] = target.name
        wires.model = changing_before_first_use(wires.graph, wires.model, "delete", target, "")

    oracle = QWEN.but(rewire=qwen_controlnet("patch", size=(64, 48)), steps=1)
    assert comfy.compare(oracle.but(rewire=rewire), ULYSSES, oracle).error <= BOUND
    assert not target.exists()


@pytest.mark.every_release
def test_a_lora_of_differences_reaches_the_weights_that_it_does_in_stock(comfy, library):
    """Distilled Wan LoRAs change biases and norms too. Stock passes over `modulation`."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"ffn.0.diff_b": [1024], "norm3.diff": [256], "modulation.diff": [1, 6, 256]}
    tensors = {
        f"diffusion_model.blocks.1.{key}": torch.randn(shape, generator=generator)
        for key, shape in shapes.items()
    }
    name = synthetic.save(library.path("differences.safetensors", "loras"), tensors).name

    def lora(wires):
        wires.model = wires.graph.lora(wires.model, name)

    result = comfy.compare(WAN.but(rewire=lora), UNSPLIT)
    assert result.identical
    assert not torch.equal(result.stock, comfy.stock(WAN))
    assert "diffusion_model.blocks.1.modulation, have no effect" in result.job.log

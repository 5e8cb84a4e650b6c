"""Sharding alone changes no bit, whatever the file's format."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.tools import synthetic
from shardweave.sharding.tools.graph import Graph
from shardweave.sharding.tools.server import JobFailed
from support.comfy import UNSPLIT, cpus
from support.scene import FLUX2, WAN

FORMS = ("bf16", "fp16", "fp8_e4m3fn", "fp8_e5m2", *synthetic.SCALED_FORMATS)


@pytest.mark.every_release
@pytest.mark.parametrize("loras", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_each_format_is_bit_identical(comfy, form, loras):
    scene = (FLUX2 if "mixed" in form else WAN).but(form=form, loras=loras)
    # Stock widens a plain FP8 file unless it is told its type.
    oracle = scene.but(weight_dtype=form) if form.startswith("fp8") else scene
    assert comfy.compare(scene, UNSPLIT, oracle).identical


@pytest.mark.parametrize("form", ["fp8_e4m3fn", "scaled", "mixed"])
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


@pytest.mark.parametrize("loras", [0, 1])
def test_scales_may_be_bf16_of_one_element(comfy, library, loras):
    tensors = load_file(library.path(library.checkpoint("wan", "mixed_inline")))
    for key in [key for key in tensors if key.endswith("ffn.0.weight_scale")]:
        tensors[key] = tensors[key].bfloat16().reshape(1)
    name = synthetic.save(library.path(f"odd-scales-{loras}.safetensors"), tensors).name

    def lora(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("wan", 0), loras)

    assert comfy.compare(WAN.but(model=name, rewire=lora), UNSPLIT).identical


@pytest.mark.parametrize(
    "workers", [pytest.param(n, marks=pytest.mark.workers(n)) for n in (1, 2, 3)]
)
def test_a_lora_below_one_fp8_step_rounds_as_in_stock(comfy, library, workers):
    def lora(wires):
        wires.model = wires.graph.lora(wires.model, library.lora("wan", 0, "ffn.0", gain=0.005))

    result = comfy.compare(WAN.but(rewire=lora), cpus(workers, replicas=workers))
    assert result.identical
    assert not torch.equal(result.stock, comfy.stock(WAN))


def test_a_file_replaced_under_its_name_gives_the_new_weights(comfy, library):
    target = library.path("replaced.safetensors")
    for seed in (0, 1):
        source = library.checkpoint("wan", "scaled", seed)
        os.replace(shutil.copy(library.path(source), library.path("incoming")), target)
        result = comfy.compare(WAN.but(model=target.name), UNSPLIT, WAN.but(model=source))
        assert result.identical


def test_two_chained_models_each_keep_their_own_weights(comfy, library):
    """As Wan 2.2's two experts are used."""
    names = [library.checkpoint("wan", "scaled", seed) for seed in (0, 1)]
    for seed in (1, 2):
        graph = Graph()
        for load in (graph.stock, lambda name, graph=graph: graph.sharded(name, UNSPLIT)):
            prompt, latent = graph.prompt(WAN.prompt, 1), graph.latent(WAN.latent)
            for name, denoise in zip(names, (1.0, 0.5), strict=True):
                model = graph.lora(load(name), library.lora("wan", 0), denoise)
                inputs = {"positive": prompt, "negative": prompt, "latent_image": latent}
                latent = graph.sample(model=model, seed=seed, denoise=denoise, **inputs)
            graph.save(latent)
        assert torch.equal(*comfy.run(graph).latents)


def test_a_bad_file_is_named_and_the_workers_stay(comfy, library):
    comfy.ours(WAN, UNSPLIT)
    pids = comfy.pids()
    whole = library.path(library.checkpoint("wan", "scaled")).read_bytes()
    lora = library.path(library.lora("wan", 0), "loras").read_bytes()
    for name, data, cause in (
        ("cut.safetensors", whole[: len(whole) // 2], "is cut off"),
        ("lora.safetensors", lora, "is not a diffusion model"),
    ):
        library.path(name).write_bytes(data)
        with pytest.raises(JobFailed, match=f"{name} {cause}"):
            comfy.ours(WAN.but(model=name), UNSPLIT)
    assert comfy.pids() == pids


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

"""Files load as people have them, and a bad one is named before any worker is touched."""

import json
import struct

import gguf
import pytest
import torch
from safetensors.torch import load_file, save

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph, randn
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import UNSPLIT
from support.scene import FLUX1, WAN, Scene


def prefixed(tensors):
    return {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}


def test_files_load_as_people_have_them(comfy, library):
    source = library.path(library.checkpoint("wan", "scaled"))
    tensors = load_file(source)
    others = {"vae.decoder.conv1.weight": torch.ones(9), "text_encoders.t5.shared": torch.ones(9)}
    synthetic.save(library.path("prefixed.safetensors"), prefixed(tensors))
    synthetic.save(library.path("all in one.safetensors"), {**prefixed(tensors), **others})
    synthetic.save(library.path("видео/万 2.1/Wan.SafeTensors"), tensors)
    library.path("link.sft").symlink_to(source)
    torch.save(tensors, library.path("pickled.pt"))
    # The library is an extra model path. This is ComfyUI's own folder.
    synthetic.save(comfy.base / "models/unet/own.safetensors", tensors)
    names = ["prefixed.safetensors", "all in one.safetensors", "видео/万 2.1/Wan.SafeTensors"]
    graph = comfy.add_stock(Graph(), WAN.but(steps=1))
    for name in (*names, "link.sft", "pickled.pt", "own.safetensors"):
        comfy.add_ours(graph, WAN.but(model=name, steps=1), UNSPLIT)
    stock, *ours = comfy.run(graph).latents
    assert [torch.equal(latent, stock) for latent in ours] == [True] * 6


def test_a_gguf_file_is_listed_in_a_subfolder_in_any_case(comfy, library):
    library.path("Quants").mkdir()
    library.path("Quants/Wan.GGUF").symlink_to(library.path(library.checkpoint("wan", "gguf")))
    scene = WAN.but(model="Quants/Wan.GGUF")
    assert comfy.compare(scene, UNSPLIT, WAN.but(form="gguf_decoded")).identical


def bad_files(library):
    def read(name, kind="diffusion_models"):
        return library.path(name, kind).read_bytes()

    def changed(change):
        tensors = load_file(library.path(library.checkpoint("wan", "mixed_inline")))
        change(tensors)
        return save(tensors)

    whole = read(library.checkpoint("wan", "scaled"))
    packed = read(library.checkpoint("wan", "gguf"))
    [tensor] = [
        t
        for t in gguf.GGUFReader(library.path(library.checkpoint("wan", "gguf"))).tensors
        if t.tensor_type.name == "Q4_0"
    ][:1]
    at = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])
    future = torch.tensor(list(json.dumps({"format": "fp3"}).encode()), dtype=torch.uint8)
    return {
        "cut.safetensors": (whole[:99999], "is cut off: it has 99,999 of .* Download it again"),
        "cut.gguf": (packed[:99999], "is cut off: it has 99,999 of .* Download it again"),
        "stub.safetensors": (whole[:99], "is cut off inside its header. Download"),
        "empty.safetensors": (b"", "is empty. Download"),
        "zeros.gguf": (bytes(4096), "begins with zeros.* Download"),
        "lfs.safetensors": (
            b"version https://git-lfs.github.com/spec/v1\n",
            "is a Git LFS.*lfs pull",
        ),
        "page.gguf": (b"\n<!DOCTYPE html><html>", "is a saved web page.*link to the file"),
        "denied.safetensors": (b"Entry not found", "holds text.*Entry not found"),
        "absurd.safetensors": (struct.pack("<Q", 1 << 62) + b"{}", "claims.*limit of 100,000,000"),
        "lora.safetensors": (read(library.lora("wan", 0), "loras"), "is a LoRA.*models/loras"),
        "vae.safetensors": (read(library.wan_vae(), "vae"), "is a VAE.*models/vae"),
        "umt5.safetensors": (
            save({"encoder.block.0.layer.0.SelfAttention.q.weight": torch.ones(2, 2)}),
            "is a text encoder.*models/text_encoders",
        ),
        "other.safetensors": (save({"x": torch.ones(1)}), "is not a diffusion model.*Pick another"),
        "future.safetensors": (
            changed(lambda tensors: tensors.update({"blocks.0.ffn.0.comfy_quant": future})),
            "uses the quantization 'fp3'.*Update ComfyUI",
        ),
        "iq4.gguf": (
            packed[:at] + struct.pack("<I", gguf.GGMLQuantizationType.IQ4_NL) + packed[at + 4 :],
            "holds IQ4_NL tensors.*Q8_0",
        ),
        "unscaled.safetensors": (
            changed(lambda tensors: tensors.pop("blocks.0.ffn.0.weight_scale")),
            r"lacks 1 scale.*blocks\.0\.ffn\.0\.weight_scale",
        ),
        "misshapen.safetensors": (
            changed(lambda tensors: tensors.update({"blocks.0.modulation": torch.ones(3)})),
            r"does not fit the model.*blocks\.0\.modulation",
        ),
    }


@pytest.mark.every_release(thorough=True)
def test_a_bad_file_is_named_and_a_loaded_model_stays_usable(comfy, library):
    before = comfy.ours(WAN, UNSPLIT).latent
    pids = comfy.pids()
    models = [held["models"] for held in comfy.probe("holdings")]
    for name, (data, cause) in bad_files(library).items():
        library.path(name).write_bytes(data)
        graph = Graph()
        for model in (library.checkpoint("wan", "scaled"), name):
            graph.add("LoadOnly", model=graph.sharded(model, UNSPLIT))
        with pytest.raises(JobFailed, match=f"^{name} {cause}") as failure:
            comfy.run(graph)
        assert failure.value.details["node_type"] == "ShardweaveLoader"
    assert torch.equal(comfy.ours(WAN, UNSPLIT).latent, before)
    assert (comfy.pids(), [held["models"] for held in comfy.probe("holdings")]) == (pids, models)


@pytest.mark.every_release
@pytest.mark.workers(0)
def test_the_inspector_node_reports_and_starts_nothing(comfy, library):
    report = comfy.inspect(library.checkpoint("flux2", "mixed"))
    for part in ("**FLUX.2**", "`float8_e4m3fn`", "`bfloat16`", "weights fit this machine"):
        assert part in report
    assert comfy.pids() == []


def flux_by_diffusers(diffusers):
    sizes = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(**sizes, joint_attention_dim=512, guidance_embeds=True)
    return model, FLUX1


def sd3_by_diffusers(diffusers):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "caption_projection_dim": 128}
    model = diffusers.SD3Transformer2DModel(**sizes, pos_embed_max_size=16)
    return model, Scene("", "", (1, 16, 8, 8), (1, 7, 4096), {"pooled_output": randn(1, 2048)})


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (flux_by_diffusers, torch.bfloat16),
        (flux_by_diffusers, torch.float8_e4m3fn),
        (sd3_by_diffusers, torch.float16),
    ],
)
def test_a_file_with_diffusers_key_names_gives_stocks_latent(comfy, library, make, dtype):
    """Stock's converter fuses its tensors, and swaps the halves of one in place."""
    import diffusers

    torch.manual_seed(0)
    model, scene = make(diffusers)
    tensors = {key: tensor.to(dtype).contiguous() for key, tensor in model.state_dict().items()}
    path = synthetic.save(library.path(f"{make.__name__}-{dtype}.safetensors"), tensors)
    before = path.read_bytes()
    assert comfy.compare(scene.but(model=path.name), UNSPLIT).identical
    assert path.read_bytes() == before

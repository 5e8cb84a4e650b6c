"""The parallel decoder gives what stock VAE Decode (Tiled) gives."""

import copy
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.changes.verdict import NeedsStock
from shardweave.sharding.loading import stock_vae
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support import vaes
from support.comfy import ULYSSES, cpus, wait_until
from support.scene import WAN

VIDEO = (1, 16, 4, 11, 13)
IMAGE = (2, 128, 5, 7)
LONG = (1, 16, 60, 40, 40)


def decoding(name, shape, kinds, layout=None, change=False):
    graph = Graph()
    if "all_in_one" in name:
        vae = [graph.add("CheckpointLoaderSimple", ckpt_name=name)[0], 2]
    else:
        vae = graph.add("VAELoader", vae_name=name)
    vae = graph.add("ChangedVAE", vae=vae) if change else vae
    inputs = {"samples": graph.latent(shape), "vae": vae, "tile_size": 64, "overlap": 32}
    for kind in kinds:
        more = {"layout": graph.layout(layout)} if layout and kind != "VAEDecodeTiled" else {}
        graph.save_image(graph.add(kind, temporal_size=12, temporal_overlap=4, **inputs, **more))
    return graph


def both(comfy, name, shape, layout=None, change=False):
    job = comfy.run(
        decoding(name, shape, ["VAEDecodeTiled", "ShardweaveVAEDecode"], layout, change)
    )
    assert torch.equal(*job.latents)
    assert job.latent.std() > 0.01
    assert ("decodes on one device" in job.log) == change
    return job


@pytest.mark.serverless
@pytest.mark.by_default("3")
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("workers", [pytest.param(n, marks=pytest.mark.workers(n)) for n in (2, 3)])
def test_wan_and_flux2_decode_as_stock_does(comfy, library, workers):
    both(comfy, library.wan_vae(), VIDEO, cpus(workers))
    both(comfy, vaes.write(library, "flux2"), IMAGE, cpus(workers))
    assert len(comfy.pids()) == workers


@pytest.mark.quick
def test_it_uses_the_samplers_pool_and_leaves_its_model_loaded(comfy, library):
    comfy.ours(WAN, ULYSSES)
    graph = decoding(library.wan_vae(), (1, 16, 1, 4, 4), ["ShardweaveVAEDecode"])
    before = comfy.status()
    comfy.run(comfy.add_ours(graph, WAN, ULYSSES))
    assert comfy.status()["models"] == before["models"]
    assert comfy.pids() == [worker["pid"] for worker in before["workers"]]


def test_a_vae_that_a_node_has_changed_is_decoded_here(comfy, library):
    with comfy.leaving():
        both(comfy, library.wan_vae(), (1, 16, 1, 11, 9), cpus(2), change=True)


def test_an_attribute_that_a_node_has_removed_from_a_vae_counts_as_a_change():
    given = torch.nn.Conv2d(1, 1, 1)
    fresh = copy.deepcopy(given)
    stock_vae._make_alike(given, fresh, [])
    del given.padding_mode
    with pytest.raises(NeedsStock, match="differs from its file"):
        stock_vae._make_alike(given, fresh, [])


@pytest.mark.serverless
def test_a_vae_of_dynamic_vram_counts_as_unchanged(comfy, library):
    name = vaes.write(library, "ltx")  # it has linear layers, which dynamic VRAM builds otherwise
    with comfy.like_a_gpu(dynamic_vram=True):
        job = comfy.run(decoding(name, (1, 128, 1, 2, 2), ["ShardweaveVAEDecode"], cpus(2)))
        assert "VAE decode" in comfy.status()["last_job"]["stages"]
    assert "decodes on one device" not in job.log


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before_torch_1_6"])
def test_a_vae_from_torch_save_is_decoded_on_the_workers(comfy, library, is_zip):
    path = library.path(f"wan-{is_zip}.pt", "vae")
    state = load_file(library.path(library.wan_vae(), "vae"))
    torch.save({"state_dict": state}, path, _use_new_zipfile_serialization=is_zip)
    both(comfy, path.name, (1, 16, 1, 4, 4), cpus(2))


def test_a_checkpoints_vae_is_decoded_on_the_workers(comfy, library):
    parts = {
        "model.diffusion_model.": library.path(library.checkpoint("wan", "bf16")),
        "vae.": library.path(library.wan_vae(), "vae"),
    }
    tensors = {prefix + k: v for prefix, path in parts.items() for k, v in load_file(path).items()}
    synthetic.save(comfy.base / "models/checkpoints/wan_all_in_one.safetensors", tensors)
    both(comfy, "wan_all_in_one.safetensors", (1, 16, 1, 4, 4), cpus(2))


def test_an_idle_model_lends_the_vae_only_what_it_lacks(comfy, library):
    comfy.forget()
    comfy.ours(WAN, ULYSSES)
    held = comfy.status()["workers"][0]["weight_bytes"]
    vae_bytes = library.path(library.wan_vae(), "vae").stat().st_size
    shard_bytes = 16 * 256**2 // 2
    graph = Graph()
    model = graph.sharded(library.checkpoint(WAN.model, WAN.form), ULYSSES)
    latent = WAN.but(latent=(1, 16, 1, 4, 4)).sample(graph, library, model, cached=False)
    inputs = {"tile_size": 64, "overlap": 32, "temporal_size": 12, "temporal_overlap": 4}
    vae = graph.add("VAELoader", vae_name=library.wan_vae())
    graph.save_image(graph.add("ShardweaveVAEDecode", samples=latent, vae=vae, **inputs))
    comfy.probe("limit_memory", room=held + vae_bytes - shard_bytes // 2)
    try:
        comfy.run(graph)
    finally:
        comfy.probe("limit_memory", room=None)
    assert [model["kind"] for model in comfy.status()["models"]] == ["diffusion"]
    for worker in comfy.status()["workers"]:
        assert worker["weight_bytes"] == held
        assert worker["offloaded_bytes"] == pytest.approx(shard_bytes, rel=0.1)


def begin(comfy, library, background):
    both(comfy, library.wan_vae(), (1, 16, 1, 4, 4), cpus(2))
    worker = psutil.Process(comfy.pids()[1])
    start = worker.cpu_times().user
    graph = decoding(library.wan_vae(), LONG, ["ShardweaveVAEDecode"])
    job = background.submit(comfy.run, graph)
    wait_until(lambda: worker.cpu_times().user > start + 1, 120)
    return job


def test_a_cancel_ends_it_and_keeps_the_workers(comfy, library):
    with ThreadPoolExecutor(1) as background:
        job = begin(comfy, library, background)
        pids = comfy.pids()
        began = time.monotonic()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result()
    assert time.monotonic() - began < 10
    both(comfy, library.wan_vae(), (1, 16, 1, 11, 9))
    assert comfy.pids() == pids


@pytest.mark.thorough
def test_a_worker_that_dies_is_named_and_the_next_job_runs(comfy, library):
    with ThreadPoolExecutor(1) as background:
        job = begin(comfy, library, background)
        os.kill(comfy.pids()[1], signal.SIGKILL)
        with pytest.raises(JobFailed, match=r"worker 1, .* died"):
            job.result()
    both(comfy, library.wan_vae(), (1, 16, 1, 11, 9), cpus(2))

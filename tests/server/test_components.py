"""A kind of component that the pack does not know gets all that its own kinds get.

The kind is `custom_nodes/third_kind.py`.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support.comfy import UNSPLIT, cpus, wait_until
from support.scene import WAN

T5 = {
    "d_model": 256, "d_ff": 1024, "d_kv": 64, "num_heads": 4, "num_layers": 4, "vocab_size": 32,
    "dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True, "model_type": "t5",
}  # fmt: skip
FEED_FORWARD_BYTES = 3 * 256 * 1024 * 4


@pytest.fixture(scope="module")
def t5(library):
    shapes = synthetic.shapes_of("comfy.text_encoders.t5.T5", config_dict=T5)
    path = library.folder / "t5.safetensors"
    return synthetic.write_checkpoint(path, shapes, "fp32", config=json.dumps(T5))


def encoding(path, layout, strength=0.0, endless=False, graph=None, after=None):
    graph = graph or Graph()
    encoder = graph.add("ThirdKindLoader", path=str(path), layout=graph.layout(layout))
    nonce = after or graph.value(0)
    inputs = {"encoder": encoder, "strength": strength, "endless": endless, "nonce": nonce}
    node, _ = graph.add("ThirdKindEncode", **inputs)
    return graph.save([node, 0]).save([node, 1])


def kinds(comfy):
    return [model["kind"] for model in comfy.status()["models"]]


@pytest.mark.parametrize(
    ("layout", "where"),
    [
        pytest.param(cpus(2, shard=2), "sharded_blocks", marks=pytest.mark.quick),
        (cpus(2), "whole_blocks"),
        (cpus(2, offload="cpu"), "offloaded_blocks"),
    ],
)
def test_it_is_placed_and_patched_and_gives_stocks_result(comfy, t5, layout, where):
    comfy.forget()
    plain, patched = (comfy.run(encoding(t5, layout, strength)).latents for strength in (0, 0.01))
    assert torch.equal(*plain)
    assert torch.equal(*patched)
    assert relative_error(patched[1], plain[1]) > 0.01
    # Each of the four layers has a list of two blocks: attention, and the feed-forward.
    [model] = comfy.status()["models"]
    assert (model["kind"], model["file"], model[where]) == ("text_encoder", t5.name, 8)
    share = 1 if where == "whole_blocks" else 0.5
    for worker in comfy.status()["workers"]:
        assert worker["weight_bytes"] == pytest.approx(share * t5.stat().st_size, rel=0.02)


def test_it_and_the_diffusion_model_evict_each_other(comfy, t5):
    def sample_then_encode():
        graph = Graph()
        model = graph.sharded(comfy.library.checkpoint(WAN.model, WAN.form), UNSPLIT)
        latent = WAN.but(steps=1).sample(graph, comfy.library, model, cached=False)
        job = comfy.run(encoding(t5, UNSPLIT, graph=graph, after=latent))
        assert torch.equal(*job.latents)
        return job

    comfy.forget()
    sample_then_encode()
    assert kinds(comfy) == ["diffusion", "text_encoder"]
    comfy.forget()
    wait_until(lambda: not kinds(comfy), 30)
    # There is room for the encoder's shards and two gather buffers, and little more.
    size = t5.stat().st_size // 2 + 2 * FEED_FORWARD_BYTES
    comfy.probe("limit_memory", room=int(1.02 * size))
    try:
        sample_then_encode()
        model, encoder = comfy.status()["models"]
        assert (model["device_bytes"], encoder["offloaded_blocks"]) == ([0, 0], 0)
        assert "do not fit" not in sample_then_encode().log
        assert [len(worker["models"]) for worker in comfy.probe("holdings")] == [2, 2]
    finally:
        comfy.probe("limit_memory", room=None)


def test_a_cancel_ends_its_call_and_keeps_the_workers(comfy, t5):
    marker = comfy.base / "running"
    marker.unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as background:
        job = background.submit(comfy.run, encoding(t5, UNSPLIT, endless=True))
        wait_until(lambda: marker.exists() or job.done(), 120)
        pids = comfy.pids()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result(30)
    assert torch.equal(*comfy.run(encoding(t5, UNSPLIT)).latents)
    assert comfy.pids() == pids

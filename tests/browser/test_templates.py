"""The menu command converts official templates and back, and they give stock's results."""

import pytest

from shardweave.sharding.tools.harness.server import relative_error
from support import templates
from support.comfy import BOUND

STAY_STOCK = {"LoraLoader", "LoraLoaderModelOnly", "LatentUpscaleModelLoader"}
SAMPLE = (
    "image_z_image_turbo",
    "video_wan2_2_14B_i2v",
    "hidream_i1_full",
    "flux_schnell",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in SAMPLE else pytest.mark.thorough)
        for name in sorted({*SAMPLE, *templates.with_loaders()})
    ],
)
def test_an_official_template_queues_the_same_there_and_back(front, name):
    front.open(templates.read(name))
    before = front.prompt()
    links = templates.links(front.saved())
    on_opening = set(front.errors)  # the front end's, as where this ComfyUI lacks a node
    assert front.command("Shardweave.ToMultiGPU").startswith("Swapped ")
    after = front.prompt()
    assert after.keys() == before.keys()
    for number, node in before.items():
        kind = node.get("class_type")  # a node that this ComfyUI lacks has none
        assert after[number].get("class_type") == templates.TWINS.get(kind, kind)
        assert after[number]["inputs"] == node["inputs"]
    assert front.command("Shardweave.ToStock").startswith("Swapped ")
    assert front.prompt() == before
    assert templates.links(front.saved()) == links
    front.errors[:] = [e for e in front.errors if e not in on_opening or "hardweave" in e]


@pytest.mark.by_default("image_sdxl_simple")
@pytest.mark.parametrize(
    "name",
    [
        "image_sdxl_simple",
        "video_ltx2_3_i2v",
        pytest.param("video_ltx2_3_t2v", marks=pytest.mark.thorough),  # it writes its prompt
        pytest.param("video_minimax_h3_t2v", marks=pytest.mark.thorough),
    ],
)
def test_an_official_template_converts_and_gives_stocks_result(front, comfy, library, name):
    front.open(templates.read(name))
    before = front.prompt()
    front.command("Shardweave.ToMultiGPU")
    after = front.prompt()
    loaders = {node["class_type"] for node in after.values() if "Loader" in node["class_type"]}
    assert all(kind.startswith("Shardweave") for kind in loaders - STAY_STOCK)
    assert [node["inputs"] for node in after.values()] == [n["inputs"] for n in before.values()]

    stock = comfy.run(templates.runnable(before, library)).latents
    ours = comfy.run(templates.runnable(after, library, "cpu,cpu")).latents
    assert len(ours) == (2 if name.startswith("video") else 1)
    for result, expected in zip(ours, stock, strict=True):
        assert expected.std() > 1e-3
        assert relative_error(result, expected) <= BOUND
    kinds = {model["kind"] for model in comfy.status()["models"]}
    assert kinds == {"diffusion", "text_encoder", "vae"}

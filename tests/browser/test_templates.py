"""The menu command converts an official template, which then gives stock's picture and sound."""

import pytest

from shardweave.sharding.tools.harness.server import relative_error
from support import templates
from support.comfy import BOUND

STAY_STOCK = {"LoraLoader", "LoraLoaderModelOnly", "LatentUpscaleModelLoader"}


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
    front.page.evaluate("app.extensionManager.command.execute('Shardweave.ToMultiGPU')")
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

"""Layers that are split by their features: projections by heads, and what all workers repeat."""

import pytest

from support.comfy import BOUND, RING, ULYSSES, cpus
from support.families import FAMILIES, LEARNED_VARIANTS, PLANNED_VARIANTS, QWEN, h3, require
from support.quantized import QUANTIZED
from support.scene import FLUX2, WAN, other_packs, third_party

SENT = "sending the hidden state"
MIXES = "Something mixes heads"
BY_HEADS = ["FLUX.2 and FLUX.1", "MiniMax H3", "Qwen-Image"]
EVERY_SCENE = {**FAMILIES, **PLANNED_VARIANTS, **LEARNED_VARIANTS}


@pytest.fixture
def costly_link(comfy):
    """The planner then takes whatever sends the fewest bytes."""
    with (
        comfy.setting("shardweave.sharding.planner.costs:_CONTENTION", 1e6),
        comfy.setting("shardweave.sharding.planner.search:TIE", 1),
    ):
        yield


@pytest.fixture
def free_exchange(comfy):
    with comfy.setting("shardweave.sharding.planner.costs:_SHARING_MARGIN", 0):
        yield


@pytest.mark.serverless
@pytest.mark.by_default("3-h3_4_heads-4")
@pytest.mark.parametrize(
    ("workers", "model", "heads"),
    [(2, "h3", 2), pytest.param(3, "h3_4_heads", 4, marks=pytest.mark.workers(3))],
)
def test_the_hidden_state_is_sent_in_place_of_q_k_and_v(comfy, costly_link, workers, model, heads):
    require(comfy, h3())
    result = comfy.compare(h3().but(model=model, loras=1), cpus(workers, ulysses=workers))
    assert result.error <= BOUND
    assert SENT in result.call["reason"]
    assert result.split == "cached."
    tokens = 7 + 2 * 11 + 3 * 5 * 7
    hidden = tokens * 256 * (workers - 1)
    outputs = tokens * heads * 128 * (workers - 1) / workers
    assert result.call["attention_bytes"] == pytest.approx(2 * 4 * (hidden + outputs), rel=0.01)


def test_cards_that_differ_a_little_project_equally_many_heads(comfy, costly_link):
    comfy.start_workers(2)
    comfy.request("/speeds", [15e9, 16e9])
    try:
        result = comfy.compare(QWEN, ULYSSES)
    finally:
        comfy.request("/speeds", [3e10] * 2)
    assert result.error <= BOUND
    assert f"tokens in parts of 15:16, {SENT}" in result.call["reason"]
    assert MIXES not in result.call["reason"]


@pytest.mark.serverless
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name not in BY_HEADS))
        for name in EVERY_SCENE
    ],
)
def test_a_family_is_stocks_with_its_layers_split(comfy, costly_link, free_exchange, name):
    require(comfy, EVERY_SCENE[name])
    result = comfy.compare(EVERY_SCENE[name], ULYSSES)
    assert result.error <= BOUND
    if name in BY_HEADS:
        assert SENT in result.call["reason"]
        assert MIXES not in result.call["reason"]
        assert result.split == "cached."


@pytest.mark.serverless
@pytest.mark.parametrize(
    "form",
    ["gguf", *(pytest.param(form, marks=pytest.mark.thorough) for form in ("bf16", *QUANTIZED))],
)
def test_a_weight_of_any_format_is_cut_by_heads(comfy, costly_link, form):
    """FLUX.2's two single blocks send Q, K and V, which one layer makes with the feed-forward."""
    scene = FLUX2.but(form=form)
    oracle = scene.but(form="gguf_decoded") if form == "gguf" else None
    result = comfy.compare(scene, ULYSSES, oracle)
    assert result.error <= BOUND
    assert result.call["attention_bytes"] == (63 + 512) * 256 * 4 * (2 * 1.5 + 2 * 2)


def test_a_lora_that_is_applied_at_each_use_keeps_its_layers_whole(comfy, costly_link):
    scene = FLUX2.but(form="gguf", loras=1)
    result = comfy.compare(scene, ULYSSES, scene.but(form="gguf_decoded"))
    assert result.error <= BOUND
    assert result.call["attention_bytes"] == (63 + 512) * 256 * 4 * 4 * 2


@pytest.mark.by_default("library", "later")
@pytest.mark.parametrize(
    ("rewire", "mixes"),
    [
        pytest.param(other_packs("kernel_of_a_library"), False, id="library"),
        pytest.param(third_party("sage"), False, id="mixes_tokens"),
        pytest.param(other_packs("kernel_across_heads"), True, id="mixes_heads"),
        pytest.param(other_packs(("override_mixes_later", {"dim": 1})), True, id="later"),
    ],
)
def test_only_a_patch_that_mixes_heads_brings_q_k_and_v_back(comfy, costly_link, rewire, mixes):
    result = comfy.compare(QWEN.but(steps=3, rewire=rewire), ULYSSES)
    assert result.error <= BOUND
    assert (MIXES in result.call["reason"]) == mixes


@pytest.mark.by_default("ring")
@pytest.mark.parametrize("layout", [ULYSSES, RING], ids=["ulysses", "ring"])
def test_workers_share_the_layers_that_project_the_prompt(comfy, layout):
    def token_bytes(margin):
        with comfy.setting("shardweave.sharding.planner.costs:_SHARING_MARGIN", margin):
            result = comfy.compare(WAN.but(prompt=(1, 100, 4096), loras=1), layout)
        assert result.error <= BOUND
        assert result.split == "cached."
        run = comfy.status()["last_run"]
        return run["token_bytes"] / run["calls"]

    keys_and_values = 4 * 2 * 100 * 256 * 4
    assert token_bytes(0) - token_bytes(1e9) == pytest.approx(keys_and_values, rel=0.01)

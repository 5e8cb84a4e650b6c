"""A split model gives stock's latent cached, traced and compiled, and really runs in that form."""

import pytest
import torch

from shardweave.sharding.tools.harness.graph import randn
from support import releases
from support.comfy import RING, ULYSSES, UNSPLIT, cpus
from support.families import (
    CONVOLVING,
    FAMILIES,
    KREA2,
    LEARNED_VARIANTS,
    PLANNED_VARIANTS,
    require,
)
from support.forms import FORMS, assert_ran_in_form, compare_in_form, refusals, total
from support.scene import FLUX2, WAN, other_packs, third_party
from support.splits import split_over

pytestmark = pytest.mark.serverless

SPLIT = [name for name in FAMILIES if name not in CONVOLVING]
BREAKING = {"HiDream": "depends on values", "Hunyuan3D 2.1": "moe_infer", "SeedVR2": "windows"}
"""The families whose blocks Dynamo cannot trace whole, since values set the sizes of their tensors,
and a word of its reason. They run cached, and are compiled in pieces."""
THREE_STEPS = WAN.but(steps=3)


@pytest.mark.by_default(
    "Wan-ring-cached",
    "FLUX.2 and FLUX.1-ulysses-traced",
    "MiniMax H3-ring-traced",
    "Krea 2-ulysses-compiled",
)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("degree", ["ulysses", "ring"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_family_is_stocks_with_sharded_fp8_weights_and_a_lora(comfy, name, degree, form):
    # A compiled segment's first use only compares it, and may come as late as the third step.
    scene = FAMILIES[name].but(loras=1, steps=4 if form == "compiled" else 3)
    require(comfy, scene)
    result, workers = compare_in_form(comfy, scene, split_over(2, degree), form)
    assert result.degrees == {degree: 2}
    assert result.call["gathered_bytes"] > 0
    if form == "traced" and name in BREAKING:
        assert BREAKING[name] in str(workers[0][-1]["breaks"])
        assert refusals(workers) == []
        assert all(total(reports[-1:])["replayed"] for reports in workers)
    else:
        assert_ran_in_form(workers, form)
        assert result.split.startswith(form)


@pytest.mark.thorough
@pytest.mark.workers(3)
@pytest.mark.parametrize("name", {**PLANNED_VARIANTS, **LEARNED_VARIANTS})
def test_a_variant_is_stocks_compiled_on_three_workers(comfy, name):
    scene = {**PLANNED_VARIANTS, **LEARNED_VARIANTS}[name].but(steps=4)
    require(comfy, scene)
    _, workers = compare_in_form(comfy, scene, split_over(3, "ulysses"), "compiled")
    assert_ran_in_form(workers, "compiled")


@pytest.mark.thorough
@pytest.mark.parametrize("layout", [ULYSSES, RING], ids=["ulysses", "ring"])
@pytest.mark.parametrize("name", ["Wan", "FLUX.2 and FLUX.1", "Krea 2", "MiniMax H3"])
def test_inductor_compiles_a_split_family(comfy, name, layout):
    scene = FAMILIES[name].but(loras=1, steps=3)
    _, workers = compare_in_form(comfy, scene, layout, "compiled", backend="inductor")
    assert_ran_in_form(workers, "compiled")


@pytest.mark.by_default("BY_A_FLAG-traced", "BY_A_VALUE-traced", "BY_A_VALUE-compiled")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("edits", ["BY_A_FLAG", "BY_A_VALUE", "IN_A_LATE_BLOCK"])
def test_a_block_that_mixes_tokens_from_a_later_step_on_is_stocks(comfy, edits, form):
    with comfy.edited(getattr(releases, f"MIXING_{edits}")):
        result, workers = compare_in_form(comfy, WAN.but(steps=5), ULYSSES, form)
    assert "roll in blocks." in result.split
    # Dynamo cannot trace a block whole that branches on a value.
    assert_ran_in_form(workers, "cached" if (edits, form) == ("BY_A_VALUE", "traced") else form)


def test_a_trace_whose_result_is_not_the_blocks_is_never_used(comfy):
    with comfy.edited(releases.OTHERWISE_UNDER_DYNAMO):
        result, workers = compare_in_form(comfy, THREE_STEPS, ULYSSES, "traced")
    assert result.split == "cached."
    assert set(refusals(workers)) == {"a block's trace: its result is not the block's"}
    assert not any(total(reports)["traced"] for reports in workers)


def test_a_trace_that_is_refused_leaves_no_mark_on_the_blocks_inputs(comfy):
    with comfy.edited(releases.UNRECORDABLE_WRITER):
        assert compare_in_form(comfy, THREE_STEPS, ULYSSES, "traced")[0].split == "cached."


def test_checking_a_trace_repeats_nothing_that_a_block_does_to_its_state(comfy):
    with comfy.edited(releases.STATE_IN_A_BLOCK):
        _, workers = compare_in_form(comfy, WAN.but(steps=4), ULYSSES, "traced")
    assert_ran_in_form(workers, "traced")


@pytest.mark.parametrize(
    ("backend", "cause"), [("doubling", "another result"), ("failing", "no compiler here")]
)
@pytest.mark.by_default("doubling-another result")
def test_a_back_end_that_is_wrong_or_fails_costs_a_notice(comfy, backend, cause):
    comfy.start_workers(2)
    comfy.probe("add_faulty_back_ends")
    _, workers = compare_in_form(comfy, THREE_STEPS, ULYSSES, "compiled", backend)
    assert all(cause in refusal for refusal in refusals(workers))
    [notice] = comfy.status()["notices"]
    assert cause in notice["details"]


@pytest.mark.by_default("flux2-traced")
@pytest.mark.parametrize("form", ["traced", "compiled"])
@pytest.mark.parametrize("scene", [WAN, FLUX2, KREA2], ids=lambda scene: scene.model)
def test_a_new_size_or_prompt_is_not_traced_again(comfy, scene, form):
    def sized(number):
        *leading, height, width = scene.latent
        latent = (*leading, height + 4 * number, width + 2 * number)
        return scene.but(latent=latent, prompt=(1, 13 + 4 * number, scene.prompt[-1]))

    graphs = []
    for number in range(5):
        job = sized(number).but(steps=3 + number // 4)
        assert_ran_in_form(compare_in_form(comfy, job, ULYSSES, form)[1], form)
        graphs.append(comfy.probe("compiled_graphs"))
    assert graphs[2] == graphs[3] == graphs[4]


@pytest.mark.by_default("traced-None")
@pytest.mark.parametrize(
    ("form", "patch"), [("traced", None), ("compiled", None), ("compiled", "sage")]
)
def test_dynamo_keeps_no_unloaded_model_alive(comfy, form, patch):
    comfy.start_workers(2)
    comfy.forget()
    comfy.ours(FLUX2.but(steps=1), ULYSSES)
    before = comfy.probe("live_blocks")
    scene = THREE_STEPS.but(rewire=patch and third_party(patch))
    assert_ran_in_form(compare_in_form(comfy, scene, ULYSSES, form)[1], form)
    assert comfy.probe("live_blocks") > before
    comfy.forget()
    comfy.ours(FLUX2.but(steps=1), ULYSSES)
    assert comfy.probe("live_blocks") == before


@pytest.mark.thorough
@pytest.mark.parametrize(
    "patch",
    ["hooks", "chunked_feed_forward", "forward_of_a_class", "function_of_a_file", "other_classes"],
)
@pytest.mark.parametrize("layout", [ULYSSES, UNSPLIT], ids=["split", "unsplit"])
def test_a_later_jobs_patch_is_not_lost_in_an_earlier_trace(comfy, layout, patch):
    for patches in ([], ["counts_calls"], ["counts_calls", patch], ["counts_calls"], []):
        compare_in_form(comfy, THREE_STEPS.but(rewire=other_packs(*patches)), layout, "compiled")


PATCHES = {
    "sage": third_party("sage"),
    "by position": third_party("attention_by_position"),
    "block forward": third_party("block_forward"),
    "three": other_packs("kernel_of_a_library", "chunked_feed_forward", "negative_guidance"),
    **{
        name: other_packs(name)
        for name in (
            "counting_kernel",
            "kernel_across_heads",
            "kernel_across_queries",
            "library_in_a_block",
            "class_of_a_library",
            "hooks",
            "shared_state",
        )
    },
}


@pytest.mark.by_default("counting_kernel-replicas")
@pytest.mark.parametrize(
    ("layout", "degrees"),
    [
        pytest.param(RING, {"ring": 2}, id="ring"),
        pytest.param(UNSPLIT, {"replicas": 2}, id="replicas"),
        pytest.param(
            cpus(4, replicas=2, ulysses=2),
            {"replicas": 2, "ulysses": 2},
            marks=pytest.mark.workers(4),
            id="both",
        ),
    ],
)
@pytest.mark.parametrize("patch", PATCHES)
def test_blocks_are_compiled_under_a_patch(comfy, patch, layout, degrees):
    comfy.forget()  # or stock's patch would go on from its state in the last case
    scene = THREE_STEPS.but(cfg=3.0, rewire=PATCHES[patch])
    result, workers = compare_in_form(comfy, scene, layout, "compiled")
    assert result.degrees == degrees
    assert_ran_in_form(workers, "compiled")


@pytest.mark.thorough
@pytest.mark.workers(4)
@pytest.mark.parametrize("form", ["traced", "compiled"])
def test_replicas_with_unlike_prompts_each_trace_their_own(comfy, form):
    def rewire(wires):
        wires.negative = wires.value([[randn(1, 520, FLUX2.prompt[-1]), {}]])

    scene = FLUX2.but(cfg=3.0, steps=4, rewire=rewire)
    result, workers = compare_in_form(comfy, scene, cpus(4, replicas=2, ulysses=2, shard=4), form)
    assert result.degrees == {"replicas": 2, "ulysses": 2}
    assert_ran_in_form(workers, form)


@pytest.mark.thorough
def test_nan_in_the_latent_is_no_reason_to_refuse_a_trace(comfy):
    def with_nan(wires):
        values = torch.full(WAN.latent, torch.nan).tolist()
        wires.latent = wires.value({"samples": {"tensor": values}})
        wires.patch("CompileWith", backend="aot_eager")

    comfy.forget()
    assert comfy.ours(THREE_STEPS.but(rewire=with_nan), ULYSSES).latent.isnan().all()
    assert comfy.status()["last_call"]["reason"].endswith("The split is compiled.")

"""Compiled blocks are split by a written plan, once it has passed a trial against the learned one.

The workers only pretend to compile here, since that would take minutes.
"""

import pytest
import torch

from support import releases
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT
from support.families import AURA, PLANNED, PLANNED_VARIANTS
from support.scene import FLUX2, WAN, other_packs, third_party
from support.splits import on_each_split, split_over
from support.variants import VARIANTS

WRITTEN = "written, and passed its trial."
SCENES = {"FLUX.2": FLUX2, "Wan": WAN, **PLANNED, **PLANNED_VARIANTS, **VARIANTS}
del SCENES["Qwen-Image patch ControlNet"]  # it is handed the tokens
ONE_OF_EACH_MODULE = [
    "FLUX.2", "Wan", "LTX-2", "Z-Image", "Qwen-Image", "Chroma", "HunyuanVideo", "Kandinsky 5",
    "ERNIE", "Cosmos Predict2",
]  # fmt: skip

pytestmark = pytest.mark.serverless


@pytest.fixture(autouse=True)
def pretending(comfy, request):
    workers = request.node.get_closest_marker("workers")
    comfy.start_workers(workers.args[0] if workers else 2)
    comfy.probe("compile_quickly", how="not at all")
    yield
    comfy.probe("compile_quickly", how="in full")


def compare_compiled(comfy, scene, layout=ULYSSES):
    def rewire(wires):
        wires.patch("TorchCompileModel", backend="inductor")
        return scene.rewire and scene.rewire(wires)

    result = comfy.compare(scene.but(rewire=rewire), layout, oracle=scene)
    assert result.error <= BOUND
    return result


@on_each_split(SCENES, ONE_OF_EACH_MODULE)
def test_a_written_plan_is_stocks_under_ulysses_and_ring(comfy, name, workers, degree):
    result = compare_compiled(comfy, SCENES[name], split_over(workers, degree))
    assert result.degrees == {degree: workers}
    assert result.plan == WRITTEN


@pytest.mark.by_default("right-None", "mixing_between_blocks-its result differs")
@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ("right", None),
        ("renamed_list", "has no attribute 'layers'"),
        ("new_argument", "got an argument global_cond, which the plan does not know"),
        ("moved_attention", "0 times, where the plan expects once"),
        ("mixing_between_blocks", "its result differs"),
    ],
)
def test_another_packs_plan_is_used_or_gives_way_to_a_learned_one(comfy, plan, cause):
    comfy.request(f"/plan/{plan}", {})
    comfy.forget()
    try:
        result = compare_compiled(comfy, AURA)
    finally:
        comfy.request("/plan/none", {})
        comfy.forget()
    assert result.degrees == {"ulysses": 2}
    assert result.plan == ("learned." if cause else WRITTEN)
    assert result.job.log.count("does not fit this ComfyUI") == bool(cause)
    assert (cause or "") in result.job.log


@pytest.mark.by_default("mixing_in_a_late_block")
@pytest.mark.parametrize(
    "edits",
    [
        "RENAMED_ARGUMENT",
        "NEW_ARGUMENT",
        "MIXING_IN_A_LATE_BLOCK",
        "MIXING_BETWEEN_BLOCKS",
        "MIXING_AT_A_LATER_STEP",
    ],
    ids=str.lower,
)
def test_after_an_edit_of_the_source_the_tokens_are_still_split(comfy, edits):
    if edits == "MIXING_AT_A_LATER_STEP":
        comfy.probe("compile_quickly", how="by tracing")
    with comfy.edited(getattr(releases, edits)):
        result = compare_compiled(comfy, WAN.but(steps=3))
    assert result.degrees == {"ulysses": 2}
    assert result.plan.startswith("learned")
    assert "The blocks are split but not compiled" in result.job.log


def test_a_patch_that_is_handed_the_tokens_keeps_the_learned_plan(comfy):
    result = compare_compiled(comfy, WAN.but(rewire=third_party("block_forward")))
    assert result.plan.startswith("learned")
    [notice] = comfy.status()["notices"]
    assert notice["cause"].startswith("ThirdPartyPatch")
    assert "not compiled" in notice["slowdown"]


@pytest.mark.by_default("rewire")
@pytest.mark.parametrize("patch", [third_party("sage"), other_packs("kernel_of_a_library")])
def test_an_override_that_swaps_the_kernel_keeps_the_written_plan_and_ring(comfy, patch):
    for degree, layout in (("ulysses", ULYSSES), ("ring", RING)):
        result = compare_compiled(comfy, WAN.but(rewire=patch), layout)
        assert (result.plan, result.degrees) == (WRITTEN, {degree: 2})
        assert comfy.status()["notices"] == []


@pytest.mark.by_default("kernel_across_queries")
@pytest.mark.parametrize(
    "patch",
    [
        "kernel_across_heads",
        "kernel_across_queries",
        ("override_mixes_later", {"dim": 1}),
        ("override_mixes_later", {"dim": 2}),
    ],
    ids=str,
)
def test_an_override_sees_all_heads_and_tokens_under_the_written_plan(comfy, patch):
    comfy.forget()
    result = compare_compiled(comfy, WAN.but(steps=3, rewire=other_packs(patch)))
    assert result.plan.startswith(WRITTEN[:-1])


def test_torch_compiles_the_blocks_around_an_override_that_mixes_heads(comfy):
    comfy.probe("compile_quickly", how="by tracing")
    comfy.forget()
    result = compare_compiled(comfy, WAN.but(steps=3, rewire=other_packs("kernel_across_heads")))
    assert result.plan.startswith(WRITTEN[:-1])


@pytest.mark.by_default("LTX-2 with a guide")
@pytest.mark.parametrize("name", SCENES)
def test_an_override_by_position_is_stocks_under_every_written_plan(comfy, name):
    scene = SCENES[name]

    def rewire(wires):
        third_party("attention_by_position")(wires)
        return scene.rewire and scene.rewire(wires)

    result = compare_compiled(comfy, scene.but(cfg=1.0, steps=2, rewire=rewire))
    assert result.plan.startswith(WRITTEN[:-1])


def test_a_patch_that_keeps_state_runs_once_for_each_call_and_keeps_the_learned_plan(comfy):
    comfy.forget()
    result = compare_compiled(comfy, WAN.but(steps=3, rewire=other_packs("counting_kernel")))
    assert result.plan.startswith("learned")
    [notice] = comfy.status()["notices"]
    assert "keeps state" in notice["slowdown"]


def test_under_a_patch_the_plans_result_is_compared_too(comfy):
    """The block scales each token by its place, which takes no gather and makes no NaN."""
    with comfy.edited(releases.BY_PLACE_IN_A_BLOCK):
        result = compare_compiled(comfy, WAN.but(steps=2, rewire=third_party("sage")))
    assert result.plan.startswith("learned")
    assert "its result differs" in result.job.log


@pytest.mark.parametrize(
    "patch",
    [
        third_party("sage"),
        pytest.param(
            lambda wires: wires.patch("SplittingPatch", patch="counts_later"),
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["no state", "state"],
)
def test_under_a_patch_a_block_that_mixes_tokens_from_a_later_step_on_is_noticed(comfy, patch):
    comfy.probe("compile_quickly", how="by tracing")
    with comfy.edited(releases.MIXING_AT_A_LATER_STEP):
        for _ in range(2):  # torch keeps what it has compiled, also for a model that is loaded anew
            result = compare_compiled(comfy, WAN.but(steps=3, rewire=patch))
            assert result.plan.startswith("learned")
            comfy.forget()


def test_compiled_blocks_keep_the_rows_together_under_a_patch_and_a_notice_says_so(comfy):
    result = compare_compiled(comfy, WAN.but(cfg=3.0, rewire=third_party("sage")), UNSPLIT)
    assert result.degrees == {}
    [notice] = comfy.status()["notices"]
    assert notice["cause"].startswith("ThirdPartyPatch")
    assert "compiled blocks cannot share" in notice["slowdown"]


def test_nan_in_the_input_latent_is_not_blamed_on_the_plan(comfy):
    def with_nan(wires):
        wires.patch("TorchCompileModel", backend="inductor")
        wires.latent = wires.value(
            {"samples": {"tensor": torch.full(WAN.latent, torch.nan).tolist()}}
        )

    comfy.forget()
    job = comfy.ours(WAN.but(rewire=with_nan), ULYSSES)
    assert job.latent.isnan().all()
    assert "does not fit this ComfyUI" not in job.log

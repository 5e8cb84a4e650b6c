"""Every diffusion model loads. With a plan its tokens are split, and without one its rows."""

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support.comfy import BOUND, ULYSSES, UNSPLIT, cpus
from support.families import AURA, PLANNED, PLANNED_VARIANTS, QWEN, UNPLANNED
from support.scene import third_party

SCENES = {**PLANNED, **PLANNED_VARIANTS}


def on(workers, name):
    rare = [pytest.mark.thorough] * (workers == 3 and name in PLANNED_VARIANTS)
    return pytest.param(workers, name, marks=[pytest.mark.workers(workers), *rare])


@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize(("workers", "name"), [on(n, name) for n in (2, 3) for name in SCENES])
def test_a_family_is_stocks_under_ulysses_and_ring(comfy, workers, name):
    for degree in ("ulysses", "ring"):
        result = comfy.compare(SCENES[name], cpus(workers, shard=workers, **{degree: workers}))
        assert result.error <= BOUND
        assert result.degrees == {degree: workers}
        assert result.call["gathered_bytes"] > 0


@pytest.mark.parametrize("name", ["LTX-2", "Z-Image", "Cosmos"])
def test_a_family_is_stocks_with_cfg_on_two_replicas(comfy, name):
    result = comfy.compare(PLANNED[name].but(cfg=3.0), UNSPLIT)
    assert result.error <= BOUND
    assert result.degrees == {"replicas": 2}


def test_the_variants_differ_from_the_plain_model(comfy):
    plain = comfy.stock(QWEN)
    for name, scene in PLANNED_VARIANTS.items():
        if name.startswith("Qwen"):
            assert relative_error(comfy.stock(scene), plain) > 10 * BOUND, name
    guided = PLANNED_VARIANTS["LTX-Video with a guide"]
    unmasked = guided.but(conditions={**guided.conditions, "guide_attention_entries": None})
    assert relative_error(comfy.stock(guided), comfy.stock(unmasked)) > 10 * BOUND


def test_repeated_heads_of_keys_and_values_are_sent_once(comfy):
    comfy.ours(PLANNED["Lumina 2"], ULYSSES)
    tokens = 63 + 2 * (63 + 7)
    heads = 2 * 6 + 2 * 2  # queries and outputs, keys and values
    assert comfy.status()["last_call"]["attention_bytes"] == tokens * heads * 48 * 4 // 2


@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("name", UNPLANNED)
def test_a_model_with_no_plan_shards_its_weights_and_splits_its_rows(comfy, name):
    scene = UNPLANNED[name].but(loras=1)
    comfy.forget()
    result = comfy.compare(scene, ULYSSES)
    assert result.identical
    assert result.degrees == {}
    assert "there is no plan for" in result.job.log
    [model] = comfy.status()["models"]
    assert result.call["gathered_bytes"] > 0.7 * model["device_bytes"][0]
    result = comfy.compare(scene.but(cfg=3.0), ULYSSES)
    assert result.error <= BOUND
    assert result.degrees == {"replicas": 2}


def test_a_unets_own_patches_are_honoured_or_refused(comfy):
    def patched(kind, **inputs):
        return UNPLANNED["SDXL"].but(cfg=3.0, rewire=lambda wires: wires.patch(kind, **inputs))

    assert comfy.compare(patched("FreeU_V2", b1=1.3, b2=1.4, s1=0.9, s2=0.2), UNSPLIT).identical
    # Its own extra call has the patch. The usual one has none, and is split by rows.
    assert comfy.compare(patched("PerturbedAttentionGuidance", scale=3.0), UNSPLIT).error <= BOUND
    with pytest.raises(JobFailed, match="Self-Attention Guidance reads attention maps"):
        comfy.ours(patched("SelfAttentionGuidance", scale=0.5, blur_sigma=2.0), UNSPLIT)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ("right", None),
        ("renamed_list", "has no attribute 'layers'"),
        ("new_argument", "got an argument global_cond, which the plan does not know"),
        ("moved_attention", "0 times, where the plan expects once"),
        ("mixing_between_blocks", "the result holds NaN"),
    ],
)
def test_another_packs_plan_is_used_or_falls_back_where_it_does_not_fit(comfy, plan, cause):
    comfy.request(f"/plan/{plan}", {})
    comfy.forget()
    result = comfy.compare(AURA, ULYSSES)
    assert result.error <= BOUND
    assert result.degrees == ({} if cause else {"ulysses": 2})
    assert result.job.log.count("does not fit this ComfyUI") == bool(cause)
    assert (cause or "") in result.job.log


def test_a_call_with_a_patch_is_not_run_twice(comfy):
    comfy.request("/plan/new_argument", {})
    comfy.forget()
    with pytest.raises(JobFailed, match=r"does not behave as its plan says.*ulysses=1"):
        comfy.run(comfy.add_ours(Graph(), AURA.but(rewire=third_party("sage")), ULYSSES))

"""A later ComfyUI changes a model's source. The latent stays stock's, and the tokens split."""

import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.server import relative_error
from support import releases
from support.comfy import BOUND, RING, ULYSSES
from support.scene import WAN, third_party

SCENE = WAN.but(steps=3)


def compare_edited(comfy, edits, scene=SCENE):
    """Returns what the last call says of its plan, and how far the edits moved stock's latent."""
    before = comfy.stock(SCENE)
    with comfy.edited(edits):
        for layout in (RING, ULYSSES):
            result = comfy.compare(scene, layout)
            assert result.error <= BOUND
            assert result.call["ulysses"] * result.call["ring"] == 2
    return result.split, relative_error(result.stock, before)


def test_a_renamed_argument_keeps_the_split(comfy):
    assert compare_edited(comfy, releases.RENAMED_ARGUMENT) == ("cached.", 0)


@pytest.mark.by_default("MIXING_BY_A_FLAG-in blocks.0-4 times")
@pytest.mark.parametrize(
    ("edits", "place", "times"),
    [
        ("MIXING_IN_A_LATE_BLOCK", "in blocks.2", "once"),
        ("MIXING_BETWEEN_BLOCKS", "after blocks.1", "once"),
        ("MIXING_BY_A_FLAG", "in blocks.0", "4 times"),
    ],
)
def test_tokens_are_gathered_just_where_an_edit_mixes_them(comfy, edits, place, times):
    plan, change = compare_edited(comfy, getattr(releases, edits))
    assert plan == f"cached: roll {place} needs all tokens, which are gathered {times} a call."
    assert change > 10 * BOUND


@pytest.mark.by_default("BLOCKS_IN_THE_PREPARATION")
@pytest.mark.parametrize("edits", ["NEW_ARGUMENT", "PREFIX_CACHE", "BLOCKS_IN_THE_PREPARATION"])
def test_an_edit_that_mixes_no_tokens_keeps_the_split(comfy, edits):
    plan, change = compare_edited(comfy, getattr(releases, edits))
    assert plan == "cached."
    assert change > 10 * BOUND


def test_a_models_cache_starts_empty_in_each_run(comfy):
    with comfy.edited(releases.PREFIX_CACHE):
        for seed in (1, 2):
            assert comfy.compare(SCENE.but(seed=seed), ULYSSES).error <= BOUND


def test_the_attention_kernel_that_a_file_names_runs(comfy, library):
    tensors = load_file(library.path(library.checkpoint("wan", "scaled")))
    name = torch.tensor(list(b"centred_keys"), dtype=torch.uint8)
    tensors["blocks.1.self_attn.choice.config"] = name
    file = synthetic.save(library.path("wan-with-a-kernel.safetensors"), tensors).name
    plan, change = compare_edited(comfy, releases.CHOSEN_KERNELS, SCENE.but(model=file))
    assert plan == "cached."
    assert change > 10 * BOUND


def test_the_attention_kernel_that_a_lora_names_runs_and_leaves_the_rows_free(comfy):
    scene = SCENE.but(rewire=third_party("chooses_a_kernel"))
    plan, change = compare_edited(comfy, releases.CHOSEN_KERNELS, scene)
    assert plan == "cached."
    assert change > 10 * BOUND
    with comfy.edited(releases.CHOSEN_KERNELS):
        result = comfy.compare(scene.but(cfg=3.0), None)
    assert result.error <= BOUND
    assert result.degrees == {"replicas": 2}

"""Wherever stock has a compiled kernel, the workers run it too, on their own tokens.

The kernels are those of `support/libraries/kernel_lane`, which take memory as the real ones do.
"""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support import releases
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT
from support.families import h3, require, tracks
from support.forms import assert_ran_in_form, compare_in_form, refusals, tracing
from support.scene import WAN
from support.splits import split_over

pytestmark = pytest.mark.serverless

H3 = h3().but(model="h3_for_kernels", steps=3)
FP16 = {"kernels": True, "compute": "float16", "fp16_accumulation": True, "flags": ["fp16_unet"]}
KERNELS = {
    "int8": "int8_linear",
    "int8_convrot": "int8_linear",
    "w4a8": "grouped_int8_linear",
    "w6a8": "grouped_int8_linear",
}


def assert_all_ran(comfy, kernel):
    for calls in comfy.probe("kernel_calls"):
        assert calls.get(kernel), calls
        assert "unaligned" not in calls


@pytest.mark.by_default("int8_convrot-traced-ulysses", "w4a8-cached-ring")
@pytest.mark.parametrize("layout", [ULYSSES, RING], ids=["ulysses", "ring"])
@pytest.mark.parametrize("form", ["cached", "traced", "compiled"])
@pytest.mark.parametrize("weights", KERNELS)
def test_an_integer_kernel_that_takes_the_activation_gathers_nothing(comfy, weights, form, layout):
    require(comfy, h3())
    with comfy.like_a_gpu(kernels=True):
        result, workers = compare_in_form(comfy, H3.but(form=weights, loras=1), layout, form)
        assert_all_ran(comfy, KERNELS[weights])
    assert result.split == f"{form}."
    assert_ran_in_form(workers, form)


@pytest.mark.by_default("gguf-unsplit", "fp8_e4m3fn-split")
@pytest.mark.parametrize("layout", [UNSPLIT, ULYSSES], ids=["unsplit", "split"])
@pytest.mark.parametrize("weights", ["gguf", "fp8_e4m3fn", "fp16"])
def test_fp16_accumulation_takes_a_weight_that_is_decoded_for_each_use(comfy, weights, layout):
    scene = WAN.but(form=weights, steps=1)
    oracle = scene.but(form="gguf_decoded") if weights == "gguf" else scene
    with comfy.like_a_gpu(**FP16), comfy.edited(releases.FUSED_FEED_FORWARD):
        result = comfy.compare(scene, layout, oracle)
        [calls, *_] = comfy.probe("kernel_calls")
    assert calls["fp16_linear"] == 4
    assert result.identical
    assert layout is UNSPLIT or result.split == "cached."


@pytest.mark.thorough
@pytest.mark.parametrize("weights", ["fp8_e4m3fn", "gguf"])
def test_a_block_that_accumulates_in_fp16_is_traced(comfy, weights):
    scene = WAN.but(form=weights, steps=3)
    with comfy.like_a_gpu(**FP16), comfy.edited(releases.FUSED_FEED_FORWARD), tracing(comfy):
        comfy.probe("split_reports")
        traced = comfy.ours(scene, ULYSSES).latent
        assert_ran_in_form(comfy.probe("split_reports"), "traced")
        assert_all_ran(comfy, "fp16_linear")
        assert torch.equal(traced, comfy.ours(scene, UNSPLIT).latent)


@pytest.mark.by_default("w4a8-FUSED_RESIDUAL-grouped_int8_linear")
@pytest.mark.parametrize(
    ("weights", "edits", "kernel"),
    [
        ("w4a8", "FUSED_RESIDUAL", "grouped_int8_linear"),
        ("int8", "FUSED_RESIDUAL", "int8_linear"),
        ("nvfp4", "FUSED_FEED_FORWARD", "quantize_nvfp4"),
    ],
)
def test_a_kernel_with_more_to_fold_in_gathers_nothing_either(comfy, weights, edits, kernel):
    with (
        comfy.like_a_gpu(kernels=True, nvfp4_matmul=True),
        comfy.edited(getattr(releases, edits)),
    ):
        result = comfy.compare(WAN.but(form=weights, steps=1), ULYSSES)
        assert_all_ran(comfy, kernel)
    assert result.error <= BOUND
    assert result.split == "cached."


def test_a_hook_on_a_layer_that_takes_an_activation_sees_all_tokens(comfy):
    with comfy.like_a_gpu(kernels=True), comfy.edited(releases.HOOKED_FEED_FORWARD):
        result = comfy.compare(WAN.but(steps=1), ULYSSES)
    assert result.error <= BOUND
    assert "roll in blocks.0" in result.split


# The lane can fail. Only new workers are rid of the planted fault.


def test_the_lane_finds_a_weight_with_no_address(comfy):
    with comfy.like_a_gpu(**FP16), comfy.edited(releases.FUSED_FEED_FORWARD):
        comfy.probe("remove_addresses", kind="tensors.encoded:Encoded")
        with pytest.raises(JobFailed, match="null pointer, from a tensor of the class Encoded"):
            comfy.ours(WAN.but(form="fp8_e4m3fn", steps=1), UNSPLIT)
    comfy.request("/shardweave/free", {})


def test_the_lane_finds_a_split_tensor_that_reaches_a_kernel(comfy):
    scene = WAN.but(form="int8", steps=1)
    with comfy.like_a_gpu(kernels=True), comfy.edited(releases.FUSED_FEED_FORWARD):
        comfy.probe("overlook_kernels")
        try:
            result = comfy.compare(scene, ULYSSES)
        finally:
            comfy.probe("remove_addresses", kind="split.tensor:SplitTensor")
            with pytest.raises(JobFailed, match="null pointer, from a tensor of the class Split"):
                comfy.ours(scene, ULYSSES)
    comfy.request("/shardweave/free", {})
    assert result.error <= BOUND
    assert "a kernel that takes pointers in blocks.0 needs all tokens" in result.split


def sparse(scene, method):
    def rewire(wires):
        wires.patch("SparseAttention", method=method)
        return scene.rewire and scene.rewire(wires)

    return scene.but(rewire=rewire)


LONG_H3 = H3.but(rewire=tracks((24, 5, 14, 14), (32, 2, 11)))


@pytest.mark.by_default("tiled-int8-cached-ulysses-2", "chunked-bf16-cached-ring-2")
@pytest.mark.parametrize(
    ("degree", "workers"),
    [("ulysses", 2), ("ring", 2), pytest.param("ulysses", 3, marks=pytest.mark.workers(3))],
)
@pytest.mark.parametrize("form", ["cached", "compiled"])
@pytest.mark.parametrize("weights", ["bf16", "int8", "w4a8"])
@pytest.mark.parametrize("method", ["chunked", "tiled"])
def test_sparse_attention_in_chunks_is_split_by_heads(
    comfy, method, weights, form, degree, workers
):
    require(comfy, h3())
    scene = LONG_H3.but(form=weights)
    with comfy.like_a_gpu(workers, kernels=True):
        dense = comfy.stock(scene)
        comfy.probe("gathers_in_blocks")
        result, reports = compare_in_form(
            comfy, sparse(scene, method), split_over(workers, degree), form
        )
        heads = [calls["heads"] for calls in comfy.probe("kernel_calls")]
    assert relative_error(result.stock, dense) > 100 * BOUND
    assert result.split == f"{form}."
    assert refusals(reports) == []
    blocks = 2 * 3  # in all steps
    assert sum(heads) == 4 * blocks
    assert comfy.probe("gathers_in_blocks") == [blocks] * workers  # of the hidden state


@pytest.mark.thorough
def test_a_generator_that_writes_to_the_gate_in_another_way_costs_a_gather(comfy):
    require(comfy, h3())
    with comfy.like_a_gpu(kernels=True):
        result = comfy.compare(sparse(LONG_H3.but(form="bf16"), "tiled, with an alias"), ULYSSES)
    assert result.error <= BOUND


@pytest.mark.by_default("ring-1.0")
@pytest.mark.parametrize(
    ("layout", "cfg"),
    [(ULYSSES, 1.0), (RING, 1.0), (UNSPLIT, 3.0)],
    ids=["ulysses-1.0", "ring-1.0", "replicas"],
)
def test_sparse_attention_as_an_override_runs_beneath_the_exchange(comfy, layout, cfg):
    scene = WAN.but(steps=3, cfg=cfg)
    with comfy.like_a_gpu(kernels=True):
        dense = comfy.stock(scene)
        result, reports = compare_in_form(comfy, sparse(scene, "override"), layout, "cached")
        assert_all_ran(comfy, "sol_attn")
    assert relative_error(result.stock, dense) > 10 * BOUND
    assert "needs all" not in result.call["reason"]
    assert refusals(reports) == []


def naming(library, kernel):
    """Wan, from a file that names the kernel of each block's self-attention."""

    def write(path):
        name = torch.tensor(list(kernel.encode()), dtype=torch.uint8)
        names = {f"blocks.{n}.self_attn.choice.config": name.clone() for n in range(4)}
        synthetic.save(path, load_file(library.path(library.checkpoint("wan", "scaled"))) | names)

    return WAN.but(model=library.once("diffusion_models", f"wan-{kernel}", write), steps=3)


def test_a_block_whose_file_names_a_sparse_kernel_is_traced(comfy, library):
    scene = naming(library, "weaker_sparse_attention")
    with comfy.like_a_gpu(kernels=True), comfy.edited(releases.CHOSEN_KERNELS):
        result, workers = compare_in_form(comfy, scene, RING, "traced")
        assert_all_ran(comfy, "sol_attn")
    assert result.split == "traced."
    assert_ran_in_form(workers, "traced")


@contextlib.contextmanager
def older_cards(comfy, *ranks, workers=2):
    comfy.start_workers(workers)
    comfy.forget()
    comfy.probe("make_older", ranks=ranks)
    try:
        yield
    finally:
        if comfy.pids():
            comfy.probe("make_older", ranks=[])


@pytest.mark.by_default("cached")
@pytest.mark.parametrize("form", ["cached", "traced"])
def test_a_card_that_lacks_a_files_attention_kernel_stays_in_step(comfy, library, form):
    with comfy.edited(releases.CHOSEN_KERNELS), older_cards(comfy, 1):
        _, workers = compare_in_form(comfy, naming(library, "attention_basic"), RING, form)
    assert_ran_in_form(workers, form)


@pytest.mark.workers(3)  # between two, both ways make the same transfer
def test_if_one_card_cannot_merge_parts_of_attention_all_gather_the_keys(comfy):
    with older_cards(comfy, 1, workers=3):
        assert comfy.compare(WAN.but(steps=1), split_over(3, "ring")).error <= BOUND


def test_if_one_card_lacks_int8_matmul_none_uses_it(comfy):
    with comfy.edited(releases.INT8_ON_SOME_CARDS):
        for ranks, is_used in (([1], False), ([], True)):
            with older_cards(comfy, *ranks):
                log = comfy.ours(WAN.but(form="int8", steps=1), ULYSSES).log
                assert comfy.probe("has_narrow_matmul") == [is_used, is_used]
            assert ("worker 1 (cpu) has no int8 matmul" in log) != is_used

"""Each job of the parallel sampler equals stock KSampler on that seed and prompt."""

import pytest
import torch

from shardweave.sharding.tools.harness.graph import Graph, randn
from shardweave.sharding.tools.harness.server import JobFailed, relative_error
from support.comfy import BOUND, UNSPLIT, cpus
from support.families import LEARNED, PLANNED, tracks
from support.scene import FLUX2, WAN, other_packs, third_party

SMALL = WAN.but(latent=(1, 16, 1, 6, 10), steps=3)


def parallel(scene, count, prompts=1):
    def rewire(wires):
        if scene.rewire:
            scene.rewire(wires)
        if prompts == 2:
            wires.positive = wires.graph.add(
                "PromptList", first=wires.positive, second=second_prompt(wires)
            )
        return wires.sample("ShardweaveSampler", count=count)

    return scene.but(rewire=rewire)


def second_prompt(wires):
    return wires.value([[randn(1, 5, 4096), {}]])


def use_second_prompt(wires):
    wires.positive = second_prompt(wires)


def stock_jobs(comfy, scenes, count):
    graph = Graph()
    for scene in scenes:
        for seed in range(1, count + 1):
            comfy.add_stock(graph, scene.but(seed=seed))
    return comfy.run(graph).latents


def early_calls(comfy):
    return comfy.status()["last_job"]["early_calls"]


def assert_jobs_match(latent, expected):
    for got, wanted in zip(latent.split(len(expected[0])), expected, strict=True):
        assert relative_error(got, wanted) <= BOUND


@pytest.mark.by_default("euler_ancestral")
@pytest.mark.parametrize(
    "sampler", ["euler", "euler_ancestral", "dpmpp_2m_sde", "dpmpp_sde", "dpm_adaptive", "ddpm"]
)
def test_three_seeds_on_two_replicas(comfy, sampler):
    scene = SMALL.but(sampler_name=sampler, denoise=0.6)
    expected = stock_jobs(comfy, [scene], 3)
    assert_jobs_match(comfy.ours(parallel(scene, 3), UNSPLIT).latent, expected)


@pytest.mark.every_release
def test_two_jobs_run_side_by_side_with_progress_and_previews(comfy):
    job = comfy.ours(parallel(SMALL, 2), None)
    assert early_calls(comfy)
    reports = [e["data"] for e in job.events if isinstance(e, dict) and e["type"] == "progress"]
    steps = [report["value"] for report in reports if report["max"] == 6]
    assert steps == sorted(steps)
    assert set(steps) >= {1, 2, 3, 4, 5, 6}
    assert sum(isinstance(event, bytes) for event in job.events) >= 6


@pytest.mark.every_release(thorough=True)
def test_each_prompt_of_a_list_gets_each_seed(comfy):
    scene = SMALL.but(cfg=3.0, loras=1)
    expected = stock_jobs(comfy, [scene, scene.but(rewire=use_second_prompt)], 2)
    assert_jobs_match(comfy.ours(parallel(scene, 2, prompts=2), None).latent, expected)


def test_a_job_may_be_a_masked_batch(comfy):
    mask = {"noise_mask": {"rand": (1, 1, 9, 7)}}
    scene = FLUX2.but(latent=(2, 128, 9, 7), latent_extras=mask)
    assert_jobs_match(comfy.ours(parallel(scene, 2), None).latent, stock_jobs(comfy, [scene], 2))


@pytest.mark.by_default("h3")
@pytest.mark.parametrize(
    ("scene", "shapes"),
    [
        (LEARNED["MiniMax H3"], [(24, 3, 10, 14), (32, 2, 11)]),
        (PLANNED["LTX-2"], [(128, 3, 5, 7), (8, 11, 16)]),
    ],
    ids=["h3", "ltx2"],
)
def test_latents_with_sound_are_joined_track_by_track(comfy, scene, shapes):
    expected = stock_jobs(comfy, [scene.but(rewire=tracks(*shapes))], 2)
    both = scene.but(rewire=tracks(*shapes, kind="ShardweaveSampler", count=2))
    assert_jobs_match(comfy.ours(both, UNSPLIT).latent, expected)
    assert early_calls(comfy)


RECORDING_ALLOCATIONS = [
    ["comfy.model_prefetch", None, None, "def malloc_graph_enabled(device): return True"],
    [
        "comfy.ldm.minimax.model",
        "MiniMaxH3Model",
        "return comfy.patcher_extension.WrapperExecutor",
        "assert not comfy.model_prefetch.malloc_graph_enabled(None), 'It opens a graph.'\n"
        "        return comfy.patcher_extension.WrapperExecutor",
    ],
]
"""After 0.33, H3 opens an allocation graph around its `_forward`."""


@pytest.mark.serverless
def test_only_stocks_own_model_in_comfyuis_thread_opens_an_allocation_graph(comfy):
    shapes = [(24, 3, 10, 14), (32, 2, 11)]
    alone = LEARNED["MiniMax H3"].but(rewire=tracks(*shapes), steps=1)
    both = alone.but(rewire=tracks(*shapes, kind="ShardweaveSampler", count=2))
    with comfy.edited(RECORDING_ALLOCATIONS):
        for scene in (alone, both):
            comfy.ours(scene, UNSPLIT)
        assert early_calls(comfy)
        with pytest.raises(JobFailed, match="It opens a graph"):
            comfy.stock(alone)


@pytest.mark.serverless
@pytest.mark.by_default("auto")
@pytest.mark.workers(4)
@pytest.mark.parametrize("layout", [cpus(4, replicas=2, shard=2), cpus(4)], ids=["hsdp", "auto"])
def test_five_seeds_on_four_workers(comfy, layout):
    scene = SMALL.but(sampler_name="euler_ancestral")
    assert_jobs_match(comfy.ours(parallel(scene, 5), layout).latent, stock_jobs(comfy, [scene], 5))


def test_the_last_run_counts_the_calls_of_all_jobs(comfy):
    comfy.ours(parallel(SMALL, 3), cpus(2, replicas=2, shard=2))
    assert comfy.status()["last_run"]["calls"] == 3 * 3
    assert early_calls(comfy) == 3  # two jobs share each gather, and then the third is alone


def test_a_stock_model_runs_the_jobs_in_turn(comfy):
    expected = stock_jobs(comfy, [SMALL], 3)
    assert torch.equal(comfy.stock(parallel(SMALL, 3)), torch.cat(expected))


def test_jobs_under_a_patch_with_state_run_in_turn_and_the_log_says_so(comfy):
    def easycache(wires):
        settings = {"reuse_threshold": 2.0, "start_percent": 0.0, "end_percent": 1.0}
        wires.patch("EasyCache", **settings, verbose=False)

    scene = SMALL.but(rewire=easycache, steps=6)
    expected = stock_jobs(comfy, [scene], 2)
    job = comfy.ours(parallel(scene, 2), None)
    assert_jobs_match(job.latent, expected)
    assert job.log.count("prompts run in turn") == 1


@pytest.mark.parametrize("patch", ["kernel_of_a_library", "counting_kernel"])
def test_jobs_under_a_patch_on_the_workers_run_side_by_side_unless_it_keeps_state(comfy, patch):
    scene = SMALL.but(rewire=other_packs(patch))
    comfy.forget()
    expected = comfy.stock(parallel(scene, 2))
    assert_jobs_match(comfy.ours(parallel(scene, 2), cpus(2, replicas=2)).latent, expected.chunk(2))
    status = comfy.status()
    keeps_state = patch == "counting_kernel"
    assert bool(early_calls(comfy)) != keeps_state
    causes = [n["cause"][:15] for n in status["notices"] if "run in turn" in n["slowdown"]]
    assert causes == ["OtherPacksPatch"] * keeps_state


def test_jobs_that_the_workers_cannot_run_are_stocks_and_the_next_have_workers(comfy):
    scene = SMALL.but(rewire=third_party("unpicklable"))
    with comfy.leaving():
        ours = comfy.ours(parallel(scene, 2), None).latent
    assert "locked_attention" in comfy.left_to_stock()[0]["details"]
    assert_jobs_match(ours, stock_jobs(comfy, [scene], 2))
    assert_jobs_match(comfy.ours(parallel(SMALL, 2), None).latent, stock_jobs(comfy, [SMALL], 2))

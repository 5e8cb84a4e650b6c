"""How jobs that run side by side share the workers: by pace, in pairs, and with other weights."""

import contextlib
from dataclasses import dataclass, replace

import pytest

from support.comfy import cpus
from support.forks import CAN_FORK
from support.mixes import Recipe
from support.own_executor import OURS, UNET, causes, early, inputs_of
from support.queues import Way

pytestmark = [pytest.mark.serverless, pytest.mark.skipif(not CAN_FORK, reason="It needs fork.")]

LONG = Recipe(steps=8)


@dataclass(frozen=True)
class InPairs(Way):
    def model(self, graph, name):
        if self.on_stock:
            return super().model(graph, name)
        return graph.sharded(name, cpus(4, replicas=2, ulysses=2, shard=self.shard))


@contextlib.contextmanager
def slowed(comfy, *seconds):
    """Each block takes so much longer on each worker. Yields a function that counts their calls."""
    comfy.start_workers(len(seconds))
    comfy.probe("slow_down", seconds=seconds)
    try:
        yield lambda: comfy.probe("slow_down", seconds=seconds)
    finally:
        comfy.probe("slow_down", seconds=None)


def patched(kind, **inputs):
    """An edit that puts a node right after the model's loader."""

    def edit(graph):
        first = next(n for n in graph.nodes.values() if "model" in n["inputs"])["inputs"]
        first["model"] = graph.add(kind, model=first["model"], **inputs)

    return edit


def test_a_fast_card_computes_more_of_the_queue_than_a_slow_one(comfy, queue):
    jobs = [replace(LONG, seed=seed, steps=4) for seed in range(5)]
    with slowed(comfy, 0.01, 0.06) as calls:
        assert early(queue.compare(jobs))
        fast, slow = calls()
    assert fast > 1.5 * slow > 0


def test_the_watched_job_does_not_wait_for_a_slower_step_beside_it(comfy, queue):
    """The other job's first call is still running at the watched one's end, and is cancelled."""
    seen = []

    def after(number):
        if not number and not seen:
            seen.extend((calls(), queue.runtime.last_job.calls_for_others))
            comfy.probe("slow_down", seconds=(0, 0))

    with slowed(comfy, 0, 1.5) as calls:
        _, ours = queue.play([Recipe(), Recipe(seed=1)], after=after)
    assert seen == [[3, 1], 0]
    [_, stock] = queue.compare([Recipe(), Recipe(seed=1)])
    assert ours.latents[0].allclose(stock.latents[0], atol=1e-3)


@pytest.mark.workers(4)
@pytest.mark.by_default("2")
@pytest.mark.parametrize("shard", [1, 2])
def test_four_workers_take_jobs_with_other_loras_in_two_pairs(comfy, queue, shard):
    jobs = [replace(LONG, seed=n, lora=lora) for n, lora in enumerate((1.0, 0.5, 0, -1.0))]
    turns = queue.compare(jobs, InPairs(4, shard))
    assert 1 in early(turns)
    assert not any(map(causes, turns[:-1]))  # the last may be alone, and leave a pair idle


def test_sharded_jobs_with_other_loras_run_in_turn_and_say_why(queue):
    turns = queue.compare([Recipe(lora=1.0), Recipe(lora=0.5)], Way(shard=2))
    assert "different LoRAs" in turns[0].notices[0]["slowdown"]


@pytest.mark.parametrize("branches", [{"dynamic_vram": True}, {}])
def test_each_job_has_its_own_lora_and_a_later_lone_job_has_its_own_on_all_workers(
    comfy, queue, branches
):
    jobs = [replace(LONG, lora=lora) for lora in (1.0, -1.0)]
    lone = replace(jobs[0], seed=1)
    with comfy.like_a_gpu(**branches):
        turns = queue.compare(jobs, after=lambda number: number == 1 and queue.add(lone))
    assert early(turns) == [1]


def test_a_lora_that_is_loaded_during_a_compiled_call_finds_its_weights(queue):
    """The second job is queued late, so that its loader runs while the network is swapped."""
    import comfy.samplers

    compiling = patched("CompileWith", backend="eager")
    first, second = ((replace(LONG, lora=lora), compiling) for lora in (1.0, -1.0))
    expected = queue.play([first, second], replace(OURS, on_stock=True))[1].latents[0]
    late = [second]
    stock = comfy.samplers.KSamplerX0Inpaint.__call__

    def queue_it(*args, **kwargs):
        if late:
            queue.add_from_another_thread(late.pop())
        return stock(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.samplers.KSamplerX0Inpaint, "__call__", queue_it)
        _, turn = queue.play([first])
    assert turn.taken
    assert turn.latents[0].allclose(expected, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "inputs", "is_early"),
    [
        ("CFGNorm", {"strength": 0.5}, True),
        ("APG", {"eta": 1.0, "norm_threshold": 0.0, "momentum": -0.5}, False),
    ],
)
def test_stocks_guidance_nodes_allow_company_unless_they_keep_state(queue, kind, inputs, is_early):
    jobs = [(replace(LONG, seed=seed, cfg=3.0), patched(kind, **inputs)) for seed in range(2)]
    turns = queue.compare(jobs)
    assert early(turns) == [1] * is_early
    assert causes(turns[0]) == [kind] * (not is_early)


def test_a_sampler_that_draws_without_a_seed_of_its_own_keeps_its_turn(queue):
    """This sampler draws from the global generator, as the job before has left it."""

    def unseeded(graph):
        inputs_of(graph, "KSamplerAdvanced")["add_noise"] = "disable"

    first = replace(UNET, node="KSamplerAdvanced", sampler="heunpp2", steps=6)
    turns = queue.compare([first, (replace(first, seed=1), unseeded)])
    assert not early(turns)
    assert "draws noise" in turns[0].notices[0]["slowdown"]

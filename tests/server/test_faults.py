"""Every fault ends in a quick, clear error, and the next job gives the right latent.

The time limits here are promises about faults, and leave room for a busy machine.
"""

import shutil
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardweave.sharding.cluster.processes import logs_of, running
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT, cpus, wait_until
from support.scene import WAN, third_party

SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)
SILENCE = "shardweave.nodes.runtime:RUNTIME.pool.silence"
BLOCK_SECONDS = 0.8


def fails(job, seconds, message):
    began = time.monotonic()
    with pytest.raises(JobFailed, match=message):
        job.result(seconds + 60)
    assert time.monotonic() - began < seconds


def cancel(comfy, job):
    comfy.request("/interrupt", {})
    fails(job, BLOCK_SECONDS + 1, "interrupted")


@pytest.mark.by_default("ulysses", "idle_replica")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(ULYSSES, id="ulysses"),
        pytest.param(UNSPLIT, id="idle_replica"),
        pytest.param({**RING, "shard": 1}, id="unsharded"),
        pytest.param(cpus(1, offload="cpu"), id="offloaded", marks=pytest.mark.workers(1)),
        pytest.param(cpus(4, replicas=2, shard=2), id="hsdp", marks=pytest.mark.workers(4)),
    ],
)
def test_cancel_ends_a_call_within_a_block_and_keeps_the_weights(comfy, layout):
    before = comfy.ours(SCENE, layout).latent
    held = [(worker["pid"], worker["weight_bytes"]) for worker in comfy.status()["workers"]]
    comfy.probe("count_merges")
    cancel(comfy, comfy.begin(SCENE, layout))
    assert torch.equal(comfy.ours(SCENE, layout).latent, before)
    assert [(w["pid"], w["weight_bytes"]) for w in comfy.status()["workers"]] == held
    assert not any(comfy.probe("count_merges"))


def test_cancel_stops_replicas_that_wait_for_each_others_rows(comfy):
    scene = SCENE.but(cfg=3.0)
    before = comfy.ours(scene, UNSPLIT).latent
    pids = comfy.pids()
    cancel(comfy, comfy.begin(scene, UNSPLIT, "slow_across_rows"))
    assert torch.equal(comfy.ours(scene, UNSPLIT).latent, before)
    assert comfy.pids() == pids


def test_cancel_ends_a_merge_and_leaves_no_half_of_it(comfy):
    before = comfy.ours(SCENE, ULYSSES).latent
    pids = comfy.pids()
    cancel(comfy, comfy.begin(SCENE, ULYSSES, "slow_merge"))
    assert torch.equal(comfy.ours(SCENE, ULYSSES).latent, before)
    assert comfy.pids() == pids


def test_a_slow_worker_is_not_taken_for_a_frozen_one(comfy):
    comfy.ours(SCENE, ULYSSES)
    with comfy.setting(SILENCE, 3):
        job = comfy.ours(SCENE.but(rewire=third_party("one_long_call")), ULYSSES)
    assert job.seconds > 6


def test_a_frozen_worker_is_named_and_the_restart_can_be_cancelled(comfy):
    with comfy.setting(SILENCE, 3):
        job = comfy.begin(SCENE, ULYSSES)
        pids = comfy.pids()
        frozen = psutil.Process(pids[0])
        frozen.suspend()
        fails(job, 3 + 5, f"worker 0, .*pid {pids[0]}.* is frozen")
    assert not running(frozen)

    with ThreadPoolExecutor(1) as background:
        job = background.submit(comfy.ours, SCENE, ULYSSES)
        wait_until(comfy.pids, 120)
        starting = comfy.pids()
        cancel(comfy, job)
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    assert comfy.pids() == starting


@pytest.mark.thorough
@pytest.mark.workers(0.8)
def test_a_worker_that_is_silent_while_it_starts_is_waited_for(comfy):
    """As one is while a slow disk reads torch's libraries."""
    comfy.request("/shardweave/free", {})
    with comfy.setting(SILENCE, 3), ThreadPoolExecutor(1) as background:
        job = background.submit(comfy.compare, SCENE, cpus(1))
        wait_until(comfy.pids, 120)
        worker = psutil.Process(*comfy.pids())
        worker.suspend()
        time.sleep(3 + 2)
        worker.resume()
        assert job.result(120).identical


def test_a_killed_worker_is_named_and_the_next_job_restores_its_loras(comfy):
    before = comfy.ours(SCENE, ULYSSES).latent
    job = comfy.begin(SCENE, ULYSSES)
    pids = comfy.pids()
    psutil.Process(pids[1]).kill()
    fails(job, 5, f"worker 1, .*pid {pids[1]}.* died: it was ended from outside")
    assert torch.equal(comfy.ours(SCENE, ULYSSES).latent, before)


@pytest.mark.thorough
@pytest.mark.workers(1)
def test_a_crash_is_told_from_a_kill(comfy):
    job = comfy.begin(SCENE, cpus(1))
    psutil.Process(comfy.pids()[0]).send_signal(signal.SIGSEGV)
    fails(job, 5, r"worker 0, .* died: it crashed(.|\n)*(SIGSEGV|Segmentation fault)")


@pytest.mark.by_default("broker")
@pytest.mark.workers(1)
@pytest.mark.parametrize("name", ["broker", "raylet", "gcs_server"])
def test_comfyui_outlives_rays_processes(comfy, name):
    def kill():
        processes = comfy.processes()
        victim = comfy.ray_process(name)
        victim.kill()
        wait_until(lambda: not running(victim), 5)
        return processes

    job = comfy.begin(SCENE, cpus(1))
    old = kill()
    fails(job, 5, r"process ended|died")
    assert comfy.compare(SCENE, cpus(1)).identical
    old += kill()  # now idle
    assert comfy.compare(SCENE, cpus(1)).identical
    assert not any(map(running, old))


RAYS = ["broker", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("raylet", "gcs_server"))]


@pytest.mark.by_default("broker")
@pytest.mark.parametrize("name", ["broker", "raylet", "gcs_server"])
def test_long_steps_and_a_cancel_need_no_answer_from_ray(comfy, name):
    before = comfy.ours(SCENE, ULYSSES).latent
    pids = comfy.pids()
    frozen = comfy.ray_process(name)
    frozen.suspend()
    try:
        cancel(comfy, comfy.begin(SCENE, ULYSSES))
        assert torch.equal(comfy.ours(SCENE, ULYSSES).latent, before)
    finally:
        frozen.resume()
    assert comfy.pids() == pids


@pytest.mark.thorough
@pytest.mark.workers(1.4)
@pytest.mark.parametrize("name", RAYS)
def test_a_job_that_needs_other_workers_runs_though_ray_is_frozen(comfy, name):
    comfy.ours(SCENE, cpus(1))
    old = comfy.processes()
    comfy.ray_process(name).suspend()
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    assert not any(map(running, old))


@pytest.mark.thorough
@pytest.mark.workers(1.45)
@pytest.mark.parametrize("part", ["", pytest.param("store", marks=pytest.mark.thorough)])
def test_the_next_job_runs_after_a_cleaner_has_taken_the_pools_files(comfy, part):
    comfy.ours(SCENE, ULYSSES)
    old = comfy.pids()
    if part:
        for file in comfy.pools_folder().glob(f"{part}-*"):
            file.unlink()
    else:
        shutil.rmtree(comfy.pools_folder())
    assert comfy.compare(SCENE, RING).error <= BOUND
    assert not any(map(psutil.pid_exists, old))


@pytest.mark.thorough
@pytest.mark.workers(0.9)
def test_free_ends_a_start_that_was_cancelled_and_the_next_job_runs(comfy):
    comfy.request("/shardweave/free", {})
    with ThreadPoolExecutor(1) as background:
        job = background.submit(comfy.ours, SCENE, cpus(1))
        wait_until(comfy.pids, 120)
        starting = comfy.processes()
        cancel(comfy, job)
        freed = background.submit(comfy.request, "/shardweave/free", {})
        wait_until(lambda: not any(map(running, starting)), 5)
        assert comfy.compare(SCENE, cpus(1)).identical
        freed.result()


@pytest.mark.workers(1)
def test_a_fork_of_comfyui_that_exits_leaves_the_workers_alone(comfy):
    comfy.ours(SCENE, cpus(1))
    pids = comfy.pids()
    comfy.request("/fork", {"exits": True})
    assert comfy.compare(SCENE, cpus(1)).identical
    assert comfy.pids() == pids


@pytest.mark.workers(1)
@pytest.mark.thorough
def test_the_logs_of_an_idle_pool_do_not_grow_and_long_ones_are_cut(comfy):
    comfy.ours(SCENE, cpus(1))
    time.sleep(15)  # Ray writes its state, and later writes over it
    before = comfy.log_bytes()
    comfy.probe("print_a_lot")
    assert comfy.log_bytes() > before + (3 << 20)
    time.sleep(130)  # it would log its statistics twice
    assert comfy.log_bytes() < before + 2000


@pytest.mark.workers(1.5)
def test_a_change_of_devices_starts_and_ends_only_the_workers_that_differ(comfy):
    comfy.ours(SCENE, cpus(1))
    [first] = comfy.pids()
    graph = comfy.add_stock(Graph(), SCENE)
    for layout in (cpus(1), ULYSSES, cpus(2, ring=2, shard=1)):
        comfy.add_ours(graph, SCENE, layout)
    stock, *ours = comfy.run(graph).latents
    kept, second = map(psutil.Process, comfy.pids())
    assert logs_of(second.pid, comfy.pools_folder() / "r")

    assert comfy.compare(SCENE, cpus(1)).identical
    assert comfy.pids() == [kept.pid] == [first]
    assert not running(second)
    assert not logs_of(second.pid, comfy.pools_folder() / "r")
    assert all((latent - stock).norm() <= BOUND * stock.norm() for latent in ours)


@pytest.mark.workers(8.5)
def test_nothing_is_left_of_a_comfyui_that_is_killed_though_a_fork_of_it_lives(comfy):
    comfy.begin(SCENE, cpus(len(comfy.pids()) or 1))
    comfy.leaves_nothing_though_a_fork_lives()


def test_if_one_worker_lacks_fp8_matmul_none_uses_it(comfy):
    scene = SCENE.but(form="mixed")
    comfy.ours(scene, ULYSSES)
    try:
        for ranks, used in (([0], False), ([0, 1], True)):
            comfy.forget()
            comfy.probe("fp8_matmul", ranks=ranks)
            log = comfy.ours(scene, ULYSSES).log
            assert comfy.probe("fp8_matmul", ranks=ranks) == [used, used]
            assert ("worker 1 (cpu) has no fp8 matmul" in log) != used
    finally:
        comfy.forget()
        comfy.probe("fp8_matmul", ranks=[])


@pytest.mark.parametrize(
    ("name", "version", "needed"),
    [("torch", "2.7.1+cu126", "torch 2.8"), ("comfyui_version", "0.3.76", "ComfyUI 0.24")],
)
def test_an_old_version_is_named_by_the_node(comfy, name, version, needed):
    comfy.forget()
    with comfy.setting(f"{name}:__version__", version), pytest.raises(JobFailed, match=needed):
        comfy.ours(SCENE, None)


def test_a_workflow_can_choose_no_path_host_or_code(comfy, library):
    outside = library.folder / "outside.safetensors"
    outside.symlink_to(library.path(library.checkpoint("wan", "scaled")))
    torch.save({"weight": Graph()}, library.path("code.pt"))
    for inputs, message in (
        (lambda graph: {"unet_name": graph.value(f"../{outside.name}")}, "not found"),
        (lambda graph: {"unet_name": graph.value(str(outside))}, "not found"),
        (
            lambda graph: {"unet_name": "code.pt"},
            "code.pt cannot be read as.*Weights only",
        ),
        (lambda graph: {"layout": graph.value({"devices": ["x"]})}, "must come from a Shardweave"),
    ):
        graph = Graph()
        usual = {"unet_name": library.checkpoint("wan", "scaled"), "weight_dtype": "default"}
        graph.add("LoadOnly", model=graph.add("ShardweaveLoader", **{**usual, **inputs(graph)}))
        with pytest.raises(JobFailed, match=message):
            comfy.run(graph)
    with pytest.raises(JobFailed, match="does not exist"):
        comfy.ours(SCENE, {"devices": "localhost:6379"})
    with pytest.raises(urllib.error.HTTPError, match="405"):
        comfy.request("/shardweave/status", {})

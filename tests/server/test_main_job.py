"""One node is swapped, and the picture stays: through a real server, on every ComfyUI release."""

from pathlib import Path
from unittest.mock import ANY

import psutil
import pytest
import torch

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT, cpus
from support.models import SHAPES
from support.scene import FLUX2, WAN, third_party

pytestmark = pytest.mark.every_release(thorough=True)

both_families = pytest.mark.parametrize("scene", [FLUX2, WAN], ids=["flux2", "wan"])


@pytest.mark.every_release
@pytest.mark.workers(0)
def test_nothing_starts_before_the_first_job(comfy):
    assert comfy.status() == {
        "pool": {"state": "stopped"},
        "workers": [],
        "last_call": None,
        "last_run": None,
        "models": [],
        "last_job": ANY,  # other tests queue jobs that need no worker
        "notices": [],
    }
    assert comfy.status()["last_job"]["stages"] == {}
    assert psutil.Process(comfy.process.pid).children() == []


@pytest.mark.every_release
@pytest.mark.by_default(  # every pair of two values is in one of these
    "flux2-ulysses-0-1.0",
    "flux2-ulysses-1-3.0",
    "flux2-no_layout-2-1.0",
    "wan-no_layout-0-3.0",
    "wan-no_layout-1-1.0",
    "wan-ulysses-2-3.0",
)
@pytest.mark.parametrize("cfg", [1.0, 3.0])
@pytest.mark.parametrize("loras", [0, pytest.param(1, marks=pytest.mark.quick), 2])
@pytest.mark.parametrize("layout", [ULYSSES, None], ids=["ulysses", "no_layout"])
@both_families
def test_the_latent_is_stocks(comfy, scene, layout, loras, cfg):
    result = comfy.compare(scene.but(loras=loras, cfg=cfg), layout)
    assert result.error <= BOUND
    by_rows = layout is None and cfg > 1
    assert result.degrees == ({"replicas": 2} if by_rows else {"ulysses": 2})
    assert (result.call["attention_bytes"] == 0) == by_rows
    assert (result.call["gathered_bytes"] > 0) == (layout is not None)  # or they fit whole


@pytest.mark.by_default("wan")
@both_families
def test_a_lora_moves_the_latent_and_its_removal_restores_it(comfy, scene):
    base = comfy.ours(scene, ULYSSES).latent
    pids = comfy.pids()
    held = comfy.status()["workers"][0]["weight_bytes"]
    one, two = (comfy.ours(scene.but(loras=count), ULYSSES).latent for count in (1, 2))
    assert relative_error(one, base) > 100 * BOUND
    assert relative_error(two, one) > 100 * BOUND
    assert torch.equal(comfy.ours(scene, ULYSSES).latent, base)
    assert comfy.pids() == pids
    assert comfy.status()["workers"][0]["weight_bytes"] == held


@pytest.mark.quick
def test_two_loras_are_merged_once_for_all_steps_and_jobs(comfy):
    comfy.ours(WAN, ULYSSES)
    comfy.probe("count_merges")
    comfy.ours(WAN.but(loras=2, steps=4), ULYSSES)
    first, second = comfy.probe("count_merges")
    assert {*first.values(), *second.values()} == {1}
    assert not first.keys() & second.keys()  # and by one worker of the shard group
    assert len(first) + len(second) == sum(len(shape) == 2 for shape in SHAPES["wan"]().values())
    assert min(len(first), len(second)) > len(first | second) / 3
    comfy.ours(WAN.but(loras=2, seed=2), ULYSSES)
    assert comfy.probe("count_merges") == [{}, {}]


@pytest.mark.by_default("flux2_on_four", "wan", "plain")
@pytest.mark.parametrize(
    ("scene", "layout"),
    [
        pytest.param(FLUX2, ULYSSES, id="flux2"),
        pytest.param(WAN, RING, id="wan"),
        pytest.param(WAN.but(form="fp8_e5m2", weight_dtype="fp8_e5m2"), ULYSSES, id="plain"),
        pytest.param(
            FLUX2,
            cpus(4, shard=4),
            id="flux2_on_four",
            marks=[pytest.mark.workers(4), pytest.mark.serverless],
        ),
    ],
)
def test_sampling_works_where_nothing_can_move_fp8(comfy, scene, layout):
    """The devices of the two best-known crashes: no FP8 collectives, and no FP8 copies."""
    comfy.ours(scene, layout)
    comfy.forget()
    comfy.probe("guard")
    try:
        tripped = comfy.probe("trip_guard")
        result = comfy.compare(scene.but(loras=1), layout)
    finally:
        counts = comfy.probe("unguard")
    assert result.error <= BOUND
    assert all(len(errors) == 3 for errors in tripped)
    assert all(count["collectives"] > 10 and count["copies"] > 100 for count in counts)


def test_one_corrupted_shard_changes_the_latent(comfy):
    assert comfy.compare(WAN, UNSPLIT).identical
    comfy.probe("corrupt_one_shard")
    try:
        assert comfy.compare(WAN, UNSPLIT).error > BOUND
    finally:
        comfy.forget()


@pytest.mark.quick
@pytest.mark.every_release
def test_the_workers_hold_the_weights_and_comfyui_none(comfy):
    comfy.ours(WAN, cpus(2, shard=1))
    whole = comfy.status()["workers"][0]["weight_bytes"]
    comfy.ours(WAN, ULYSSES)
    workers = comfy.status()["workers"]
    assert [(w["rank"], w["device"]) for w in workers] == [(0, "cpu"), (1, "cpu")]
    assert all(psutil.Process(w["pid"]).name().startswith("ray::LocalActor") for w in workers)
    gathered = comfy.status()["last_call"]["gathered_bytes"]  # each sent its half of the blocks
    assert all(w["weight_bytes"] == pytest.approx(whole - gathered / 2, rel=0.01) for w in workers)
    host = comfy.request("/host")
    assert (host["ray"], host["held"]) == (False, [0])


def test_stock_is_the_same_before_and_after_ours(comfy):
    scene = FLUX2.but(loras=1)
    before = comfy.run(comfy.add_stock(Graph(), scene, cached=False)).latent
    comfy.ours(scene, ULYSSES)
    assert torch.equal(comfy.run(comfy.add_stock(Graph(), scene, cached=False)).latent, before)


def test_after_a_workers_exception_stock_computes_and_the_next_job_has_workers(comfy):
    with comfy.leaving():
        result = comfy.compare(WAN.but(loras=1, rewire=third_party("fails_on_one_worker")), ULYSSES)
    assert result.identical
    [notice] = comfy.left_to_stock()
    assert notice["cause"].startswith("ThirdPartyPatch (node")
    assert "ValueError: a fault in the kernel" in notice["details"]
    for part in ("worker 1", "Traceback", "faulty_attention"):
        assert part in result.job.log
    assert comfy.compare(WAN.but(loras=1), ULYSSES).error <= BOUND


def test_the_pool_listens_and_connects_on_loopback_alone(comfy):
    comfy.ours(WAN, ULYSSES)
    processes = psutil.Process(comfy.process.pid).children(recursive=True)
    assert Path(comfy.processes()[0].cwd()).stat().st_mode & 0o777 == 0o700
    sockets = [found for process in processes for found in process.net_connections("inet")]
    assert any(found.status == psutil.CONN_LISTEN for found in sockets)
    hosts = {end.ip for found in sockets for end in (found.laddr, found.raddr) if end}
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

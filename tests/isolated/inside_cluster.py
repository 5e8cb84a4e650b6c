"""Two machines: this namespace, with Ray's head and ComfyUI, and another, joined by a veth pair."""

import contextlib
import pickle
import signal
import time

import cloudpickle
import psutil
import pytest

from shardweave.sharding.cluster import processes, transport
from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.protocol.cancel import Cancelled
from shardweave.sharding.protocol.messages import Launch
from shardweave.sharding.protocol.request import Request
from shardweave.sharding.tools.doctor import system
from shardweave.sharding.tools.harness.server import JobFailed
from shardweave.sharding.worker.interface import WorkerApi
from support import workbench
from support.cluster import HERE, THERE, joined_to, sh, two_machines
from support.comfy import BOUND, RING, ULYSSES, Comfy, cpus, wait_until
from support.scene import WAN

SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)


@pytest.fixture(scope="module")
def cluster():
    with two_machines(gpus=2) as machines:
        yield machines


@pytest.fixture(scope="module")
def joined(cluster, library, tmp_path_factory):
    with joined_to(cluster, library, tmp_path_factory.mktemp("joined")) as comfy:
        yield comfy


@pytest.mark.thorough
def test_each_machine_answers_and_is_cancelled_by_itself(cluster, monkeypatch):
    """It comes first, since `joined` keeps the cluster's devices."""
    for name, value in {**cluster.token, "SHARDWEAVE_RAY_ADDRESS": cluster.address}.items():
        monkeypatch.setenv(name, value)

    def endless(worker):
        while True:
            worker._barrier.before_block(0)
            time.sleep(0.01)

    def asking(function):
        return Request(WorkerApi.run_function, cloudpickle.dumps(function))

    with contextlib.closing(Pool(transport.connect)) as pool:
        pool.ensure(("cpu", "cpu"), Launch(str(workbench.comfyui()), pickle.dumps({})))
        slow = pool.send(asking(endless), [1])
        for _ in range(3):
            assert pool.call(asking(lambda worker: worker.mesh.rank), ranks=[0]) == [0]
        other = pool.send(asking(endless), [0])
        pool.cancel(slow)
        assert pool.wait([slow, other]) == [slow]
        assert pool.wait([other], seconds=1) == []
        pool.cancel(other)
        with pytest.raises(Cancelled):
            other.results()
        together = asking(lambda worker: worker.mesh.shard_group(2).numbers([worker.mesh.rank]))
        assert pool.call(together) == [[[0], [1]]] * 2
    wait_until(lambda: cluster.cpus() == [2, 2], 30)


@pytest.mark.thorough
def test_a_machine_with_another_comfyui_is_named(cluster, joined, tmp_path):
    (tmp_path / "changed.py").write_text("# changed")
    file = workbench.comfyui() / "comfy/conds.py"
    sh(f"{cluster.there} mount --bind '{tmp_path}/changed.py' '{file}'")
    with pytest.raises(JobFailed, match=f"machine {THERE} has another ComfyUI"):
        joined.ours(SCENE, ULYSSES)
    sh(f"{cluster.there} umount '{file}'")


def test_two_machines_give_stocks_latent_on_reserved_devices(cluster, joined):
    for layout in (ULYSSES, RING):
        assert joined.compare(SCENE, layout).error <= BOUND
    assert {worker["host"] for worker in joined.status()["workers"]} == {HERE, THERE}
    wait_until(lambda: cluster.cpus() == [2, 0], 10)


def test_left_to_us_ulysses_and_shards_do_not_cross_the_link(joined):
    result = joined.compare(SCENE, None)
    assert result.error <= BOUND
    assert (result.degrees, result.call["gathered_bytes"]) == ({"ring": 2}, 0)


@pytest.mark.thorough
def test_a_second_comfyui_with_ray_address_set_disturbs_nothing(cluster, joined, library, tmp_path):
    pids = joined.pids()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    with Comfy("0.30", tmp_path, library, {"RAY_ADDRESS": cluster.address}) as other:
        assert other.compare(SCENE, cpus(1)).identical
        assert other.status()["workers"][0]["host"] == ""
        other.leaves_nothing_after(lambda: other.process.send_signal(signal.SIGINT))
    assert joined.compare(SCENE, ULYSSES).error <= BOUND
    assert (joined.pids(), cluster.cpus()) == (pids, [2, 0])


def test_the_doctor_counts_the_gpus_of_all_machines(cluster, monkeypatch):
    for name, value in {**cluster.token, "SHARDWEAVE_RAY_ADDRESS": cluster.address}.items():
        monkeypatch.setenv(name, value)
    assert system.choose_cluster_devices() == ("cuda:0", "cuda:1", "cuda:2", "cuda:3")


@pytest.mark.thorough
def test_a_job_runs_after_a_worker_on_another_machine_has_died_while_idle(joined):
    [pid] = (worker["pid"] for worker in joined.status()["workers"] if worker["host"] == THERE)
    processes.end([psutil.Process(pid)])

    def states():
        return {worker["host"]: worker["state"] for worker in joined.status()["workers"]}

    wait_until(lambda: states() == {HERE: "running", THERE: "dead"}, 10)
    assert joined.compare(SCENE, ULYSSES).error <= BOUND
    assert pid not in joined.pids()
    assert states() == {HERE: "running", THERE: "running"}


def test_a_machine_with_another_checkpoint_is_named(cluster, joined, library):
    ours, theirs = (library.path(library.checkpoint("wan", "scaled", seed)) for seed in (5, 6))
    sh(f"{cluster.there} mount --bind '{theirs}' '{ours}'")
    with pytest.raises(JobFailed, match=f"{ours.name} on the machine {THERE} .* is not the one"):
        joined.ours(WAN.but(model=ours.name), ULYSSES)


@pytest.mark.thorough
def test_a_cancel_reaches_both_machines_and_keeps_their_workers(joined):
    job = joined.begin(SCENE, ULYSSES)
    pids = joined.pids()
    joined.request("/interrupt", {})
    with pytest.raises(JobFailed, match="interrupted"):
        job.result(5)
    assert joined.compare(SCENE, ULYSSES).error <= BOUND
    assert joined.pids() == pids


@pytest.mark.thorough
@pytest.mark.parametrize(("silence", "is_cancelled"), [(3, False), (30, True)])
def test_a_frozen_broker_is_an_error_after_the_silence_or_a_cancel(joined, silence, is_cancelled):
    with joined.setting("shardweave.nodes.runtime:RUNTIME.pool.silence", silence):
        job = joined.begin(SCENE, ULYSSES)
        old = joined.processes()
        joined.ray_process("broker").suspend()
        if is_cancelled:
            joined.request("/interrupt", {})
        with pytest.raises(JobFailed, match=f"Ray has not answered for {min(silence, 5)} s"):
            job.result(min(silence, 5) + 5)
    assert not any(map(processes.running, old))


@pytest.mark.thorough
def test_a_cut_link_is_an_error_within_a_minute(cluster, joined):
    job = joined.begin(SCENE, ULYSSES)
    sh("ip link set here down")
    began = time.monotonic()
    with pytest.raises(JobFailed, match=f"on {THERE}.*cut off"):
        job.result(120)
    assert time.monotonic() - began < 60
    joined.leaves_nothing_after(joined.process.kill)
    wait_until(lambda: cluster.cpus()[1] >= 1, 10)

"""Two machines: this namespace, with Ray's head and ComfyUI, and another, joined by a veth pair."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from shardweave.sharding.cluster import privacy, processes
from shardweave.sharding.tools import workbench
from shardweave.sharding.tools.server import JobFailed
from support.comfy import BOUND, RING, ULYSSES, Comfy, cpus, wait_until
from support.scene import WAN

HERE, THERE = "10.77.0.1", "10.77.0.2"
SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)

# A head from `ray start` reports home even with statistics off. One from `ray.init` does not.
HEAD = f"""
import json, sys, ray
context = ray.init(address="local", num_cpus=1, include_dashboard=False, _temp_dir=sys.argv[1],
                   object_store_memory=100 << 20, _node_ip_address="{HERE}", log_to_driver=False)
print(context.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    counts = ray.cluster_resources(), ray.available_resources()
    print(json.dumps([count.get("CPU", 0) for count in counts]), flush=True)
"""
# Ray is told its address, and its daemons keep the guard, so none looks for a route to the outside.
NODE = f"""
import ray, ray.scripts.scripts
ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
ray._private.services.get_node_ip_address = lambda *_: "{THERE}"
ray.scripts.scripts.main()
"""


def sh(command):
    subprocess.run(command, shell=True, check=True)


class Cluster:
    def __init__(self, stack):
        folder = privacy.make_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self._stack, self._folder = stack, folder
        self._variables = privacy.environment(folder, os.environ)
        del self._variables["GLOO_SOCKET_IFNAME"]
        self.token = {k: v for k, v in self._variables.items() if k.startswith("RAY_AUTH")}

        (folder / "resolv.conf").write_text("nameserver 127.0.0.1")  # gloo and torch look up names
        sh(f"mount --bind '{folder}/resolv.conf' /etc/resolv.conf")
        holder = self._start("unshare", "-nm", "sh", "-c", "echo; exec sleep 3600")
        holder.stdout.readline()
        self.there = f"nsenter -t {holder.pid} -n -m"
        sh(f"ip link add here type veth peer name there netns {holder.pid}")
        sh(f"ip addr add {HERE}/24 dev here && ip link set here up")
        for step in (f"addr add {THERE}/24 dev there", "link set there up", "link set lo up"):
            sh(f"{self.there} ip {step}")
        # The other machine does not have the pack.
        sh(f"{self.there} mount -t tmpfs none '{workbench.ROOT}'")

        self._head = self._start(sys.executable, "-c", HEAD, folder / privacy.RAY_FOLDER)
        self.address = self._head.stdout.readline().strip()
        options = (
            f"--block --num-cpus=1 --object-store-memory={100 << 20} --node-ip-address={THERE}"
        )
        ray = [sys.executable, "-c", NODE]
        self._start(*self.there.split(), *ray, "start", "--address", self.address, *options.split())
        wait_until(lambda: self.cpus() == [2, 2], 120)

    def cpus(self):
        """In all, and free."""
        print(file=self._head.stdin, flush=True)
        return json.loads(self._head.stdout.readline())

    def _start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = psutil.Popen(command, env=self._variables, cwd=self._folder, **pipes)
        self._stack.callback(lambda: processes.end([*process.children(recursive=True), process]))
        return process


@pytest.fixture(scope="module")
def cluster():
    assert not subprocess.check_output(["ip", "route"]).strip()
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.fixture(scope="module")
def joined(cluster, library, tmp_path_factory):
    variables = {**cluster.token, "SHARDWEAVE_RAY_ADDRESS": cluster.address}
    with Comfy("0.30", tmp_path_factory.mktemp("joined"), library, variables) as comfy:
        sh(f"{cluster.there} mount -t tmpfs none '{comfy.base}/custom_nodes'")
        yield comfy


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


def test_a_second_comfyui_with_ray_address_set_disturbs_nothing(cluster, joined, library, tmp_path):
    pids = joined.pids()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    with Comfy("0.30", tmp_path, library, {"RAY_ADDRESS": cluster.address}) as other:
        assert other.compare(SCENE, cpus(1)).identical
        assert other.status()["workers"][0]["host"] == ""
        other.leaves_nothing_after(lambda: other.process.send_signal(signal.SIGINT))
    assert joined.compare(SCENE, ULYSSES).error <= BOUND
    assert (joined.pids(), cluster.cpus()) == (pids, [2, 0])


def test_a_machine_with_another_checkpoint_is_named(cluster, joined, library):
    ours, theirs = (library.path(library.checkpoint("wan", "scaled", seed)) for seed in (5, 6))
    sh(f"{cluster.there} mount --bind '{theirs}' '{ours}'")
    with pytest.raises(JobFailed, match=f"{ours.name} on the machine {THERE} .* is not the one"):
        joined.ours(WAN.but(model=ours.name), ULYSSES)


def test_a_cut_link_is_an_error_within_a_minute(cluster, joined):
    job = joined.begin(SCENE, ULYSSES)
    sh("ip link set here down")
    began = time.monotonic()
    with pytest.raises(JobFailed, match=f"on {THERE}.*cut off"):
        job.result(120)
    assert time.monotonic() - began < 60
    joined.leaves_nothing_after(joined.process.kill)
    wait_until(lambda: cluster.cpus()[1] >= 1, 10)

"""Tests in network namespaces of their own, and two machines there, joined by a veth pair."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from shardweave.sharding.cluster import privacy, processes

from . import workbench
from .comfy import Comfy, wait_until

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
HERE = "10.77.0.1"
THERE = "10.77.0.2"

# A head from `ray start` reports home even with statistics off. One from `ray.init` does not.
HEAD = f"""
import json, sys, ray
context = ray.init(address="local", num_cpus=1, num_gpus=int(sys.argv[2]),
                   include_dashboard=False, _temp_dir=sys.argv[1], object_store_memory=100 << 20,
                   _node_ip_address="{HERE}", log_to_driver=False)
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
    def __init__(self, stack, gpus):
        folder = privacy.make_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self._stack = stack
        self._folder = folder
        self._variables = privacy.environment(folder, os.environ)
        for name in ("GLOO_SOCKET_IFNAME", *privacy.SLOW_TIMERS):  # those suit only one machine
            del self._variables[name]
        # The other machine cannot read the tests' own folder, and its memory is pinned too.
        startup = shutil.copytree(Path(__file__).with_name("startup"), folder / "startup")
        self._variables["PYTHONPATH"] = os.pathsep.join([str(startup), os.environ["PYTHONPATH"]])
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

        self._head = self._start(sys.executable, "-c", HEAD, folder / privacy.RAY_FOLDER, str(gpus))
        self.address = self._head.stdout.readline().strip()
        options = f"--block --object-store-memory={100 << 20} --node-ip-address={THERE}"
        options += f" --num-cpus=1 --num-gpus={gpus}"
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


@contextlib.contextmanager
def two_machines(gpus=0):
    """This namespace, with Ray's head, and another. Ray is told that each has so many `gpus`."""
    assert not subprocess.check_output(["ip", "route"]).strip()
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, gpus)


def joined_to(cluster, library, base, **variables):
    variables |= {**cluster.token, "SHARDWEAVE_RAY_ADDRESS": cluster.address}
    comfy = Comfy("0.30", base, library, variables)
    sh(f"{cluster.there} mount -t tmpfs none '{comfy.base}/custom_nodes'")
    return comfy


def traced(command, folder, calls):
    """Returns the command with a tracer, in a network and mount namespace with only loopback."""
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", f"trace={calls}", "-o", folder / "trace"]
    return ["unshare", "-rnm", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *tracer, *command]


def addresses_in_trace(folder):
    trace = (folder / "trace").read_text()
    return set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace))


def addresses_used_by(name, folder, calls, *options):
    """Runs a file of tests/isolated, traced. `options` are for pytest."""
    pytest_command = [Path(sys.executable).with_name("pytest"), "-xs", f"--basetemp={folder}/inner"]
    command = [*pytest_command, "--tb=short", *options, workbench.ROOT / "tests/isolated" / name]
    variables = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    done = subprocess.run(
        traced(command, folder, calls),
        env={**variables, "SHARDWEAVE_CACHE": str(workbench.cache())},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return addresses_in_trace(folder)


def stays_among_the_two(name, folder, *options):
    found = addresses_used_by(name, folder, "connect", *options) - LOOPBACK
    return {address.removeprefix("::ffff:") for address in found} == {HERE, THERE}

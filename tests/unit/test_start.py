"""How workers start on machines unlike this one: their variables, their devices and their links."""

import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from shardweave.sharding.cluster import privacy, processes, variables
from shardweave.sharding.cluster.roster import machine_of
from shardweave.sharding.protocol.messages import DeviceProfile
from support.workbench import ROOT

ASYNC = "backend:cudaMallocAsync"
NO_PEERS = {"NCCL_P2P_DISABLE": "1"}


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("inherited", "kept"),
    [
        (ASYNC, None),
        (f"expandable_segments:True,{ASYNC}", "expandable_segments:True"),
        (f"backend : cudaMallocAsync,max_split_size_mb:64,{ASYNC}", "max_split_size_mb:64"),
        (f"roundup_power2_divisions:[256:1,>:4],{ASYNC}", "roundup_power2_divisions:[256:1,>:4]"),
        ("backend:native", "backend:native"),
    ],
)
def test_only_the_async_backend_leaves_the_allocators_options(name, inherited, kept):
    assert variables.native_allocator({name: inherited})[name] == kept


def test_a_clusters_workers_get_what_main_py_sets_and_keep_their_own_devices():
    shared = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "SHARDWEAVE_STAGE_THROUGH_CPU": "1", **NO_PEERS}
    ours = {**shared, "HOME": "/home/a", "CUDA_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "1"}
    changes = variables.for_workers(ours, on_cpu=False, on_cluster=True)
    assert changes == {**shared, "OMP_NUM_THREADS": None}


def test_the_planner_is_told_the_slowest_copy_from_ram():
    profiles = [DeviceProfile("card", 0, 0, 1e12, {}, ram_speed=speed) for speed in (25e9, 3e9)]
    assert machine_of(profiles, ["", ""]).ram_speed == 3e9


def test_gloo_is_held_to_windows_loopback_interface(monkeypatch, tmp_path):
    interfaces = {
        "Ethernet": [SimpleNamespace(address="192.0.2.7")],
        "Loopback Pseudo-Interface 1": [SimpleNamespace(address=a) for a in ("::1", "127.0.0.1")],
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert privacy.environment(tmp_path, {})["GLOO_SOCKET_IFNAME"] == "Loopback Pseudo-Interface 1"


def test_a_crash_on_windows_is_told_from_a_kill(tmp_path):
    (logs := tmp_path / "session_2026/logs").mkdir(parents=True)
    (logs / "worker-ab-01-77.err").write_text("Windows fatal exception: access violation\n")
    assert "it crashed" in processes.cause_of_death(77, tmp_path, processes.memory_kills())


JOINING = """
import runpy, sys, ray
from ray._private.runtime_env.context import Language, RuntimeEnvContext
runpy.run_path(sys.argv[1])["register"]()
from shardweave.sharding.cluster import joined

def start_a_worker(runtime_env, **_):
    context = RuntimeEnvContext(py_executable=runtime_env.get("py_executable"))
    context.exec_worker(["-c", "print('It runs.')"], Language.PYTHON)

sys.executable = sys.argv[2]
ray.init = start_a_worker
joined.join("", "")
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="A cluster needs Linux.")
def test_a_clusters_worker_starts_by_a_path_with_a_space(tmp_path):
    (python := tmp_path / "my python").symlink_to(sys.executable)
    command = [sys.executable, "-c", JOINING, ROOT / "__main__.py", python]
    assert subprocess.check_output(command, text=True) == "It runs.\n"


RESERVING = """
import json, os, runpy, sys
import ray
from ray._private import accelerators
runpy.run_path(sys.argv[1])["register"]()
from shardweave.sharding.cluster import joined

ray.init = lambda runtime_env, **_: os.environ.update(runtime_env["env_vars"])
joined.join("", "")
for vendor, variable, value, reserved in json.loads(sys.argv[2]):
    manager = getattr(accelerators, f"{vendor}GPUAcceleratorManager")
    joined.get_accelerator_manager_for_resource = lambda _: manager
    ray.get_gpu_ids = lambda: [reserved]
    before = dict(os.environ)
    os.environ.update({variable: value} if variable else {})
    machines = dict(os.environ)
    manager.set_current_process_visible_accelerator_ids([reserved])  # as Ray does for an actor
    print(joined._reserved_gpu() if os.environ == machines else "hidden")
    os.environ.clear()
    os.environ.update(before)
"""


def test_on_a_cluster_a_worker_sees_every_gpu_and_takes_the_one_that_ray_reserved():
    """By Ray's own code for each vendor, in another process, since ours never imports Ray."""
    cases = [
        ("Intel", "", "", "1"),
        ("Intel", "ZE_AFFINITY_MASK", "2,3", "3"),
        ("Intel", "ONEAPI_DEVICE_SELECTOR", "level_zero:2,3", "3"),
        ("Nvidia", "CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b", "GPU-b"),
        ("AMD", "HIP_VISIBLE_DEVICES", "4,0", "0"),
    ]
    command = [sys.executable, "-c", RESERVING, ROOT / "__main__.py", json.dumps(cases)]
    assert subprocess.check_output(command, text=True).split() == ["1"] * len(cases)

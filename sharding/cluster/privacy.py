"""The environment in which Ray listens on loopback alone and contacts nothing.

Left to itself, Ray listens on every interface, and its dashboard process asks the cloud metadata
addresses which provider it runs on, even with usage statistics off. It skips that when it finds a
cluster description in the home folder, so the broker gets a private home that holds one.
"""

from __future__ import annotations

import glob
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from ..errors import SetupError
from . import temporary

HOME_VARIABLES = ("HOME", "USERPROFILE")

PREFIX = "shardweave-"
_DESCRIPTION = "ray_bootstrap_config.yaml"
RAY_FOLDER = "r"
"""Ray's folder is inside ours, since Ray opens the folder that it is given to all users."""
_LONGEST_FOLDER = 43 - len(f"/{RAY_FOLDER}")
"""Ray puts Unix sockets below its folder, and their paths are limited to 107 bytes."""

_GUARDS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # Below `uv run`, Ray would have uv make the workers a new environment, from the network.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_TUNING = {
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers over ComfyUI's use of RAM
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    # Every worker sees every GPU and picks by index: NCCL needs that for peer access.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Or the workers would start one after another, since this Ray is given no CPUs.
    "RAY_worker_maximum_startup_concurrency": "8",
    # These grow with the machine's cores, and count towards its limit on processes.
    "RAY_num_server_call_thread": "1",
    "RAY_gcs_server_rpc_server_thread_num": "1",
    "RAY_gcs_server_rpc_client_thread_num": "1",
    "RAY_object_manager_rpc_threads_num": "1",
    # To rotate a log, Ray passes it through a thread, and a crash takes its last words with it.
    "RAY_ROTATION_MAX_BYTES": "0",
    # Or an idle Ray logs 95 MB of statistics a day.
    "RAY_BACKEND_LOG_LEVEL": "warning",
    "RAY_LOGGER_LEVEL": "warning",
    # Nothing reads these figures.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    # With epoll, gRPC's idle threads wake each other, to hand on the turn to wait.
    "GRPC_POLL_STRATEGY": "poll",
}
_TIMERS = (
    "raylet_report_resources_period_milliseconds",
    "raylet_check_gc_period_milliseconds",
    "raylet_check_for_unexpected_worker_disconnect_interval_ms",
    "raylet_liveness_self_check_interval_ms",
    "gcs_pull_resource_loads_period_milliseconds",
    "ray_syncer_message_refresh_interval_ms",
    "health_check_period_ms",
    "grpc_keepalive_time_ms",
    "object_manager_timer_freq_ms",
    "free_objects_period_milliseconds",
    "local_fs_monitor_interval_ms",
    "kill_idle_workers_interval_ms",
    "report_worker_backlog_interval_ms",
    "core_worker_internal_heartbeat_ms",
    "io_context_monitor_probe_interval_ms",
    "debug_dump_period_milliseconds",
)
"""By these an idle Ray wakes up to ten times a second each, to balance tasks and objects among
machines, and to watch processes. This one has no objects, and ComfyUI watches its processes."""
SLOW_TIMERS = {f"RAY_{timer}": "60000" for timer in _TIMERS}


def make_folder() -> Path:
    """A new folder that only this user can enter, as the broker's home and for Ray's files."""
    parent = temporary.place(longest=_LONGEST_FOLDER - len(f"/{PREFIX}12345678"))
    temporary.require_space(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    (folder / _DESCRIPTION).write_text("provider:\n  type: local\n")
    return folder


def ray_files(folder: Path, pattern: str) -> list[Path]:
    """Those in Ray's session. `Path.glob` would raise if the broker is removing them meanwhile."""
    found = glob.glob(f"{RAY_FOLDER}/session_2*/{pattern}", root_dir=folder, recursive=True)
    return [folder / name for name in sorted(found)]


def environment(folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """The broker's environment. The user's own Ray settings are meant for another Ray."""
    variables = {name: value for name, value in inherited.items() if not name.startswith("RAY_")}
    variables.update(_GUARDS, **_TUNING, **SLOW_TIMERS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    variables.update(dict.fromkeys(HOME_VARIABLES, str(folder)))
    variables.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback()))
    return variables


def loopback() -> str:
    """The loopback interface's name, which differs by system. Left to itself, gloo listens on the
    address of the machine's own name, and Windows asks the user to open the firewall."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return str(name)
    raise SetupError("No network interface has the address 127.0.0.1. Bring loopback up.")


def cluster_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The environment of a broker that joins a cluster, with the user's token. It starts no daemon,
    and the guard keeps it from finding its own address by a route to a public name server."""
    return {**inherited, **{name: _GUARDS[name] for name in _GUARDS if name != "RAY_AUTH_MODE"}}


def check() -> None:
    """Raises unless this process has that environment."""
    missing = [name for name, value in _GUARDS.items() if os.environ.get(name) != value]
    if not (Path.home() / _DESCRIPTION).is_file():
        missing.append(_DESCRIPTION)
    if missing:
        raise SetupError(f"Ray was not started, since it would not be private: {missing} unset.")

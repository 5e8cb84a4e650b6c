"""Which processes the embedded Ray starts, and how.

Each of Ray's internals that we replace is here. If a release of Ray renames one of them,
Ray's own way applies again.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from ray import _raylet
from ray._private import node, services, utils

_NOT_IN_USE = -1
"""What Ray's own agent gives as the port of a service that it leaves out."""


def adapt_ray(python_flags: Sequence[str]) -> None:
    _leave_out_unused_daemons()
    if hasattr(_raylet, "persist_port"):
        _let_the_agents_sleep()
    # Ray passes on only -s and -S. Its workers would then find other packages than ComfyUI does,
    # such as the user's own beside the Windows portable's.
    services._site_flags = lambda: list(python_flags)
    if os.name == "posix":
        # Ray joins its commands by Windows' rules, and the raylet splits them by the system's.
        # So an apostrophe in a path would open a quotation.
        subprocess.list2cmdline = shlex.join  # type: ignore[assignment]


def _leave_out_unused_daemons() -> None:
    """The autoscaler, the dashboard and the log monitor would each take a Python of their own, and
    15 threads. `ray.init` has no option that leaves out any of them."""
    for name in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(node.Node, name, lambda *_, **__: None)


def _let_the_agents_sleep() -> None:
    """The raylet starts two agents, for metrics and runtime environments, and ends if either does.
    We use neither, and it would wait while both import Ray. So bare Pythons take their places."""
    start_raylet = node.Node.start_raylet
    # On Windows, Ray ties every process to the broker's life, and can give an agent no pipe.
    sleep = "import threading; threading.Event().wait()"
    if os.name == "posix":
        os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
        sleep = "open(0).read()"

    def sleeper(*_: Any, **__: Any) -> list[str]:
        return [sys.executable, "-I", "-S", "-c", sleep]

    def without_agents(self: Any, *args: Any, **kwargs: Any) -> None:
        native = vars(_raylet)
        for name, port in native.items():  # the raylet waits for a file with each port
            if name.endswith("_PORT_NAME") and not name.startswith("GCS"):
                native["persist_port"](self.get_session_dir_path(), self.node_id, port, _NOT_IN_USE)
        start_raylet(self, *args, **kwargs)

    services._build_python_executable_command_memory_profileable = sleeper
    utils.get_dashboard_dependency_error = ImportError  # or it imports the agent's libraries
    node.Node.start_raylet = without_agents  # type: ignore[method-assign]

"""The demo, the benchmark and the doctor with their real servers, stopped and run to the end."""

import contextlib
import re
import signal
import sys

import psutil
import pytest

from shardweave.sharding.tools.setup import workbench
from support import windows
from support.commands import Command, posix_only

pytestmark = posix_only

HERE = ["--comfyui", workbench.comfyui(), "--python", sys.executable, "--devices", "cpu,cpu"]
thorough = pytest.mark.thorough


def count(command, word):
    found = 0
    for process in command.descendants():
        with contextlib.suppress(psutil.Error):
            found += word in " ".join(process.cmdline())
    return found


STAGES = {
    "importing": lambda command: command.descendants(),
    "server_starts": lambda command: count(command, "--base-directory"),
    "ray_starts": lambda command: count(command, "gcs_server"),
    "workers_run": lambda command: count(command, "ray::LocalActor") == 2,
}


@pytest.mark.parametrize(
    ("name", "stage", "number"),
    [
        ("bench", "importing", signal.SIGINT),
        ("demo", "workers_run", signal.SIGTERM),
        pytest.param("demo", "server_starts", signal.SIGINT, marks=thorough),
        pytest.param("bench", "ray_starts", signal.SIGKILL, marks=thorough),
        pytest.param("doctor", "ray_starts", signal.SIGTERM, marks=thorough),
        pytest.param("doctor", "workers_run", signal.SIGINT, marks=thorough),
    ],
)
def test_a_signal_leaves_no_process_and_no_folder(tmp_path, name, stage, number):
    one_server = [] if name == "doctor" else ["--only", "memory"]
    with Command([name, *HERE, *one_server], tmp_path) as command:
        command.wait_for(lambda: STAGES[stage](command))
        command.leaves_nothing_after(number)


@thorough
@pytest.mark.parametrize("system", ["this_system", "windows"])
def test_the_demo_runs_the_main_job_in_fp32_and_in_bf16(tmp_path, system):
    variables = windows.environment(tmp_path) if system == "windows" else {}
    with Command(["demo", *HERE, "--rounds", "1"], tmp_path, variables) as command:
        assert command.process.wait(900) == 0, command.output()
    assert "in fp32" in command.output()
    assert len(re.findall(r"^\| .*LoRA.* \| yes \|$", command.output(), re.M)) == 2
    assert not list(command.temporary.iterdir())

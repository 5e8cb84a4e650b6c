"""The demo, the benchmark and the doctor with their real servers, stopped and run to the end."""

import re
import signal

import pytest

from support import windows
from support.commands import HERE, STAGES, Command, posix_only

pytestmark = posix_only

thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("name", "stage", "number"),
    [
        ("bench", "importing", signal.SIGINT),
        ("demo", "server_starts", signal.SIGINT),
        pytest.param("demo", "workers_run", signal.SIGTERM, marks=thorough),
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

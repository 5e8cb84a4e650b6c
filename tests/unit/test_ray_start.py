"""The real Ray, started where people are: it runs or names the cause, and leaves nothing."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from shardweave.sharding.cluster import failures, processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It inherits orphans by prctl.")

STARTER = Path(__file__).parents[1] / "support/starter.py"
PROCESSES = 7
"""The broker, Ray's GCS, its raylet, two that sleep in its agents' places, and two workers."""
LONG_WAIT = 15
"""The shortest of the times for which Ray itself waits for a process."""
NOISY = """
import sys
print("Hello from", sys.executable, end="", flush=True)
print("Traceback (most recent call last):\\n  File 'broken.pth'\\nNameError: x", file=sys.stderr)
with open({!r}, "a") as seen:
    print(sys.flags.ignore_environment, sys.flags.no_user_site, file=seen)
"""


def start(*command, ending="free", folder=None, executable=None, **variables):
    output = subprocess.check_output(
        [*(command or [sys.executable]), STARTER, ending],
        executable=executable,
        cwd=folder,
        env=os.environ | variables,
        timeout=100,
    )
    report = json.loads(output.splitlines()[-1])
    assert report.pop("left") == []
    return report


def failure(*command, **variables):
    """The first line of the error."""
    report = start(*command, **variables)
    assert report["seconds"] < LONG_WAIT
    return report["error"].partition("\n")[0]


def python_in(folder, startup):
    """It has our packages, by a path below `folder`, and runs that code whenever it starts."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "ours").symlink_to(sysconfig.get_path("purelib"))
    (packages / "startup.py").write_text(startup)
    (packages / "ours.pth").write_text("ours\nimport startup\n")
    return folder / "bin/python"


@pytest.mark.by_default("apostrophe")
@pytest.mark.parametrize("name", ["O'Brien", "l'été de $HOME (2)"], ids=["apostrophe", "spaces"])
def test_it_starts_by_any_path_with_pythons_flags_and_a_python_that_prints(tmp_path, name):
    seen = tmp_path / "seen"
    python = python_in(tmp_path / name, NOISY.format(str(seen)))
    (tmp_path / "ray.py").write_text("raise ImportError('-E would have hidden this')")
    variables = {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path / name)}
    assert start(python, "-E", "-s", **variables) == {"processes": PROCESSES}
    assert set(seen.read_text().splitlines()) == {"1 1"}


@pytest.mark.thorough
def test_it_starts_below_uv_run(tmp_path):
    """Ray knows uv by its command line. This one is a shell, and no uv is on the path."""
    (tmp_path / "run").write_text('shift 2; "$@"; exit $?')
    command = ["uv", "run", "--project", tmp_path, sys.executable]
    report = start(*command, folder=tmp_path, executable="/bin/sh", PATH="/usr/bin:/bin")
    assert report == {"processes": PROCESSES}


def test_a_restart_by_execv_leaves_no_zombie():
    assert start(ending="execv") == {}


def test_a_protobuf_that_is_too_old_is_named(tmp_path):
    (package := tmp_path / "google/protobuf").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError(\"cannot import name 'builder'\")")
    (tmp_path / "google/__init__.py").touch()
    (record := tmp_path / "protobuf-3.19.6.dist-info").mkdir()
    (record / "METADATA").write_text("Name: protobuf\nVersion: 3.19.6\n")
    said = failure(PYTHONPATH=str(tmp_path))
    assert "needs protobuf>=" in said
    assert "3.19.6 is installed" in said
    assert "pip install" in said


FAILING = """
import sys
if any(word.endswith({script!r}) for word in sys.orig_argv):
    class Refusal:
        def find_spec(self, name, *_):
            if name == "ray":
                raise ImportError("a scanner has taken a library")
    sys.meta_path.insert(0, Refusal())
"""


def test_the_error_of_a_process_that_ray_starts_is_quoted(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILING.format(script="default_worker.py"))
    assert "ImportError: a scanner has taken a library" in failure(PYTHONPATH=str(tmp_path))


def test_rays_agents_do_not_run_and_an_idle_ray_seldom_wakes(tmp_path):
    """Left to itself, it wakes about 750 times in this second. What is left is built into it."""
    (tmp_path / "sitecustomize.py").write_text(FAILING.format(script=("/agent.py", "/main.py")))
    assert start(ending="idle", PYTHONPATH=str(tmp_path))["wakings"] < 350


def test_nothing_sleeps_on_once_comfyui_and_the_broker_are_killed_together():
    assert start(ending="kill")["survivors"] == []


def limited_to(threads):
    """The limit counts all of a user's threads, and does not hold for root."""
    if os.getuid():
        ours = (p.info for p in psutil.process_iter(["uids", "num_threads"]))
        threads += sum(p["num_threads"] for p in ours if p["uids"].real == os.getuid())
        return "prlimit", f"--nproc={threads}", sys.executable
    reading = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")
    return "setpriv", "--reuid=54321", *reading, "prlimit", f"--nproc={threads}", sys.executable


@pytest.mark.thorough
@pytest.mark.parametrize("threads", [30, 50, 60, 70, 80, 90, 100])
def test_a_limit_on_processes_is_named(threads):
    assert "`ulimit -u" in failure(*limited_to(threads))


def test_a_worker_that_gets_no_thread_is_not_said_to_be_killed(tmp_path):
    (logs := tmp_path / "session_2026/logs").mkdir(parents=True)
    words = "libgomp: Thread creation failed: Resource temporarily unavailable\n"
    (logs / "worker-ab-01-77.err").write_text(words)
    cause = processes.cause_of_death(77, tmp_path, processes.memory_kills())
    assert "`ulimit -u" in failures.limit_reached(cause)


def test_a_process_that_has_outlived_its_parent_is_ended_though_nobody_has_seen_it():
    """As Ray's agent does, when the raylet fails at once."""
    script = "sleep 60 > /dev/null & echo $!"
    broker = psutil.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
    with broker.stdout:
        agent = psutil.Process(int(broker.stdout.read()))
    processes.wait([broker], 10)
    processes.end_with_descendants(broker)
    assert not processes.running(agent)


def test_a_crashs_last_words_are_its_cause_and_not_pythons_list_of_modules(tmp_path):
    log = tmp_path / "session_2027/logs/worker-a-7.err"
    log.parent.mkdir(parents=True)
    crash = "*** SIGSEGV received\n  at libnccl.so\n"
    log.write_text(f"Loaded.\n{crash}\nExtension modules: {'scipy.special, ' * 300}\n")
    said = processes.cause_of_death(7, tmp_path, processes.memory_kills())
    assert said == f"it crashed.\nIts last words:\n{crash}"

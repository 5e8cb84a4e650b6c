"""The branches that Windows takes, forced in a real ComfyUI with its Ray. See `support.windows`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardweave.sharding.tools.harness.server import JobFailed
from support import faulty_torch, windows, workbench
from support.comfy import BOUND, RING, ULYSSES, Comfy
from support.scene import FLUX2, WAN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It imitates Windows on Linux.")

SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)


def test_the_main_job_a_cancel_a_crash_and_the_end_without_posix(library, tmp_path):
    """With a torch that has no `torch.distributed`, as AMD's for Windows."""
    variables = windows.environment(tmp_path) | faulty_torch.environment(tmp_path, "absent")
    with Comfy("0.30", tmp_path / "base", library, variables) as comfy:
        for scene, layout in ((FLUX2.but(loras=1), ULYSSES), (SCENE, RING)):
            result = comfy.compare(scene, layout)
            assert result.error <= BOUND
            assert result.call["attention_bytes"] > 0 < result.call["gathered_bytes"]
        assert comfy.probe("backends") == [["shared memory"]] * 2
        assert comfy.probe("has_distributed") == [False] * 2

        job = comfy.begin(SCENE, RING)
        pids = comfy.pids()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result(60)

        job = comfy.begin(SCENE, RING)
        assert comfy.pids() == pids
        psutil.Process(pids[1]).send_signal(signal.SIGSEGV)
        with pytest.raises(JobFailed, match=r"worker 1, .* died: it crashed"):
            job.result(60)
        comfy.leaves_nothing_after(comfy.process.kill)


@pytest.mark.thorough
def test_the_unit_tests_pass_without_posix(tmp_path):
    pytest_command = [Path(sys.executable).with_name("pytest"), "tests/unit", "-m", "not thorough"]
    # Those need glibc, a link, or programs and an environment that are really Windows'.
    files = (f"--ignore=tests/unit/test_{name}.py" for name in ("heap", "programs", "stopping"))
    # On Windows, Ray ties its processes to the broker by a job object, which Linux does not have.
    orphans = "execv or killed_together or outlived_its_parent"
    left_out = [*files, "-k", f"not (test_install_links_once or linked or {orphans})"]
    variables = {**os.environ, **windows.environment(tmp_path)}
    subprocess.run([*pytest_command, *left_out], cwd=workbench.ROOT, env=variables, check=True)

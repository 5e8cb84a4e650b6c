"""The main job on a real server, where NCCL fails. See `support.faulty_torch`."""

import shutil

import pytest

from support import faulty_torch
from support.comfy import BOUND, RING, ULYSSES, Comfy, wait_until
from support.scene import FLUX2

SCENE = FLUX2.but(loras=1)
WORDS = {
    "raises": "It failed (ValueError: words that nobody has seen before)",
    "hangs": "It hung",
    "corrupts": "It delivered other bytes than were sent",
    "crashes": "It failed (it crashed",
}


@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=() if name == "raises" else pytest.mark.thorough) for name in WORDS],
)
def test_the_latent_is_stocks_and_there_is_one_notice(fault, library, tmp_path):
    variables = faulty_torch.environment(tmp_path, fault)
    with Comfy("0.30", tmp_path / "base", library, variables) as comfy:
        result = comfy.compare(SCENE, ULYSSES)
        assert result.error <= BOUND
        assert result.call["attention_bytes"] > 0 < result.call["gathered_bytes"]
        [notice] = comfy.status()["notices"]
        assert notice["cause"].startswith("NCCL")
        assert WORDS[fault] in notice["slowdown"]
        assert comfy.probe("backends") == [["shared memory"]] * 2

        assert comfy.compare(SCENE, RING).error <= BOUND
        assert comfy.status()["notices"] == []
        assert faulty_torch.starts_of_nccl(tmp_path) == 2


@pytest.mark.thorough
def test_a_failure_in_the_background_is_told_to_the_first_job_of_each_comfyui(library, tmp_path):
    variables = faulty_torch.environment(tmp_path, "corrupts") | {"SHARDWEAVE_ALL_WORKFLOWS": "1"}
    for words in ("so the workers started again", "when it was last tried"):
        with Comfy("0.30", tmp_path / "base", library, variables) as comfy:
            wait_until(lambda comfy=comfy: comfy.status()["pool"]["state"] == "running", 120)
            assert "WARNING] Shardweave" not in comfy.log()
            comfy.ours(SCENE, ULYSSES)
            [notice] = comfy.status()["notices"]
            assert words in notice["slowdown"]
            assert faulty_torch.starts_of_nccl(tmp_path) == 2
        shutil.rmtree(tmp_path / "base/custom_nodes")


@pytest.mark.thorough
def test_stock_ends_a_job_in_which_it_fails_and_the_next_takes_shared_memory(library, tmp_path):
    variables = faulty_torch.environment(tmp_path, "raises later") | {"SHARDWEAVE_BACKEND": "torch"}
    with Comfy("0.30", tmp_path / "base", library, variables) as comfy:
        with comfy.leaving():
            assert comfy.compare(SCENE, ULYSSES).error <= BOUND
        [notice] = comfy.status()["notices"]
        assert notice["cause"].startswith("NCCL") and notice["left_to_stock"]

        assert comfy.compare(SCENE.but(seed=2), ULYSSES).error <= BOUND
        assert comfy.status()["notices"] == []
        assert comfy.probe("backends") == [["shared memory"]] * 2

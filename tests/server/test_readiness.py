"""Workers that start before a job asks for them, and that end when they have been idle."""

import shutil
import signal
import time
import urllib.error

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from support.comfy import BOUND, ULYSSES, Comfy, cpus, wait_until
from support.scene import WAN
from support.switch import check, run, stages, turn
from support.workbench import NEWEST

SCENE = WAN.but(latent=(1, 16, 1, 6, 10))
SETTINGS = "/shardweave/settings"
MINUTES = 0.01
PACK = """
import os, time

os.environ["SET_BY_A_PACK"] = "1"

class WaitForFile:
    RETURN_TYPES = ()
    FUNCTION = "hold"
    OUTPUT_NODE = True
    INPUT_TYPES = classmethod(lambda _: {"required": {"file": ("STRING", {})}})

    def hold(self, file):
        while not os.path.exists(file):
            time.sleep(0.02)
        return ()

NODE_CLASS_MAPPINGS = {"WaitForFile": WaitForFile}
"""


def state(comfy):
    return comfy.status()["pool"]["state"]


def press(comfy, button):
    return comfy.request(f"/shardweave/{button}", {})["pool"]["state"]


def comes_to(comfy, wanted):
    wait_until(lambda: state(comfy) == wanted, 120)


def stays_stopped(comfy):
    time.sleep(0.3)
    return state(comfy) == "stopped" and not comfy.processes()


def sampling(comfy):
    return lambda graph: comfy.add_stock(graph, SCENE, cached=False)


@pytest.fixture
def stopped(comfy):
    press(comfy, "free")
    yield
    comfy.request(SETTINGS, {"all_workflows": False, "devices": "auto", "idle_minutes": None})
    shutil.rmtree(comfy.base / "user/__shardweave")


def switched_on(library, tmp_path):
    (pack := tmp_path / "hold.py").write_text(PACK)
    (folder := tmp_path / "base/user/__shardweave").mkdir(parents=True)
    (folder / "settings.json").write_text('{"all_workflows": true}')
    return Comfy(NEWEST, tmp_path / "base", library, packs=[pack])


def test_they_start_with_comfyui_or_else_when_a_valid_job_of_ours_is_queued(library, tmp_path):
    with switched_on(library, tmp_path) as comfy:
        assert state(comfy) != "running"  # ComfyUI has not waited
        comes_to(comfy, "running")
        assert comfy.ray_process("broker").environ()["SET_BY_A_PACK"] == "1"
        pids = comfy.pids()
        ours = run(comfy, sampling(comfy))
        assert comfy.status()["last_job"]["stages"].keys() >= {"sampling"}
        assert "starting workers" not in comfy.status()["last_job"]["stages"]
        assert comfy.pids() == pids

        turn(comfy, False)
        comfy.leaves_nothing_after(lambda: press(comfy, "free"))
        check(ours, run(comfy, sampling(comfy)))
        held = Graph()
        held.add("WaitForFile", file=str(tmp_path / "never"))
        held.sharded(library.checkpoint("wan", "scaled"), ULYSSES)  # it leads to no output
        comfy.request("/prompt", {"prompt": held.nodes})
        with pytest.raises(urllib.error.HTTPError):
            refused = comfy.add_ours(Graph(), SCENE.but(model="absent.safetensors"), ULYSSES)
            comfy.request("/prompt", {"prompt": refused.nodes})
        assert stays_stopped(comfy)

        comfy.request("/api/prompt", {"prompt": comfy.add_ours(Graph(), SCENE, cpus(3)).nodes})
        wait_until(lambda: len(comfy.pids()) == 3, 120)
        assert state(comfy) == "starting"
        comfy.leaves_nothing_after(comfy.process.kill)


@pytest.mark.thorough
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_anything_may_end_a_start_at_any_point_and_nothing_is_left(library, tmp_path, ending):
    points = (comes_up(1), comes_up(3), comes_up(7), Comfy.pids)
    with switched_on(library, tmp_path) as comfy:
        for has_come in points:
            for end in (lambda: press(comfy, "free"), lambda: turn(comfy, False)):
                turn(comfy, False)
                turn(comfy, True)
                wait_until(lambda has_come=has_come: has_come(comfy), 120, pause=0.005)
                comfy.leaves_nothing_after(end)
                assert stays_stopped(comfy)
        turn(comfy, True)
        wait_until(comfy.pids, 120)
        comfy.leaves_nothing_after(lambda: press(comfy, "restart"))
        assert comfy.compare(SCENE, ULYSSES).error <= BOUND

        press(comfy, "free")
        turn(comfy, False)
        turn(comfy, True)
        wait_until(lambda: comes_up(1)(comfy), 120, pause=0.005)
        comfy.leaves_nothing_after(lambda: comfy.process.send_signal(ending))
        assert "Traceback" not in comfy.log()


def comes_up(processes):
    def has_come(comfy):
        found = comfy.processes()
        return len(found) >= processes and "shardweave-" in found[0].cwd()

    return has_come


@pytest.mark.serverless
@pytest.mark.usefixtures("stopped")
def test_workers_follow_the_settings_until_a_job_has_used_them(comfy):
    turn(comfy, False, "cpu,cpu,cpu")
    assert state(comfy) == "stopped"
    turn(comfy, True, "cpu")  # ComfyUI's own device alone
    assert state(comfy) == "stopped"
    turn(comfy, True, "cpu,cpu,cpu")
    assert state(comfy) != "stopped"
    turn(comfy, False)
    assert state(comfy) == "stopped"
    turn(comfy, True, "cpu,cpu,cpu")
    turn(comfy, True)
    comes_to(comfy, "running")
    pids = comfy.pids()
    assert len(pids) == 2

    assert stages(comfy, run(comfy, sampling(comfy))) == {"sampling"}
    turn(comfy, True, "cpu,cpu,cpu")
    turn(comfy, False)
    assert comfy.pids() == pids


@pytest.mark.serverless
@pytest.mark.usefixtures("stopped")
def test_idle_workers_end_but_never_in_a_job_and_the_next_brings_them_back(comfy):
    comfy.request(SETTINGS, {"idle_minutes": MINUTES})
    queue = comfy._server.prompt_queue
    queue.put((-1, "a long job of stock's", {}, {}, []))
    _, ticket = queue.get()
    try:
        comfy.ours(SCENE, ULYSSES)
        pids = comfy.pids()
        time.sleep(2.5 * 60 * MINUTES)
        assert comfy.pids() == pids != []
    finally:
        queue.task_done(ticket, {}, None)
    comes_to(comfy, "stopped")
    assert comfy.status()["models"] == []

    comfy.request(SETTINGS, {"idle_minutes": 60})
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND
    time.sleep(1.5 * 60 * MINUTES)
    assert state(comfy) == "running"
    comfy.request(SETTINGS, {"idle_minutes": MINUTES})
    comes_to(comfy, "stopped")


@pytest.mark.thorough
@pytest.mark.workers(0.9)
@pytest.mark.usefixtures("stopped")
def test_ray_ends_with_idle_workers_and_the_time_counts_from_the_jobs_end(comfy):
    comfy.request(SETTINGS, {"idle_minutes": 0.05})
    comfy.ours(SCENE, ULYSSES)
    last = comfy.status()["last_job"]
    comfy.leaves_nothing_after(lambda: comes_to(comfy, "stopped"))
    assert time.time() >= last["began"] + last["seconds"] + 3
    assert comfy.compare(SCENE, ULYSSES).error <= BOUND

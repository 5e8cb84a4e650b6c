"""What one ComfyUI has found out about the links, as the next one reads it."""

import json

import psutil
import pytest
from unit.test_backends import GPUS, LAUNCH, OWN_MEMORY, FaultyLink

from shardweave.sharding import settings
from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.host import kept_checks
from shardweave.sharding.host.cards import Card
from shardweave.sharding.host.queue import Queued
from shardweave.sharding.protocol.request import Fault


@pytest.fixture
def comfyui(monkeypatch, tmp_path):
    """Each call stands for a new one, on a machine where NCCL hangs."""
    monkeypatch.setattr(settings, "folder", lambda: tmp_path)

    def start(in_background=False):
        kept_checks._machine.cache_clear()
        link = FaultyLink(Fault.STUCK, OWN_MEMORY, "NCCL")
        pool = Pool(lambda: link)
        pool.fallbacks = kept_checks.KeptFallbacks()
        pool.after_start.append(lambda: kept_checks.keep(pool))
        (pool.start_soon if in_background else pool.ensure)(GPUS, LAUNCH)
        pool.settle()
        return pool, link

    yield start
    kept_checks._machine.cache_clear()


def checks_anew(comfyui):
    _, link = comfyui()
    return link.launches == [{}, OWN_MEMORY] and link.known is None


def test_a_back_end_that_failed_is_passed_over_with_a_notice_until_restart(comfyui):
    first, _ = comfyui()
    pool, link = comfyui()
    assert (link.launches, link.known) == ([OWN_MEMORY], first.fallbacks[GPUS].timings)
    assert link.known.links == first.machine.links != {}
    _, slowdown, remedy = pool.fallbacks[GPUS].take_notice()
    assert "It hung when it was last tried" in slowdown
    assert "Restart" in remedy

    link.working = {}
    pool.restart(GPUS, LAUNCH)
    pool.settle()
    assert (link.launches[1:], link.known) == ([{}], None)
    assert kept_checks.KeptFallbacks()[GPUS].take_notice() is None


def test_a_back_end_that_has_begun_to_fail_is_not_taken_on_trust(comfyui):
    pool, link = comfyui()
    link.working = {}
    pool.restart(GPUS, LAUNCH)
    pool.settle()
    assert checks_anew(comfyui)


CHANGES = {
    "boot": lambda patch: patch.setattr(psutil, "boot_time", lambda: 1000),
    "card": lambda patch: patch.setattr(kept_checks, "cards", lambda: (Card("cuda:0", "New"),)),
    "torch": lambda patch: patch.setattr("torch.__version__", "9.0"),
    "container": lambda patch: patch.setattr("platform.node", lambda: "another"),
    "variable": lambda patch: patch.setenv("NCCL_P2P_LEVEL", "SYS"),
    "driver": lambda patch: patch.setattr(kept_checks, "_OF_DRIVERS", [__file__]),
    "version": lambda patch: patch.setattr(kept_checks, "_VERSION", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_machine_has_all_checked_anew(comfyui, monkeypatch, change):
    comfyui()
    CHANGES[change](monkeypatch)
    assert checks_anew(comfyui)


DAMAGES = {
    "cut": lambda text: text[:-20],
    "edited": lambda text: text.replace('"may_pin": true', '"may_pin": false'),
    "list": lambda _: "[]",
    "empty": lambda _: "{}",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_passed_over_and_written_anew(comfyui, tmp_path, damage):
    comfyui()
    [file] = tmp_path.glob("links/*")
    file.write_text(DAMAGES[damage](file.read_text()))
    assert checks_anew(comfyui)
    assert json.loads(file.read_text())["version"] == 1
    assert not checks_anew(comfyui)


def test_a_folder_that_cannot_be_written_fails_no_start(comfyui, tmp_path):
    (tmp_path / "links").touch()
    comfyui()
    assert checks_anew(comfyui)


def test_what_was_timed_beside_a_running_job_is_not_kept(comfyui, monkeypatch):
    monkeypatch.setattr(kept_checks, "running_job", lambda: Queued("stock's", {}))
    comfyui(in_background=True)
    assert checks_anew(comfyui)

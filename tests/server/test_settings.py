"""The stored settings, through their routes."""

import json
import os
import shutil

import comfy.cli_args as flags
import pytest

from shardweave.sharding import settings
from shardweave.sharding.host import machine
from shardweave.sharding.host.cards import Card
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support.comfy import BOUND, Comfy, wait_until
from support.scene import WAN
from support.workbench import NEWEST, ROOT

pytestmark = pytest.mark.serverless

ROUTE = "/shardweave/settings"
DEFAULTS = settings.Settings(all_workflows=False, devices="auto", side_by_side=True)


@pytest.fixture
def file(comfy):
    folder = comfy.base / "user/__shardweave"
    folder.mkdir(exist_ok=True)
    yield folder / "settings.json"
    wait_until(lambda: comfy.status()["pool"]["state"] != "starting", 120)  # as the switch does
    shutil.rmtree(folder)


@pytest.fixture
def three_cards(monkeypatch):
    monkeypatch.setattr(flags.args, "cpu", False)
    monkeypatch.setattr(machine, "cards", lambda: [Card(f"cuda:{n}", "GPU") for n in range(3)])


def test_a_change_is_stored_with_a_version_and_leaves_the_other_fields(comfy, file):
    assert settings.current() == DEFAULTS
    assert comfy.request(ROUTE)["problems"] == []
    assert not file.exists()
    comfy.request(ROUTE, {"devices": "cpu, cpu, cpu"})
    answer = comfy.request(ROUTE, {"all_workflows": True})
    assert answer["chosen_devices"] == ["cpu"] * 3
    assert answer == comfy.request(ROUTE) == comfy.request(ROUTE, answer)
    assert settings.current() == settings.Settings(True, "cpu, cpu, cpu")
    stored = {"version": 1, "all_workflows": True, "devices": "cpu, cpu, cpu", "side_by_side": True}
    assert json.loads(file.read_text()) == {**stored, "idle_minutes": None}
    assert list(file.parent.glob("settings*")) == [file]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_of_0_4_0_is_read_however_notepad_saves_it(comfy, file, encoding):
    saved = ROOT / "tests/fixtures/0.4.0/user/settings.json"
    file.write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert settings.current() == settings.Settings(True, "cpu,cpu")


def test_a_later_versions_file_is_read_and_keeps_its_fields(comfy, file):
    later = {"version": 7, "all_workflows": True, "colour": {"of": "sky"}}
    file.write_text(json.dumps(later))
    assert comfy.request(ROUTE, {"devices": "cpu"})["all_workflows"] is True
    assert json.loads(file.read_text()) == {**later, "devices": "cpu"}


@pytest.mark.parametrize(("text", "is_on"), [("1", True), ('"On" ', True), ("0", False)])
def test_a_variable_wins_and_is_not_stored(comfy, file, monkeypatch, text, is_on):
    monkeypatch.setenv("SHARDWEAVE_ALL_WORKFLOWS", text)
    monkeypatch.setenv("SHARDWEAVE_DEVICES", "cpu")
    answer = comfy.request(ROUTE, {"all_workflows": not is_on})
    assert settings.current() == settings.Settings(is_on, "cpu")
    assert answer["variables"]["all_workflows"] == "SHARDWEAVE_ALL_WORKFLOWS"
    assert json.loads(file.read_text()) == {"version": 1, "all_workflows": not is_on}


def test_side_by_side_is_turned_off_by_the_route_or_by_its_variable(comfy, file, monkeypatch):
    for is_on in (False, True):
        assert comfy.request(ROUTE, {"side_by_side": is_on})["side_by_side"] is is_on
    monkeypatch.setenv("SHARDWEAVE_SIDE_BY_SIDE", "0")
    assert settings.current().side_by_side is False


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("Never", None), ("soon", 600)])
def test_idle_minutes_variable_takes_a_number_or_never(comfy, file, monkeypatch, text, minutes):
    file.write_text('{"idle_minutes": 600}')
    monkeypatch.setenv("SHARDWEAVE_IDLE_MINUTES", text)
    answer = comfy.request(ROUTE)
    assert (answer["idle_minutes"], bool(answer["problems"])) == (minutes, text == "soon")


@pytest.mark.parametrize("damage", [b"", b'{"all_workflows": tr', b"\xff\0\0", b"[true]"])
def test_a_damaged_file_gives_the_defaults_and_a_message_and_is_kept(comfy, file, damage):
    for number in (1, 2):
        file.write_bytes(damage)
        assert settings.current() == DEFAULTS
        [problem] = comfy.request(ROUTE)["problems"]
        assert str(file) in problem
        assert comfy.log().count(problem) == 1
        assert comfy.request(ROUTE, {"all_workflows": True})["problems"] == []
        assert file.with_name(f"settings.damaged-{number}.json").read_bytes() == damage


def test_a_wrong_value_in_the_file_or_a_variable_is_named_and_passed_over(comfy, file, monkeypatch):
    file.write_text('{"all_workflows": true, "devices": 2}')
    monkeypatch.setenv("SHARDWEAVE_ALL_WORKFLOWS", "maybe")
    assert settings.current() == settings.Settings(True, "auto")
    variable, stored = comfy.request(ROUTE)["problems"]
    assert "SHARDWEAVE_ALL_WORKFLOWS is ignored" in variable
    assert '"maybe"' in variable
    assert 'devices must be text, such as "auto" or "0,1", not 2' in stored


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"all_workflows": "no"}, 'all_workflows must be true or false, not "no"'),
        ({"all_workflows": True, "devices": None}, "not null"),
        ({"all_workflows": True, "devices": "0,7"}, "'7'"),
        ({"all_workflow": True}, "no setting 'all_workflow'"),
        ({"idle_minutes": 0}, "idle_minutes must be a number of minutes above 0, or null"),
        ({"idle_minutes": True}, "not true"),
        ({"idle_minutes": float("inf")}, "not Infinity"),
        ([], "JSON object"),
    ],
)
@pytest.mark.usefixtures("three_cards")
def test_a_wrong_change_gets_an_error_that_names_it_and_nothing_is_stored(comfy, file, body, words):
    assert words in comfy.request(ROUTE, body)["error"]
    assert not file.exists()


def test_a_write_that_fails_leaves_the_file_as_it_was(comfy, file, monkeypatch):
    def refuse(_):
        raise OSError("No space left on device")

    comfy.request(ROUTE, {"devices": "cpu"})
    monkeypatch.setattr(os, "fsync", refuse)
    assert "No space left" in comfy.request(ROUTE, {"devices": "auto"})["error"]
    assert settings.current().devices == "cpu"
    assert list(file.parent.glob("settings*")) == [file]


@pytest.mark.parametrize(
    ("text", "chosen", "problem"),
    [
        ("GPU 2\N{FULLWIDTH COMMA}0", [2, 0], ""),
        ("1-3", [1, 2], "GPU 3 cannot be found, so jobs run on GPU 1 and GPU 2."),
        ("cuda:4,cuda:5", [0, 1, 2], "GPU 4 and GPU 5 cannot be found"),
        ("0,banana", [], "'banana'"),
    ],
)
@pytest.mark.usefixtures("three_cards")
def test_devices_are_read_as_typed_less_the_cards_that_have_gone(
    comfy, file, text, chosen, problem
):
    file.write_text(json.dumps({"devices": text}))
    answer = comfy.request(ROUTE)
    assert answer["chosen_devices"] == [f"cuda:{index}" for index in chosen]
    assert [problem in each for each in answer["problems"]] == [True] * bool(problem)


def test_a_loader_with_no_layout_follows_the_settings_from_the_next_job_on(comfy, file):
    stock = comfy.stock(WAN)
    for text, workers, gone in (("cpu", 1, False), ("7", 2, True)):
        file.write_text(json.dumps({"devices": text}))
        graph = Graph()
        name = comfy.library.checkpoint(WAN.model, WAN.form)
        model = graph.add("ShardweaveLoader", unet_name=name, weight_dtype="default")
        job = comfy.run(graph.save(WAN.sample(graph, comfy.library, model, cached=False)))
        assert relative_error(job.latent, stock) <= BOUND
        assert len(comfy.pids()) == workers
        notices = [notice["slowdown"] for notice in comfy.status()["notices"]]
        assert any("GPU 7 cannot be found" in notice for notice in notices) == gone


@pytest.mark.thorough
def test_settings_survive_a_restart(library, tmp_path):
    changes = {"all_workflows": True, "devices": "cpu,cpu"}
    with Comfy(NEWEST, tmp_path / "before", library) as server:
        server.request(ROUTE, changes)
    shutil.copytree(tmp_path / "before/user", tmp_path / "after/user")
    with Comfy(NEWEST, tmp_path / "after", library) as server:
        assert changes.items() <= server.request(ROUTE).items()

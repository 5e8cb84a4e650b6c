"""All that any release has promised still holds. Each one's surface is a file in this folder."""

import json
from pathlib import Path

import pytest

from support import surface

pytestmark = pytest.mark.quick

FILES = sorted(Path(__file__).parent.glob("*.json"))
every_version = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
NEEDED = {"name": "a", "required": True}
OPTIONAL = {"name": "b", "required": False}


def released(file, part):
    return json.loads(file.read_text(encoding="utf-8"))[part]


def test_there_is_a_surface_to_hold_to():
    assert {"0.2.0", "0.3.0"} <= {file.stem for file in FILES}


def test_only_the_python_names_that_a_page_shows_are_recorded():
    recorded = surface.documented(surface.of_package())["python"]
    assert "FormatError" in recorded["errors"]
    assert "WorkerStuckError" not in recorded["errors"]


@every_version
def test_public_names_commands_flags_and_settings_are_kept(file):
    promised = released(file, "package")
    if file.stem == "0.2.0":  # it also holds names that no page has shown, and 0.3.0 has the others
        del promised["python"]
    if file.stem == "0.3.0":  # CHANGELOG.md has the upgrade step
        plans = promised["python"]["plans"]
        for name in ("Band", "Custom", "Frames", "Mask", "Positions", "Stage", "Tokens"):
            plans.pop(name, None)
        plans["Blocks"]["parameters"][1:] = []
        plans["Plan"]["parameters"][3:] = []
    assert list(surface.breaks(promised, surface.of_package())) == []


@every_version
def test_nodes_routes_and_status_fields_are_kept(comfy, file):
    assert list(surface.breaks(released(file, "server"), surface.of_server(comfy))) == []


@pytest.mark.parametrize(
    ("present", "is_broken"),
    [
        ({"f": [NEEDED, OPTIONAL]}, False),
        ({"f": [NEEDED, OPTIONAL, {**OPTIONAL, "name": "c"}], "g": []}, False),
        ({"g": [NEEDED, OPTIONAL]}, True),
        ({"f": [NEEDED]}, True),
        ({"f": [OPTIONAL, NEEDED]}, True),
        ({"f": [NEEDED, {**OPTIONAL, "required": True}]}, True),
        ({"f": [NEEDED, OPTIONAL, {**NEEDED, "name": "c"}]}, True),
    ],
    ids=["same", "grown", "renamed", "shortened", "reordered", "now_required", "new_required"],
)
def test_only_optional_additions_at_the_end_are_no_break(present, is_broken):
    assert any(surface.breaks({"f": [NEEDED, OPTIONAL]}, present)) == is_broken

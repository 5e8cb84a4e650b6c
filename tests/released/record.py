"""Writes this version's surface beside this file, for a release. See docs/contributing.md."""

import json
from pathlib import Path

import shardweave
from support import surface


def test_a_new_version_is_recorded(comfy):
    file = Path(__file__).with_name(f"{shardweave.__version__}.json")
    assert not file.exists(), "Raise the version first. A released surface is never edited."
    package = surface.documented(surface.of_package())
    found = {"package": package, "server": surface.of_server(comfy)}
    file.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")

"""The test command's own set-up, against a folder of packages that stands for Debian's archive."""

import hashlib
import os
import shutil
import subprocess

import pytest

import programs
from shardweave.sharding.errors import SetupError

needs_apt = pytest.mark.skipif(not shutil.which("apt-get"), reason="It runs Debian's apt.")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWEAVE_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setenv("PATH", os.environ["PATH"])  # so that it is put back
    monkeypatch.setitem(programs.PACKAGES, "greeter", ["greeter"])


@pytest.fixture
def archive(monkeypatch, tmp_path):
    """It has `greeter`, which prints a file of the library that it depends on."""
    (archive := tmp_path / "archive").mkdir()
    contents = {
        "greeter": (
            "Depends: libgreet\n",
            "usr/bin/greeter",
            '#!/bin/sh\ncat "${LD_LIBRARY_PATH%%:*}/greeting"',
        ),
        "libgreet": ("", "usr/lib/any-linux-gnu/greeting", "hello"),
    }
    index = []
    for name, (depends, path, text) in contents.items():
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nDescription: x\n{depends}"
        for file, content in (("DEBIAN/control", control), (path, text)):
            (file := tmp_path / name / file).parent.mkdir(parents=True)
            file.parent.chmod(0o755)
            file.write_text(content)
            file.chmod(0o755)
        package = archive / f"{name}.deb"
        subprocess.run(["dpkg-deb", "--build", tmp_path / name, package], check=True)
        digest = hashlib.sha256(package.read_bytes()).hexdigest()
        size = package.stat().st_size
        index.append(f"{control}Filename: ./{name}.deb\nSize: {size}\nSHA256: {digest}\n")
    (archive / "Packages").write_text("\n".join(index))
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{archive} ./\n")
    settings = f'Dir::Etc::sourcelist "{tmp_path}/sources.list"; Dir::Etc::sourceparts "-";'
    (tmp_path / "apt.conf").write_text(settings)
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))


@needs_apt
def test_a_missing_program_is_unpacked_once_with_its_libraries(archive, tmp_path, capsys):
    programs.provide(["greeter"])
    assert subprocess.check_output(["greeter"], text=True) == "hello"
    assert shutil.which("greeter").startswith(str(tmp_path))
    assert "Fetching greeter" in capsys.readouterr().out
    programs.provide(["greeter"])
    assert capsys.readouterr().out == ""

    next((tmp_path / "a cache").rglob("greeting")).unlink()
    programs.provide(["greeter"])
    assert subprocess.check_output(["greeter"], text=True) == "hello"


@needs_apt
def test_a_program_that_cannot_be_had_is_named_with_the_line_that_installs_it(archive, monkeypatch):
    monkeypatch.setitem(programs.PACKAGES, "absent", ["absent-tools"])
    with pytest.raises(SetupError, match=r"(?s)need absent,.*sudo apt-get install absent-tools"):
        programs.provide(["greeter", "absent"])


def test_only_the_tests_that_call_a_program_ask_for_it():
    assert programs.needed_by(["tests/unit/test_wire.py", "tests/server/test_faults.py"]) == []
    assert programs.needed_by(["tests/browser/test_front_end.py"]) == [programs.BROWSER]
    for file in ("tests/isolated/test_isolated.py", "tests/slow_link.py"):
        assert programs.needed_by([file]) == programs.FOR_NAMESPACES

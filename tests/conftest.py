"""One ComfyUI server for each release, shared by all tests, and one pool for each size."""

import contextlib
import os
import runpy
from pathlib import Path

import pytest
import torch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["register"]()

from shardweave.sharding.tools.harness import synthetic  # noqa: E402
from shardweave.sharding.tools.setup import workbench  # noqa: E402
from support.comfy import Comfy  # noqa: E402
from support.models import Library  # noqa: E402

# Or every server and worker would compile all of ComfyUI again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
torch.set_num_threads(1)  # the other core is for the server
IS_NAMED = workbench.IN_PLACE_OF_NEWEST in os.environ
NEWEST = "named" if IS_NAMED else workbench.NEWEST
RELEASES = [NEWEST] if IS_NAMED else list(workbench.RELEASES)
synthetic.import_comfyui(workbench.comfyui())


def pytest_addoption(parser):
    parser.addoption("--pack", help="for packs.py: the folder of another node pack")
    parser.addoption("--node", action="append", help="for packs.py: try only that node")


def pytest_generate_tests(metafunc):
    if "comfy" in metafunc.fixturenames:
        everywhere = metafunc.definition.get_closest_marker("every_release")
        marks = [pytest.mark.older_release]
        if everywhere and everywhere.kwargs.get("thorough"):
            marks.append(pytest.mark.thorough)
        older = [pytest.param(r, marks=marks) for r in RELEASES[1:]]
        metafunc.parametrize("release", [NEWEST, *older] if everywhere else [NEWEST])


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    """Starting a server or a pool takes longer than ten tests, so each starts once."""

    def place(item):
        if "comfy" not in item.fixturenames:
            return (-1, 0)
        workers = item.get_closest_marker("workers")
        release = RELEASES.index(item.callspec.params["release"])
        return (release, workers.args[0] if workers else 2)

    items.sort(key=place)
    for item in items:
        if place(item) == (0, 2):
            item.add_marker(pytest.mark.first_lane)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def servers(library, tmp_path_factory):
    running = {}
    with contextlib.ExitStack() as stack:

        def server_for(release):
            if release not in running or running[release].process.poll() is not None:
                stack.close()
                running.clear()
                base = tmp_path_factory.mktemp("base") / "mon dossier é"
                folder = workbench.comfyui() if IS_NAMED else None
                running[release] = stack.enter_context(
                    Comfy(release, base, library, comfyui=folder)
                )
            return running[release]

        yield server_for


@pytest.fixture
def comfy(servers, release):
    return servers(release)

"""One ComfyUI server for each release, shared by all tests, and one pool for each size.

docs/contributing.md explains the marks that place a test.
"""

import contextlib
import os
import runpy
from pathlib import Path

import pytest
import torch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["register"]()
pytest.register_assert_rewrite("support.queues")

from shardweave.sharding.tools.harness import synthetic  # noqa: E402
from support import workbench  # noqa: E402
from support.comfy import Comfy  # noqa: E402
from support.forks import CAN_FORK  # noqa: E402
from support.models import Library  # noqa: E402
from support.own_executor import Queue  # noqa: E402
from support.serverless import Serverless  # noqa: E402
from support.startup import sitecustomize  # noqa: E402

sitecustomize.pin_memory()
_PATHS = (os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))

# Or every server and worker would compile all of ComfyUI again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
torch.set_num_threads(1)  # the other core is for the server
IS_NAMED = workbench.IN_PLACE_OF_NEWEST in os.environ
NEWEST = "named" if IS_NAMED else workbench.NEWEST
RELEASES = [NEWEST] if IS_NAMED else list(workbench.RELEASES)
synthetic.import_comfyui(workbench.comfyui())


def pytest_addoption(parser):
    parser.addoption("--pack", action="append", help="for packs.py: another node pack's folder")
    parser.addoption("--node", action="append", help="for packs.py: try only that node")
    parser.addoption("--part", default="1/1", help="as in 2/6: every sixth test, from the second")


def pytest_generate_tests(metafunc):
    if "comfy" in metafunc.fixturenames:
        everywhere = metafunc.definition.get_closest_marker("every_release")
        marks = [pytest.mark.older_release]
        if everywhere and everywhere.kwargs.get("thorough"):
            marks.append(pytest.mark.thorough)
        older = [pytest.param(r, marks=marks) for r in RELEASES[1:]]
        metafunc.parametrize("release", [NEWEST, *older] if everywhere else [NEWEST])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as thorough the cases of a test that its `by_default` does not name."""
    made = yield
    cases = made if isinstance(made, list) else []
    if cases and (chosen := cases[0].get_closest_marker("by_default")):
        if unknown := set(chosen.args) - set(map(case_id, cases)):
            pytest.fail(f"{cases[0].originalname} has no case {sorted(unknown)}.", pytrace=False)
        for case in cases:
            if case_id(case) not in chosen.args:
                case.add_marker(pytest.mark.thorough)
    return made


def case_id(item):
    """Its id without the release."""
    release = item.callspec.params.get("release")
    return "-".join(part for part in item.callspec.id.split("-") if part != release)


def is_serverless(item):
    """This process holds only the newest release, so an older one always takes a server."""
    is_newest = item.callspec.params["release"] == NEWEST
    return CAN_FORK and is_newest and item.get_closest_marker("serverless") is not None


def place(item):
    """Starting a server or a pool takes longer than ten tests, so each starts once."""
    if "comfy" not in item.fixturenames:
        return (-2, 0)
    workers = item.get_closest_marker("workers")
    host = -1 if is_serverless(item) else RELEASES.index(item.callspec.params["release"])
    return (host, workers.args[0] if workers else 2)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=place)
    for item in items:
        host, _ = place(item)
        if host == 0 or "simulate" in item.fixturenames:  # together, half of the default run
            item.add_marker(pytest.mark.first_lane)
    yield  # -m and -k now make their selection
    part, parts = map(int, config.getoption("part").split("/"))
    if not 1 <= part <= parts:
        raise pytest.UsageError(f"--part={part}/{parts} names no part. The first is 1/{parts}.")
    items[:] = items[part - 1 :: parts]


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


@pytest.fixture(scope="session")
def serverless(library, tmp_path_factory):
    with Serverless(NEWEST, tmp_path_factory.mktemp("serverless"), library) as comfy:
        yield comfy


@pytest.fixture
def comfy(request, servers, release):
    if is_serverless(request.node):
        return request.getfixturevalue("serverless")
    return servers(release)


@pytest.fixture
def queue(comfy, monkeypatch):
    """For `serverless` tests."""
    with contextlib.closing(Queue(comfy, monkeypatch)) as made:
        yield made

"""The pack's shape: which way imports point, and what the docs and metadata must agree with."""

import ast
import importlib
import inspect
import os
import re
import shutil
import sys

import pytest

from shardweave.sharding.cluster import privacy
from shardweave.sharding.errors import SetupError
from shardweave.sharding.plans import PLANS
from shardweave.sharding.tools.workbench import ROOT, requirements
from support import compatibility

_BASE = {
    "activations", "brake", "costs", "described", "errors", "layout", "placement", "planner",
    "plans", "protocol", "reasons", "shares",
}  # fmt: skip
_COMFYUI = {"comfy", "comfy_execution", "comfyui_version", "folder_paths", "nodes"}
_MODEL = {*_BASE, "checkpoint", "parallel", "torch", "comfy", "cloudpickle"}
MAY_IMPORT = {
    **dict.fromkeys(_BASE, _BASE),
    "checkpoint": {"costs", "errors", "placement", "gguf", "numpy"},
    "parallel": {*_BASE, "torch"},
    "model": _MODEL,
    "rank": {*_MODEL, "model", "psutil"},
    "cluster": {*_BASE, "rank", "ray", "psutil"},
    "host": {*_MODEL, *_COMFYUI, "model", "cluster", "psutil"},
    "tools": {
        *_MODEL,
        "safetensors",
        "aiohttp",
        "psutil",
        "gguf",
        "numpy",
        "cluster",
        "host",
        "model",
        "rank",
    },
}
SOURCES = [path for path in (ROOT / "sharding").rglob("*.py") if path.stat().st_size > 200]


def imports(path):
    """Other packages, and other parts of `sharding`."""
    inside = path.relative_to(ROOT / "sharding").parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (not node.level or node.level > len(inside)):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_imports_point_one_way():
    for path in SOURCES:
        part = path.relative_to(ROOT / "sharding").parts[0].removesuffix(".py")
        assert set(imports(path)) - set(sys.stdlib_module_names) <= MAY_IMPORT[part], path
    assert {p.stem for p in SOURCES if "ray" in imports(p)} == {"broker", "joined", "supervisor"}


def test_the_requirements_are_the_packages_and_leave_torch_alone():
    listed = re.search(r"^dependencies = (.*)$", (ROOT / "pyproject.toml").read_text(), re.M)
    assert ast.literal_eval(listed[1]) == requirements(ROOT)
    assert not any(line.startswith("torch") for line in requirements(ROOT))


def test_the_docs_hold_the_compatibility_table():
    text = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    assert compatibility.table() in text, f"Put this table in the page:\n{compatibility.table()}"


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: plan.family)
def test_a_plan_names_classes_that_comfyui_has(plan):
    for name in plan.classes:
        module, _, kind = name.rpartition(".")
        kind = getattr(importlib.import_module(module), kind)
        _, x, timestep, *_ = inspect.signature(getattr(kind, "_forward", kind.forward)).parameters
        assert (x, timestep.removesuffix("s")) == ("x", "timestep")


def test_the_loaders_weight_dtypes_are_stocks():
    import nodes

    from shardweave.sharding.model.skeleton import WEIGHT_DTYPES

    assert list(WEIGHT_DTYPES) == nodes.UNETLoader.INPUT_TYPES()["required"]["weight_dtype"][0]


def test_ray_is_not_started_outside_its_private_surroundings(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SetupError, match="would not be private"):
        privacy.check()
    folder = privacy.make_folder()
    try:
        variables = privacy.environment(folder, {"RAY_ADDRESS": "127.0.0.1:1"})
        assert "RAY_ADDRESS" not in variables
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        privacy.check()
        assert os.name == "nt" or folder.stat().st_mode & 0o777 == 0o700
    finally:
        shutil.rmtree(folder)

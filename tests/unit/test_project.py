"""The pack's shape: which way imports point, and what the docs and metadata must agree with."""

import ast
import graphlib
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
from support import compatibility, surface
from support.workbench import ROOT, requirements

pytestmark = pytest.mark.quick

_PURE = {"errors", "pack", "settings", "layout", "planner", "plans"}
_TORCH = {*_PURE, "protocol", "tensors", "torch"}
_WEIGHTS = {*_TORCH, "monkeypatch", "checkpoint", "parallel", "comfy", "numpy"}
_CHANGES = {*_WEIGHTS, "weights", "split", "cloudpickle"}
_WORKER = {*_CHANGES, "changes", "psutil"}
_HOST = {*_WORKER, "worker", "cluster", "comfy_execution", "comfyui_version", "nodes"}
MAY_IMPORT = {
    "errors": set(),
    "pack": set(),
    "settings": {"errors", "folder_paths"},
    "monkeypatch": {"comfy", "comfy_execution", "torch", "ray"},
    "plans": set(),
    "layout": {"errors"},
    "planner": {"errors", "layout"},
    "protocol": {"planner"},
    "checkpoint": {"errors", "pack", "planner", "gguf", "numpy", "sentencepiece", "transformers"},
    "tensors": {"errors", "protocol", "torch", "gguf"},
    "parallel": _TORCH,
    "weights": {*_WEIGHTS, "safetensors", "psutil"},
    "split": {*_WEIGHTS, "weights"},
    "changes": {*_CHANGES, "folder_paths"},
    "worker": _WORKER,
    "cluster": {
        *_PURE,
        "monkeypatch",
        "protocol",
        "worker",
        "ray",
        "psutil",
        "filelock",
        "packaging",
    },
    "host": _HOST,
    "models": {*_HOST, "host"},
    "scheduler": {*_HOST, "host", "models", "comfy_api", "execution", "folder_paths"},
    "loading": {*_HOST, "folder_paths", "host", "models", "scheduler"},
    "tools": {*_HOST, "host", "models", "loading", "safetensors", "aiohttp", "server", "gguf"},
}
SOURCES = sorted((ROOT / "sharding").rglob("*.py"))


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_modules(path, root=ROOT / "sharding"):
    """In full, and from `root` on for its own. All of its own count, also inside functions and for
    type checkers. Of other packages, only those count that are really imported."""
    package = path.relative_to(root).parts[:-1]
    tree = tree_of(path)
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = [line for line in node.body if getattr(line, "level", 0)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            source = [*base, node.module] if node.module else base
            yield from (".".join([*source, alias.name]) for alias in node.names)


def imports(path):
    return {name.partition(".")[0] for name in imported_modules(path)}


def test_imports_point_one_way():
    for path in SOURCES[1:]:
        part = path.relative_to(ROOT / "sharding").parts[0].removesuffix(".py")
        assert imports(path) - set(sys.stdlib_module_names) <= {part, *MAY_IMPORT[part]}, path
    assert {p.stem for p in SOURCES if "ray" in imports(p)} == {"broker", "ray_daemons", "joined"}
    order = list(MAY_IMPORT)
    for index, part in enumerate(order):
        assert not MAY_IMPORT[part].intersection(order[index + 1 :]), part


def import_circle(root):
    """The files of some circle of imports below `root`, or nothing."""
    paths = [path.relative_to(root) for path in root.rglob("*.py")]
    files = {".".join(p.with_suffix("").parts).removesuffix(".__init__"): p for p in paths}
    order = graphlib.TopologicalSorter()
    for path in paths:
        for name in imported_modules(root / path, root):
            imported = files.get(name) or files.get(name.rpartition(".")[0])
            if imported:
                order.add(path.as_posix(), imported.as_posix())
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


@pytest.mark.parametrize("folder", ["sharding", "nodes"])
def test_no_files_import_each_other_in_a_circle(folder):
    assert not import_circle(ROOT / folder)


@pytest.mark.parametrize(
    "closing",
    [
        "from .a import A",
        "from . import a",
        "if TYPE_CHECKING:\n    from .a import A",
        "def late():\n    from ..part.a import A",
    ],
)
def test_a_planted_circle_is_found(tmp_path, closing):
    part = tmp_path / "part"
    (part / "b").mkdir(parents=True)
    (part / "a.py").write_text("from .b import B")
    (part / "b/__init__.py").write_text("from ..c import C")
    (part / "c.py").write_text("")
    assert not import_circle(tmp_path)
    (part / "c.py").write_text(closing)
    assert import_circle(tmp_path) == {"part/a.py", "part/b/__init__.py", "part/c.py"}


@pytest.mark.parametrize(
    ("files", "unknown"),
    [
        ("cluster/pool.py", r"cluster\.(client|broker|actor|transport\.(?!base))"),
        ("parallel/fsdp/*.py", r"parallel\.sequence"),
        ("parallel/sequence/*.py", r"parallel\.fsdp"),
    ],
)
def test_the_pool_knows_no_transport_and_fsdp_no_split(files, unknown):
    paths = list((ROOT / "sharding").glob(files))
    assert paths
    for path in paths:
        assert not [name for name in imported_modules(path) if re.match(unknown, name)], path


def test_only_one_file_names_the_variables_that_users_set():
    named = {
        path.relative_to(ROOT).as_posix()
        for path in SOURCES
        for name in re.findall(r'"(SHARDWEAVE_[A-Z_]+)"', path.read_text(encoding="utf-8"))
        if name not in surface.PRIVATE_SETTINGS
    }
    assert named == {"sharding/settings.py"}


def test_statements_are_plain():
    """One assignment a line, no arguments packed into a tuple, and no mock in the product."""
    for path in (*SOURCES, *(ROOT / "nodes").glob("*.py")):
        for node in ast.walk(tree_of(path)):
            match node:
                case ast.Assign(targets=[ast.Tuple()], value=ast.Tuple()):
                    pytest.fail(f"{path}:{node.lineno} joins assignments.")
                case ast.Starred(value=ast.Tuple()):
                    pytest.fail(f"{path}:{node.lineno} packs values only to unpack them.")
    assert not [path for path in SOURCES if "unittest" in imports(path)]


def test_each_note_that_is_pointed_to_is_written_once_and_listed_in_the_architecture():
    text = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    written = re.findall(r"^Note \[(.+)\]:", text, re.M)
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    assert sorted(written) == sorted(set(re.findall(r"Note \[(.+?)\]", text)))
    assert sorted(written) == sorted(set(re.findall(r"Note \[(.+?)\]", page)))


def test_the_docs_link_to_files_and_headings_that_exist():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)(.+?)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = target.partition("#")
            path = page.parent / file if file else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.M)
                anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in anchors, f"{page.name} links to {target}"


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

    source = (ROOT / "nodes/loader.py").read_text(encoding="utf-8")
    options = ast.literal_eval(re.search(r"options=(\[.+\])", source)[1])
    assert options == nodes.UNETLoader.INPUT_TYPES()["required"]["weight_dtype"][0]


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

"""The pack in ComfyUI's real front end. Every test also fails on an error in the console."""

import json

import pytest
import torch
from playwright.sync_api import expect

from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.tools.setup.workbench import ROOT
from support.comfy import BOUND
from support.examples import error_of, shrunk, stock_name

FIXTURES = ROOT / "tests/fixtures"
SAVED = [*sorted(ROOT.glob("workflows/*.json")), *sorted(FIXTURES.glob("*.*.*/*.json"))]
MARKUP = "<img src=x onerror=window.marked=1>"
FORTH = "Make multi-GPU (Shardweave)"
BACK = "Make single-GPU again"

expect.set_options(timeout=60_000)


@pytest.fixture(params=[False, True], ids=["canvas", "vue"])
def either_mode(request, front):
    front.use_vue_nodes(request.param)
    yield
    front.use_vue_nodes(False)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def kinds(prompt):
    return {node["class_type"] for node in prompt.values()}


def plain(prompt):
    """Without titles, and with our loaders under the stock ones' names."""
    return {
        number: (stock_name(node["class_type"]), node["inputs"]) for number, node in prompt.items()
    }


def stock_workflow(front, loader="UNETLoader", values=None, in_subgraph=False):
    """The Wan example as it would be without us."""
    workflow = read(FIXTURES / "0.1.0/wan21_t2v_fp8_scaled.json")
    _, node, *others = workflow["nodes"]
    node.update(type=loader, inputs=[], widgets_values=values or ["wan.safetensors", "fp8_e5m2"])
    front.open({**workflow, "nodes": [node, *others], "links": workflow["links"][1:]})
    if in_subgraph:  # with the file's name as the subgraph's input, as in the official templates
        front.page.evaluate(
            """() => {
                const chosen = new Set([2, 5].map((id) => app.rootGraph.getNodeById(id)));
                const { subgraph, node } = app.rootGraph.convertToSubgraph(chosen);
                const inner = subgraph.nodes.find((node) => node.type === "UNETLoader");
                const file = ({ name }) => name === "unet_name";
                subgraph.addInput("unet_name", "COMBO").connect(inner.inputs.find(file), inner);
                node.widgets.find(file).value = "wan outer.safetensors";
                app.canvas.openSubgraph(subgraph, node);
            }"""
        )
        front.wait_for_node("UNETLoader")
    return front.prompt()


def saved(path):
    workers = 4 if "ulysses_ring" in path.stem else 2
    name = f"{path.parent.name}/{path.stem}"
    return pytest.param(path, workers, id=name, marks=pytest.mark.workers(workers))


@pytest.mark.parametrize(("path", "workers"), [*map(saved, SAVED)])
def test_a_saved_workflow_opens_whole_and_gives_its_stock_twins_latent(front, comfy, path, workers):
    front.open(workflow := read(path))
    assert front.missing_nodes() == set()
    opened = {node["id"]: node.get("widgets_values", []) for node in front.saved()["nodes"]}
    for node in workflow["nodes"]:
        values = node.get("widgets_values", [])
        assert opened[node["id"]][: len(values)] == values
    assert len(front.saved()["links"]) == len(workflow["links"])
    prompt = front.prompt()
    if "inspector" in path.stem:
        [inspector] = prompt.values()
        assert inspector["inputs"].keys() == {"unet_name"}
        name = comfy.library.checkpoint("flux2", "mixed")
        assert comfy.inspect(name).startswith(f"## `{name}`")
    else:
        assert error_of(comfy, prompt, workers) <= (5e-3 if "gguf" in path.stem else BOUND)


@pytest.mark.parametrize("in_subgraph", [False, True], ids=["top_level", "subgraph"])
@pytest.mark.usefixtures("either_mode")
def test_a_right_click_swaps_the_loader_and_back(front, comfy, in_subgraph):
    before = stock_workflow(front, in_subgraph=in_subgraph)
    front.right_click("UNETLoader", FORTH)
    front.wait_for_node("ShardweaveLoader")
    swapped = front.prompt()
    assert "UNETLoader" not in kinds(swapped)
    assert plain(swapped) == plain(before)
    assert ("wan outer.safetensors" in str(swapped)) == in_subgraph
    assert error_of(comfy, swapped, workers=2) <= BOUND
    front.right_click("ShardweaveLoader", BACK)
    front.wait_for_node("UNETLoader")
    assert front.prompt() == before


def test_one_command_swaps_the_whole_workflow_and_can_be_undone(front):
    before = stock_workflow(front, in_subgraph=True)
    front.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    front.page.evaluate("app.extensionManager.command.execute('Shardweave.ToMultiGPU')")
    loaders = {kind for kind in kinds(front.prompt()) if "Loader" in kind}
    assert loaders == {"ShardweaveLoader", "ShardweaveCLIPLoader", "ShardweaveVAELoader"}
    assert plain(front.prompt()) == plain(before)
    front.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    assert front.prompt() == before


def test_going_back_drops_only_the_layouts_links(front):
    front.open(read(ROOT / "workflows/wan22_i2v_two_experts.json"))
    before = front.prompt()
    front.page.evaluate("app.extensionManager.command.execute('Shardweave.ToStock')")
    after = front.prompt()
    assert {kind for kind in kinds(after) if "Shardweave" in kind} == {"ShardweaveLayout"}
    for number, node in before.items():
        assert after[number]["inputs"] == {k: v for k, v in node["inputs"].items() if k != "layout"}


@pytest.mark.parametrize("name", ["ltx23_t2v_checkpoint", "minimax_h3_t2v"])
def test_every_loader_goes_to_stock_and_back_with_its_values_and_links(front, name):
    front.open(read(ROOT / f"workflows/{name}.json"))
    before = front.prompt()
    front.page.evaluate("app.extensionManager.command.execute('Shardweave.ToStock')")
    assert not [kind for kind in kinds(front.prompt()) if "Shardweave" in kind]
    assert plain(front.prompt()) == plain(before)
    front.page.evaluate("app.extensionManager.command.execute('Shardweave.ToMultiGPU')")
    assert kinds(front.prompt()) == kinds(before)
    assert plain(front.prompt()) == plain(before)


def test_ggufs_clip_loader_is_swapped_with_its_type(front):
    workflow = read(FIXTURES / "0.1.0/wan21_t2v_fp8_scaled.json")
    [node] = (node for node in workflow["nodes"] if node["type"] == "CLIPLoader")
    node.update(type="CLIPLoaderGGUF", widgets_values=["umt5.gguf", "wan"])
    front.open(workflow)
    front.right_click("CLIPLoaderGGUF", FORTH)
    front.wait_for_node("ShardweaveCLIPLoader")
    inputs = front.prompt()[str(node["id"])]["inputs"]
    assert inputs == {"clip_name": "umt5.gguf", "type": "wan", "device": "default"}


def test_a_gguf_loader_is_swapped_even_if_its_pack_is_missing(front):
    stock_workflow(front, "UnetLoaderGGUF", ["wan.gguf"])
    front.right_click("UnetLoaderGGUF", FORTH)
    front.wait_for_node("ShardweaveLoader")
    assert front.prompt()["2"]["inputs"] == {"unet_name": "wan.gguf", "weight_dtype": "default"}
    front.right_click("ShardweaveLoader", BACK)
    expect(front.page.get_by_text("no GGUF loader is installed")).to_be_visible()


@pytest.mark.usefixtures("either_mode")
def test_the_inspector_shows_its_table_as_text_and_keeps_it(front, library):
    layers = json.dumps({"layers": {MARKUP: {"format": "float8_e4m3fn"}}})
    fp8 = torch.zeros(3072, 1, dtype=torch.uint8).view(torch.float8_e4m3fn)
    tensors = {f"{MARKUP}.weight": fp8, "other": torch.zeros(256)}
    synthetic.save(library.path("marked.safetensors"), tensors, {"_quantization_metadata": layers})
    workflow = read(ROOT / "workflows/inspector.json")
    workflow["nodes"][0]["widgets_values"] = ["marked.safetensors"]
    front.open(workflow)
    front.run()
    for _ in ("as it ran", "as it was saved"):
        report = front.page.locator(".shardweave-report:visible")
        expect(report).to_contain_text(f"{MARKUP}.weight_scale: it is missing.")
        row = report.locator("tr", has_text="float8_e4m3fn").first
        expect(row.locator("td")).to_have_text(["float8_e4m3fn", "1", "3.0 KiB", ""])
        assert row.locator(".shardweave-bar > span").evaluate("bar => bar.style.width") == "75%"
        assert (report.locator("img").count(), front.page.evaluate("window.marked")) == (0, None)
        front.open(front.saved())


def runnable(front, comfy):
    """The Wan example with a small model, as the front end lays it out."""
    front.open(read(ROOT / "workflows/wan21_t2v_fp8_scaled.json"))
    nodes = shrunk(front.prompt(), comfy.library, workers=2).nodes
    front.page.evaluate("nodes => app.loadApiJson(nodes, `run ${Date.now()}`)", nodes)
    return comfy.library.checkpoint("wan", "scaled")


@pytest.mark.usefixtures("either_mode")
def test_the_layout_lists_the_devices_and_loading_shows_on_the_node(front, comfy):
    runnable(front, comfy)
    expect(front.page.locator(".shardweave-devices").last).to_contain_text("cpu RAM, ")
    comfy.forget()
    front.page.evaluate(
        """() => {
            window.notes = new Set();
            const note = () => document.querySelectorAll(".shardweave-progress").forEach(
                (shown) => notes.add(shown.textContent));
            new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
            app.canvas.centerOnNode(app.graph.nodes.find((node) => node.type === "KSampler"));
        }"""
    )
    front.run()
    expect(front.page.locator(".shardweave-progress")).to_have_count(0)
    assert "Loading weights…" in front.page.evaluate("[...notes]")


def test_the_panel_shows_the_pool_and_frees_it(front, comfy):
    page = front.page
    file = runnable(front, comfy)
    front.run()
    page.get_by_role("button", name="Shardweave: workers").click()
    panel = page.locator(".shardweave-panel")
    status = comfy.status()
    expect(panel.locator(".shardweave-worker h3")).to_have_text(["0. CPU cpu", "1. CPU cpu"])
    held = f"{status['models'][0]['device_bytes'][0] / 2**20:.1f} MiB"
    expect(panel.locator(".shardweave-worker td").first.locator("..")).to_have_text(
        f"{file}diffusion{held}"
    )
    expect(panel.locator(".shardweave-reason")).to_have_text(status["last_call"]["reason"])
    expect(panel).to_contain_text(f"Compute{status['last_run']['compute_seconds']:.2f} s")
    expect(panel).to_contain_text(f"Sampling{status['last_job']['stages']['sampling']:.2f} s")

    pids = comfy.pids()
    panel.get_by_role("button", name="Restart").click()
    expect(panel).not_to_contain_text(file)
    expect(panel.get_by_role("button", name="Free")).to_be_enabled(timeout=180_000)
    assert len(comfy.pids()) == 2 and not set(pids) & set(comfy.pids())
    comfy.leaves_nothing_after(panel.get_by_role("button", name="Free").click)
    expect(panel).to_contain_text("No workers are running")
    page.get_by_role("button", name="Shardweave: workers").click()

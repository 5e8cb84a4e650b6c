"""The example workflows fit the nodes that ComfyUI has, and their sampling runs."""

import json

import pytest

from shardweave.sharding.tools.graph import Graph, randn
from shardweave.sharding.tools.server import relative_error
from shardweave.sharding.tools.workbench import ROOT
from support.comfy import BOUND
from support.scene import FLUX2, WAN

EXAMPLES = {"flux2_dev_fp8mixed_lora": FLUX2, "wan21_t2v_fp8_scaled": WAN}
_SMALLER = {"width": 112, "height": 80, "length": 5, "steps": 2}


def as_prompt(workflow, known):
    """What the front end makes of a saved workflow."""
    sources = {link: [str(node), output] for link, node, output, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "MarkdownNote":
            continue
        declared = known[node["type"]]["input"]
        sockets = {socket["name"]: socket["link"] for socket in node["inputs"]}
        inputs = {name: sources[link] for name, link in sockets.items() if link}
        names = [n for part in ("required", "optional") for n in declared.get(part, ())]
        values = [value for value in node["widgets_values"] if value != "randomize"]
        inputs |= dict(zip([name for name in names if name not in sockets], values, strict=True))
        assert set(declared["required"]) <= set(inputs)
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def shrunk(prompt, scene, library, loader):
    """With small random models, and stand-ins for the text encoder. It ends at the latent."""
    graph, latent = Graph(), None
    files = {
        "unet_name": library.checkpoint(scene.model, scene.form),
        "lora_name": library.lora(scene.model, 0),
    }
    for number, node in prompt.items():
        kind, inputs = node["class_type"], node["inputs"]
        inputs = {name: {**_SMALLER, **files}.get(name, value) for name, value in inputs.items()}
        if kind == "CLIPTextEncode":
            graph.value([[randn(*scene.prompt), {}]], seed=int(number))
        elif kind == "VAEDecode":
            latent = inputs["samples"]
            break
        elif kind == "ShardweaveLoader" and loader == "UNETLoader":
            graph.stock(inputs["unet_name"], inputs["weight_dtype"])
        else:
            graph.add(kind, **inputs)
    return graph.save(latent)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_the_latent_of_its_stock_twin(comfy, library, name):
    workflow = json.loads((ROOT / "workflows" / f"{name}.json").read_text(encoding="utf-8"))
    prompt = as_prompt(workflow, comfy.nodes)
    stock, ours = (
        comfy.run(shrunk(prompt, EXAMPLES[name], library, loader)).latent
        for loader in ("UNETLoader", "ShardweaveLoader")
    )
    assert relative_error(ours, stock) <= BOUND


@pytest.mark.every_release
def test_comfyui_lists_every_example_as_a_template(comfy):
    [listed] = comfy.request("/workflow_templates").values()
    assert sorted(listed) == sorted(EXAMPLES)


@pytest.mark.every_release
def test_the_nodes_keep_their_inputs_in_order(comfy):
    """Saved workflows hold their values by position."""
    stock = comfy.nodes["KSampler"]["input_order"]["required"]
    contract = {
        "ShardweaveLoader": ["unet_name", "weight_dtype", "layout"],
        "ShardweaveLayout": ["devices", "ulysses", "ring", "replicas", "shard", "offload"],
        "ShardweaveSampler": [*stock, "count"],
        "ShardweaveInspector": ["unet_name"],
    }
    for name, inputs in contract.items():
        order = comfy.nodes[name]["input_order"]
        assert [*order["required"], *order.get("optional", ())][: len(inputs)] == inputs
        assert (ROOT / "web/docs" / f"{name}.md").is_file()

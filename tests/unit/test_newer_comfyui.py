"""What only a ComfyUI on a GPU, or a newer one than the tests', does to the borrowing."""

import sys
from types import SimpleNamespace

import comfy.model_detection
import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch

from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.host.replaced_code import ReplacedCode
from shardweave.sharding.host.runtime import Runtime
from shardweave.sharding.layout import Layout
from shardweave.sharding.loading import entry_points, loaders
from shardweave.sharding.tensors.deferred import Deferred
from shardweave.sharding.tools.harness import synthetic
from shardweave.sharding.weights.loader_call import CHECKPOINT, MODEL, TEXT_ENCODER


def test_a_loader_that_asks_how_fast_the_disk_is_reads_no_weight(tmp_path, monkeypatch):
    path = synthetic.write_checkpoint(tmp_path / "wan.safetensors", synthetic.wan(128, 1), "bf16")
    storage = SimpleNamespace(
        state_dict_fast_disk=lambda state: [tensor.untyped_storage() for tensor in state.values()],
        model_fast_disk=lambda paths: paths,
    )
    detect = comfy.model_detection.model_config_from_unet
    seen = []

    def asking(state, *args, **kwargs):
        answer = storage.state_dict_fast_disk(state)
        is_unread = all(isinstance(t, Deferred) and t.notes.memory is None for t in state.values())
        seen.append(is_unread and answer)
        return detect(state, *args, **kwargs)

    monkeypatch.setitem(sys.modules, "comfy.storage", storage)
    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", asking)
    monkeypatch.setattr(entry_points, "install", lambda _: None)
    # The loader wraps these for good, and later tests must not meet this test's `Runtime` there.
    builders = [(comfy.sd, name) for name in (MODEL, CHECKPOINT, TEXT_ENCODER)]
    for owner, name in [*builders, (comfy.sd.VAE, "__init__"), (comfy.utils, "load_torch_file")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    runtime = Runtime(Pool(None))
    loaders.load(runtime, lambda: comfy.sd.load_diffusion_model(str(path)), Layout(("cpu",)))
    assert seen == [[str(path)]] * 2  # for stock's model, and for the workers' copy


@pytest.mark.parametrize(("worker", "counts"), [("cuda:1", True), ("cpu", False)])
def test_the_kernel_that_comfyui_picks_for_cpu_workers_is_no_nodes_change(
    monkeypatch, worker, counts
):
    place = ("comfy.ldm.modules.attention", "optimized_attention")
    pool = SimpleNamespace(generation=1, devices=(worker,), call=lambda _: [{place: True}])
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: torch.device("cuda", 0))
    code = ReplacedCode(pool)
    assert (place in code.differing(code.changed())) == counts


def test_a_twin_takes_whatever_inputs_and_outputs_its_stock_node_gains():
    from comfy_api.latest import io

    from shardweave.nodes.stock import inputs_of, outputs_of

    types = {
        "required": {
            "name": ("COMBO", {"options": ["a"], "multiselect": False, "new_setting": 1}),
            "fast": ("BOOLEAN", {"default": True, "label_on": "yes"}),
        },
        "optional": {
            "prefix": ("STRING", {"multiline": True, "dynamicPrompts": False}),
            "extra": ("NEW_KIND", {}),
        },
    }
    stock = SimpleNamespace(INPUT_TYPES=lambda: types, RETURN_TYPES=("CLIP", "NEW_KIND"))

    class Twin(io.ComfyNode):
        @classmethod
        def define_schema(cls):
            return io.Schema("Twin", inputs=inputs_of(stock), outputs=outputs_of(stock))

        execute = classmethod(print)

    assert (Twin.INPUT_TYPES(), tuple(Twin.RETURN_TYPES)) == (types, stock.RETURN_TYPES)

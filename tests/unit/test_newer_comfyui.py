"""What only a ComfyUI on a GPU, or a newer one than the tests', does to the borrowing."""

import sys
from types import SimpleNamespace

import comfy.model_detection
import comfy.model_management
import comfy.sd
import pytest
import torch

from shardweave.sharding.host.replaced_code import ReplacedCode
from shardweave.sharding.host.runtime import Runtime
from shardweave.sharding.layout import Layout
from shardweave.sharding.loading import entry_points, loaders
from shardweave.sharding.tensors.deferred import Deferred
from shardweave.sharding.tools.harness import synthetic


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
    monkeypatch.setattr(entry_points, "install", lambda: None)
    pool = SimpleNamespace()
    loaders.load(Runtime(pool), lambda: comfy.sd.load_diffusion_model(str(path)), Layout(("cpu",)))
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

"""The benchmark compares like with like."""

import sys
from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.tools.bench import command as bench
from shardweave.sharding.tools.bench.figures import Figures
from shardweave.sharding.tools.bench.speed import Rig
from shardweave.sharding.tools.cli import main
from shardweave.sharding.tools.setup import children


@pytest.mark.parametrize(
    ("command", "users", "given"),
    [("bench", None, "1"), ("demo", None, "1"), ("bench", "0", "0"), ("doctor", None, None)],
)
def test_stock_is_timed_with_the_workers_huge_pages(monkeypatch, command, users, given):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    if users:
        monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", users)
    started = []
    monkeypatch.setattr(children, "call", lambda _, env: started.append(env))
    main([command, "--python", sys.executable])
    assert [env.get("THP_MEM_ALLOC_ENABLE") for env in started] == [given]


@pytest.mark.parametrize(("ours", "within"), [(1.011, True), (1.03, False), (float("nan"), False)])
def test_bf16_is_held_to_stocks_own_distance_from_fp32(ours, within):
    def run(graph):
        kinds = {node["class_type"] for node in graph.nodes.values()}
        value = 1.0
        if any(node["inputs"].get("dtype") == "bf16" for node in graph.nodes.values()):
            value = ours if "ShardweaveLoader" in kinds else 1.01
        return SimpleNamespace(latent=torch.tensor([value]))

    server = SimpleNamespace(run=run)
    assert bench.compare_in_bf16(Rig(server, server, [], ("cpu", "cpu")), Figures()) == within


@pytest.mark.parametrize(
    ("visible", "device", "named"),
    [(None, "", "0,1"), (None, "cuda:1", "1"), ("2,5", "", "2,5"), ("2,5", "cuda:1", "5")],
)
def test_each_server_is_told_its_gpus_within_the_users_list(monkeypatch, visible, device, named):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert bench._on_gpu(device, ["cuda:0", "cuda:1"]) == ["--cuda-device", named]

"""A job's graph tells on which devices it needs workers."""

from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.cluster.view import PoolView
from shardweave.sharding.layout import parse_devices
from shardweave.sharding.planner.what_if import HypotheticalMachine
from shardweave.sharding.tools.harness.graph import Graph

pytestmark = pytest.mark.quick

GPUS = [f"cuda:{number}" for number in range(6)]


def gpus(*numbers):
    return tuple(GPUS[number] for number in numbers)


@pytest.fixture
def devices_of(monkeypatch):
    """The settings name the first two of six cards."""
    import comfy.model_management as memory

    from shardweave.sharding.host import job_devices, machine

    monkeypatch.setattr(machine, "devices", lambda text, _: parse_devices(text, GPUS, False))
    monkeypatch.setattr(job_devices, "default_devices", lambda *_: gpus(0, 1))
    monkeypatch.setattr(memory, "get_all_torch_devices", lambda: [*map(torch.device, GPUS)])

    def devices_of(graph, needed, running=(), takes_all=False):
        pool = SimpleNamespace(devices=running)
        return job_devices.job_devices(graph.nodes, pool, takes_all, needed)

    return devices_of


def loading(graph, kind, devices=None):
    layout = {"layout": graph.add("ShardweaveLayout", devices=devices)} if devices else {}
    loaded = graph.add(kind, **layout)
    graph.add("PreviewAny", source=loaded)
    return loaded


@pytest.mark.parametrize(
    ("model", "expected"), [("4,3", (4, 3, 2)), (None, (0, 1, 2)), ("cpu,cpu", (2,)), ("9", (2,))]
)
def test_the_first_model_starts_the_workers_of_all(devices_of, model, expected):
    graph = Graph()
    loading(graph, "ShardweaveCLIPLoader", "2")
    loading(graph, "ShardweaveLoader", model)
    loading(graph, "ShardweaveVAELoader")
    assert devices_of(graph, gpus(2), running=gpus(5, 2)) == gpus(*expected)


@pytest.mark.parametrize(("takes_all", "expected"), [(False, (0, 1, 3)), (True, (0, 1, 3, 4))])
def test_a_selected_card_gets_a_worker_only_for_a_model_of_ours(devices_of, takes_all, expected):
    graph = Graph()
    for loader, device in (("ShardweaveLoader", "gpu:3"), ("UNETLoader", "gpu:4")):
        model = graph.add("LoraLoaderModelOnly", model=loading(graph, loader))
        graph.add("PreviewAny", source=graph.add("SelectModelDevice", model=model, device=device))
    assert devices_of(graph, gpus(0, 1), takes_all=takes_all) == gpus(*expected)


def test_no_worker_ends_while_a_later_layout_may_still_name_it(devices_of):
    graph = Graph()
    loading(graph, "ShardweaveLoader", graph.add("StringConcatenate", string_a="0", string_b=",1"))
    assert devices_of(graph, gpus(0, 1), running=gpus(0, 1, 2)) == gpus(0, 1)
    loading(graph, "ShardweaveCLIPLoader", "2")
    assert devices_of(graph, gpus(2), running=gpus(1, 0, 2)) == gpus(1, 0, 2)


def test_a_view_has_the_speeds_and_links_of_its_own_cards():
    whole = HypotheticalMachine((24,) * 4, teraflops=(1, 2, 3, 4), hosts=2).machine
    pool = SimpleNamespace(devices=gpus(0, 1, 2, 3), machine=whole, lock=0, wait=0, cancel=0)
    near, far = (PoolView(pool, gpus(*numbers)).machine for numbers in ((3, 2), (1, 2)))
    assert near.speeds == (whole.speeds[3], whole.speeds[2])
    assert (near.links, near.workers_per_host) == ({2: whole.links[2]}, 2)
    assert (far.links, far.workers_per_host) == ({2: whole.links[4]}, 1)
    assert whole.links[2] != whole.links[4]

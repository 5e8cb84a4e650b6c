"""The check before each step misses no write, and its Python does not grow with the model."""

import cProfile
import sys
from collections import OrderedDict
from types import ModuleType

import pytest
import torch

from shardweave.sharding.changes import bulk
from shardweave.sharding.changes.snapshot import Snapshot
from shardweave.sharding.changes.sweep import Sweep

pytestmark = pytest.mark.quick


class NeverCompared:
    def __eq__(self, other):
        raise AssertionError("A node's code has run.")


def test_torch_still_counts_the_writes_to_a_dict():
    assert bulk._version or sys.version_info >= (3, 13)


@pytest.mark.parametrize("counts_writes", [True, False])
def test_each_kind_of_write_names_its_container_once(counts_writes, monkeypatch):
    if not counts_writes:
        monkeypatch.setattr(bulk, "_version", None)
    layer = torch.nn.Module()
    kind = type("Kind", (), {"value": NeverCompared()})
    module = ModuleType("module")
    ordered = OrderedDict(value=NeverCompared())
    empty = {}
    first = [NeverCompared()]
    second = []
    cases = {
        "layer": (vars(layer), lambda: setattr(layer, "training", NeverCompared())),
        "class": (vars(kind), lambda: setattr(kind, "value", NeverCompared())),
        "module": (vars(module), lambda: delattr(module, "__doc__")),
        "ordered": (ordered, lambda: ordered.update(value=NeverCompared())),
        "empty": (empty, lambda: empty.update({"value": 1})),
        "first": (first, lambda: first.append(first.pop() and NeverCompared())),
        "second": (second, lambda: second.append(None)),
    }
    watch = bulk.BulkWatch()
    for key, (container, _) in cases.items():
        watch.add(key, container)
    assert watch.changed() == set(cases)
    for key, (_, write) in cases.items():
        write()
        assert (watch.changed(), watch.changed()) == ({key}, set())
    watch.forget()
    assert watch.changed() == set(cases)


def test_an_attribute_that_changes_at_each_step_costs_the_same_at_any_depth():
    def calls(depth):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(depth)))
        snapshot = Snapshot(model, model)
        model[0].scale = 2
        snapshot.differences()
        model[1].step = 7
        with cProfile.Profile() as profile:
            found = snapshot.differences()
        assert found.values == {"0.scale": 2, "1.step": 7}
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) == calls(2)


def test_a_setting_that_is_edited_deep_inside_is_found(monkeypatch):
    module = ModuleType("comfy.ldm.made_up")
    module.TABLE = {"sizes": [1]}
    place = (module.__name__, "TABLE")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    sweep = Sweep()
    checksums = {sweep.changed().get(place, sweep.first[place]).checksum}
    for edit in (
        lambda: module.TABLE["sizes"].append(2),
        lambda: setattr(module, "TABLE", {"sizes": [3]}),
        lambda: module.TABLE["sizes"].append(4),
    ):
        edit()
        checksums.add(sweep.changed()[place].checksum)
    assert len(checksums) == 4

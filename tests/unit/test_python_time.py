"""The planner counts Python's time for a step, and traces only where that time matters."""

from dataclasses import replace

import comfy.ldm.krea2.model
import comfy.ldm.wan.model
import comfy.ops
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardweave.sharding.cluster.roster import machine_of
from shardweave.sharding.layout import Layout
from shardweave.sharding.planner import python_time
from shardweave.sharding.planner.inputs import Link, Machine, ModelSizes, PythonCost, Room, Workload
from shardweave.sharding.planner.search import Unused, choose
from shardweave.sharding.planner.what_if import HypotheticalMachine
from shardweave.sharding.protocol.messages import DeviceProfile

pytestmark = pytest.mark.quick

CPUS = Machine((1e11,) * 2, {2: Link(1e10, 1e-6)}, 2, python=PythonCost(5e-6, runs_ahead=False))
FAST_CARDS = HypotheticalMachine((80,) * 4, (700,), link=350).machine
VIDEO = Workload((1,), 32_760, may_trace=True)
PICTURE = Workload((1,), 1_024, may_trace=True)


def wan(width, blocks):
    size = 12 * width**2
    return ModelSizes((size,) * blocks, 0, size * blocks, width, width // 128, matrices=10 * blocks)


def decide(machine, sizes, work, **degrees):
    workers = len(machine.speeds)
    layout = Layout(("cpu",) * workers, **degrees)
    return choose(machine, sizes, layout, work, Room((1e12,) * workers))


class Counter(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        return function(*args, **(kwargs or {}))


def stock_wan(blocks, **common):
    model = comfy.ldm.wan.model.WanModel(
        dim=64, ffn_dim=8, num_heads=2, num_layers=blocks, **common
    )
    return model, torch.zeros(1, 4, 4096)


def stock_krea2(blocks, **common):
    sizes = {"features": 128, "heads": 2, "kvheads": 1, "txtdim": 160, "layers": blocks}
    return comfy.ldm.krea2.model.SingleStreamDiT(**sizes, **common), torch.zeros(1, 2, 12 * 160)


@pytest.mark.parametrize("build", [stock_wan, stock_krea2])
def test_a_blocks_matrices_tell_how_many_operations_stock_launches_for_it(build):
    counts = []
    for blocks in (1, 2):
        model, prompt = build(blocks, dtype=torch.float32, operations=comfy.ops.disable_weight_init)
        with torch.inference_mode(), Counter() as counter:
            model(torch.zeros(1, 16, 1, 4, 4), torch.ones(1), prompt, transformer_options={})
        counts.append(counter.operations)
    matrices = sum(weight.ndim == 2 for weight in model.blocks[0].parameters())
    predicted = python_time.operations(replace(wan(256, 1), matrices=matrices))
    assert predicted == pytest.approx(counts[1] - counts[0], rel=0.2)


@pytest.mark.parametrize(
    ("machine", "sizes", "work", "degrees", "traces"),
    [
        (CPUS, wan(256, 40), replace(PICTURE, tokens=40), {"ulysses": 2}, True),
        (CPUS, wan(256, 4), replace(PICTURE, tokens=40), {"ulysses": 2}, False),
        (CPUS, wan(1536, 40), PICTURE, {"ulysses": 2}, False),
        (FAST_CARDS, wan(5120, 40), PICTURE, {"ring": 4}, True),
        (FAST_CARDS, wan(5120, 40), VIDEO, {"ulysses": 4}, False),
        (FAST_CARDS, wan(5120, 40), replace(PICTURE, may_trace=False), {"ulysses": 4}, False),
        (FAST_CARDS, wan(5120, 40), replace(PICTURE, pieces=(4,)), {"replicas": 4}, False),
    ],
    ids=["deep", "shallow", "wide", "picture", "video", "patched", "replicas"],
)
def test_only_a_token_split_that_waits_for_python_is_traced(machine, sizes, work, degrees, traces):
    assert decide(machine, sizes, work, **degrees).schedule.traces == traces


def test_given_degrees_are_kept_though_python_makes_them_slower():
    work = replace(PICTURE, may_trace=False)
    automatic = decide(FAST_CARDS, wan(5120, 40), work)
    assert (automatic.schedule.busy_workers, automatic.unused) == (1, Unused.PYTHON)
    given = decide(FAST_CARDS, wan(5120, 40), work, ulysses=4)
    assert given.schedule.busy_workers == 4
    assert given.waits_for_python and given.speed_up < 1


def test_a_gpu_hides_python_behind_its_compute_and_a_cpu_does_not():
    def seconds(python):
        return decide(replace(FAST_CARDS, python=python), wan(5120, 40), VIDEO, ring=4).seconds

    assert seconds(PythonCost()) == seconds(PythonCost(1e-5)) < seconds(PythonCost(1e-5, False))


def test_heads_travel_at_once_only_where_python_could_not_launch_their_chunks():
    works = (replace(PICTURE, tokens=4_096, may_trace=False), VIDEO)
    schedules = (decide(FAST_CARDS, wan(5120, 40), work, ulysses=4).schedule for work in works)
    assert [schedule.sends_in_chunks for schedule in schedules] == [False, True]


def test_gathers_and_a_patch_on_replicas_cost_python_too():
    work = Workload((4,), 1_024)
    plain, sharded, patched = (
        decide(FAST_CARDS, wan(5120, 40), each, replicas=4, shard=shard).python_seconds
        for each, shard in ((work, 1), (work, 4), (replace(work, splits_batch=True), 1))
    )
    assert plain < sharded
    assert patched == pytest.approx(python_time.CACHED_FACTOR * plain)


def test_the_slowest_workers_python_counts():
    costs = [PythonCost(8e-6), PythonCost(2e-5)]
    profiles = [DeviceProfile("card", 0, 0, 1e12, {}, python=cost) for cost in costs]
    assert machine_of(profiles, ["", ""]).python == costs[1]

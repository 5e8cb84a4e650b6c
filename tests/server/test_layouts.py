"""FSDP, Ulysses, Ring and replicas combine freely, on any number of workers."""

import re

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import BOUND, RING, ULYSSES, cpus
from support.scene import FLUX2, WAN
from support.variants import MASKED, VARIANTS

LAYOUTS = [
    # workers, ulysses, ring, replicas, shard
    (1, 1, 1, 1, 1),
    (2, 1, 2, 1, 1),
    (2, 1, 1, 2, 1),
    (3, 3, 1, 1, 3),
    (3, 1, 3, 1, 1),
    (3, 1, 1, 3, 3),
    (4, 4, 1, 1, 4),
    (4, 1, 4, 1, 2),
    (4, 2, 2, 1, 2),
    (4, 2, 1, 2, 4),
    (4, 1, 2, 2, 1),
    (4, 1, 1, 4, 2),
    (8, 2, 2, 2, 8),
    (8, 2, 4, 1, 4),
    (8, 8, 1, 1, 2),
]


def on(workers, *values, **more):
    marks = [pytest.mark.workers(workers), *[pytest.mark.thorough] * (workers == 8)]
    return pytest.param(*values, marks=marks, **more)


@pytest.mark.serverless
@pytest.mark.by_default(
    "1-1-1-1-1-wan",
    "2-1-2-1-1-wan",
    "3-3-1-1-3-wan",
    "3-1-1-3-3-flux2",
    "4-2-2-1-2-flux2",
    "4-2-1-2-4-wan",
    "4-1-2-2-1-wan",
)
@pytest.mark.parametrize("scene", [FLUX2, WAN], ids=["flux2", "wan"])
@pytest.mark.parametrize(
    ("workers", "ulysses", "ring", "replicas", "shard"), [on(row[0], *row) for row in LAYOUTS]
)
def test_every_layout_gives_stocks_latent(comfy, scene, workers, ulysses, ring, replicas, shard):
    """With CFG there are two rows, so a third or fourth replica is idle, and serves its shard."""
    layout = cpus(workers, ulysses=ulysses, ring=ring, replicas=replicas, shard=shard)
    result = comfy.compare(scene.but(cfg=3.0), layout)
    assert result.error <= BOUND
    assert (result.call["ulysses"], result.call["ring"]) == (ulysses, ring)
    assert result.call["replicas"] == min(replicas, 2)
    assert (result.call["gathered_bytes"] > 0) == (shard > 1)
    assert len(comfy.pids()) == workers


@pytest.mark.serverless
@pytest.mark.by_default(
    "6_heads_auto", "1_head", "mask", "5_rows", "3_rows_auto", "3_tokens", "1_token_and_a_prompt"
)
@pytest.mark.parametrize(
    ("scene", "layout", "degrees"),
    [
        on(4, WAN.but(model="wan_6_heads"), cpus(4, ulysses=4), {"ulysses": 4}, id="6_heads"),
        on(4, WAN.but(model="wan_6_heads"), cpus(4), {"ulysses": 2, "ring": 2}, id="6_heads_auto"),
        on(2, WAN.but(model="wan_1_head"), ULYSSES, {"ulysses": 2}, id="1_head"),
        on(2, WAN.but(model="wan_1_head"), cpus(2), {"ring": 2}, id="1_head_auto"),
        on(4, MASKED, cpus(4, ulysses=2, ring=2), {"ulysses": 2, "ring": 2}, id="mask"),
        on(3, VARIANTS["Wan 2.2 5B with a start frame"], cpus(3), {"ring": 3}, id="frames"),
        on(3, WAN.but(latent=(5, 16, 1, 6, 6)), cpus(3, replicas=3), {"replicas": 3}, id="5_rows"),
        on(2, WAN.but(latent=(3, 16, 1, 6, 6)), cpus(2), {"ulysses": 2}, id="3_rows_auto"),
        on(4, WAN.but(latent=(1, 16, 1, 2, 6)), cpus(4), {}, id="3_tokens"),
        on(2, FLUX2.but(latent=(1, 128, 1, 1)), RING, {"ring": 2}, id="1_token_and_a_prompt"),
    ],
)
def test_sizes_need_not_divide(comfy, scene, layout, degrees):
    result = comfy.compare(scene, layout)
    assert result.error <= BOUND
    assert result.degrees == degrees
    assert ("too small to share" in result.job.log) == (not degrees)


def test_the_split_changes_from_call_to_call_with_no_reload(comfy):
    def cfg_for_the_first_step(wires):
        wires.patch("CFGOverride", cfg=1.0, start_percent=0.3, end_percent=1.0)

    assert comfy.compare(WAN.but(cfg=3.0, loras=1), None).degrees == {"replicas": 2}
    comfy.probe("count_merges")
    result = comfy.compare(WAN.but(cfg=3.0, loras=1, rewire=cfg_for_the_first_step), None)
    assert result.error <= BOUND
    assert result.degrees == {"ulysses": 2}
    assert comfy.probe("count_merges") == [{}, {}]


def refusals(comfy, graph):
    """The messages with which ComfyUI refuses to queue it, by node."""
    with pytest.raises(JobFailed, match="ComfyUI refused the workflow") as bad:
        comfy.run(graph)
    errors = bad.value.details["node_errors"]
    return {key: [error["details"] for error in node["errors"]] for key, node in errors.items()}


@pytest.mark.every_release
@pytest.mark.workers(0)
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (cpus(4, ulysses=3, ring=2), r"needs a multiple of 6 workers.*ulysses=2 ring=2"),
        (cpus(4, shard=3), "shard=3 does not divide"),
        ({"devices": "cuda:7"}, "'cuda:7', which does not exist"),
        (cpus(2, ring="many"), "ring, many, invalid literal"),
    ],
    ids=["degrees", "shard", "devices", "no_number"],
)
def test_a_mistake_in_a_layout_is_refused_when_queued_once_and_on_its_node(comfy, layout, message):
    graph = comfy.add_ours(Graph(), WAN, layout)
    [(key, [details])] = refusals(comfy, graph).items()
    assert graph.nodes[key]["class_type"] == "ShardweaveLayout"
    assert re.search(message, details)
    assert comfy.pids() == []


@pytest.mark.workers(0)
def test_a_primitives_value_is_checked_when_queued(comfy):
    graph = Graph()
    comfy.add_ours(graph, WAN, cpus(2, ulysses=graph.add("PrimitiveInt", value=3)))
    [[details]] = refusals(comfy, graph).values()
    assert details.startswith("With ulysses=3")


@pytest.mark.workers(0)
def test_an_impossible_layout_that_a_node_computes_is_refused_before_anything_starts(comfy):
    graph = Graph()
    comfy.add_ours(graph, WAN, cpus(4, ulysses=graph.value(3), ring=2))
    with pytest.raises(JobFailed, match=r"needs a multiple of 6 workers.*ulysses=2 ring=2") as bad:
        comfy.run(graph)
    assert bad.value.details["node_type"] == "ShardweaveLayout"
    assert comfy.status()["pool"] == {"state": "stopped"}


@pytest.mark.workers(1)
def test_rings_kernels_are_tried_at_start_up(comfy):
    comfy.ours(WAN, cpus(1))
    assert comfy.probe("tried_kernels") == [1]

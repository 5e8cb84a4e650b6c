"""The planner is a pure function, and chooses well on machines that are only described."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from shardweave.sharding.cluster.roster import machine_of
from shardweave.sharding.layout import Degrees, Layout
from shardweave.sharding.planner import costs
from shardweave.sharding.planner.explain import explain
from shardweave.sharding.planner.inputs import Link, Machine, ModelSizes, Room, TokenSplit, Workload
from shardweave.sharding.planner.projections import Projections, find_projections
from shardweave.sharding.planner.search import choose
from shardweave.sharding.planner.what_if import HypotheticalMachine
from shardweave.sharding.protocol.messages import DeviceProfile
from support.workbench import ROOT

GIB = 2**30
WAN = ModelSizes((351_000_000,) * 40, 240_000_000, 14_040_000_000, 5120, 40)
FLUX2 = ModelSizes(
    (981_000_000,) * 8 + (491_000_000,) * 48, 1_600_000_000, 31_400_000_000, 6144, 48
)
VIDEO = 32_760
IMAGE = 4_608

TWO, THREE, FOUR = (HypotheticalMachine((24,) * count) for count in (2, 3, 4))
UNEQUAL = HypotheticalMachine((24, 12), teraflops=(70, 25))
NVLINK = HypotheticalMachine((80,) * 8, teraflops=(700,), link=350)
TWO_HOSTS = HypotheticalMachine((24,) * 8, hosts=2)


def decide(machine, sizes, work, free=1e12, present=None, settled=False, **degrees):
    workers = len(machine.gibibytes)
    room = Room(free if isinstance(free, tuple) else (free,) * workers)
    layout = Layout(("cpu",) * workers, **degrees)
    return choose(machine.machine, sizes, layout, work, room, present, settled)


@pytest.mark.parametrize(
    ("machine", "sizes", "tokens", "rows", "degrees", "sharded"),
    [
        (TWO, WAN, VIDEO, 2, Degrees(2, 1, 1), False),
        (TWO, WAN, VIDEO, 1, Degrees(1, 1, 2), False),
        (TWO, FLUX2, IMAGE, 1, Degrees(1, 1, 2), True),
        (FOUR, WAN, VIDEO, 2, Degrees(2, 1, 2), False),
        (FOUR, FLUX2, IMAGE, 1, Degrees(1, 1, 4), True),
        (FOUR, FLUX2, IMAGE, 4, Degrees(4, 1, 1), True),
        (THREE, FLUX2, IMAGE, 1, Degrees(1, 1, 3), True),
        (THREE, replace(WAN, heads=4), VIDEO, 2, Degrees(1, 3, 1), False),
        (NVLINK, FLUX2, IMAGE, 1, Degrees(1, 1, 8), False),
        (NVLINK, WAN, VIDEO, 2, Degrees(2, 1, 4), False),
        (TWO_HOSTS, WAN, VIDEO, 2, Degrees(2, 1, 4), False),
        (TWO_HOSTS, WAN, VIDEO, 1, Degrees(1, 2, 4), False),
    ],
)
@pytest.mark.quick
def test_the_choice_on_common_machines(machine, sizes, tokens, rows, degrees, sharded):
    decision, reason = machine.predict(sizes, tokens, rows)
    assert (decision.schedule.degrees, bool(decision.placement.sharded)) == (degrees, sharded)
    assert (decision.lacking, decision.placement.offloaded) == (0, set())
    assert reason.startswith(str(degrees))
    assert "\n" not in reason
    assert decision.speed_up > 1


def test_only_what_does_not_fit_is_sharded():
    placement = FOUR.predict(FLUX2, IMAGE, 1)[0].placement
    moved = placement.size_of(placement.sharded) * (1 - placement.fraction(0))
    assert placement.whole
    assert moved < 0.7 * sum(FLUX2.blocks) * 3 / 4
    assert 19 * GIB < placement.sampling_bytes() < 22 * GIB


def test_shard_groups_stay_on_one_host():
    assert TWO_HOSTS.predict(FLUX2, IMAGE, 2)[0].placement.shard <= 4


def test_unequal_cards_get_unequal_shares_of_weights_and_tokens():
    decision, reason = UNEQUAL.predict(WAN, VIDEO, 2)
    assert (decision.schedule.degrees.tokens, decision.schedule.shares) == (2, (16, 6))
    assert decision.placement.resting_bytes(0) > 1.5 * decision.placement.resting_bytes(1)
    assert (decision.lacking, decision.placement.offloaded) == (0, set())
    assert "tokens in parts of 16:6" in reason


def test_over_a_slow_link_the_card_that_has_room_works_alone():
    decision, reason = HypotheticalMachine((12, 24), link=0.1).predict(WAN, 2_000, 1)
    assert decision.schedule.busy_replicas == (1,)
    assert decision.schedule.has_lone_worker(decision.placement)
    assert "the link is too slow" in reason


def test_it_is_never_slower_than_one_card_that_the_model_fits_on():
    for seed in range(150):
        rng = random.Random(seed)
        count = rng.choice([2, 3, 4, 8])
        machine = HypotheticalMachine(
            tuple(rng.choices([8, 12, 24, 80], k=count)),
            tuple(rng.choices([20, 70, 300], k=count)),
            link=rng.choice([0.05, 1, 12, 300]),
        )
        work = Workload((rng.choice([1, 2, 3]),), rng.choice([64, 1_000, VIDEO]))
        free = tuple(size * GIB for size in machine.gibibytes)
        decision = decide(machine, WAN, work, free)
        for size, speed in zip(machine.gibibytes, machine.teraflops, strict=True):
            if size >= 24:
                alone = decide(HypotheticalMachine((size,), (speed,)), WAN, work)
                assert decision.seconds <= alone.seconds * (1 + 1e-9), seed
                assert decision.lacking == 0


@pytest.mark.parametrize("link", [0.36, 3, 6, 25, 200])
@pytest.mark.parametrize("machine", [TWO, FOUR, THREE, UNEQUAL, NVLINK, TWO_HOSTS])
def test_it_is_never_slower_than_one_card_that_streams_and_says_why_cards_idle(machine, link):
    machine = replace(machine, link=link, network=min(link, machine.network))
    cards = set(zip(machine.gibibytes, itertools.cycle(machine.teraflops)))
    for (sizes, tokens), rows in itertools.product(
        [(FLUX2, IMAGE), (FLUX2, 1_536), (WAN, IMAGE), (WAN, VIDEO)], (1, 2, 3)
    ):
        decision, reason = machine.predict(sizes, tokens, rows)
        ones = [
            HypotheticalMachine((size,), (speed,)).predict(sizes, tokens, rows)[0]
            for size, speed in cards
        ]
        fitting = [one.seconds for one in ones if not one.lacking]
        assert decision.seconds <= min(fitting, default=math.inf) * (1 + 1e-9), reason
        assert decision.lacking <= min(one.lacking for one in ones)
        busy = decision.schedule.busy_workers
        given = len(machine.gibibytes)
        assert (f"on {busy} of {given} workers, since " in reason) == (busy < given)


def test_over_a_slow_link_one_card_streams_from_ram():
    decision, reason = replace(TWO, link=0.36).predict(FLUX2, IMAGE, 1)
    assert decision.schedule.has_lone_worker(decision.placement)
    assert decision.placement.ram_bytes(1, 2) == 0 < decision.placement.ram_bytes(0, 2)
    assert "on 1 of 2 workers, since the link is too slow, at 0.36 GB/s" in reason
    assert "worker 0 streams them" in reason


def test_over_a_slow_link_replicas_stream_copies_of_their_own_if_the_ram_holds_them():
    machine = replace(TWO, link=0.36).machine
    layout = Layout(("cpu",) * 2)
    work = Workload((2,), IMAGE)
    ample = choose(machine, FLUX2, layout, work, Room((22 * GIB,) * 2))
    assert (ample.schedule.busy_workers, ample.placement.own_copies) == (2, True)
    assert ample.speed_up > 1.9
    tight = choose(machine, FLUX2, layout, work, Room((22 * GIB,) * 2, ram=16 * GIB))
    assert sum(tight.placement.ram_bytes(worker, 2) for worker in (0, 1)) <= 16 * GIB
    assert tight.schedule.has_lone_worker(tight.placement)


@pytest.mark.parametrize(
    ("machine", "free", "split", "cause"),
    [
        (TWO, 1e12, TokenSplit.NONE, "this call cannot be split"),
        (TWO, (1e12, 0.3 * GIB), TokenSplit.ANY, "more of them would run out of memory"),
        (
            HypotheticalMachine((24, 24), (100, 1)),
            1e12,
            TokenSplit.ANY,
            "more of them would be no faster",
        ),
    ],
)
def test_the_reason_for_an_idle_card_is_the_true_one(machine, free, split, cause):
    work = Workload((1,), VIDEO, split=split, piece_bytes=4 * GIB)
    decision = decide(machine, WAN, work, free)
    reason = explain(decision, machine.machine, Layout(("cpu",) * 2), work)
    assert f"on 1 of 2 workers, since {cause}" in reason


def test_a_card_that_streams_is_not_given_up_for_one_with_a_little_more_room():
    slow = replace(TWO, link=0.36)
    work = Workload((1,), IMAGE)
    first = decide(slow, FLUX2, work, (22 * GIB, 21 * GIB))
    assert first.schedule.busy_replicas == (0,)
    assert decide(slow, FLUX2, work, (20 * GIB, 21 * GIB)).schedule.busy_replicas == (1,)
    assert decide(
        slow, FLUX2, work, (20 * GIB, 21 * GIB), first.placement
    ).schedule.busy_replicas == (0,)


def test_a_model_with_no_plan_is_held_to_comfyuis_estimate_and_not_to_our_count_of_tokens():
    work = Workload((1,), tokens=1024 * 1024, split=TokenSplit.NONE, piece_bytes=2 * GIB)
    decision = decide(TWO, WAN, work, 20 * GIB)
    assert (decision.lacking, decision.placement.offloaded) == (0, set())


def test_loras_are_merged_together_only_over_a_link_that_is_faster_than_merging():
    pays = [costs.merging_together_pays(replace(TWO, link=n).machine, 2) for n in (0.36, 3, 25)]
    assert pays == [False, False, True]


def test_every_choice_keeps_the_given_numbers():
    sizes = replace(WAN, blocks=WAN.blocks[:2])
    for workers, rows in itertools.product(range(1, 9), (1, 2, 5)):
        machine = HypotheticalMachine((24,) * workers)
        for choice in Layout(("cpu",) * workers).choices():
            for kept in itertools.product((0, 1), repeat=3):
                given = {
                    k: v * on for (k, v), on in zip(choice._asdict().items(), kept, strict=True)
                }
                chosen = decide(machine, sizes, Workload((rows,), IMAGE), **given).schedule
                assert chosen.degrees.replicas * chosen.degrees.tokens == workers
                assert all(v in (0, getattr(chosen.degrees, k)) for k, v in given.items())
                assert (
                    1
                    <= len(chosen.busy_replicas)
                    == chosen.parts[0]
                    <= min(rows, chosen.degrees.replicas)
                )


def test_a_given_shard_shards_every_block():
    placement = decide(FOUR, WAN, Workload((1,), VIDEO), shard=2).placement
    assert (placement.shard, len(placement.sharded), placement.shares) == (2, 40, ())


def test_a_model_can_forbid_the_token_split():
    work = Workload((1,), VIDEO, split=TokenSplit.NONE)
    assert decide(FOUR, WAN, work, ulysses=4).schedule.degrees.tokens == 1


def test_weights_move_only_when_it_pays_and_never_grow_during_a_run():
    work = Workload((2,), IMAGE)
    tight = decide(TWO, WAN, work, 10 * GIB).placement
    assert decide(TWO, WAN, work, 10.05 * GIB, tight).placement == tight
    assert decide(TWO, WAN, work, 20 * GIB, tight, settled=True).placement == tight
    assert decide(TWO, WAN, work, 20 * GIB, tight).placement.sharded == []
    assert decide(TWO, WAN, work, 8 * GIB, tight, settled=True).placement.whole < tight.whole


def test_cards_of_one_name_count_as_equal_and_the_slowest_link_counts():
    found = [("a", 90, 5), ("a", 110, 4), ("b", 30, 6), ("a", 100, 5)]
    profiles = [DeviceProfile(name, 0, 0, speed, {2: Link(link)}) for name, speed, link in found]
    machine = machine_of(profiles, "xxyy")
    assert machine == Machine((100, 100, 30, 100), {2: Link(4)}, workers_per_host=2)


@pytest.mark.quick
def test_the_docs_hold_its_predictions():
    machines = {
        "2 x 24 GB, 0.36 GB/s": replace(TWO, link=0.36),
        "2 x 24 GB, 6 GB/s": replace(TWO, link=6),
        "2 x 24 GB, 12 GB/s": TWO,
        "3 x 24 GB, 12 GB/s": THREE,
        "4 x 24 GB, 12 GB/s": FOUR,
        "8 x 80 GB, 350 GB/s": replace(NVLINK, teraflops=(100,)),
        "Two hosts of 4 x 24 GB, 1.2 GB/s apart": TWO_HOSTS,
    }
    rows = ["| Cards | Split | Of 56 blocks | Predicted speed-up |", "|---|---|---|---|"]
    for title, machine in machines.items():
        decision, reason = machine.predict(FLUX2, IMAGE, 1)
        placement = decision.placement
        weights = "All whole"
        if placement.offloaded:
            weights = f"{len(placement.offloaded)} stream from RAM"
        elif placement.sharded:
            weights = f"{len(placement.sharded)} sharded, `shard={placement.shard}`"
        cells = (title, reason.partition(",")[0], weights, decision.speed_up)
        rows.append("| {} | `{}` | {} | {:.1f}x |".format(*cells))
    table = "\n".join(rows)
    assert table in (ROOT / "docs/performance.md").read_text(encoding="utf-8"), f"Put in:\n{table}"


def attention_shapes(names, width=512, keys=512, norm=128):
    """Those of one block, whose `names` are of its projections, its norm and its last layer."""
    *projections, query_norm, last = (f"blocks.0.{name}" for name in names.split())
    rows = [3 * width] if len(projections) == 1 else [width, keys, keys]
    shapes = {f"{name}.weight": (n, width) for name, n in zip(projections, rows, strict=True)}
    return {**shapes, query_norm: (norm,), f"{last}.weight": (width, width)}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shapes", "parts"),
    [
        (attention_shapes("attn.qkv_proj attn.q_norm.weight attn.out_proj"), [3]),
        (attention_shapes("img_attn.qkv img_attn.norm.query_norm.scale img_attn.proj"), [3]),
        (attention_shapes("attn.to_q attn.to_k attn.to_v attn.norm_q.weight attn.out"), [1, 1, 1]),
        (attention_shapes("attn.q attn.k attn.v attn.norm_q.weight attn.o", norm=512), []),
        (attention_shapes("attn.wq attn.wk attn.wv attn.q_norm.weight attn.wo", keys=128), []),
        (attention_shapes("cross_attn.qkv cross_attn.norm_q.weight cross_attn.o"), []),
    ],
    ids=["fused", "flux", "apart", "norm_spans_heads", "fewer_keys", "cross_attention"],
)
def test_which_layers_can_be_computed_by_heads(shapes, parts):
    assert [each.parts for each in find_projections(shapes).values()] == parts


@pytest.mark.quick
@pytest.mark.parametrize(
    ("machine", "wire_itemsize", "is_sent"),
    [
        (HypotheticalMachine((32, 32), link=6), 2, True),
        (HypotheticalMachine((32, 32), link=6), 1, False),
        (HypotheticalMachine((32, 32), link=350), 2, False),
        (HypotheticalMachine((32,) * 4, link=6), 2, False),
    ],
    ids=["slow_link", "fp8_wire", "fast_link", "four_cards"],
)
def test_the_hidden_state_is_sent_where_it_is_fewer_bytes_and_saves_time(
    machine, wire_itemsize, is_sent
):
    h3 = ModelSizes((385_000_000,) * 50, 0, 19_250_000_000, 5376, 56, wire_itemsize)
    h3 = replace(h3, attention_width=7168, projections=Projections(50, 50 * 3 * 7168 * 5376))
    work = Workload(tokens=15_000)
    decision = decide(machine, h3, work, ulysses=len(machine.gibibytes))
    assert decision.schedule.layers.sends_hidden_state == is_sent


@pytest.mark.quick
@pytest.mark.parametrize(("teraflops", "link", "is_shared"), [(25, 12, True), (165, 6, False)])
def test_wans_prompt_is_projected_in_shares_only_where_that_saves_time(teraflops, link, is_shared):
    machine = HypotheticalMachine((24, 24), (teraflops,), link)
    exchange = machine.predict(WAN, VIDEO, 1)[0].schedule.layers.exchange
    assert exchange.is_below_sharing(tokens=512, weight=(5120, 5120), itemsize=2) == is_shared

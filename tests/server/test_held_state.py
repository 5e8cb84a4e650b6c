"""State that a patch shares with ComfyUI's process gives stock's latent, on the workers."""

import json

import pytest

from shardweave.sharding.tools.bench.memory import peaks_during, private_bytes
from shardweave.sharding.tools.harness.server import relative_error
from support.comfy import BOUND, ULYSSES, UNSPLIT
from support.scene import WAN

PATCHES = [
    "bank_in_the_options",
    "note_in_the_options",
    "reseeded_generators",
    "changed_module",
    "changed_managed_model",
    "table_by_id",
    "weak_reference",
    "decayed_cache",
]
MEGABYTE = 1_000_000


def held(patch, **options):
    def rewire(wires):
        wires.patch("HeldStatePatch", patch=patch, options=json.dumps(options))

    return WAN.but(steps=2, rewire=rewire)


def weights(comfy):
    return [worker["weight_bytes"] for worker in comfy.status()["workers"]]


def compared_on_the_workers(comfy, scene, layout):
    result = comfy.compare(scene, layout)
    assert result.error <= BOUND
    assert comfy.status()["notices"] == []
    return result


@pytest.mark.parametrize("patch", PATCHES)
def test_shared_state_is_stocks_on_split_tokens(comfy, patch):
    result = compared_on_the_workers(comfy, held(patch), ULYSSES)
    assert result.degrees == {"ulysses": 2}
    assert relative_error(result.stock, comfy.stock(WAN.but(steps=2))) > 10 * BOUND


@pytest.mark.thorough
@pytest.mark.parametrize("patch", PATCHES)
def test_shared_state_is_stocks_on_split_rows_and_in_a_second_run(comfy, patch):
    def two_samplers(wires):
        held(patch).rewire(wires)
        wires.latent = wires.sample()

    comfy.forget()
    scene = WAN.but(steps=2, cfg=3.0, rewire=two_samplers)
    assert compared_on_the_workers(comfy, scene, UNSPLIT).degrees == {"replicas": 2}


def test_an_adapter_is_sent_once_and_counts_as_weights_until_a_run_lacks_it(comfy):
    comfy.ours(WAN.but(steps=1), ULYSSES)
    plain = weights(comfy)
    scene = held("large_value", megabytes=13, kind="module")
    comfy.ours(scene, ULYSSES)
    first = comfy.status()["last_run"]["transport_bytes"]
    compared_on_the_workers(comfy, scene, ULYSSES)
    saved = first - comfy.status()["last_run"]["transport_bytes"]
    assert saved == pytest.approx(13 * MEGABYTE, rel=0.01)
    added = [now - before for now, before in zip(weights(comfy), plain, strict=True)]
    assert added == pytest.approx([13 * MEGABYTE] * 2, rel=0.01)
    comfy.ours(WAN.but(steps=1), ULYSSES)
    assert weights(comfy) == plain


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["tensor", "array"])
def test_a_worker_holds_one_copy_of_a_large_value_beside_its_frame(comfy, kind):
    comfy.ours(WAN.but(steps=2), ULYSSES)
    pids = comfy.pids()
    before = [private_bytes(pid) for pid in pids]
    scene = held("large_value", megabytes=200, kind=kind)
    for copies in (2, 1):  # the second run sends no frame
        _, peaks = peaks_during(lambda: comfy.ours(scene, ULYSSES), pids)
        added = max(peak - base for peak, base in zip(peaks, before, strict=True))
        print(f"{kind}: {added / 2**20:.0f} MiB more")
        assert 190 * MEGABYTE < added < (copies + 0.25) * 200 * MEGABYTE

"""Whatever a node changes, on any kind of model and at any time, the result is stock's."""

import random

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support import encoders, vaes
from support.comfy import BOUND, cpus
from support.scene import WAN
from support.twins import Loaders

ALL = ("model", "clip", "vae")
STAGES = {"model": "sampling", "clip": "text encoding", "vae": "VAE decode"}
ON_THE_WORKERS = {
    "writes_to_a_weight": (),
    "writes_to_a_held_weight": (),
    "writes_through_numpy": (),
    "writes_outside_the_blocks": ("model",),
    "loads_a_state_dict": (),
    "replaces_a_weight": (),
    "reads_a_weight": ALL,
    "sets_an_attribute": ALL,
    "sets_forward": ("model",),
    "adds_a_hook": ("model",),
    "swaps_a_class": ("model",),
    "replaces_a_method": ("model",),
    "edits_a_methods_source": ("model",),
    "replaces_a_function": (),
    "replaces_an_unused_function": ALL,
    "adds_a_global_hook": (),
    "turns_on_autocast": (),
    "draws_and_reads_the_environment": ("model",),
}
"""For each of `custom_nodes/changes.py`, the kinds that stay on the workers."""
HARMLESS = ("reads_a_weight", "replaces_an_unused_function")
TIMES = ("before", "between", "during")


def load(loaders, library, kind):
    if kind == "model":
        name = library.checkpoint("wan", "bf16")
        return loaders.load("UNETLoader", unet_name=name, weight_dtype="default")
    if kind == "clip":
        return encoders.load(loaders, library, ["clip_l"])
    return loaders.load("VAELoader", vae_name=vaes.write(library, "flux1"))


def use(graph, library, kind, value):
    if kind == "model":
        return WAN.but(latent=(1, 16, 1, 10, 6), steps=3).sample(graph, library, value, False)
    if kind == "clip":
        text = graph.add("CLIPTextEncode", clip=value, text=graph.value("a red fox"))
        return graph.add("TensorsAsLatent", value=text)
    image = graph.add("VAEDecode", vae=value, samples=graph.latent((2, 16, 7, 3)))
    return graph.add("ImageAsLatent", image=image)


def job(comfy, kind, layout, changes):
    """With a `layout` of None, on stock's loader. `changes` are pairs of a name and a time."""
    graph = Graph()
    value = load(Loaders(graph, layout), comfy.library, kind)
    after = graph.value(0)
    if any(time == "between" for _, time in changes):
        after = use(graph, comfy.library, kind, value)
    for name, time in changes:
        value = graph.add(
            "MakeChange", value=value, change=name, is_late=time == "during", after=after
        )
    result = graph.add("UndoChanges", after=use(graph, comfy.library, kind, value))
    return comfy.run(graph.save(result)).latent


def stays_on_the_workers(kind, name, time):
    # In a run, a block's weight is on the workers. A VAE has no blocks.
    needs_a_block = name == "reads_a_weight" and time == "during" and kind != "vae"
    return kind in ON_THE_WORKERS[name] and not needs_a_block


def check(comfy, kind, changes, workers):
    """Returns how far the changes have moved stock's result."""
    layout = cpus(workers, ulysses=workers, shard=workers)
    comfy.forget()
    plain = job(comfy, kind, None, [])
    stock = job(comfy, kind, None, changes)
    with comfy.leaving():
        assert relative_error(job(comfy, kind, layout, changes), stock) <= BOUND, changes
    left = comfy.left_to_stock()
    assert bool(left) != all(stays_on_the_workers(kind, *each) for each in changes), (changes, left)
    assert all("MakeChange (node" in notice["cause"] for notice in left), left

    assert relative_error(job(comfy, kind, layout, []), plain) <= BOUND, changes
    status = comfy.status()
    assert STAGES[kind] in status["last_job"]["stages"]
    assert status["notices"] == []
    return relative_error(stock, plain)


def each_pair():
    """Every change meets every kind and every time, though not in all combinations."""
    for number, name in enumerate(ON_THE_WORKERS):
        for offset, kind in enumerate(ALL):
            for shift in range(len(TIMES)):
                time = TIMES[(number + offset + shift) % len(TIMES)]
                is_default = not shift and offset == number % len(ALL)
                marks = [] if is_default else [pytest.mark.thorough]
                yield pytest.param(kind, name, time, marks=marks)


@pytest.mark.serverless
@pytest.mark.parametrize(("kind", "name", "time"), list(each_pair()))
def test_a_change_gives_stocks_result_where_it_should_run(comfy, kind, name, time):
    moved = check(comfy, kind, [(name, time)], workers=2)
    assert (moved > 10 * BOUND) != (name in HARMLESS)


def on(workers, seeds, *marks):
    return [pytest.param(workers, s, marks=[pytest.mark.workers(workers), *marks]) for s in seeds]


@pytest.mark.parametrize(
    ("workers", "seed"),
    [
        *on(2, range(3)),
        *on(3, range(3, 9)),
        *on(2, range(9, 45), pytest.mark.thorough),
        *on(3, range(45, 81), pytest.mark.thorough),
    ],
)
def test_random_changes_give_stocks_result_and_the_next_job_has_none(comfy, workers, seed):
    rng = random.Random(seed)
    kind = ALL[seed % len(ALL)]
    names = list(ON_THE_WORKERS)
    if rng.random() < 0.5:  # or nearly every mix would leave
        names = [name for name in names if kind in ON_THE_WORKERS[name]]
    changes = [(name, rng.choice(TIMES)) for name in rng.sample(names, rng.randint(2, 3))]
    check(comfy, kind, changes, workers)

"""Stock's upscale nodes with their tiles on the workers. The switch off is the oracle."""

import contextlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from comfy.utils import ProgressBar
from safetensors.torch import save_file
from spandrel.architectures import ESRGAN, RCAN, SPAN, Compact, SwinIR

from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import cpus, wait_until
from support.scene import WAN
from support.switch import turn

REMOTE = "shardweave.sharding.models.upscale.remote"
NETWORKS = {
    "compact": lambda: Compact.Compact(num_feat=8, num_conv=1, upscale=2),
    "esrgan": lambda: ESRGAN.ESRGAN(num_filters=8, num_blocks=1, scale=4),
    "rcan": lambda: RCAN.RCAN(
        n_resgroups=1, n_resblocks=1, n_feats=16, scale=2
    ),
    "span": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8),
    "swinir": lambda: SwinIR.SwinIR(
        embed_dim=12, depths=[2], num_heads=[2], window_size=8, upscale=3,
        upsampler="pixelshuffledirect",
    ),
}  # fmt: skip
FRAMES = (9, 11, 531, 3)
"""Two unlike tiles in each."""
HERE = 0


def write(library, name):
    network, _, ending = name.partition(".")
    path = library.path(name, "upscale_models")
    if not path.exists():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            state = NETWORKS[network]().state_dict()
        if ending == "pth":
            torch.save({"params_ema": state}, path)
        else:
            save_file(state, path)
    return name


def upscaling(comfy, shape=FRAMES, name="compact.pth", changes=(), graph=None, **log):
    graph = graph or Graph()
    model = graph.add("UpscaleModelLoader", model_name=write(comfy.library, name))
    for how in (json.dumps(log), *changes):
        model = graph.add("ChangeUpscaler", upscale_model=model, how=how)
    frames = graph.add("PrepareFrames", image=graph.value({"rand": shape}))
    graph.layout({})  # or a job with the switch off would end the workers
    return graph.save_image(graph.add("ImageUpscaleWithModel", upscale_model=model, image=frames))


def logged(comfy):
    path = comfy.base / "temp" / "tiles"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def run(comfy, graph):
    """Gives the job, and how many tiles each process has computed."""
    (comfy.base / "temp" / "tiles").unlink(missing_ok=True)
    job = comfy.run(graph)
    return job, Counter(int(pid) for pid, _ in logged(comfy))


def on_stock(comfy, graph):
    turn(comfy, False)
    job, tiles = run(comfy, graph)
    assert set(tiles) == {HERE}
    assert job.latent.std() > 1e-3
    turn(comfy, True, ",".join(["cpu"] * max(len(comfy.pids()), 2)))
    return job.latent


@contextlib.contextmanager
def at_no_cost(comfy, start=0):
    """These models are too small to gain otherwise."""
    with (
        comfy.setting(f"{REMOTE}:_CROSSING_SPEED", 1e30),
        comfy.setting(f"{REMOTE}:_RUN_SECONDS", 0),
        comfy.setting(f"{REMOTE}:_START_SECONDS", start),
    ):
        yield


@pytest.fixture
def dealing(comfy, request):
    workers = request.node.get_closest_marker("workers")
    comfy.start_workers(workers.args[0] if workers else 2)
    comfy.forget()
    with at_no_cost(comfy):
        yield
    turn(comfy, False)
    graph = Graph()
    graph.layout({})
    comfy.run(graph.save(graph.latent((1, 1, 1, 1))))


CASES = {
    "frames": ("compact.pth", FRAMES),
    "one_frame": ("compact.safetensors", (1, 1100, 1031, 3)),
    "small_frames": ("esrgan.pth", (6, 9, 13, 3)),
    "rgba": ("span.safetensors", (5, 7, 520, 4)),
    "grey": ("compact.pth", (5, 7, 520, 1)),
    "padded": ("swinir.pth", (5, 13, 517, 3)),
}


@pytest.mark.serverless
@pytest.mark.every_release(thorough=True)
@pytest.mark.parametrize("case", CASES)
def test_it_is_stocks_picture_with_a_loader_that_was_cached_before(comfy, dealing, case):
    name, shape = CASES[case]
    stock = on_stock(comfy, upscaling(comfy, shape, name))
    strides = sorted(stride for _, stride in logged(comfy))
    for is_first in (True, False):
        job, tiles = run(comfy, upscaling(comfy, shape, name))
        assert torch.equal(job.latent, stock)
        assert set(tiles) - {HERE} == set(comfy.pids())
        assert sorted(stride for _, stride in logged(comfy)) == strides
        assert is_first or HERE not in tiles
    [model] = comfy.status()["models"]
    assert (model["kind"], model["file"]) == ("upscale_model", name)
    assert model["moved_bytes"] == model["device_bytes"][0] > 0
    assert "upscaling" in comfy.status()["last_job"]["stages"]


@pytest.mark.serverless
def test_dynamic_vram_is_left_out_of_what_is_sent(comfy, dealing):
    with comfy.like_a_gpu(dynamic_vram=True):
        stock = on_stock(comfy, upscaling(comfy, changes=["pins"]))
        for _ in range(2):
            job, tiles = run(comfy, upscaling(comfy, changes=["pins"]))
            assert torch.equal(job.latent, stock)
        assert set(tiles) == set(comfy.pids())
        [model] = comfy.status()["models"]
        assert model["moved_bytes"] == model["device_bytes"][0]


@pytest.mark.serverless
def test_our_loader_is_enough_and_a_job_without_it_is_stocks(comfy, dealing):
    stock = on_stock(comfy, upscaling(comfy))
    turn(comfy, False)
    graph = comfy.add_ours(Graph(), WAN.but(steps=1), cpus(2))
    job, tiles = run(comfy, upscaling(comfy, graph=graph))
    assert torch.equal(job.latents[1], stock)
    assert set(tiles) > set(comfy.pids())
    assert set(run(comfy, upscaling(comfy))[1]) == {HERE}


@pytest.mark.serverless
def test_with_side_by_side_off_every_tile_is_stocks(comfy, dealing, monkeypatch):
    turn(comfy, True, "cpu,cpu")
    assert set(run(comfy, upscaling(comfy))[1]) >= set(comfy.pids())
    monkeypatch.setenv("SHARDWEAVE_SIDE_BY_SIDE", "0")
    assert set(run(comfy, upscaling(comfy))[1]) == {HERE}


@pytest.mark.serverless
@pytest.mark.workers(3)
def test_a_fast_card_takes_more_tiles(comfy, dealing):
    stock = on_stock(comfy, upscaling(comfy, (12, 8, 8, 3)))
    comfy.run(upscaling(comfy))
    comfy.request("/speeds", [1e10, 3e10, 2e10])
    try:
        job, tiles = run(comfy, upscaling(comfy, (12, 8, 8, 3)))
    finally:
        comfy.request("/speeds", [3e10] * 3)
    assert torch.equal(job.latent, stock)
    assert [tiles[pid] for pid in comfy.pids()] == [2, 6, 4]


@pytest.mark.serverless
def test_a_job_that_cannot_gain_loads_and_starts_nothing(comfy, dealing):
    def stays_here(shape):
        for _ in range(3):
            assert set(run(comfy, upscaling(comfy, shape))[1]) == {HERE}
        assert not comfy.status()["notices"]
        assert "upscale_model" not in [model["kind"] for model in comfy.status()["models"]]

    turn(comfy, True, "cpu,cpu")
    pids = comfy.pids()
    stays_here((1, 64, 64, 3))
    with comfy.setting(f"{REMOTE}:_CROSSING_SPEED", 1e3):
        stays_here(FRAMES)
    turn(comfy, True, "cpu,cpu,cpu")
    with at_no_cost(comfy, start=30):
        stays_here(FRAMES)
    assert comfy.pids() == pids


@pytest.mark.serverless
def test_the_workers_follow_a_changed_weight(comfy, dealing):
    turn(comfy, True, "cpu,cpu")
    before = comfy.run(upscaling(comfy)).latent
    job, tiles = run(comfy, upscaling(comfy, changes=["weight"]))
    assert HERE not in tiles
    assert not torch.equal(job.latent, before)
    assert len(comfy.status()["models"]) == 1
    assert torch.equal(job.latent, on_stock(comfy, upscaling(comfy, changes=["weight"])))


@pytest.mark.serverless
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"changes": ["hook"]}, "A node has put ChangeUpscaler.change.<lambda> into it."),
        ({"changes": ["class"]}, "A node has replaced spandrel"),
        ({"changes": ["lock"]}, "cannot be sent"),
        ({"draws": True}, "random numbers"),
        ({"name": "rcan.pth"}, "writes to its tile"),
        ({"widest_on_workers": 256}, "A GPU ran out of memory."),
    ],
    ids=["hook", "class", "lock", "noise", "in_place", "small_card"],
)
def test_what_the_workers_cannot_repeat_goes_to_stock(comfy, dealing, monkeypatch, how, words):
    kind = Compact.Compact
    monkeypatch.setattr(kind, "forward", kind.forward)  # for its undoing
    on_stock(comfy, upscaling(comfy, **how))  # building the model draws numbers too
    stock = on_stock(comfy, upscaling(comfy, **how))
    pids = comfy.pids()
    for _ in range(2):
        with comfy.leaving():
            job, tiles = run(comfy, upscaling(comfy, **how))
        assert torch.equal(job.latent, stock)
        [notice] = comfy.left_to_stock()
        assert words in notice["slowdown"] + notice["details"]
        assert notice["file"] == how.get("name", "compact.pth")
    assert set(tiles) == {HERE}
    assert comfy.pids() == pids


@pytest.mark.serverless
def test_where_stock_takes_smaller_tiles_the_workers_compute_those(comfy, dealing):
    limits = {"widest_here": 256, "widest_on_workers": 256}
    stock = on_stock(comfy, upscaling(comfy, **limits))
    for _ in range(2):
        job, tiles = run(comfy, upscaling(comfy, **limits))
        assert torch.equal(job.latent, stock)
    assert set(tiles) >= set(comfy.pids())
    assert tiles[HERE] == 0


@pytest.mark.serverless
def test_the_workers_are_at_most_two_calls_ahead_of_the_progress_bar(comfy, dealing, monkeypatch):
    ahead = []
    turn(comfy, True, "cpu,cpu")
    comfy.run(upscaling(comfy))
    monkeypatch.setattr(
        ProgressBar, "update", lambda *_: ahead.append(len(logged(comfy)) - len(ahead))
    )
    with comfy.setting("shardweave.sharding.models.dealing:_CALL_BYTES", 4 * 16 * 8 * 8 * 3):
        _, tiles = run(comfy, upscaling(comfy, (40, 8, 8, 3)))
    assert (len(ahead), tiles[HERE]) == (40, 0)
    assert 4 <= max(ahead) <= 8


@pytest.mark.thorough
def test_a_cancel_stops_the_workers_and_after_a_death_stock_ends_the_job(comfy, dealing):
    slow = {"shape": (40, 8, 8, 3), "seconds_on_workers": 0.5}
    stock = on_stock(comfy, upscaling(comfy, **slow))
    pids = comfy.pids()
    with ThreadPoolExecutor(1) as background:

        def begin():
            (comfy.base / "temp" / "tiles").unlink()
            job = background.submit(comfy.run, upscaling(comfy, **slow))
            wait_until(lambda: any(int(pid) for pid, _ in logged(comfy)) or job.done(), 120)
            return job

        job = begin()
        comfy.request("/interrupt", {})
        with pytest.raises(JobFailed, match="interrupted"):
            job.result(30)
        assert len(logged(comfy)) < 20
        assert comfy.pids() == pids

        comfy.request("/free", {"unload_models": True})
        wait_until(lambda: not comfy.status()["models"], 30)
        with comfy.leaving():
            job = begin()
            psutil.Process(pids[1]).kill()
            assert torch.equal(job.result(60).latent, stock)
        assert comfy.left_to_stock()

"""Each model runs on the devices that its own layout names, and other devices come and go."""

import logging
from dataclasses import replace

import psutil
import pytest

from shardweave.sharding import settings
from shardweave.sharding.cluster.processes import running
from shardweave.sharding.errors import WorkerError
from shardweave.sharding.protocol.messages import Sight
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import relative_error
from support import encoders, vaes
from support.comfy import BOUND, cpus
from support.forks import CAN_FORK, ForkTransport
from support.scene import WAN, third_party

pytestmark = [
    pytest.mark.serverless,
    pytest.mark.workers(5),
    pytest.mark.skipif(not CAN_FORK, reason="They change the pack in this process."),
]


@pytest.fixture
def cards(comfy, monkeypatch):
    """Gives the CPU's workers numbers, so that a layout can name any of them, in any order."""
    from shardweave.sharding.host import machine

    def numbered(text, pool):
        return tuple(f"cpu:{number}" for number in text.replace("auto", "0,1").split(","))

    sights = {f"cpu:{number}": Sight({}, "cpu") for number in range(4)}
    launch = replace(machine.launch(), sights=sights)
    monkeypatch.setattr(machine, "devices", numbered)
    monkeypatch.setattr(machine, "launch", lambda: launch)
    yield comfy
    comfy.forget()
    comfy.request("/shardweave/free", {})


def pids(comfy):
    return {int(worker["device"][4:]): worker["pid"] for worker in comfy.status()["workers"]}


def moved(comfy):
    return {model["kind"]: model["moved_bytes"] for model in comfy.status()["models"]}


def holders(comfy):
    """For each kind of model, the cards that hold any of it."""
    cards = list(pids(comfy))
    return {
        model["kind"]: {c for c, size in zip(cards, model["device_bytes"], strict=True) if size}
        for model in comfy.status()["models"]
    }


def picture(comfy, **layouts):
    """Runs a whole job on our loaders, each with its layout if it has one, and checks it."""
    library = comfy.library
    model_file = library.checkpoint("short_flux2_for_small_mistral", "mixed")
    loaders = {
        "model": ("UNETLoader", {"unet_name": model_file, "weight_dtype": "default"}),
        "clip": ("CLIPLoader", {"clip_name": encoders.write(library, "mistral"), "type": "flux2"}),
        "vae": ("VAELoader", {"vae_name": vaes.write(library, "flux2")}),
    }
    graph = Graph()
    for is_ours in (False, True):
        loaded = []
        for name, (kind, inputs) in loaders.items():
            own = {"layout": graph.layout(layouts[name])} if is_ours and name in layouts else {}
            ours = f"Shardweave{kind.replace('UNET', '')}"
            loaded.append(graph.add(ours if is_ours else kind, **inputs, **own))
        model, clip, vae = loaded
        prompts = {
            name: graph.add("CLIPTextEncode", clip=clip, text=graph.value(text))
            for name, text in (("positive", "a red fox"), ("negative", ""))
        }
        latent = graph.latent((1, 128, 7, 3))
        samples = graph.sample(model=model, latent_image=latent, steps=1, **prompts)
        graph.save_image(graph.add("VAEDecode", samples=samples, vae=vae))
    stock, result = comfy.run(graph).latents
    assert relative_error(result, stock) <= BOUND


@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=pytest.mark.thorough)])
def test_models_keep_their_cards_and_weights_while_other_cards_come_and_go(
    cards, backend, monkeypatch
):
    spawn = ForkTransport.spawn
    variables = {settings.BACKEND: backend}
    monkeypatch.setattr(ForkTransport, "spawn", lambda t, devices, _: spawn(t, devices, variables))
    model = {"devices": "2,0", "ulysses": 2, "shard": 2}
    picture(cards, model=model, clip={"devices": "1"})
    assert holders(cards) == {"diffusion": {0, 2}, "text_encoder": {1}, "vae": {0, 2}}
    first = pids(cards)
    before = moved(cards)

    # A larger layout leads the pool, so that every rank changes.
    picture(cards, model=model, clip={"devices": "1"}, vae={"devices": "3,1,0"})
    assert holders(cards) == {"diffusion": {0, 2}, "text_encoder": {1}, "vae": {0, 1, 3}}
    assert first.items() < pids(cards).items()
    assert {**moved(cards), "vae": 0} == {**before, "vae": 0}

    ending = [psutil.Process(pids(cards)[card]) for card in (1, 3)]
    picture(cards, model=model, clip={"devices": "0"})
    assert pids(cards) == {card: first[card] for card in (0, 2)}
    assert not any(map(running, ending))
    assert moved(cards)["diffusion"] == before["diffusion"]


@pytest.mark.thorough
def test_an_encoders_layout_is_for_it_alone(cards):
    picture(cards, clip={"devices": "2,1"})
    assert holders(cards) == {"diffusion": {0, 1}, "text_encoder": {1, 2}, "vae": {0, 1}}


@pytest.mark.thorough
@pytest.mark.parametrize("degrees", [{"ring": 2}, {"replicas": 2}, {"ulysses": 2}], ids=str)
def test_a_patch_and_a_lora_work_on_any_two_of_three_workers(cards, degrees):
    scene = WAN.but(loras=1, cfg=3.0, rewire=third_party("between_blocks"))
    graph = cards.add_stock(Graph(), scene)
    cards.add_ours(graph, scene, {"devices": "0,1,2", "ulysses": 3})
    cards.add_ours(graph, scene, {"devices": "2,0", "shard": 2, **degrees})
    stock, *ours = cards.run(graph).latents
    assert all(relative_error(latent, stock) <= BOUND for latent in ours)
    assert len(pids(cards)) == 3


@pytest.mark.thorough
def test_workers_that_cannot_join_again_start_anew(comfy, monkeypatch, caplog):
    comfy.ours(WAN, cpus(2))
    old = comfy.pids()
    regroup = ForkTransport.regroup

    def failing(transport, former):
        if former[0] is not None:
            raise WorkerError("There is no process for it.")
        regroup(transport, former)

    monkeypatch.setattr(ForkTransport, "regroup", failing)
    with caplog.at_level(logging.INFO):
        assert comfy.compare(WAN, cpus(3)).error <= BOUND
    assert "could not keep its workers" in caplog.text
    assert set(old).isdisjoint(comfy.pids())

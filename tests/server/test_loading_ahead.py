"""The models that a job will sample with are read while it computes something else."""

import functools
import importlib
import itertools

import cloudpickle
import pytest

from shardweave.sharding.tools.harness.graph import Graph
from support import encoders, switch, twins
from support.comfy import cpus, wait_until
from support.scene import WAN
from support.slow_disk import SlowDisk, is_reading

pytestmark = pytest.mark.serverless

_SEEDS = itertools.count(700)


class Watch:
    """Each call of the workers lasts until the reading has ended, as on a slow card."""

    def __init__(self, monkeypatch):
        self.runtime = importlib.import_module("shardweave.nodes.runtime").RUNTIME
        self.disk = SlowDisk(monkeypatch)
        self.disk.is_turning.clear()
        self.during = []
        """For each piece of a file: the kind of model that computed meanwhile, and the piece."""

        def slow(ask, asked, *args, **kwargs):
            results = ask(asked, *args, **kwargs)
            if not isinstance(asked, list) and asked.name != "call":
                return results
            self.disk.is_turning.set()
            wait_until(lambda: not is_reading(), 30)
            self.disk.is_turning.clear()
            latest = max(self.runtime.residents.loaded(), key=lambda each: each.last_use)
            self.during += [(latest.component.kind, *read) for read in self.disk.reads]
            self.disk.reads.clear()
            return results

        pool = self.runtime.pool
        for name in ("call", "wait"):
            monkeypatch.setattr(pool, name, functools.partial(slow, getattr(pool, name)))

    def take(self):
        assert not is_reading()
        assert not self.disk.open_files
        during, self.during = self.during, []
        return during


@pytest.fixture
def watch(comfy, monkeypatch):
    comfy.start_workers(2)
    comfy.forget()
    yield Watch(monkeypatch)
    switch.turn(comfy, False)
    graph = Graph()
    graph.layout({})  # which keeps the workers
    comfy.run(graph.save(graph.latent((1, 1, 1, 1))))


def experts(library, network="wan"):
    """No other test has these files, so the workers cannot hold them."""
    return [library.checkpoint(network, "bf16", next(_SEEDS)) for _ in range(2)]


def whole(library, kind, name):
    size = library.path(name).stat().st_size
    piece = 1 << 23
    return [(kind, name, start, min(piece, size - start)) for start in range(0, size, piece)]


def load(loaders, name):
    return loaders.load("UNETLoader", unet_name=name, weight_dtype="default")


def sample(graph, model, latent, prompt=None, steps=1):
    prompt = prompt or graph.value([[{"randn": WAN.prompt}, {}]], cached=True)
    return graph.sample(
        model=model, positive=prompt, negative=prompt, latent_image=latent, steps=steps
    )


def run(comfy, workflow, with_the_switch):
    switch.turn(comfy, with_the_switch)
    return twins.ours(comfy, workflow, None if with_the_switch else cpus(2))


@pytest.mark.by_default("True")
@pytest.mark.parametrize("with_the_switch", [False, True])
def test_the_model_is_read_once_while_the_prompt_is_encoded(comfy, watch, library, with_the_switch):
    network = "short_flux2_for_small_mistral"
    name, _ = experts(library, network)

    def workflow(graph, loaders):
        clip = encoders.load(loaders, library, ["mistral"])
        prompt = graph.add("CLIPTextEncode", clip=clip, text=graph.value("a red fox"))
        model = graph.lora(load(loaders, name), library.lora(network, 0))
        graph.save(sample(graph, model, graph.latent((1, 128, 7, 3)), prompt))

    job = run(comfy, workflow, with_the_switch)
    assert watch.take() == whole(library, "text_encoder", name)
    run(comfy, workflow, with_the_switch)
    assert watch.take() == []
    graph = Graph()
    workflow(graph, twins.Loaders(graph))
    graph.layout({})
    switch.turn(comfy, False)
    switch.check(job, comfy.run(graph))


def through_a_guider(graph, model, latent):
    prompt = graph.value([[{"randn": WAN.prompt}, {}]], cached=True)
    return graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=1),
        guider=graph.add("BasicGuider", model=model, conditioning=prompt),
        sampler=graph.add("KSamplerSelect", sampler_name="euler"),
        sigmas=graph.value({"tensor": [1.0, 0.0]}),
        latent_image=latent,
    )


@pytest.mark.parametrize(("with_the_switch", "second"), [(True, sample), (False, through_a_guider)])
def test_the_second_expert_is_read_while_the_first_samples(
    comfy, watch, library, with_the_switch, second
):
    high, low = experts(library)

    def workflow(graph, loaders):
        latent = sample(graph, load(loaders, high), graph.latent(WAN.latent), steps=2)
        graph.save(second(graph, load(loaders, low), latent))

    run(comfy, workflow, with_the_switch)
    assert watch.take() == whole(library, "diffusion", low)


def test_it_is_read_while_seeds_are_sampled_side_by_side(comfy, watch, library):
    high, low = experts(library)

    def workflow(graph, loaders):
        prompt = graph.prompt(WAN.prompt, 1)
        inputs = {"positive": prompt, "negative": prompt, "latent_image": graph.latent(WAN.latent)}
        latent = graph.sample("ShardweaveSampler", model=load(loaders, high), count=2, **inputs)
        graph.save(sample(graph, load(loaders, low), latent))

    twins.ours(comfy, workflow, cpus(2, replicas=2, shard=1))
    assert watch.take() == whole(library, "diffusion", low)


def test_a_model_whose_loader_has_yet_to_run_is_found_by_its_name(comfy, watch, library):
    high, low = experts(library)

    def workflow(graph, loaders):
        latent = sample(graph, load(loaders, high), graph.latent(WAN.latent))
        late = graph.add("HeldBack", value=cpus(2)["devices"], latent=latent)
        model = graph.sharded(low, {"devices": late})
        graph.save(sample(graph, graph.lora(model, library.lora("wan", 0)), latent))

    run(comfy, workflow, False)
    assert watch.take() == whole(library, "diffusion", low)


@pytest.mark.by_default("lazy", "eager", "cached")
@pytest.mark.parametrize("way", ["lazy", "eager", "cached", "sigmas"])
def test_a_model_that_will_not_sample_is_not_read(comfy, watch, library, way):
    first, unused = experts(library)

    def workflow(graph, loaders):
        model = load(loaders, first)
        other = load(loaders, unused)
        latent = sample(graph, model, graph.latent(WAN.latent))
        if way == "sigmas":
            sigmas = graph.add(
                "BasicScheduler", model=other, scheduler="simple", steps=1, denoise=1
            )
            graph.save(graph.add("HeldBack", value=graph.latent((1,)), latent=latent, more=sigmas))
        elif way == "cached":
            graph.save(latent)
            graph.save(
                sample(graph, other, graph.value({"samples": {"randn": WAN.latent}}, 3, True))
            )
        elif way == "lazy":
            choice = graph.add("HeldBack", value=graph.value(True), latent=latent)
            chosen = graph.add("ComfySwitchNode", switch=choice, on_true=model, on_false=other)
            graph.save(sample(graph, chosen, latent))
        else:
            chosen = graph.add("HeldBack", value=model, latent=latent, more=other)
            graph.save(sample(graph, chosen, latent))

    if way == "cached":
        run(comfy, workflow, False)
        for weights in watch.runtime.residents.loaded():
            weights.unload()
        watch.take()
    run(comfy, workflow, False)
    assert watch.take() == []


def test_the_model_is_read_while_stock_generates_a_text(comfy, watch, library, monkeypatch):
    name, _ = experts(library)
    reader = watch.runtime.ahead.reader
    before = reader.bytes_read
    watch.disk.is_turning.set()
    seen = []

    def show(*_, **__):
        wait_until(lambda: not is_reading(), 30)
        seen.append(reader.bytes_read - before)

    def workflow(graph, loaders):
        clip = encoders.load(twins.Loaders(graph), library, ["qwen3"])
        inputs = {"prompt": "a red fox", "max_length": 2, "sampling_mode": "off"}
        text = graph.add("TextGenerate", clip=clip, **inputs)
        latent = graph.add("HeldBack", value=graph.latent(WAN.latent), more=text)
        graph.save(sample(graph, load(loaders, name), latent))

    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", show)
    run(comfy, workflow, False)
    assert seen[0] == library.path(name).stat().st_size


def test_on_a_cluster_the_workers_read_and_comfyui_does_not(comfy, watch, library, monkeypatch):
    high, low = experts(library)
    monkeypatch.setattr("shardweave.sharding.host.ahead.cluster_address", lambda: "head:1")

    def read_by_workers():
        count = cloudpickle.dumps(lambda worker: worker.reader.bytes_read)
        return sum(watch.runtime.pool.run_function(count))

    def workflow(graph, loaders):
        latent = sample(graph, load(loaders, high), graph.latent(WAN.latent), steps=4)
        graph.save(sample(graph, load(loaders, low), latent))

    before = read_by_workers()
    run(comfy, workflow, False)
    assert read_by_workers() - before == 2 * library.path(low).stat().st_size
    assert watch.take() == []


def test_a_node_that_cannot_be_understood_fails_no_job(comfy, watch, library, monkeypatch):
    high, low = experts(library)
    monkeypatch.setattr("shardweave.sharding.loading.upcoming._outputs", None)

    def workflow(graph, loaders):
        latent = sample(graph, load(loaders, high), graph.latent(WAN.latent))
        graph.save(sample(graph, load(loaders, low), latent))

    twins.compare(comfy, workflow, cpus(2))
    assert watch.take() == []

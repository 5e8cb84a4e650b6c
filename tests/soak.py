"""500 jobs with seeded random faults. It is outside CI: `python tests/run.py tests/soak.py -s`.

Each job either fails with its fault's message or gives stock's latent, and the last one ends with
ComfyUI killed while a fork of it lives. The faults of a cluster get further jobs, on two machines.
`-k queues` runs only the further 500 jobs that wait in random queues, and so run side by side.
"""

import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

from shardweave.sharding.cluster.processes import end
from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.harness.graph import Graph
from shardweave.sharding.tools.harness.server import JobFailed
from support import mixes, queues
from support.cluster import stays_among_the_two
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT, Comfy, cpus, wait_until
from support.commands import HERE, STAGES, Command
from support.scene import WAN, Scene, third_party

JOBS = 500
QUEUED_AT_ONCE = 50
RAYS = ("broker", "raylet", "gcs_server")
SCENES = [
    WAN.but(latent=(1, 16, frames, 12, 16), form=form, loras=loras, cfg=cfg)
    for form, frames in (("scaled", 1), ("mixed", 3))
    for loras, cfg in ((0, 1.0), (1, 3.0), (2, 1.0))
]


@dataclass
class Turn:
    comfy: Comfy
    scene: Scene
    layout: dict | None
    stock: torch.Tensor
    rng: random.Random

    def runs(self, layout=None):
        latent = self.comfy.ours(self.scene, layout or self.layout).latent
        assert torch.dist(latent, self.stock) <= BOUND * self.stock.norm()

    def fails(self, fault, message):
        job = self.comfy.begin(self.scene, self.layout)
        fault()
        with pytest.raises(JobFailed, match=message):
            job.result(90)

    def victim(self, name):
        """The pool must be running."""
        if name == "worker":
            return psutil.Process(self.rng.choice(self.comfy.pids()))
        return self.comfy.ray_process(name)

    def cancel(self):
        self.comfy.request("/interrupt", {})


def raising(turn):
    with turn.comfy.leaving():
        turn.comfy.ours(turn.scene.but(rewire=third_party("fails_on_one_worker")), ULYSSES)
    assert "failed" in turn.comfy.left_to_stock()[0]["details"]


def killed(name):
    return lambda turn: turn.fails(lambda: turn.victim(name).kill(), "died|process ended")


def frozen_worker(turn):
    turn.fails(lambda: turn.victim("worker").suspend(), "frozen")


def killed_while_idle(name):
    def fault(turn):
        turn.comfy.start_workers(2)
        end([turn.victim(name)])
        turn.runs()

    return fault


def frozen_before_other_workers(name):
    def fault(turn):
        turn.comfy.start_workers(2)
        turn.victim(name).suspend()
        turn.runs(cpus(1))

    return fault


def frozen_broker(turn):
    """On one machine, neither a job nor a cancel goes through it."""
    turn.runs()
    broker = turn.victim("broker")
    broker.suspend()
    turn.fails(turn.cancel, "interrupted")
    turn.runs()
    broker.resume()


def cleaned(turn):
    turn.comfy.start_workers(2)
    shutil.rmtree(turn.comfy.pools_folder())
    turn.runs()


def freed_while_starting(turn):
    comfy = turn.comfy
    comfy.request("/shardweave/free", {})
    with ThreadPoolExecutor(1) as background:
        job = background.submit(comfy.ours, turn.scene, turn.layout)
        wait_until(lambda: comfy.status()["pool"]["state"] == "starting", 60)
        time.sleep(4 * turn.rng.random())
        turn.cancel()
        with pytest.raises(JobFailed, match="interrupted"):
            job.result(60)
        wait_until(lambda: not comfy.request("/queue")["queue_running"], 30)
        freed = background.submit(comfy.request, "/shardweave/free", {})
        wait_until(lambda: freed.done() or not comfy.processes(), 30)
        turn.runs()
        freed.result()


def forked(turn):
    turn.comfy.request("/fork", {"exits": True})
    turn.runs()


def file_changed(how):
    def fault(turn):
        library = turn.comfy.library
        original, other = (library.path(library.checkpoint("wan", "scaled", n)) for n in (0, 1))
        target = shutil.copy(original, library.path(f"changing-{turn.rng.random()}.safetensors"))

        def second_sampler_with_a_lora(wires):
            files = {"target": str(target), "source": str(other)}
            wires.latent = wires.graph.add("ChangeFile", after=wires.sample(), how=how, **files)
            wires.model = wires.graph.lora(wires.model, library.lora("wan", 0))

        scene = turn.scene.but(model=target.name, loras=0, rewire=second_sampler_with_a_lora)
        with pytest.raises(JobFailed, match=f"^{target.name} changed on disk"):
            turn.comfy.ours(scene, turn.layout)

    return fault


def vae_deleted(turn):
    library = turn.comfy.library
    name = f"deleted-{turn.rng.random()}.safetensors"
    target = shutil.copy(library.path(library.wan_vae(), "vae"), library.path(name, "vae"))
    graph = Graph()
    latent = graph.latent((1, 16, 1, 9, 5))
    stock = graph.add("VAELoader", vae_name=library.wan_vae())
    ours = graph.add("ShardweaveVAELoader", vae_name=name, layout=graph.layout(cpus(2)))
    ours = graph.add("ChangeFile", after=ours, how="delete", target=str(target), source="")
    for vae in (stock, ours):
        graph.save_image(graph.add("VAEDecode", vae=vae, samples=latent))
    expected, image = turn.comfy.run(graph).latents
    assert torch.dist(image, expected) <= BOUND * expected.norm()
    assert not target.exists()
    turn.runs()


def long_log(turn):
    turn.comfy.start_workers(2)
    before = turn.comfy.log_bytes()
    turn.comfy.probe("print_a_lot")
    wait_until(lambda: turn.comfy.log_bytes() < before + (1 << 20), 90)
    turn.runs()


def demo_ended(turn):
    """The demo has a pool of its own, beside the server's."""
    turn.comfy.start_workers(2)
    pids = turn.comfy.pids()
    arguments = ["demo", *HERE, "--only", "memory"]
    with tempfile.TemporaryDirectory() as folder, Command(arguments, Path(folder)) as demo:
        demo.wait_for(lambda: STAGES["workers_run"](demo))
        demo.leaves_nothing_after(signal.SIGTERM)
    turn.runs()
    assert turn.comfy.pids() == pids


def with_nan(turn):
    def rewire(wires):
        values = torch.full(wires.scene.latent, torch.nan).tolist()
        wires.latent = wires.value({"samples": {"tensor": values}})

    job = turn.comfy.ours(turn.scene.but(rewire=rewire), turn.layout)
    assert job.latent.isnan().all()
    assert "does not fit" not in job.log


def too_many_devices(turn):
    with pytest.raises(JobFailed, match="over the limit of 64"):
        turn.comfy.ours(turn.scene, cpus(500))


def queued(turn):
    way = queues.Way(shard=turn.rng.choice([None, 1, 2]))
    assert queues.ran_early(queues.compare(turn.comfy, mixes.mix(turn.rng, 10, kills=0), way))


FAULTS = {
    "cancel": (lambda turn: turn.fails(turn.cancel, "interrupted"), 25),
    "raise": (raising, 2),
    **{f"kill the {name}": (killed(name), 2) for name in ("worker", *RAYS)},
    "freeze the worker": (frozen_worker, 2),
    "freeze the broker": (frozen_broker, 3),
    **{f"kill the idle {name}": (killed_while_idle(name), 1) for name in ("worker", *RAYS)},
    **{f"freeze the idle {name}": (frozen_before_other_workers(name), 1) for name in RAYS},
    "clean": (cleaned, 2),
    "free while starting": (freed_while_starting, 3),
    "fork": (forked, 3),
    **{how: (file_changed(how), 2) for how in ("copy over", "truncate")},
    "delete the VAE": (vae_deleted, 2),
    "long log": (long_log, 1),
    "end a demo": (demo_ended, 1),
    "NaN": (with_nan, 3),
    "a queue": (queued, 4),
    "500 devices": (too_many_devices, 2),
}
"""Each with its number of jobs. All other jobs have none."""


def footprint(comfy):
    comfy.ours(SCENES[0], ULYSSES)
    pids = memory.unload(comfy)
    comfy.request("/trim", {})  # stock's jobs leave holes in ComfyUI's heap, which are no leak
    mebibytes = [memory.private_bytes(pid) >> 20 for pid in pids]
    return len(comfy.processes()), psutil.Process(pids[0]).num_fds(), mebibytes


def check_growth(before, after):
    print(f"Processes, ComfyUI's open files, and private MiB: {before} before, {after} after.")
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert all(now < 1.1 * then for now, then in zip(after[2], before[2], strict=True))


def test_soak(comfy):
    rng = random.Random(0)
    names = [name for name, (_, jobs) in FAULTS.items() for _ in range(jobs)]
    names = rng.sample(names + [None] * (JOBS - len(names)), JOBS)
    expected = [comfy.compare(scene, ULYSSES).stock for scene in SCENES]
    # The first use of each model, encoder and sampler in a queue takes memory, but only once.
    queues.compare(comfy, mixes.mix(random.Random(1), QUEUED_AT_ONCE), queues.Way())
    before = footprint(comfy)
    folders = set()
    seconds = Counter()
    with comfy.setting("shardweave.nodes.runtime:RUNTIME.pool.silence", 10):
        for number, name in enumerate(names):
            index = rng.randrange(len(SCENES))
            layout = rng.choice([ULYSSES, RING, UNSPLIT, None])
            turn = Turn(comfy, SCENES[index], layout, expected[index], rng)
            began = time.monotonic()
            if name:
                print(number, name, flush=True)
                FAULTS[name][0](turn)
            else:
                turn.runs()
                folders.add(comfy.pools_folder())
            seconds[name] = max(seconds[name], round(time.monotonic() - began))
    print(f"\nThe most seconds for a job: {dict(seconds)}")
    check_growth(before, footprint(comfy))
    comfy.leaves_nothing_though_a_fork_lives()
    assert not [folder for folder in folders if folder.exists()]


def test_soak_of_queues(comfy):
    """The first queue warms the processes up. The later half runs on three workers."""
    rng = random.Random(0)
    count = JOBS // QUEUED_AT_ONCE
    counts = Counter()
    for number in range(count):
        workers = 2 if number < count / 2 else 3
        way = queues.Way(workers, (None, workers, 1)[number % 3])
        turns = queues.compare(comfy, mixes.mix(rng, QUEUED_AT_ONCE), way)
        counts.update(turn.ending[0] for turn in turns)
        counts["ran early"] += len(queues.ran_early(turns))
        print(number, way, dict(counts), flush=True)
        assert queues.ran_early(turns)
        if not number:
            before = footprint(comfy)
    check_growth(before, footprint(comfy))
    comfy.leaves_nothing_after(comfy.process.kill)


def test_soak_on_a_cluster(tmp_path):
    assert stays_among_the_two("inside_soak.py", tmp_path)

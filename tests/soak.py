"""200 jobs with seeded random faults. It is outside CI: `python tests/run.py tests/soak.py -s`."""

import random
from collections import Counter

import psutil
import pytest
import torch

from shardweave.sharding.tools.bench import memory
from shardweave.sharding.tools.harness.server import JobFailed
from support.comfy import BOUND, RING, ULYSSES, UNSPLIT
from support.scene import WAN, third_party

JOBS = 200
FAULTS = {
    None: 170, "cancel": 18, "raise": 2, "kill": 2, "freeze": 2,
    "broker": 2, "raylet": 2, "gcs_server": 2,
}  # fmt: skip
SCENES = [
    WAN.but(latent=(1, 16, 1, 6, 10), form=form, loras=loras, cfg=cfg)
    for form in ("scaled", "mixed")
    for loras, cfg in ((0, 1.0), (1, 3.0), (2, 1.0))
]


def suffer(comfy, fault, scene, layout, rng):
    if fault == "raise":
        comfy.ours(scene.but(rewire=third_party("fails_on_one_worker")), ULYSSES)
    job = comfy.begin(scene, layout)
    worker = psutil.Process(rng.choice(comfy.pids()))
    processes = comfy.processes()
    if fault == "cancel":
        comfy.request("/interrupt", {})
    elif fault == "freeze":
        worker.suspend()
    else:
        named = {p.name(): p for p in processes} | {"kill": worker, "broker": processes[0]}
        named[fault].kill()
    job.result(60)


def footprint(comfy):
    comfy.ours(SCENES[0], ULYSSES)
    pids = memory.unload(comfy)
    mebibytes = [memory.private_bytes(pid) >> 20 for pid in pids]
    return len(comfy.processes()), psutil.Process(pids[0]).num_fds(), mebibytes


def test_soak(comfy):
    rng = random.Random(0)
    faults = rng.sample(list(Counter(FAULTS).elements()), JOBS)
    expected = [comfy.compare(scene, ULYSSES).stock for scene in SCENES]
    before = footprint(comfy)
    for fault in faults:
        number = rng.randrange(len(SCENES))
        layout = rng.choice([ULYSSES, RING, UNSPLIT, None])
        if fault:
            with pytest.raises(JobFailed):
                suffer(comfy, fault, SCENES[number], layout, rng)
        else:
            latent = comfy.ours(SCENES[number], layout).latent
            assert torch.dist(latent, expected[number]) <= BOUND * expected[number].norm()
    after = footprint(comfy)
    print(f"\nProcesses, ComfyUI's open files, and private MiB: {before} before, {after} after.")
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert all(now < 1.1 * then for now, then in zip(after[2], before[2], strict=True))

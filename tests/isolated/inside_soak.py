"""The soak's part on two machines, where workers die while idle."""

import random

import psutil

from shardweave.sharding.cluster import processes
from support.cluster import HERE, THERE, joined_to, two_machines
from support.comfy import BOUND, RING, ULYSSES, wait_until
from support.scene import WAN

SCENE = WAN.but(latent=(1, 16, 1, 6, 10), loras=1)
DEATHS = [THERE, THERE, HERE, *[None] * 17]
"""For each job, the machine whose worker dies before it."""


def test_every_job_runs_and_no_reservation_is_left(library, tmp_path):
    rng = random.Random(0)
    with two_machines() as cluster, joined_to(cluster, library, tmp_path) as comfy:
        for host in [None, *rng.sample(DEATHS, len(DEATHS))]:
            workers = comfy.status()["workers"]
            processes.end([psutil.Process(w["pid"]) for w in workers if w["host"] == host])
            assert comfy.compare(SCENE, rng.choice([ULYSSES, RING])).error <= BOUND
        comfy.leaves_nothing_after(comfy.process.kill)
        wait_until(lambda: cluster.cpus() == [2, 2], 30)

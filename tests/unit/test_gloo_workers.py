"""Gloo workers for tests and plan checks, forked or, as on Windows, started afresh."""

import multiprocessing
import os
import time

import psutil
import pytest
import torch

from shardweave.sharding.errors import WorkerError
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers


def gathered(mesh, offset):
    import comfy.cli_args

    everyone = torch.empty(mesh.workers)
    mesh.shard_group(mesh.workers).all_gather(everyone, torch.tensor([mesh.rank + offset])).wait()
    return everyone.tolist(), comfy.cli_args.args.cpu


def test_without_fork_a_closure_runs_with_comfyuis_flags(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    monkeypatch.delattr(os, "fork", raising=False)
    offset = 0.5
    found = run_on_workers(lambda mesh: gathered(mesh, offset), 2, staged=True)
    assert found == [([0.5, 1.5], True)] * 2


@pytest.mark.parametrize(
    ("fail", "report"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "Worker 1 ended .* code 7")],
)
def test_a_failed_worker_is_reported_and_the_waiting_one_is_ended(fail, report):
    before = set(psutil.Process().children())
    with pytest.raises(WorkerError, match=report):
        run_on_workers(lambda mesh: fail() if mesh.rank else time.sleep(600), 2)
    assert set(psutil.Process().children()) <= before

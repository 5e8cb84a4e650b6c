"""With the switch on, what is the same for all jobs is done before the first."""

import importlib
import sys
import threading
import time

import pytest

from shardweave.sharding.tools.harness.graph import Graph
from support import switch
from support.comfy import wait_until
from support.scene import WAN

pytestmark = pytest.mark.serverless


def await_warm_up():
    wait_until(lambda: all(t.name != "shardweave-warm-up" for t in threading.enumerate()), 120)


@pytest.fixture
def runtime(comfy, monkeypatch):
    """The switch is on, and it has not yet looked at ComfyUI's code."""
    comfy.start_workers(2)
    comfy.forget()
    switch.turn(comfy, True)
    runtime = importlib.import_module("shardweave.nodes.runtime").RUNTIME
    await_warm_up()
    monkeypatch.delitem(vars(runtime), "code")
    yield runtime
    await_warm_up()
    switch.turn(comfy, False)
    graph = Graph()
    graph.layout({})  # which keeps the workers
    comfy.run(graph.save(graph.latent((1, 1, 1, 1))))


def test_the_first_job_finds_the_code_compared(comfy, runtime, monkeypatch):
    compared = []
    call = runtime.pool.call

    def counting(request, *args, **kwargs):
        if request.name == "differing_code":
            compared.append(len(request._args[0]))
        return call(request, *args, **kwargs)

    monkeypatch.setattr(runtime.pool, "call", counting)
    comfy.request("/shardweave/restart", {})
    await_warm_up()
    [while_idle] = compared
    assert "sampling" in switch.stages(comfy, comfy.run(comfy.add_stock(Graph(), WAN, False)))
    assert sum(compared[1:]) < while_idle / 100


def test_a_warm_up_and_a_job_never_run_at_once(comfy, runtime, monkeypatch):
    warm_up = sys.modules["shardweave.nodes.warm_up"]
    events = []

    def slow():
        events.append("warm-up begins")
        wait_until(warm_up.running_job, 60)
        time.sleep(0.3)  # in which a job that did not wait would begin
        events.append("warm-up ends")

    def begin_job(*_):
        events.append("job")
        warm_up.begin()
        await_warm_up()

    with monkeypatch.context() as patch:
        patch.setattr(warm_up, "_warm_up", slow)
        patch.setattr("shardweave.nodes.switch._begin_job", begin_job)
        warm_up.begin()
        wait_until(lambda: events, 60)
        comfy.forget()
    assert events == ["warm-up begins", "warm-up ends", "job"]

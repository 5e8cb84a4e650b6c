"""A start that no job waits for yet, on a transport whose workers come when the test says so."""

import threading
import time

import pytest

from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.cluster.transport import Transport
from shardweave.sharding.cluster.view import PoolView
from shardweave.sharding.errors import WorkerError
from shardweave.sharding.protocol.messages import DeviceProfile, Launch, Rendezvous, Site
from shardweave.sharding.protocol.request import Fault, Reply, Request, pack, unpack
from shardweave.sharding.worker.interface import WorkerApi
from support.comfy import wait_until

TWO = ("cpu", "cpu")
THREE = ("cpu", "cpu", "cpu")
LAUNCH = Launch(comfyui="", flags=b"")
ANSWERS = {"describe": Site(0), "backend_to_try": "", "profile": DeviceProfile("", 0, 0, 1, {})}


class SlowStart(Transport):
    def __init__(self):
        self.may_come = threading.Event()
        self.starts = []
        self.error = None
        self.is_open = False

    def spawn(self, devices, variables):
        self.is_open = True
        self.starts.append(devices)
        wait_until(lambda: self.may_come.is_set() or not self.is_open, 10, pause=0.001)
        if self.error or not self.is_open:
            raise WorkerError(self.error or "closed")

    def attach(self, sites, devices, launch):
        return devices, Rendezvous()

    def deliver(self, request, ranks, limits, callbacks):
        reply = Reply(pack(ANSWERS.get(unpack(request).name)))
        return dict.fromkeys(ranks, reply)

    def stop(self):
        pass

    def close(self):
        self.is_open = False


@pytest.fixture
def link():
    return SlowStart()


@pytest.fixture
def pool(link):
    pool = Pool(lambda: link)
    pool.start_soon(TWO, LAUNCH)
    wait_until(lambda: link.starts, 10, pause=0.001)
    assert pool.state == "starting"
    return pool


def test_a_job_takes_over_the_start_that_is_under_way(pool, link):
    pool.start_soon(TWO, LAUNCH)
    pool.ensure(TWO, LAUNCH, interrupt=link.may_come.set)
    assert (link.starts, pool.state, pool.devices) == ([TWO], "running", TWO)


def test_it_never_ends_workers_but_a_job_gets_its_own_devices(pool, link):
    pool.start_soon(THREE, LAUNCH)
    link.may_come.set()
    pool.settle()
    pool.start_soon(THREE, LAUNCH)
    assert (link.starts, pool.state) == ([TWO], "running")
    pool.ensure(THREE, LAUNCH)
    assert (link.starts, pool.devices) == ([TWO, THREE], THREE)


def test_the_job_that_waits_gets_the_error_and_pays_for_no_second_start(pool, link):
    link.error = "no room"
    with pytest.raises(WorkerError, match="no room"):
        pool.ensure(TWO, LAUNCH, interrupt=link.may_come.set)
    assert link.starts == [TWO]


def test_an_error_from_before_the_job_is_silent_and_the_job_tries_again(pool, link, caplog):
    link.error = "no room"
    link.may_come.set()
    wait_until(lambda: pool.state == "stopped", 10)
    link.error = None
    pool.ensure(TWO, LAUNCH)
    assert link.starts == [TWO, TWO]
    assert "no room" not in caplog.text


def test_variables_count_from_rays_start_since_later_workers_inherit_those(pool, link, monkeypatch):
    pool.ensure(TWO, LAUNCH, interrupt=link.may_come.set)
    monkeypatch.setenv("SET_BY_A_NODE", "1")
    pool.ensure(THREE, LAUNCH)
    assert "SET_BY_A_NODE" not in pool.environment


def test_free_ends_it(pool, link):
    pool.free()
    pool.settle()
    assert (link.is_open, pool.state) == (False, "stopped")


def test_a_job_right_after_free_does_not_get_the_error_of_the_start_that_was_ended(pool, link):
    pool.free()
    pool.ensure(TWO, LAUNCH, interrupt=lambda: link.starts[1:] and link.may_come.set())
    assert (link.starts, pool.state) == ([TWO, TWO], "running")


@pytest.mark.parametrize("way", ["call", "send"])
@pytest.mark.parametrize("has_died", [False, True])
def test_an_error_does_not_wait_for_the_next_workers(pool, link, way, has_died):
    pool.ensure(TWO, LAUNCH, interrupt=link.may_come.set)
    link.may_come.clear()

    def fail(*_):
        del link.deliver
        time.sleep(0.1)  # until its sender waits
        if has_died:
            return {1: Reply(fault=Fault.DIED)}
        raise WorkerError("Ray has died.")

    link.deliver = fail
    request = Request(WorkerApi.fast_formats)
    began = time.monotonic()
    with pytest.raises(WorkerError, match="died"):
        pool.call(request) if way == "call" else pool.wait([pool.send(request)])[0].results()
    assert PoolView(pool, TWO).workers == []
    assert time.monotonic() - began < 5  # the start would last for ten
    wait_until(lambda: link.starts == [TWO, TWO], 10, pause=0.001)
    assert pool.state == "starting"
    link.may_come.set()
    pool.settle()

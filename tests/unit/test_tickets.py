"""Requests to different workers run at once, each at its own pace, on a real pool of forks."""

import contextlib
import functools
import pickle
import sys
import threading
import time

import cloudpickle
import psutil
import pytest
import torch

from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.errors import WorkerError
from shardweave.sharding.protocol.cancel import Cancelled
from shardweave.sharding.protocol.messages import Callbacks, Launch
from shardweave.sharding.protocol.request import Request
from shardweave.sharding.worker.interface import WorkerApi
from support import workbench
from support.comfy import wait_until
from support.forks import CAN_FORK, ForkTransport, Template

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="The workers are forks.")
cloudpickle.register_pickle_by_value(sys.modules[__name__])

FIRST = (0, 1)
SECOND = (2, 3)


@pytest.fixture(scope="module")
def stopped_pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    with (
        Template() as template,
        contextlib.closing(Pool(lambda: ForkTransport(template, folder))) as pool,
    ):
        yield pool


@pytest.fixture
def pool(stopped_pool):
    stopped_pool.ensure(("cpu",) * 4, Launch(str(workbench.comfyui()), pickle.dumps({})))
    return stopped_pool


def asking(function, *arguments):
    return Request(
        WorkerApi.run_function, cloudpickle.dumps(functools.partial(function, *arguments))
    )


def gather(size, worker):
    """The ranks of a group, under a patch's checksums. A megabyte takes the copying threads."""
    mesh = worker.mesh
    first = mesh.rank // size * size
    mesh.paths.begin(range(first, first + size), range(first, first + size))
    gathered = torch.empty(size, 1 << 18)
    with mesh.paths.compared():
        mesh.replica_group(size).all_gather(gathered, torch.full([1 << 18], mesh.rank * 1.0)).wait()
    return gathered.mean(1).tolist()


def blocks_until(file, worker):
    """Runs blocks, each with a collective within the pair, until that file exists."""
    pair = worker.mesh.replica_group(2)
    while not pair.any(file.exists()):
        worker._barrier.before_block(worker.mesh.rank // 2)
        time.sleep(0.01)
    return worker.mesh.rank


def part_ways(worker):
    paths = worker.mesh.paths
    paths.begin(range(4), range(4))
    with paths.compared():
        paths.note(worker.mesh.rank)


def test_one_pair_runs_many_requests_during_the_others_one_and_then_all_join(pool, tmp_path):
    slow = pool.send(asking(blocks_until, tmp_path / "end"), FIRST[::-1])
    for _ in range(20):
        quick = pool.send(asking(gather, 2), SECOND)
        assert pool.wait([slow, quick]) == [quick]
        assert quick.results() == [[2, 3]] * 2
    assert pool.call(asking(gather, 1), ranks=[3]) == [[3]]
    assert pool.wait([slow], seconds=0.01) == pool.wait([slow], Callbacks(lambda: True)) == []

    (tmp_path / "end").touch()
    assert pool.call(asking(gather, 4)) == [[0, 1, 2, 3]] * 4
    assert slow.is_done
    assert slow.results() == [1, 0]
    assert slow.seconds > quick.seconds > 0


def test_a_cancel_stops_one_ticket_with_nobody_waiting_and_leaves_all_in_step(pool, tmp_path):
    pids = [worker.pid for worker in pool.workers]
    pool.call(asking(gather, 2), ranks=SECOND)
    kept, dropped = (
        pool.send(asking(blocks_until, tmp_path / "end"), ranks) for ranks in (FIRST, SECOND)
    )
    pool.cancel(dropped)
    wait_until(lambda: dropped.is_done, 20)
    with pytest.raises(Cancelled):
        dropped.results()
    assert not kept.is_done
    (tmp_path / "end").touch()
    assert kept.results() == [0, 1]
    assert pool.call(asking(gather, 4)) == [[0, 1, 2, 3]] * 4
    assert [worker.pid for worker in pool.workers] == pids


def test_workers_that_have_had_unlike_numbers_of_calls_still_compare_their_paths(pool):
    for ranks, calls in (([0], 1), ([1], 2), ([2], 3)):
        for _ in range(calls):
            pool.call(asking(gather, 1), ranks=ranks)
    with pytest.raises(WorkerError, match="different paths"):
        pool.call(asking(part_ways))


def test_a_death_is_its_own_tickets_error_and_stops_the_others(pool, tmp_path):
    workers = [psutil.Process(worker.pid) for worker in pool.workers]
    other, faulty = (
        pool.send(asking(blocks_until, tmp_path / "never"), ranks) for ranks in (FIRST, SECOND)
    )
    threading.Timer(0.5, workers[3].kill).start()  # once the next request waits for its turn
    with pytest.raises(WorkerError, match="has stopped"):
        pool.call(asking(gather, 1), ranks=[0])
    with pytest.raises(WorkerError, match=r"worker 3, .* died"):
        faulty.results()
    with pytest.raises(WorkerError, match="has stopped"):
        other.results()
    pool.settle()
    assert pool.call(asking(gather, 4)) == [[0, 1, 2, 3]] * 4  # on new workers

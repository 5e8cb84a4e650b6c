"""Which back end the workers take, what it may do in mid-job, and what follows if it fails."""

import functools
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardweave.sharding import settings
from shardweave.sharding.cluster.actor import fault_of
from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.cluster.transport import Transport
from shardweave.sharding.errors import WorkerError, WorkerLinkError
from shardweave.sharding.layout import Layout
from shardweave.sharding.parallel import descriptions, link_check
from shardweave.sharding.parallel.shared import joining
from shardweave.sharding.planner.inputs import Link
from shardweave.sharding.protocol import segment
from shardweave.sharding.protocol.messages import (
    PINNED_MEMORY,
    DeviceProfile,
    Launch,
    Rendezvous,
    Site,
    Timings,
)
from shardweave.sharding.protocol.request import Fault, Reply, pack, unpack
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from shardweave.sharding.worker import profiling

SHARED = "shared memory"


def on_fresh_workers(function, workers=2):
    """Neither back end has started on them."""
    return run_on_workers(function, workers, shares_memory=True)


def pose_as_nccl(mesh, version=(2, 27, 3)):
    """gloo carries the bytes. Returns a list that gets NCCL's variables as it starts."""
    start = dist.init_process_group
    seen = []

    def start_gloo(backend, **options):
        assert backend == "nccl"
        seen.append({name: value for name, value in os.environ.items() if "NCCL" in name})
        start("gloo", **options)

    dist.init_process_group = start_gloo
    torch.cuda.nccl.version = lambda: version
    mesh.torch_backend = "nccl"
    return seen


def choose(setting, seconds, mesh):
    """`seconds` takes whether the group is on shared memory, its rank, and how many it sends to."""
    starts = pose_as_nccl(mesh)
    os.environ[settings.BACKEND] = setting
    profiling.time_exchange = lambda group, to, _: seconds(bool(group.shared), group.rank, len(to))
    links = profiling.choose_links(mesh)
    formed = {size: mesh.shard_group(size) for size in links}
    assert all(group.numbers([group.size]) == [[size]] * size for size, group in formed.items())
    assert [link.backend for link in links.values()] == [group.backend for group in formed.values()]
    state = "runs" if dist.is_initialized() else "was stopped" if starts else "never started"
    return [link.backend for link in links.values()], state


CHOICES = {
    "slower": ("", lambda shared, *_: 0.1 if shared else 1, [SHARED], "was stopped"),
    "faster_for_one": (
        "",
        lambda shared, rank, _: (0.1, 2)[rank] if shared else 1,
        ["gloo"],
        "runs",
    ),
    "bridged_pairs": (
        "",
        lambda shared, _, to: 0.5 if shared else 0.3 * to,
        ["gloo", SHARED],
        "runs",
    ),
    "not_in_pairs": (
        "",
        lambda shared, _, to: 0.3 * to if shared else 0.5,
        [SHARED, "gloo"],
        "runs",
    ),
    "turned_off": (" Shared_Memory ", lambda shared, *_: 1 + shared, [SHARED], "never started"),
    "asked_for": ("torch", lambda shared, *_: 2 - shared, ["gloo"], "runs"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_each_size_of_group_takes_torchs_back_end_only_where_it_is_faster(case):
    setting, seconds, backends, state = CHOICES[case]
    workers = 2 * len(backends)
    found = on_fresh_workers(functools.partial(choose, setting, seconds), workers)
    assert found == [(backends, state)] * workers


def take_as_known(backend, mesh, is_intact=True):
    starts = pose_as_nccl(mesh)
    known = Timings({2: Link(1e9, backend=backend)}, ram_speed=1e9)
    profiling.time_exchange = None
    if not is_intact:
        link_check.intact = lambda *_: False
    tried = profiling.backend_to_try(mesh, known)
    assert profiling.choose_links(mesh, known) == known.links
    assert is_intact, "The start has ended with no check."
    return tried, len(starts), mesh.shard_group(2).backend


@pytest.mark.parametrize(("backend", "tried"), [(SHARED, ""), ("gloo", "NCCL")])
def test_a_link_that_is_known_is_not_timed_but_its_bytes_are_checked(backend, tried):
    work = functools.partial(take_as_known, backend)
    assert on_fresh_workers(work) == [(tried, bool(tried), backend)] * 2
    with pytest.raises(WorkerError, match="corrupts data"):
        on_fresh_workers(functools.partial(work, is_intact=False))


def test_one_machine_does_not_start_gloo_unasked():
    def work(mesh):
        return profiling.choose_links(mesh)[2].backend, dist.is_initialized()

    assert on_fresh_workers(work) == [(SHARED, False)] * 2


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv(settings.BACKEND, "mpi")
    with pytest.raises(WorkerError, match=r"SHARDWEAVE_BACKEND=mpi must be one of .*shared_memory"):
        on_fresh_workers(profiling.choose_links)


def every_group_after_the_start(mesh):
    profiling.time_exchange = lambda *_: 1
    profiling.choose_links(mesh)
    del dist.new_group, dist.new_subgroups_by_enumeration, joining.join
    members = []
    for degrees in Layout(("cpu",) * 4).choices():
        groups = mesh.token_groups(degrees)
        rows = mesh.row_group(degrees, range(degrees.replicas))
        for group in (groups.ring, groups.ulysses, rows, mesh.shard_group(degrees.tokens)):
            last = torch.tensor([mesh.rank])
            group.broadcast(last, group.size - 1).wait()
            ranks = [rank for [rank] in group.numbers([mesh.rank])]
            assert (ranks[group.rank], ranks[-1]) == (mesh.rank, int(last))
            members.append(tuple(ranks))
    return set(members)


@pytest.mark.parametrize("setting", ["torch", "shared_memory"])
def test_no_layout_connects_anything_once_room_has_been_measured(setting, monkeypatch):
    monkeypatch.setenv(settings.BACKEND, setting)
    last = on_fresh_workers(every_group_after_the_start, 4)[3]
    assert last == {(3,), (2, 3), (1, 3), (0, 1, 2, 3)}


@pytest.mark.parametrize(
    ("version", "users_order", "communicators"),
    [((2, 26, 2), None, 2), ((2, 22, 3), None, 1), ((2, 27, 3), "0", 1)],
)
def test_two_of_nccls_communicators_run_at_once_only_where_it_orders_them(
    version, users_order, communicators, monkeypatch
):
    if users_order:
        monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", users_order)

    def work(mesh):
        starts = pose_as_nccl(mesh, version)
        handles = {lane.handle for lane in mesh.torch_lanes}
        return len(handles), starts[0]["NCCL_LAUNCH_ORDER_IMPLICIT"]

    assert on_fresh_workers(work) == [(communicators, users_order or "1")] * 2


def test_nccls_lack_of_memory_is_taken_for_that():
    error = RuntimeError("unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes")
    assert fault_of(error) is Fault.OUT_OF_MEMORY


@pytest.mark.skipif(
    segment.sys.platform == "win32", reason="Windows always has memory with a name."
)
@pytest.mark.parametrize("refused", ["create", "attach"])
def test_workers_share_files_where_one_cannot_share_ram(refused):
    original = getattr(segment, refused)

    def refuse(first, *more):
        if refused == "create" or first.startswith("/proc/"):
            raise PermissionError("denied")
        return original(first, *more)

    def work(mesh):
        if mesh.rank == 1:
            setattr(segment, refused, refuse)
        ranks = mesh.shard_group(2).numbers([mesh.rank])
        folder = os.path.dirname(mesh._rendezvous.file)
        return ranks, [name for name in os.listdir(folder) if not name.isdigit()]

    assert on_fresh_workers(work) == [([[0], [1]], [])] * 2


def test_a_python_without_memfd_create_still_shares_ram(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory, name = segment.create(8)
    memory[:2] = b"ok"
    assert segment.attach(name, 8)[:2] == b"ok"


def test_what_workers_tell_each_other_is_not_unpickled_without_their_signature():
    def work(mesh):
        if mesh.rank:
            descriptions.use_secret(b"another")
        mesh._meeting.everyones(mesh.rank)

    with pytest.raises(WorkerError, match="lacks their signature"):
        on_fresh_workers(work)


GPUS = ("cuda:0", "cuda:1")
LAUNCH = Launch(comfyui="", flags=b"")
OWN_MEMORY = {settings.BACKEND: "shared_memory"}
NO_PEERS = {"NCCL_P2P_DISABLE": "1"}
SOCKETS = {**NO_PEERS, "NCCL_SHM_DISABLE": "1"}
STAGED = {settings.STAGE_THROUGH_CPU: "1"}


class FaultyLink(Transport):
    """The first exchange ends in `fault`, until the workers have the `working` variables."""

    def __init__(self, fault, working, backend):
        self.fault = fault
        self.working = working
        self.backend = backend
        self.launches = []
        self.on_failure = lambda: None
        self.last_words = ""
        """Those of a request after the start, which always ends in `fault`."""

    def spawn(self, devices, variables):
        self.launches.append(variables)

    def attach(self, sites, devices, launch):
        return devices, Rendezvous()

    def deliver(self, request, ranks, limits, callbacks):
        name = unpack(request).name
        variables = self.launches[-1]
        if name == "backend_to_try":
            self.may_pin, self.known = unpack(request)._args
        if name == "profile" and variables != self.working and self.may_pin:
            self.on_failure()
            return {1: Reply(fault=self.fault, details=f"ValueError: start {len(self.launches)}")}
        if name == "run_function":
            return {1: Reply(fault=self.fault, details=self.last_words)}
        backend = "gloo" if STAGED.items() <= variables.items() else self.backend
        answers = {
            "describe": Site(0),
            "backend_to_try": "" if variables == OWN_MEMORY else backend,
            "profile": DeviceProfile("", 0, 0, 1, {2: Link(1e9, backend=backend)}),
        }
        return dict.fromkeys((0, 1), Reply(pack(answers.get(name))))

    def stop(self):
        pass

    close = stop

    def workers_are_alive(self):
        return False  # so that each `ensure` starts them again


@pytest.fixture
def gpus(monkeypatch):
    for name in (*SOCKETS, *STAGED, settings.RAY_ADDRESS):
        monkeypatch.delenv(name, raising=False)

    def make(working, fault=Fault.RAISED, backend="NCCL", on_cluster=False):
        if on_cluster:
            monkeypatch.setenv(settings.RAY_ADDRESS, "127.0.0.1:1")
        link = FaultyLink(fault, working, backend)
        pool = Pool(lambda: link)
        return SimpleNamespace(
            link=link,
            close=pool.close,
            settle=pool.settle,
            compute=lambda: pool.run_function(b""),
            start=lambda: pool.ensure(GPUS, LAUNCH),
            notice=lambda: " ".join(pool.fallbacks[GPUS].take_notice() or ()),
        )

    return make


@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name)
def test_any_failure_costs_one_start_and_one_notice(gpus, fault):
    pool = gpus(OWN_MEMORY, fault)
    pool.start()
    assert "start ComfyUI with SHARDWEAVE_BACKEND=shared_memory" in pool.notice()
    pool.start()
    assert (pool.link.launches, pool.notice()) == ([{}, OWN_MEMORY, OWN_MEMORY], "")


@pytest.mark.parametrize(
    ("fault", "last_words", "is_of_link"),
    [
        (Fault.RAISED, "torch.distributed.DistBackendError: anything", True),
        (Fault.DIED, "c10d::ProcessGroupNCCL::Watchdog::run()", True),
        (Fault.RAISED, "ValueError: a fault in a patch", False),
        (Fault.LOST_A_PEER, "DistBackendError: remote process exited", False),
    ],
)
def test_a_failure_of_nccl_in_mid_job_is_its_last(gpus, fault, last_words, is_of_link):
    pool = gpus({}, fault)
    pool.start()
    pool.link.last_words = last_words
    pool.link.working = OWN_MEMORY if is_of_link else {}
    with pytest.raises(WorkerError) as raised:
        pool.compute()
    assert isinstance(raised.value, WorkerLinkError) == is_of_link
    pool.settle()  # the new workers start with no job
    assert (pool.link.launches, pool.notice()) == ([{}, pool.link.working], "")


def test_a_start_after_a_fault_that_fails_too_is_the_last(gpus):
    pool = gpus({}, Fault.DIED, backend="")
    pool.start()
    pool.link.working = None
    with pytest.raises(WorkerError):
        pool.compute()
    with pytest.raises(WorkerError):
        pool.settle()
    assert len(pool.link.launches) == 2


def test_a_request_that_the_user_has_ended_starts_no_workers(gpus, monkeypatch):
    pool = gpus({})
    pool.start()
    monkeypatch.setattr(
        pool.link, "deliver", lambda *_: pool.close() or {0: Reply(fault=Fault.DIED)}
    )
    with pytest.raises(WorkerError):
        pool.compute()
    pool.settle()
    assert len(pool.link.launches) == 1


def test_a_failure_that_outlasts_nccl_is_raised_and_not_blamed_on_it(gpus):
    pool = gpus(working=None)
    with pytest.raises(WorkerError, match="start 2"):
        pool.start()
    pool.link.working = {}
    pool.start()
    assert (pool.link.launches, pool.notice()) == ([{}, OWN_MEMORY, {}], "")


def test_a_driver_that_hangs_on_pinned_shared_memory_gets_it_unpinned(gpus):
    pool = gpus(working=None, fault=Fault.STUCK, backend=PINNED_MEMORY)
    pool.start()
    assert len(pool.link.launches) == 2
    assert re.search("^Pinned RAM.* It hung.* with --disable-pinned-memory", pool.notice())


def test_workers_that_the_user_ends_as_they_connect_do_not_start_again(gpus):
    pool = gpus(OWN_MEMORY, Fault.DIED)
    pool.link.on_failure = pool.close
    with pytest.raises(WorkerError):
        pool.start()
    assert pool.link.launches == [{}]


@pytest.mark.parametrize(
    ("backend", "launches"),
    [("NCCL", [{}, NO_PEERS, SOCKETS, SOCKETS | STAGED]), ("XCCL", [{}, STAGED])],
)
def test_a_cluster_gives_up_one_transport_after_another_and_ends_on_gloo(gpus, backend, launches):
    pool = gpus(launches[-1], backend=backend, on_cluster=True)
    pool.start()
    assert pool.link.launches == launches
    assert f"It failed (ValueError: start {len(launches) - 1})" in pool.notice()


@pytest.mark.parametrize(("backend", "on_cluster"), [("", False), ("gloo", True)])
def test_with_nothing_to_fall_back_on_the_first_error_is_raised(gpus, backend, on_cluster):
    pool = gpus(working=None, backend=backend, on_cluster=on_cluster)
    with pytest.raises(WorkerError, match="start 1"):
        pool.start()

"""Workers that a patch leads along different paths find that out, and none waits for good."""

import contextlib
import functools
import time

import pytest
import torch
from torch.nn import functional

from shardweave.sharding.errors import PatchError, WorkerError
from shardweave.sharding.layout import Degrees
from shardweave.sharding.parallel import paths
from shardweave.sharding.protocol import rejections
from shardweave.sharding.split.cached import CachingContext
from shardweave.sharding.split.call import Decisions, SplitCall
from shardweave.sharding.split.tensor import cut, whole
from shardweave.sharding.tools.harness import gloo_workers
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from support.split_calls import cut_by_rows, new_call

pytestmark = pytest.mark.quick


def attend(x):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def swallowing(x):
    with contextlib.suppress(Exception):
        time.sleep(0.2)  # so that this worker is the one that finds out
        whole(x + 1, "")
    return x


USUAL_AND_OTHER = {
    "skips attention": (attend, lambda x: x),
    "gathers in its place": (attend, lambda x: x.roll(1, 1)),
    "gathers fewer tokens": (lambda x: whole(x, ""), lambda x: whole(x[:, :6].clone(), "")),
    "mixes rows for tokens": (lambda x: x.roll(1, 1), lambda x: x.roll(1, 0)),
    "takes another operation": (torch.sin, torch.cos),
    "takes another number": (lambda x: x * 2.0, lambda x: x * 2.5),
    "takes another tensor": (lambda x: (x + 1) * x, lambda x: (y := x + 1) * y),
    "swallows the error": (attend, swallowing),
}


def program(mesh, degrees, patch, calls=4):
    first = mesh.rank - mesh.rank % degrees.tokens
    decisions = Decisions()
    x = torch.randn(2, 10, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(calls):
        mesh.paths.begin(range(mesh.workers), range(first, first + degrees.tokens))
        with mesh.paths.compared():
            if degrees.replicas > 1:
                split = cut_by_rows(mesh, degrees, x, decisions)
            else:
                groups = mesh.token_groups(degrees, (1,) * mesh.workers)
                split = cut(SplitCall(CachingContext(decisions), groups), x, 1)
            result = whole(attend(patch(split)), "")
    return torch.allclose(result, attend(patch(x)), atol=1e-5)


def assert_found_out(degrees, name, others, **options):
    def work(mesh):
        return program(mesh, degrees, USUAL_AND_OTHER[name][mesh.rank in others], calls=1)

    with pytest.raises(WorkerError, match=r"PatchError: A patch has made the workers take diff"):
        run_on_workers(work, degrees.replicas * degrees.tokens, **options)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(gloo_workers, "_SECONDS", 60)


@pytest.mark.parametrize("name", USUAL_AND_OTHER)
def test_workers_that_share_tokens_find_out(name):
    shares_memory = list(USUAL_AND_OTHER).index(name) % 2
    assert_found_out(Degrees(1, 1, 2), name, others=[1], shares_memory=shares_memory)


@pytest.mark.parametrize("name", ["mixes rows for tokens", "takes another number"])
def test_workers_that_share_rows_find_out(name):
    assert_found_out(Degrees(2, 1, 1), name, others=[0])


def test_four_workers_that_would_wait_in_a_circle_find_out():
    assert_found_out(Degrees(2, 1, 2), "mixes rows for tokens", others=[0, 3])


@pytest.mark.parametrize("degrees", [Degrees(1, 3, 1), Degrees(2, 1, 2)], ids=str)
def test_workers_on_one_path_find_nothing(degrees):
    def work(mesh):
        patches = (attend, lambda x: x.roll(1, 0), lambda x: x.roll(1, 1), lambda x: x[:1] * 2)
        return all(map(functools.partial(program, mesh, degrees), patches))

    assert all(run_on_workers(work, degrees.replicas * degrees.tokens))


def test_a_path_that_shows_only_in_a_tensors_values_is_rejected():
    def work(mesh):
        noted = []
        for gain in (2.0, 2.0 + 1e-3 * mesh.rank, 2.0 + mesh.rank):
            mesh.paths.begin([0, 1], [0, 1])
            with mesh.paths.compared():
                call = new_call(mesh, find_patch=lambda: "a patch")
                cut(call, torch.ones(1, 10, 4), 1).mul_(torch.full([4], gain))
                call.context.finish()
            noted.append(len(rejections.take()))
        return noted

    assert run_on_workers(work, 2) == [[0, 0, 1]] * 2


@pytest.mark.parametrize("is_on_one_machine", [True, False])
def test_the_second_to_post_finds_out_and_the_first_has_not_waited(is_on_one_machine):
    store = torch.distributed.HashStore()
    share = functools.cache(lambda size: [bytearray(size)])
    first, second = (
        paths.in_memory(share, rank, 2) if is_on_one_machine else paths.in_store(store, rank)
        for rank in (0, 1)
    )
    for each in (first, second):
        each.begin([0, 1], [0, 1])
        each.are_compared = True
    for block in range(5000):
        first.compare_with_all(block)
        second.compare_with_all(block)
    first.compare_with_all("blocks.1")
    with pytest.raises(PatchError, match="different paths"):
        second.compare_with_all("blocks.2")


DIFFERENCES = {
    "nothing": lambda _: "an error",
    "the error": lambda _: "another",
    "a transfer": lambda paths: vars(paths).update(transfers=1) or "an error",
    "the path": lambda paths: paths.note(1) or "an error",
}


@pytest.mark.parametrize("is_on_one_machine", [True, False])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_failure_is_shared_only_if_nothing_differs(is_on_one_machine, name):
    store = torch.distributed.HashStore()
    share = functools.cache(lambda size: [bytearray(size)])
    first, second = (
        paths.in_memory(share, rank, 2) if is_on_one_machine else paths.in_store(store, rank)
        for rank in (0, 1)
    )
    for each in (first, second):
        each.begin([0, 1], [0, 1])
    assert not first.all_end_with("an error", seconds=0.01)  # alone so far
    assert second.all_end_with(DIFFERENCES[name](second), seconds=5) == (name == "nothing")
    assert first.all_end_with("an error", seconds=5) == (name == "nothing")
    first.begin([0, 1], [0, 1])
    assert not first.all_end_with("an error", seconds=0.01)  # the other's is of an earlier call


@pytest.mark.parametrize("shares_memory", [True, False])
def test_a_transfer_that_all_have_begun_does_not_spoil_the_proof(shares_memory):
    def work(mesh):
        group = mesh.replica_group(mesh.workers)
        sent, received = torch.full([1 << 20], mesh.rank), torch.empty(1 << 20, dtype=torch.int64)
        dropped = group.exchange({1 - mesh.rank: sent}, {1 - mesh.rank: received})
        mesh.prove_in_step([0, 1])
        return bool(dropped) and received.unique().tolist()

    assert run_on_workers(work, 2, shares_memory=shares_memory) == [[1], [0]]

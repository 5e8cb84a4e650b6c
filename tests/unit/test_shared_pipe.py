"""ComfyUI's requests go through shared memory, and no wait for a worker is unbounded."""

import contextlib
import random
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardweave.sharding.cluster import shared_pipe
from shardweave.sharding.protocol.request import Frames, read_frames, write_frames

pytestmark = pytest.mark.quick

MIB = 1 << 20


@contextlib.contextmanager
def pipes(name=None):
    """Gives ComfyUI's socket and pipe, and then the worker's."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(10)
        theirs.settimeout(10)
        offer = shared_pipe.Offer()
        host = shared_pipe.accept(ours, offer.name if name is None else name)
        yield ours, host, theirs, offer.pipe(theirs)


@pytest.mark.parametrize("name", [None, ""], ids=["shared", "no_shared_memory"])
def test_frames_of_any_size_arrive_both_ways_and_each_answer_shows_on_the_socket(name):
    rng = random.Random(0)
    sizes = [0, 1, 1 << 16, (1 << 16) + 1, MIB, 4 * MIB, 4 * MIB + 1, 9 * MIB - 1]
    messages = [Frames(rng.randbytes(rng.choice(sizes)) for _ in range(3)) for _ in range(20)]
    with pipes(name) as (ours, host, _, worker), ThreadPoolExecutor(1) as thread:
        for message in messages:
            answering = thread.submit(lambda: write_frames(worker, read_frames(worker)[::-1]))
            write_frames(host, message)
            assert select.select([ours], [], [], 10)[0]
            assert read_frames(host) == message[::-1]
            answering.result()


def test_a_large_frame_puts_only_a_byte_for_each_slot_on_the_socket():
    with pipes() as (ours, host, theirs, _):
        ours.settimeout(0.1)
        with pytest.raises(TimeoutError):  # as where the worker is frozen
            host.write(bytes(9 * MIB))
        assert len(theirs.recv(MIB)) == 4


@pytest.mark.parametrize("use", [lambda p: p.write(bytes(MIB)), lambda p: p.read(MIB)])
def test_a_workers_death_ends_the_wait(use):
    with pipes() as (_, host, theirs, _):
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            use(host)

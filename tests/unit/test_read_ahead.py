"""Files are read into the disk cache only during a wait, once, and as far as RAM allows."""

from types import SimpleNamespace

import pytest

from shardweave.sharding.protocol.messages import FilesAhead
from shardweave.sharding.weights import read_ahead
from support.comfy import wait_until
from support.slow_disk import SlowDisk, is_reading

pytestmark = pytest.mark.quick

PIECE = 1000


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", PIECE)
    return SlowDisk(monkeypatch)


@pytest.fixture
def wanted(tmp_path):
    paths = [tmp_path / name for name in ("high", "low")]
    for path in paths:
        path.write_bytes(bytes(3 * PIECE))
    return FilesAhead("job", tuple(map(str, paths)))


def settle():
    wait_until(lambda: not is_reading(), 30)


def pieces(name, *numbers):
    return [(name, number * PIECE, PIECE) for number in numbers]


def test_it_ends_with_the_wait_and_goes_on_in_the_next_from_where_it_was(disk, wanted):
    reader = read_ahead.Reader()
    disk.is_turning.clear()
    with reader.reading(wanted):
        wait_until(lambda: disk.waiting, 30)
    disk.is_turning.set()
    settle()
    assert (disk.reads, disk.open_files) == (pieces("high", 0), 0)
    for _ in range(2):
        with reader.reading(wanted):
            settle()
    assert disk.reads == pieces("high", 0, 1, 2) + pieces("low", 0, 1, 2)
    with reader.reading(FilesAhead("the next job", wanted.paths[1:])):
        settle()
    assert disk.reads[6:] == pieces("low", 0, 1, 2)


def test_a_load_has_the_disk_to_itself_though_another_request_computes(disk, wanted):
    reader = read_ahead.Reader()
    disk.is_turning.clear()
    with reader.reading(wanted):
        wait_until(lambda: disk.waiting, 30)
        with reader.paused():
            disk.is_turning.set()
            settle()
            assert disk.reads == pieces("high", 0)
        settle()
    assert reader.bytes_read == 6 * PIECE


def test_short_ram_goes_to_the_file_that_is_needed_first(disk, wanted, monkeypatch):
    ram = SimpleNamespace(available=int(4 * PIECE / 0.75))
    monkeypatch.setattr("psutil.virtual_memory", lambda: ram)
    with read_ahead.Reader().reading(wanted):
        settle()
    assert disk.reads == pieces("high", 0, 1, 2) + pieces("low", 0)


def test_a_file_that_cannot_be_read_is_passed_over(disk, wanted, tmp_path):
    paths = (str(tmp_path / "gone"), str(tmp_path), wanted.paths[1])
    with read_ahead.Reader().reading(FilesAhead("job", paths)):
        settle()
    assert disk.reads == pieces("low", 0, 1, 2)

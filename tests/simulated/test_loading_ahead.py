"""Reading the next model takes nothing from the one that samples."""

import io
from dataclasses import replace
from functools import partial

from simulated.cards import GIB, RTX_3090
from simulated.jobs import WAN_14B
from simulated.machine import Machine


class Holes(io.FileIO):
    """Really reading a sparse file would fill this machine's RAM with zeros."""

    def readinto(self, piece):
        return len(piece)


def alone_and_then_reading_ahead(job, host):
    from shardweave.sharding.protocol.messages import FilesAhead
    from shardweave.sharding.weights import read_ahead

    experts = []
    for name in ("high", "low"):
        (host.folder / name).mkdir()
        experts.append(job.load(replace(host, folder=host.folder / name)))
    job.sample(experts[0])
    earlier = len(host.report.calls)
    low = host.folder / "low" / "model.safetensors"
    read_ahead.open = lambda path, *_, **__: Holes(path)
    host.runtime.ahead.begin_node(partial(FilesAhead, "job", (str(low),)))
    job.sample(experts[0])
    return earlier, host.runtime.ahead.reader.bytes_read, low.stat().st_size


def test_the_second_expert_is_read_though_the_cards_have_no_room_for_it(simulate):
    report = simulate(Machine((RTX_3090,) * 2), partial(alone_and_then_reading_ahead, WAN_14B))
    earlier, read, size = report.result
    assert read >= size > 13 * GIB
    assert report.warnings == []
    assert {name for name, _ in report.calls[earlier:]} <= {"room", "forward", "end_run"}
    for alone, beside in zip(*report.of("forward"), strict=True):
        assert alone.peak + size > RTX_3090.total_memory
        assert beside.peak <= alone.peak
        assert beside.weights == alone.weights

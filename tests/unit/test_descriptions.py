"""What arrives on torch's sockets is never unpickled, unless a worker of the pool has signed it."""

import json
import pickle
from collections import OrderedDict
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.errors import FormatError, WorkerError
from shardweave.sharding.models.text_encoder.pipeline import Pipeline
from shardweave.sharding.parallel import collectives, descriptions, plain_data
from shardweave.sharding.protocol.loopback import Address
from shardweave.sharding.protocol.request import Fault
from shardweave.sharding.tensors.encoded import Encoded, Encoding
from shardweave.sharding.tensors.weights import take_apart
from shardweave.sharding.tools.harness.gloo_workers import run_on_workers
from support.quantized import LAYOUTS, quantized

pytestmark = pytest.mark.quick


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def receive_from_a_stranger(mesh, path):
    tensor = torch.ones(1)
    tensor.note = Fraction(1, 3)
    assert collectives.broadcast(tensor, 0).note == tensor.note

    tensor.note = Marker(path)
    pipeline = Pipeline(mesh.shard_group(2))
    if mesh.rank == 0:
        descriptions.use_secret(b"not the pool's")
        collectives.send(tensor, 1)
        with pipeline.running():
            pipeline.run_on(0, Marker, path)
        return
    with pytest.raises(WorkerError, match="lacks their signature"):
        collectives.recv(0)
    with pytest.raises(WorkerError, match="lacks their signature"):
        pipeline.run_on(0, Marker, path)


def test_workers_open_each_others_pickles_and_no_one_elses(tmp_path):
    run_on_workers(lambda mesh: receive_from_a_stranger(mesh, tmp_path / "opened"), 2)
    assert not (tmp_path / "opened").exists()


def test_with_no_secret_no_pickle_is_sent_or_opened(tmp_path):
    marker = Marker(tmp_path / "opened")
    with pytest.raises(FormatError, match="use_secret"):
        descriptions.dumps(marker)
    with pytest.raises(FormatError, match="not opened"):
        descriptions.loads(pickle.dumps(marker))
    assert not marker.path.exists()


def test_plain_data_carries_every_format_and_ordinary_attributes():
    encoded = Encoded(torch.ones(2).half(), [2], Encoding(torch.float32))
    tensors = [encoded, *(quantized(name, 3) for name in LAYOUTS)]
    values = [
        *(take_apart(tensor)[0] for tensor in tensors),
        {1: (None, True, "list", float("inf")), "b": [{b"\0"}, frozenset()]},
        OrderedDict(size=torch.Size([2]), device=torch.device("cuda:1")),
        SimpleNamespace(fault=Fault.DIED, address=Address(1, b"a")),
        torch.tensor([[1.5, -2]], dtype=torch.bfloat16),
    ]
    for value in values:
        assert repr(plain_data.loads(plain_data.dumps(value))) == repr(value)


@pytest.mark.parametrize(
    "data",
    [
        ["class", "builtins", "print"],
        ["class", "pathlib", "Path"],
        ["class", "a_module_that_is_not_imported", "Record"],
        ["dtype", "load"],
        ["record", ["class", "torch", "Tensor"], ["dict"]],
    ],
)
def test_plain_data_names_no_code(data):
    with pytest.raises(FormatError, match="not opened"):
        plain_data.loads(json.dumps(data).encode())

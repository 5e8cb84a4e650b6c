"""Patches that share a variable in ComfyUI's process share it on a worker too."""

import io
import sys
import types

import pytest
import torch

from shardweave.sharding.changes import serialize

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")


def counter(start):
    count = start

    def add():
        nonlocal count
        count += 1

    def read(depth=2):
        return read(depth - 1) if depth else count

    return add, read


def test_a_node_that_is_loaded_later_has_its_code_sent(monkeypatch):
    monkeypatch.setattr(serialize, "_node_folders", tuple)
    for number in range(2):
        node = types.ModuleType(f"/pack {number}/nodes")
        exec(f"def patch(): return {number}", vars(node))  # noqa: S102
        monkeypatch.setitem(sys.modules, node.__name__, node)
        with serialize.node_code_by_value():
            sent = serialize.loads(serialize.dumps(node.patch, CPU), CPU)
        assert sent is not node.patch
        assert sent() == number


def test_closures_share_their_own_variable_and_no_other():
    ours = [counter(5), counter(5)]
    (add, read), (_, other) = serialize.loads(serialize.dumps(ours, CPU), CPU)
    add()
    assert (read(), other(), ours[0][1]()) == (6, 5, 5)


def test_a_closure_that_comes_later_finds_the_variable_as_the_worker_left_it():
    file = io.BytesIO()
    writer = serialize.Writer(file, CPU, {})
    reader = serialize.Reader(file, CPU, {})
    for function in counter(5):
        writer.dump(function)
    file.seek(0)
    reader.load()()
    assert reader.load()() == 6


def test_a_function_may_name_torchs_modules_that_have_a_class_of_their_own():
    def patch():
        return torch.ops, torch.backends.cudnn

    assert serialize.loads(serialize.dumps(patch, CPU), CPU)() == patch()

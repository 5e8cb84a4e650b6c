"""Where a CPU worker's large tensors live, and how the benchmark counts them."""

import platform
import subprocess
import sys

import pytest
import torch

from shardweave.sharding.tensors import heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these")

MAPPED = """
import ctypes, runpy, sys, types
heap = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))
usage, kept = ctypes.CDLL(None).mallinfo2, []
usage.restype = heap._Usage

def allocate():
    before = usage().hblkhd
    kept.append(bytearray(16 << 20))
    print((usage().hblkhd - before) >> 20)

heap.keep_tensors_apart()
allocate()
with heap.reusing(types.SimpleNamespace(type="cpu")):
    allocate()
allocate()
"""


def test_large_tensors_get_mappings_except_while_reusing():
    output = subprocess.check_output([sys.executable, "-c", MAPPED, heap.__file__], text=True)
    assert output.split() == ["16", "0", "16"]


@pytest.mark.parametrize("size", [1 << 16, 1 << 26])
def test_allocated_follows_small_and_large_tensors(size):
    before = heap.allocated()
    total = 1 << 26
    kept = [torch.empty(size, dtype=torch.uint8) for _ in range(total // size)]
    held = heap.allocated()
    kept.clear()
    assert held - before == pytest.approx(total, rel=0.05)
    assert held - heap.allocated() == pytest.approx(total, rel=0.05)

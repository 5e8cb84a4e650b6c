"""The benchmark's check for leaks sees memory that is kept, and no other."""

import platform

import pytest
import torch

from shardweave.sharding.rank import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has the count")
@pytest.mark.parametrize("size", [1 << 16, 1 << 26])
def test_allocated_follows_small_and_large_tensors(size):
    before, total = heap.allocated(), 1 << 26
    kept = [torch.empty(size, dtype=torch.uint8) for _ in range(total // size)]
    held = heap.allocated()
    kept.clear()
    assert held - before == pytest.approx(total, rel=0.05)
    assert held - heap.allocated() == pytest.approx(total, rel=0.05)

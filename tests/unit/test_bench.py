"""The benchmark compares like with like."""

import subprocess
import sys

import pytest

from shardweave.sharding.tools.cli import main


@pytest.mark.parametrize(
    ("command", "users", "given"),
    [("bench", None, "1"), ("demo", None, "1"), ("bench", "0", "0"), ("doctor", None, None)],
)
def test_stock_is_timed_with_the_workers_huge_pages(monkeypatch, command, users, given):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    if users:
        monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", users)
    started = []
    monkeypatch.setattr(subprocess, "call", lambda _, env: started.append(env))
    main([command, "--python", sys.executable])
    assert [env.get("THP_MEM_ALLOC_ENABLE") for env in started] == [given]

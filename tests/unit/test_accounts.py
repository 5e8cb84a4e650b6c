"""Where free memory counts only the caller, ComfyUI and the workers allow for each other."""

from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.cluster.pool import Pool, WorkerStatus

pytestmark = pytest.mark.quick

GIB = 2**30


@pytest.mark.parametrize(
    ("kind", "hip", "system", "blind"),
    [
        ("xpu", None, "linux", True),
        ("cuda", "7.2", "win32", True),
        ("cuda", "7.2", "linux", False),
        ("cuda", None, "win32", False),
    ],
)
def test_each_sees_what_the_other_holds_once(monkeypatch, kind, hip, system, blind):
    import comfy.model_management as memory

    from shardweave.sharding.host.accounts import MemoryAccounts

    first = torch.device(kind, 0)
    third = torch.device(kind, 2)
    pool = Pool(connect=None)
    accounts = MemoryAccounts(pool)
    pool.workers = [
        WorkerStatus(rank, 0, f"{kind}:{rank}", total_bytes=24 * GIB, free_bytes=14 * GIB)
        for rank in (0, 1)
    ]
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("shardweave.sharding.host.accounts.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(getattr(torch, kind), "memory_reserved", lambda d: 5 * GIB * (d == first))
    monkeypatch.setattr(
        memory,
        "get_free_memory",
        lambda dev=None, torch_free_too=False: (19 * GIB, 7) if torch_free_too else 19 * GIB,
    )
    for _ in range(2):
        accounts.show_workers_to_comfyui()
    assert accounts.unseen_by_workers() == [5 * GIB * blind, 0]
    assert memory.get_free_memory(first, True) == ((9 if blind else 19) * GIB, 7)
    assert memory.get_free_memory(third) == 19 * GIB
    pool.workers = []
    assert memory.get_free_memory(first) == 19 * GIB

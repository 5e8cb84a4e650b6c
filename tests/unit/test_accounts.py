"""Where free memory counts only the caller, ComfyUI and the workers allow for each other."""

from types import SimpleNamespace

import pytest
import torch

from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.cluster.roster import WorkerStatus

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
    # As on Windows, ComfyUI sees only the first card, and torch raises for another.
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 1)
    monkeypatch.setattr(getattr(torch, kind), "memory_reserved", lambda d: [5 * GIB][d.index])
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


def test_on_windows_nvidias_free_memory_is_no_more_than_the_cards_own_count(monkeypatch):
    import comfy.model_management as memory

    from shardweave.sharding.host.accounts import MemoryAccounts
    from shardweave.sharding.worker import vram
    from shardweave.sharding.worker.worker import Worker

    slots = {b"GPU-display": 23 * GIB, b"GPU-ours": 4 * GIB}  # CUDA's first card is NVML's second

    def find(uuid, handle):
        handle.contents.value = list(slots).index(uuid)

    def count(handle, figures):
        figures[1] = list(slots.values())[handle.value or 0]

    nvml = SimpleNamespace(nvmlDeviceGetHandleByUUID=find, nvmlDeviceGetMemoryInfo=count)
    monkeypatch.setattr(vram, "_nvml", lambda: nvml)
    monkeypatch.setattr(vram, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ours"))
    monkeypatch.setattr(memory, "get_free_memory", lambda *_, **__: (19 * GIB, GIB))
    card = torch.device("cuda", 0)
    worker = SimpleNamespace(device=card, _sharing=1)
    assert Worker.free_bytes(worker) == 5 * GIB
    pool = Pool(connect=None)
    pool.workers = [WorkerStatus(0, 0, "cuda:0")]
    MemoryAccounts(pool).show_workers_to_comfyui()
    assert memory.get_free_memory(card) == 5 * GIB
    monkeypatch.setattr(vram.args, "disable_nvml_pressure", True, raising=False)
    assert Worker.free_bytes(worker) == 19 * GIB


def test_comfyuis_idle_models_give_up_their_pins_for_the_workers(monkeypatch):
    import comfy.model_management as memory

    from shardweave.sharding.host.accounts import MemoryAccounts

    def unpin(shortfall, evict_active):
        assert not evict_active
        memory.TOTAL_PINNED_MEMORY -= max(shortfall, 0)

    monkeypatch.setattr(memory, "MAX_PINNED_MEMORY", 12 * GIB)
    monkeypatch.setattr(memory, "TOTAL_PINNED_MEMORY", 10 * GIB)
    monkeypatch.setattr(memory, "free_registrations", unpin)
    limits = []
    worker = SimpleNamespace(limit_pinning=limits.extend)
    pool = Pool(connect=None)
    pool.devices = ("cuda:0", "cuda:1", "cuda:2")
    pool.workers = [WorkerStatus(rank, 0, device) for rank, device in enumerate(pool.devices)]
    pool.call = lambda request: request.run(worker)
    MemoryAccounts(pool).allow_pinning([4 * GIB, 2 * GIB], ("cuda:2", "cuda:0"))
    assert limits == [2 * GIB, 0, 4 * GIB]

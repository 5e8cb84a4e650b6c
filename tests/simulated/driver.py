"""Makes `torch.cuda` or `torch.xpu` answer for the simulated cards. It cannot be undone."""

import contextlib
import ctypes
import threading
from pathlib import Path
from types import SimpleNamespace

import torch

from .faults import EarlyReuse, MissingKernel
from .gpu import Buffer
from .kernels import Kernels
from .libcuda import Library
from .streams import Event

_GUARD_SLOTS = {"cuda": 1, "xpu": 12, "meta": 14}
"""The values of `c10::DeviceType`."""
_STREAMS = 32
"""torch has so many of each priority, which it hands out in turn."""


def install(gpu):
    """For this thread, the copiers' and samplers' threads, and processes forked from it."""
    kind = gpu.card.kind
    module = getattr(torch, kind)
    functions = _Functions(gpu)
    for name in dir(functions):
        if not name.startswith("_") and hasattr(module, name):
            setattr(module, name, getattr(functions, name))
    module._lazy_init = _nothing
    if kind == "xpu":
        torch.version.cuda = None
    torch.backends.cudnn.version = lambda: 0
    for kernel in ("flash", "cudnn", "efficient"):  # asked of grouped keys with a mask
        setattr(torch.backends.cuda, f"can_use_{kernel}_attention", _nothing)
    torch.Generator = _Generator
    torch.Tensor.record_stream = lambda tensor, stream: functions._record(tensor, stream)
    torch._subclasses.fake_tensor.init_gpu_context = _nothing
    torch.accelerator.is_available = lambda: False  # Dynamo would ask it for the real streams
    _disarm_device_guard(kind)
    _follow_aliases()
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *more, **options: (
        Library(gpu) if name == "libcuda.so.1" else load(name, *more, **options)
    )
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would copy behind our back
    kernels = Kernels(gpu)
    kernels.__enter__()
    _follow_threads(kernels)


def _follow_threads(kernels):
    """A mode belongs to one thread. Copies and early samplers run on others."""
    run = threading.Thread.run

    def run_with_kernels(thread):
        if thread.name.startswith(("shardweave-copier", "shardweave-sampler")):
            torch._C._push_on_torch_dispatch_stack(kernels)
        run(thread)

    threading.Thread.run = run_with_kernels


def _follow_aliases():
    """A slice of a storage has the same bytes, but is none of the allocator's."""
    take = torch.UntypedStorage.__getitem__

    def take_with_buffer(storage, index):
        alias = take(storage, index)
        if index == slice(None) and hasattr(storage, "buffer"):
            alias.buffer = storage.buffer
            alias.is_alias = True
        return alias

    torch.UntypedStorage.__getitem__ = take_with_buffer


def _disarm_device_guard(kind):
    """torch's bindings switch to a tensor's device before any mode sees the call. The meta device's
    guard does nothing, so it takes the GPU's slot. torch offers that only for CUDA."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 16).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_GUARD_SLOTS[kind]] = guards[_GUARD_SLOTS["meta"]]


def _nothing(*_):
    pass


class _Generator(torch.Generator):
    """Always the CPU's, where small tensors are computed."""

    def __new__(cls, device=None):
        return super().__new__(cls)


class _Functions:
    """Those that the two modules offer, under torch's names."""

    ipc_collect = manual_seed = manual_seed_all = staticmethod(_nothing)
    set_rng_state = is_current_stream_capturing = staticmethod(_nothing)

    def __init__(self, gpu):
        self._gpu = gpu

    def is_available(self):
        return True

    is_initialized = is_available

    def is_bf16_supported(self, **_):
        return True

    def device_count(self):
        return len(self._gpu.cards)

    def current_device(self):
        return self._gpu.index

    def set_device(self, device):
        self._gpu.index = self._index(device)

    def get_device_properties(self, device=None):
        card = self._gpu.cards[self._index(device)]
        major, minor = card.capability
        return SimpleNamespace(
            name=card.name, total_memory=card.total_memory, major=major, minor=minor, has_fp16=True
        )

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    def get_device_capability(self, device=None):
        return self._gpu.cards[self._index(device)].capability

    def get_rng_state(self, device=None):
        return torch.zeros(16, dtype=torch.uint8)

    def mem_get_info(self, device=None):
        index = self._index(device)
        return self._gpu.free_bytes(index), self._gpu.cards[index].total_memory

    def memory_allocated(self, device=None):
        return self._gpu.allocated if self._index(device) == self._gpu.index else 0

    memory_reserved = memory_allocated

    def memory_stats(self, device=None):
        names = (f"{kind}_bytes.all.current" for kind in ("active", "allocated", "reserved"))
        return dict.fromkeys(names, self.memory_allocated(device))

    def synchronize(self, device=None):
        self._gpu.synchronize()

    def empty_cache(self):
        """`cudaFree` waits for the device, but only if a block is free, so it orders nothing."""
        self._gpu.host.note_wait()

    def Stream(self, device=None, priority=0):
        gpu = self._gpu
        turns = gpu.handed_out.setdefault(priority, [])
        name = f"side stream {len(gpu.streams)}"
        turns.append(gpu.new_stream(name) if len(turns) < _STREAMS else turns[-_STREAMS])
        return turns[-1]

    def Event(self, enable_timing=False, **_):
        if enable_timing and not self._gpu.card.timed_events:
            raise MissingKernel(f"timed events slow the {self._gpu.card.name} down")
        return Event(self._gpu.host, self.current_stream, enable_timing)

    def current_stream(self, device=None):
        return self._gpu.stream

    def set_stream(self, stream):
        self._gpu.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self._gpu.stream
        self._gpu.stream = stream or before
        try:
            yield
        finally:
            self._gpu.stream = before

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)

    def _pin(self, address, size, flags):
        self._gpu.registered[address] = (size, Buffer(pinned=True))
        return 0

    def _unpin(self, address):
        _, buffer = self._gpu.registered.pop(address)
        if use := buffer.uses.unfinished(self._gpu.host):
            # Most often this is a finalizer, whose errors Python only prints.
            self._gpu.late_faults.append(EarlyReuse(f"RAM is unpinned that {use} may still use"))
        return 0

    def _record(self, tensor, stream):
        if not hasattr(tensor.untyped_storage(), "is_alias"):
            self._gpu.buffer_of(tensor).recorded_streams.add(stream)

    def _index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self._gpu.index if index is None else index

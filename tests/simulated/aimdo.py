"""Turns on ComfyUI's dynamic VRAM, with a stand-in for comfy-aimdo on the simulated card.

The real library maps a model's pages as its layers are used, outside torch's allocator. This one
does the same by layer, and pins no RAM, so that ComfyUI reads each weight straight to the device.
"""

import ctypes
import mmap

import torch

from .gpu import tensor_on


def turn_on(gpu):
    """As ComfyUI's main.py does, once it has found the library."""
    import comfy.memory_management
    import comfy.model_patcher
    import comfy_aimdo.host_buffer
    import comfy_aimdo.model_mmap
    import comfy_aimdo.model_vbar
    import comfy_aimdo.torch
    import comfy_aimdo.vram_buffer

    comfy_aimdo.model_vbar.ModelVBAR = lambda *_: _AddressRange(gpu)
    comfy_aimdo.vram_buffer.VRAMBuffer = lambda *_: _CastBuffer(gpu)
    comfy_aimdo.torch.aimdo_to_tensor = _as_tensor
    comfy_aimdo.model_mmap.ModelMMAP = _MappedModel
    comfy_aimdo.host_buffer.HostBuffer = _NoHostBuffer
    comfy_aimdo.host_buffer.read_file_to_device = lambda *_, **__: None  # the files are all zeros
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True


class _AddressRange:
    def __init__(self, gpu):
        self.storages = {}
        self._gpu = gpu
        self._layers = 0
        self._faults = 0
        self._signatures = {}

    def alloc(self, size):
        self._layers += 1
        return self, self._layers, size

    def fault(self, layer, size):
        """Returns a mark that changes when the layer loses its pages, or None with no room."""
        if layer not in self.storages:
            try:
                self.storages[layer] = self._gpu.allocate(self._gpu.device, size, cached=False)
            except torch.OutOfMemoryError:
                return None
            self._faults += 1
            self._signatures[layer] = self._faults.to_bytes(8, "little")
        return self._signatures[layer]

    def loaded_size(self):
        return sum(storage.nbytes() for storage in self.storages.values())

    def free_memory(self, size):
        freed = 0
        while self.storages and freed < size:
            _, storage = self.storages.popitem()
            freed += storage.nbytes()
            storage.buffer.release()  # ComfyUI keeps its tensors, which now point at nothing
        return freed

    def unpin(self, layer, size):
        pass

    def prioritize(self):
        pass


class _CastBuffer:
    def __init__(self, gpu):
        self.storages = {}
        self._gpu = gpu

    def size(self):
        return sum(storage.nbytes() for storage in self.storages.values())

    def get(self, size, offset=0):
        if offset not in self.storages or self.storages[offset].nbytes() < size:
            self.storages[offset] = self._gpu.allocate(self._gpu.device, size, cached=False)
        return self, offset, size


def _as_tensor(allocation, device):
    owner, key, size = allocation
    return tensor_on(owner.storages[key], torch.uint8, (size,), (1,))


class _MappedModel:
    def __init__(self, path):
        with open(path, "rb") as file:
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def get_file_handle(self):
        return -1

    def bounce(self):
        return True


class _NoHostBuffer:
    size = 0

    def __init__(self, *_):
        pass

    def extend(self, **_):
        raise RuntimeError("HostBuffer.extend failed")

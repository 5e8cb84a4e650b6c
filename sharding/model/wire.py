"""Pickles what crosses between ComfyUI's process and a worker.

Tensors cross as their own bytes: torch would pickle a slice's whole storage. What both sides
have, such as the model's modules and the compute device, crosses as a name for the other's own.
"""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Hashable, Mapping
from types import CellType, FunctionType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor

from ..parallel.views import as_bytes, empty_bytes, from_bytes
from ..parallel.weights import Absent, take_apart
from . import dynamic_vram


class Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """`names` maps the `id` of each shared object to its name."""

    def __init__(
        self, file: IO[bytes], device: torch.device, names: Mapping[int, Hashable]
    ) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._device, self._names = device, names
        self._cells: dict[int, tuple[CellType, CellType]] = {}
        """By a cell's `id`: that cell, kept alive, and the empty one that is written for it."""

    def persistent_id(self, obj: Any) -> Hashable | None:
        if type(obj) is torch.device and obj == self._device:
            return "device"
        return self._names.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Absent):
            raise obj.error()
        if isinstance(obj, Tensor):
            return self.reduce_tensor(obj)
        if (ordinary := dynamic_vram.reduce(obj)) is not NotImplemented:
            return ordinary
        reduced = super().reducer_override(obj)
        if type(obj) is FunctionType and obj.__closure__ and reduced is not NotImplemented:
            return self._sharing_cells(obj.__closure__, reduced)
        return reduced

    def _sharing_cells(self, cells: tuple[CellType, ...], reduced: Any) -> Any:
        """cloudpickle gives each closure its own copy of a variable, so two patches that talk
        through a `nonlocal`, as TomePatchModel's do, would not. Only the first one fills it."""
        make, (*arguments, _), (attributes, slots), *rest = reduced
        contents = tuple(CellType() if id(cell) in self._cells else cell for cell in cells)
        shared = tuple(self._cells.setdefault(id(cell), (cell, CellType()))[1] for cell in cells)
        return make, (*arguments, shared), (attributes, {**slots, "__closure__": contents}), *rest

    def reduce_tensor(self, tensor: Tensor) -> Any:
        if hasattr(tensor, "__tensor_flatten__"):
            recipe, inner = take_apart(tensor)
            return recipe.build, (inner,)
        if type(tensor) is not Tensor:
            return NotImplemented  # a Parameter comes back to us with its plain tensor
        data = self.carry(as_bytes(tensor.detach()).cpu().numpy().tobytes())
        device = self._device if tensor.device == self._device else "cpu"
        return _tensor, (data, tensor.dtype, tuple(tensor.shape), device)

    def carry(self, data: bytes) -> object:
        """What to write in place of a tensor's bytes."""
        return data


class Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], device: torch.device, shared: Mapping[Any, Any]) -> None:
        super().__init__(file)
        self._device, self._shared = device, shared

    def persistent_load(self, name: Any) -> Any:
        return self._device if name == "device" else self._shared[name]


class _Fingerprinter(Writer):
    def reduce_tensor(self, tensor: Tensor) -> Any:
        if type(tensor) is Tensor and tensor.numel() <= 64 and tensor.device.type == "cpu":
            return super().reduce_tensor(tensor)  # a counter or a strength, perhaps set in place
        return tuple, ([tensor.data_ptr(), *tensor.shape],)


def dumps(value: Any, device: torch.device, names: Mapping[int, Hashable] | None = None) -> bytes:
    file = io.BytesIO()
    Writer(file, device, names or {}).dump(value)
    return file.getvalue()


def loads(data: bytes, device: torch.device, shared: Mapping[Any, Any] | None = None) -> Any:
    return Reader(io.BytesIO(data), device, shared or {}).load()


def fingerprint(value: Any, device: torch.device, names: Mapping[int, Hashable]) -> bytes:
    """Differs after the object's state has changed. Large tensors count by their address."""
    file = io.BytesIO()
    _Fingerprinter(file, device, names).dump(value)
    return file.getvalue()


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: Any) -> Tensor:
    # Always a copy in torch's own aligned memory: the model may write to it, and BLAS rounds
    # differently on other alignments.
    own = empty_bytes(len(data), device)
    if data:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            own.copy_(torch.frombuffer(data, dtype=torch.uint8))
    return from_bytes(own, dtype, shape)

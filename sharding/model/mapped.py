"""Opens a checkpoint as tensors that are mapped from the file: none is read until it is used."""

from __future__ import annotations

import mmap
import os
import pickle
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from comfy.quant_ops import QUANT_ALGOS
from torch import Tensor

from ..checkpoint.containers import container_of, read_header
from ..checkpoint.families import model_prefix
from ..checkpoint.header import Entry, Header, refuse, stamp
from ..checkpoint.quantization import missing_scales, quantized_layers
from ..tensors import ggml
from ..tensors.deferred import Deferred
from ..tensors.encoded import Encoded, Encoding


@dataclass(frozen=True)
class ModelFile:
    path: str
    stamp: tuple[int, int, int] | None = None
    """What the file must still have when it is opened. With None, any version of it will do."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @classmethod
    def as_it_is_now(cls, path: str) -> ModelFile:
        return cls(path, stamp(path))


class MappedFile:
    """A mapping shows what is written to the file later, and a read past a shortened file's end
    kills the process. So tensors are read only inside `reading`."""

    def __init__(self, file: ModelFile) -> None:
        path = file.path
        self.path = path
        self.name = file.name
        self.metadata: dict[str, str] = {}
        self.container = container_of(path)
        self._map: mmap.mmap | None = None
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        # Each is compared with its own kind, since Windows may number a file in two ways.
        self._open_stamp = stamp(self._descriptor)
        self._path_stamp = file.stamp or stamp(path)
        self.check_path()
        with self.reading():
            self.tensors = _map_pickled(path) if self.container == "torch" else self._map_tensors()

    def state_dict(self) -> dict[str, Tensor]:
        """A new one for each load, since ComfyUI's loaders change it and write to its tensors."""
        return {key: Deferred.of(tensor) for key, tensor in self.tensors.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises if the file has been written to, in place of any error that this caused. A file
        that was deleted, or replaced by a rename, stays as it was for those who have it open."""
        self._check(stamp(self._descriptor) == self._open_stamp)
        try:
            yield
        finally:
            self._check(stamp(self._descriptor) == self._open_stamp)
            if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
                # The pages stay in the disk cache, and stop counting as this process's.
                self._map.madvise(mmap.MADV_DONTNEED)

    def check_path(self) -> None:
        """Raises unless opening the path again would give this same file."""
        self._check(os.path.exists(self.path) and stamp(self.path) == self._path_stamp)

    def _check(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            refuse(self.path, "changed on disk after it was opened", "Run the workflow again.")

    def _map_tensors(self) -> dict[str, Tensor]:
        header = read_header(self.path)
        _check_formats(header)
        self.metadata = header.metadata
        # Read-only, unlike the safetensors package's mapping: a writable one counts against the
        # system's commit limit in every worker, and is refused for a file larger than RAM.
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return {name: _view(self._map, entry) for name, entry in header.tensors.items()}


def _check_formats(header: Header) -> None:
    for dtype in sorted({entry.dtype for entry in header.tensors.values()}):
        if dtype not in ggml.FORMATS and not hasattr(torch, dtype):
            remedy = f"Use another variant. The GGUF formats that load: {', '.join(ggml.FORMATS)}."
            refuse(header.path, f"holds {dtype} tensors, which cannot be decoded", remedy)
    prefix = model_prefix(header.tensors)
    layers = {k: layer for k, layer in quantized_layers(header).items() if k.startswith(prefix)}
    if unknown := sorted({layer.format for layer in layers.values()} - set(QUANT_ALGOS)):
        cause = f"uses the quantization {unknown[0]!r:.80}, which this ComfyUI does not know"
        refuse(header.path, cause, f"Update ComfyUI, or use one of: {', '.join(QUANT_ALGOS)}.")
    if missing := missing_scales(header, layers):
        cause = f"lacks {len(missing)} scale(s) of its quantized layers, such as {missing[0]}"
        refuse(header.path, cause, "It was converted wrongly. Use another file.")


def _view(data: mmap.mmap, entry: Entry) -> Tensor:
    if entry.nbytes == 0:
        return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype, None))
    flat = torch.frombuffer(data, dtype=torch.uint8, count=entry.nbytes, offset=entry.start)
    if entry.dtype in ggml.FORMATS:
        return Encoded(flat, entry.shape, Encoding(torch.float32, entry.dtype))
    # The last size is left open, since torch counts FP4 in pairs.
    shape = (*entry.shape[:-1], -1) if entry.shape else ()
    return flat.view(getattr(torch, entry.dtype)).view(shape)


def _map_pickled(path: str) -> dict[str, Tensor]:
    try:
        # torch cannot map its format from before 1.6, which is no zip archive. That is read whole.
        can_map = zipfile.is_zipfile(path)
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        cause = f"cannot be mapped as a torch file ({str(error).partition(chr(10))[0]})"
        refuse(path, cause, "Download it again, or convert it to safetensors.")
    if isinstance(loaded, dict):
        inner = loaded.get("state_dict", next(iter(loaded.values())) if len(loaded) == 1 else None)
        loaded = inner if isinstance(inner, dict) else loaded
        return {name: value for name, value in loaded.items() if isinstance(value, Tensor)}
    refuse(path, "holds no table of weights", "Pick another file.")

"""Opens a checkpoint as tensors that are mapped from the file: none is read until it is used."""

from __future__ import annotations

import mmap
import pickle
import warnings
from pathlib import Path

import torch
from torch import Tensor

from .header import Entry, read_header, refuse


class MappedFile:
    def __init__(self, path: str) -> None:
        self.metadata: dict[str, str] = {}
        self._map: mmap.mmap | None = None
        suffix = Path(path).suffix.lower()
        if suffix == ".gguf":
            refuse(path, "is a GGUF file, which is not supported yet", "Use a safetensors file.")
        if suffix not in (".safetensors", ".sft"):
            self.tensors = _map_pickled(path)
            return
        header = read_header(path)
        self.metadata = header.metadata
        # Read-only, unlike the safetensors package's mapping: a writable one counts against the
        # system's commit limit in every worker, and is refused for a file larger than RAM.
        with open(path, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.tensors = {name: _view(self._map, e) for name, e in header.tensors.items()}

    def forget_pages(self) -> None:
        """Stops counting the pages read so far as this process's. They stay in the disk cache."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def _view(data: mmap.mmap, entry: Entry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    if entry.nbytes == 0:
        return torch.empty(entry.shape, dtype=dtype)
    flat = torch.frombuffer(data, dtype=torch.uint8, count=entry.nbytes, offset=entry.start)
    return flat.view(dtype).view(entry.shape)


def _map_pickled(path: str) -> dict[str, Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        cause = f"cannot be mapped as a torch file ({str(error).partition(chr(10))[0]})"
        refuse(path, cause, "Download it again, or convert it to safetensors.")
    if isinstance(loaded, dict):
        inner = loaded.get("state_dict", next(iter(loaded.values())) if len(loaded) == 1 else None)
        loaded = inner if isinstance(inner, dict) else loaded
        return {name: value for name, value in loaded.items() if isinstance(value, Tensor)}
    refuse(path, "holds no table of weights", "Pick a diffusion model.")

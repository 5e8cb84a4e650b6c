"""Opens a checkpoint as tensors that are mapped from the file: none is read until it is used."""

from __future__ import annotations

import functools
import json
import mmap
import os
import threading
import warnings
import weakref
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import safetensors.torch
import torch
from comfy.quant_ops import QUANT_ALGOS
from comfy.utils import load_torch_file  # the real one, also while ours stands in for it
from safetensors import SafetensorError
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from ..checkpoint.containers import container_of, read_header
from ..checkpoint.families import model_prefix
from ..checkpoint.header import Entry, Header, refuse, stamp
from ..checkpoint.quantization import missing_scales, quantized_layers
from ..errors import FormatError
from ..monkeypatch.comfyui import mapping_torch_files
from ..tensors import ggml
from ..tensors.deferred import READER, Deferred, gguf_formats, undeferred
from ..tensors.encoded import Encoded, Encoding


@dataclass(frozen=True)
class ModelFile:
    path: str
    stamp: tuple[int, int, int] | None = None
    """What the file must still have when it is opened. With None, any version of it will do."""
    held_at: str = field(default="", compare=False)
    """A second path, through the descriptor of a process that has the file open. On Linux it
    outlasts a deletion, or a rename over the file. Windows allows neither to an open file."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @classmethod
    def as_it_is_now(cls, path: str) -> ModelFile:
        return cls(path, stamp(path))

    def locate(self) -> str:
        """A path that leads to this version of the file."""
        if self.stamp is None:
            return self.path
        for path in (self.path, self.held_at):
            if os.path.exists(path) and stamp(path) == self.stamp:
                return path
        _refuse_as_changed(self.path)


class _OpenFile:
    """It stays open for as long as any of its tensors lives."""

    def __init__(self, path: str, location: str) -> None:
        self.path = path
        self.descriptor = os.open(location, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        # Each stamp is compared with its own kind, since Windows may number a file in two ways.
        self._stamp = stamp(self.descriptor)
        self._position = threading.Lock()

    def check(self) -> None:
        if stamp(self.descriptor) != self._stamp:
            _refuse_as_changed(self.path)

    def read(self, start: int, like: Tensor) -> Tensor:
        """The values of a mapped tensor whose first byte is at `start`."""
        steps = zip(like.shape, like.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        with torch.inference_mode(False):
            data: Tensor = undeferred(torch.empty, span * like.element_size(), dtype=torch.uint8)
            with self._position, open(self.descriptor, "rb", closefd=False) as file:
                file.seek(start)
                file.readinto(data.numpy().data)
            self.check()
            return data.view(like.dtype).as_strided(like.shape, like.stride())


class MappedFile:
    """A mapping shows what is written to the file later, and a read past a shortened file's end
    kills the process. So tensors are read only inside `reading`.

    Stock's loader alone judges the tensors. Our checks of them come after it has failed."""

    def __init__(self, file: ModelFile) -> None:
        self.path = file.path
        self.name = file.name
        self.metadata: dict[str, Any] = {}
        location = file.locate()
        self.container = container_of(location)
        self._header: Header | None = None
        self._map: mmap.mmap | None = None
        self._open = _OpenFile(file.path, location)
        held_at = f"/proc/{os.getpid()}/fd/{self._open.descriptor}"
        self.file = ModelFile(file.path, file.stamp or stamp(location), held_at)
        """Other processes on this machine can open this for as long as this object lives."""
        with self.reading(), torch.inference_mode(False):
            map_tensors = self._map_pickled if self.container == "torch" else self._map_tensors
            self.tensors = map_tensors(location)
        if file.locate() != location:  # it was replaced meanwhile
            _refuse_as_changed(self.path)

    def state_dict(self) -> dict[str, Tensor]:
        """Makes a new one each time, since ComfyUI's loaders change it and write to its tensors."""
        return {key: Deferred.of(tensor) for key, tensor in self.tensors.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises if the file has been written to, in place of any error that this caused. A file
        that was deleted, or replaced by a rename, stays as it was for those who have it open."""
        self._open.check()
        try:
            yield
        finally:
            self._open.check()
            if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
                # The pages stay in the disk cache, and stop counting as this process's.
                self._map.madvise(mmap.MADV_DONTNEED)

    def check_path(self) -> None:
        """Raises unless opening the path again would give this same file."""
        replace(self.file, held_at="").locate()

    def for_workers(self) -> ModelFile:
        """Raises unless the workers on this machine can open this same file."""
        self.file.locate()
        return self.file

    def check_decodable(self, formats: Collection[str]) -> None:
        """Raises if one of those GGUF formats is this file's, and has no decoder."""
        own = {entry.dtype for entry in self._header.tensors.values()} if self._header else set()
        for name in sorted(own.intersection(formats)):
            if not ggml.can_decode(name):
                cause = f"holds {name} tensors, which the gguf package cannot decode"
                refuse(self.path, cause, "Update that package, or use another variant.")

    def explain_failure(self, error: Exception) -> None:
        """Raises a clearer error than that of stock's loader, if the header shows the cause."""
        if self._header is None:
            return
        if isinstance(error, FormatError):
            self.check_decodable(gguf_formats(self.tensors.values()))
        prefix = model_prefix(self._header.tensors)
        with self.reading():
            listed = quantized_layers(self._header)
        layers = {key: layer for key, layer in listed.items() if key.startswith(prefix)}
        if unknown := sorted({layer.format for layer in layers.values()} - set(QUANT_ALGOS)):
            cause = f"uses the quantization {unknown[0]!r:.80}, which this ComfyUI does not know"
            refuse(self.path, cause, f"Update ComfyUI, or use one of: {', '.join(QUANT_ALGOS)}.")
        if missing := missing_scales(self._header, layers):
            cause = (
                f"lacks {len(missing)} scale(s) of its quantized layers, such as {missing[0]:.200}"
            )
            refuse(self.path, cause, "It was converted wrongly. Use another file.")

    def _map_pickled(self, location: str) -> dict[str, Tensor]:
        tensors = _load_pickled(location)
        for name, start in _starts_in_archive(location).items():
            self._readable(tensors[name], start)
        return tensors

    def _map_tensors(self, location: str) -> dict[str, Tensor]:
        self._header = read_header(location)
        self.metadata = self._header.metadata
        # Read-only, unlike the safetensors package's mapping: a writable one counts against the
        # system's commit limit in every worker, and is refused for a file larger than RAM.
        self._map = mmap.mmap(self._open.descriptor, 0, access=mmap.ACCESS_READ)
        tensors = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            for name, entry in self._header.tensors.items():
                try:
                    tensors[name] = self._view(self._map, entry)
                except (RuntimeError, LookupError, TypeError, AttributeError, SafetensorError):
                    cause = f"holds the {entry.dtype} tensor {name!r:.80}, which torch cannot read"
                    refuse(self.path, cause, "Update torch and safetensors, or use another file.")
        return tensors

    def _view(self, data: mmap.mmap, entry: Entry) -> Tensor:
        is_torchs = entry.dtype.islower()
        flat = torch.empty(0, dtype=torch.uint8)
        if entry.nbytes:
            flat = torch.frombuffer(data, dtype=torch.uint8, count=entry.nbytes, offset=entry.start)
        if self.container == "gguf" and not is_torchs:
            encoding = Encoding(torch.float32, entry.dtype)
            return Encoded(self._readable(flat, entry.start), entry.shape, encoding)
        dtype = getattr(torch, entry.dtype) if is_torchs else _ask_safetensors(entry.dtype)
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=dtype)
        # The last size is left open, since torch counts FP4 in pairs.
        shape = (*entry.shape[:-1], -1) if entry.shape else ()
        return self._readable(flat.view(dtype).view(shape), entry.start)

    def _readable(self, tensor: Tensor, start: int) -> Tensor:
        if tensor.numel():
            vars(tensor)[READER] = functools.partial(self._open.read, start, tensor.detach())
        return tensor


class NoFile(MappedFile):
    """Stands for the file of a model whose weights travel with its component."""

    def __init__(self, name: str) -> None:
        self.path = ""
        self.name = name
        self.file = ModelFile(name)
        self._header = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        yield


def _refuse_as_changed(path: str) -> NoReturn:
    refuse(path, "changed on disk after it was opened", "Run the workflow again.")


def _ask_safetensors(name: str) -> torch.dtype:
    """What that package makes of a dtype that is newer than this code."""
    header = json.dumps({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(len(header).to_bytes(8, "little") + header)[""].dtype


def _load_pickled(path: str) -> dict[str, Tensor]:
    try:
        with mapping_torch_files(_can_map(path)):
            loaded = load_torch_file(path)
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"cannot be read as a torch file ({str(error).partition(chr(10))[0]:.200})"
        refuse(path, cause, "Download it again, or convert it to safetensors.")
    if not isinstance(loaded, dict):
        refuse(path, "holds no table of weights", "Pick another file.")
    return {name: value.detach() for name, value in loaded.items() if isinstance(value, Tensor)}


def _starts_in_archive(path: str) -> dict[str, int]:
    """Where the mapped tensors of a torch file begin in it. torch tells that of fake ones only."""
    if not _can_map(path):
        return {}
    with FakeTensorMode(), mapping_torch_files(False):
        loaded = undeferred(load_torch_file, path)
    return {
        name: vars(fake.untyped_storage())["_checkpoint_offset"]
        + int(fake.storage_offset()) * fake.element_size()
        for name, fake in loaded.items()
        if isinstance(fake, Tensor) and fake.numel()
    }


def _can_map(path: str) -> bool:
    """torch's format from before 1.6 is no zip archive. And of an archive that has been packed
    again, torch would map the compressed bytes. Both are read whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    except zipfile.BadZipFile:
        return False

"""Finds the file that each tensor of another loader's state dict has come from.

A path that a node has lately named, or that this process has mapped, is only a hint. The proof is
that the file has the same bytes. So it holds on every system, however the loader has read the file,
and no edit passes it. That takes a read of the whole file, which is spared where no code of a pack
can have written to the tensor since ComfyUI read it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import CheckpointError, ShardweaveError
from ..tensors import packed
from ..tensors.deferred import Deferred, plain
from ..tensors.encoded import Encoded
from ..tensors.views import as_bytes
from .dynamic_vram import is_read_only
from .gguf_encoder import EncoderFile
from .mapped import MappedFile, ModelFile

GGUF_BOUND = 5e-3
"""ComfyUI-GGUF decodes a few tensors as it loads them, and does so in 16 bits."""

_HEAD_BYTES = 256
_PIECE = 1 << 24
"""So many values of a GGUF's tensor are decoded at once."""
_SOURCE = "shardweave_source"

_NAMED: deque[str] = deque(maxlen=16)
"""The paths that nodes have named, with the latest last."""
_HANDED_ON: Any = WeakIdKeyDictionary()
"""The file and the name of each tensor that is on its way from stock's reader to a `Tracer`."""


def note_path(path: object) -> None:
    if isinstance(path, str | os.PathLike):
        path = os.path.abspath(path)
        with contextlib.suppress(ValueError):
            _NAMED.remove(path)
        _NAMED.append(path)


def note_reading(path: Any, state: object, is_handed_on: bool = False) -> None:
    """A tensor need not be read to be known if dynamic VRAM has mapped it, which is read-only, or
    if stock's code alone has it until the model is built, so that it `is_handed_on`."""
    note_path(path)
    file = functools.cache(lambda: ModelFile.as_it_is_now(os.path.abspath(path)))
    for name, tensor in state.items() if isinstance(state, dict) else ():
        if type(tensor) is not Tensor:
            continue
        if is_read_only(storage := tensor.untyped_storage()):
            setattr(storage, _SOURCE, (file(), name))
        elif is_handed_on and tensor.is_contiguous():
            _HANDED_ON[tensor] = (file(), name)


class Tracer:
    """Serves one call of a loader."""

    def __init__(self) -> None:
        self.files: list[MappedFile] = []
        """Those in which it has found a tensor."""
        self._paths = list(reversed(_NAMED))
        self._opened: dict[str, _Candidate | None] = {}

    def deferred(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the same state dict with deferred tensors, or raises `CheckpointError`."""
        return {key: self._deferred(key, value) for key, value in state.items()}

    def likely_file(self) -> str:
        """Names the model's file for a notice, also where no tensor has been found."""
        paths = (*(mapped.path for mapped in self.files), *filter(self._opened.get, self._paths))
        return os.path.basename(next(iter(paths), ""))

    def _deferred(self, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_setting(value):
            return Deferred.of(value.detach().cpu().clone())
        source = _HANDED_ON.pop(value, None)
        if source is None and type(value) is Tensor:
            source = getattr(value.untyped_storage(), _SOURCE, None)
        for candidate in self._candidates():
            found = candidate.named(value, *source) if source else candidate.find(key, value)
            if found is not None:
                if candidate.mapped not in self.files:
                    self.files.append(candidate.mapped)
                return Deferred.of(found)
        raise CheckpointError(f"Its loader has changed or made the weight {key}.")

    def _candidates(self) -> Iterator[_Candidate]:
        named = dict.fromkeys([*(mapped.path for mapped in self.files), *self._paths])
        for path in itertools.chain(named, _mapped_paths()):
            if path not in self._opened:
                self._opened[path] = None
                with contextlib.suppress(ShardweaveError, OSError):  # it may be any kind of file
                    mapped = EncoderFile(ModelFile.as_it_is_now(path), has_tokenizer=False)
                    self._opened[path] = _Candidate(mapped)
                    self._paths += [mapped.vision.path] if mapped.vision else []
            if candidate := self._opened[path]:
                yield candidate


class _Candidate:
    def __init__(self, mapped: MappedFile) -> None:
        self.mapped = mapped

    def named(self, given: Tensor, file: ModelFile, name: str) -> Tensor | None:
        """Gives that tensor of that file, unless the given one is only a view of it."""
        own = self.mapped.tensors.get(name) if file == self.mapped.file else None
        is_whole = own is not None and (own.shape, own.dtype) == (given.shape, given.dtype)
        return own if is_whole and given.is_contiguous() else None

    def find(self, key: str, given: Tensor) -> Tensor | None:
        """Gives the file's tensor that equals the given one, whatever its name."""
        tensors = self.mapped.tensors
        with self.mapped.reading():
            equal = (tensors[n] for n in self._names(key, given) if self._equals(given, tensors[n]))
            return next(equal, None)

    def _names(self, key: str, given: Tensor) -> Iterator[str]:
        """The likely ones first, since the index takes a read for each tensor of the file."""
        yield from self.mapped.tensors.keys() & {key}
        yield from (n for n in self.mapped.tensors if n.endswith(key) or key.endswith(n))
        yield from self._by_head.get(_head(given), ())

    @functools.cached_property
    def _by_head(self) -> dict[Hashable, list[str]]:
        names = defaultdict(list)
        for name, tensor in self.mapped.tensors.items():
            names[_head(tensor)].append(name)
        return names

    def _equals(self, given: Tensor, own: Tensor) -> bool:
        if given.shape != own.shape:
            return False
        form, data = _stored(given)
        own_form, own_data = _stored(own)
        if form is not None and form == own_form:
            return _same_bytes(data.cpu(), _in_order(own, own_data))
        is_decoded = self.mapped.container == "gguf" and isinstance(form, torch.dtype)
        return is_decoded and _is_close(packed.bare(given), own)


def _mapped_paths() -> Iterator[str]:
    """Some loaders make a path by themselves. Listing the mappings is slow, so it comes last."""
    paths = (mapping.path for mapping in psutil.Process().memory_maps())
    yield from (path for path in paths if path.lower().endswith((".safetensors", ".sft", ".gguf")))


def is_setting(tensor: Tensor) -> bool:
    """Loaders make scales, tokenizers and descriptions of formats. Those travel with the call."""
    is_text = tensor.dtype == torch.uint8 and tensor.ndim == 1
    return type(tensor) is Tensor and (is_text or tensor.numel() <= 1)


def _stored(tensor: Tensor) -> tuple[torch.dtype | str | None, Tensor]:
    """Gives its dtype or GGUF format, and its bytes. One that is put together has neither."""
    if isinstance(tensor, Encoded):
        return tensor.encoding.format or tensor.payload.dtype, as_bytes(tensor.payload)
    if isinstance(tensor, Deferred) or hasattr(tensor, "__tensor_flatten__"):
        return None, torch.empty(0, dtype=torch.uint8)
    return packed.form_of(tensor), as_bytes(packed.bare(tensor))


def _head(tensor: Tensor) -> Hashable:
    form, data = _stored(tensor)
    return form, tensor.shape, data[:_HEAD_BYTES].cpu().numpy().tobytes()


def _in_order(tensor: Tensor, data: Tensor) -> Tensor:
    """Gives its bytes with the rows in the model's order."""
    if isinstance(tensor, Encoded) and (heads := tensor.encoding.interleaved_heads):
        return data.view(heads, -1, 2, len(data) // len(tensor)).transpose(1, 2).flatten()
    return data


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    """Words are compared several times as fast as bytes."""
    if not any(len(data) % 8 or data.storage_offset() % 8 for data in (one, other)):
        return torch.equal(one.view(torch.int64), other.view(torch.int64))
    return torch.equal(one, other)


def _is_close(given: Tensor, own: Tensor) -> bool:
    """Each row must be, so that a few changed tokens of a large table show."""

    def is_close(one: Tensor, other: Tensor) -> bool:
        error = (one.cpu().float() - other).norm(dim=-1)
        return bool((error <= GGUF_BOUND * other.float().norm(dim=-1)).all())

    if not isinstance(own, Encoded) or own.ndim != 2:
        return is_close(given, plain(own))
    pieces = torch.arange(len(own)).split(max(1, _PIECE // own.shape[1]))
    return all(is_close(given[rows], own.look_up(rows)) for rows in pieces)

"""Tensors that note what is copied into them, and take no memory until something computes.

ComfyUI's loader detects the model, renames and fuses keys, picks dtypes and wraps quantized
formats. Along the way it allocates every weight, and copies, casts or overwrites every tensor of
the file. We need all of its decisions and none of that memory, which Windows would commit even
untouched. So it is handed `Deferred` tensors, and their notes later tell a worker where in the file
its range is. The file's read-only mapping is only ever the source of a copy: no write can reach it.

ComfyUI's process keeps them as the model's weights, so nodes may do with them as with any tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .encoded import Encoded

_aten = torch.ops.aten

READER = "read_from_file"
"""The attribute of a mapped tensor that reads its values. If the file has been cut off, that
raises an error, where touching the mapping would kill the process."""


@dataclass(frozen=True)
class _Write:
    place: Tensor
    """A meta tensor with the dtype, shape, strides and offset that are written to."""
    source: Tensor
    """Nothing changes it afterwards."""
    is_cast: bool = False
    """Whether the write made the tensor, as `to` does, or filled one that was there."""


@dataclass
class _Storage:
    """What a deferred tensor and its views share. Bytes that no write covers are zero, so a weight
    that the file lacks is the same on every worker."""

    writes: tuple[_Write, ...] = ()
    memory: Tensor | None = None
    """Its bytes, once something has needed their address. They then take the place of the notes."""


class Deferred(Tensor):
    """Gives what a plain tensor would, and keeps no values unless their address is asked for."""

    place: Tensor
    notes: _Storage
    edits: ClassVar[int] = 0
    """Grows with each write to any deferred tensor, so that nobody need look at them all."""

    @staticmethod
    def __new__(cls: type[Deferred], place: Tensor, notes: _Storage) -> Deferred:
        self = Tensor._make_wrapper_subclass(
            cls,
            place.shape,
            strides=place.stride(),
            storage_offset=place.storage_offset(),
            dtype=place.dtype,
            device=torch.device("cpu") if notes.memory is None else notes.memory.device,
        )
        self.place = place
        self.notes = notes
        return self

    @classmethod
    def of(cls, source: Tensor, dtype: torch.dtype | None = None) -> Deferred:
        """A copy of a tensor that will not change."""
        place = torch.empty(source.shape, dtype=dtype or source.dtype, device="meta")
        return cls(place, _Storage((_Write(place, source, is_cast=True),)))

    def origin(self) -> Tensor:
        """The tensor that gives this one when cast to its dtype: where possible, the file's."""
        write = self._last_whole_write()
        return write.source if write else self.frozen()

    def filled_from(self) -> Tensor | None:
        """What `copy_` filled this whole tensor with, as `load_state_dict` fills a parameter."""
        write = self._last_whole_write()
        return write.source if write and not write.is_cast else None

    def frozen(self) -> Tensor:
        """Its present values, safe from later writes."""
        if self.notes.memory is not None:
            return self.compute()
        return Deferred(self.place, _Storage(self.notes.writes))

    def attributes(self) -> dict[str, Any]:
        """The attributes that a plain tensor would have in its place."""
        return {k: v for k, v in vars(self).items() if k not in ("place", "notes", "_is_param")}

    def compute(self) -> Tensor:
        """A plain tensor with these values, in memory of its own."""
        memory = self.notes.memory
        return _at(self._replay() if memory is None else memory.clone(), self.place)

    def hold(self) -> Tensor:
        """A plain tensor that shares its memory with this one, and with its views, from now on."""
        with torch.inference_mode(False):
            if self.notes.memory is None:
                self.notes.memory = self._replay()
                Deferred.edits += 1  # nobody sees the writes that may follow
            return _at(self.notes.memory, self.place)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        """`Module.to` casts and moves its parameters in this way, which no dispatch sees."""
        other = tensor if isinstance(tensor, Deferred) else _sharing(tensor)
        with torch.inference_mode(self.is_inference()):
            alike = Deferred(other.place, other.notes)
        torch._C.TensorBase.data.__set__(self, alike)  # type: ignore[attr-defined]
        self.place = other.place
        self.notes = other.notes
        Deferred.edits += 1

    def numpy(self, **options: Any) -> Any:
        return self.hold().numpy(**options)

    def data_ptr(self) -> int:
        return self.hold().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.hold().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self.hold().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.compute().tolist()

    def __reduce_ex__(self, _: Any) -> Any:
        if "_is_param" in vars(self):
            return torch.nn.Parameter, (self.compute(), False)
        return Tensor.detach, (self.compute(),)

    def __deepcopy__(self, _: Any) -> Any:
        make, arguments = self.__reduce_ex__(None)
        return make(*arguments)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(kind not in (cls, Encoded, Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a QuantizedTensor comes back with its inner tensors
        # In inference mode `to` and its kin come undecomposed, and their schemas call them views.
        if torch.is_inference_mode_enabled() and func._can_decompose():
            return func.decompose(*args, **kwargs)
        first = args[0]
        if isinstance(first, cls) and func.is_view:
            places = func(first.place, *args[1:], **kwargs)
            with torch.inference_mode(first.is_inference()):
                return tree_map_only(Tensor, lambda place: cls(place, first.notes), places)
        is_noted = isinstance(first, cls) and first.notes.memory is None
        if is_noted and kwargs.get("device") in (None, first.device):
            if func is _aten.copy_.default and first.shape == args[1].shape:
                first._write(_Write(first.place, _snapshot(args[1])))
                return first
            if func in (_aten._to_copy.default, _aten.clone.default):
                return cls.of(_snapshot(first), kwargs.get("dtype"))
            if func is _aten.empty_like.default:
                return cls(func(first.place, dtype=kwargs.get("dtype")), _Storage())
        return _computed(func, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    def _write(self, write: _Write) -> None:
        self.notes.writes = (write,) if _covers_all(write.place) else (*self.notes.writes, write)
        Deferred.edits += 1

    def _last_whole_write(self) -> _Write | None:
        writes = self.notes.writes if self.notes.memory is None else ()
        return writes[-1] if writes and _layout(writes[-1].place) == _layout(self.place) else None

    def _replay(self) -> Tensor:
        data = torch.zeros(self.place.untyped_storage().nbytes(), dtype=torch.uint8)
        for write in self.notes.writes:
            target = _at(data, write.place)
            source = plain(write.source)
            if source.dtype == target.dtype and source.element_size() == 1:
                target = target.view(torch.uint8)
                source = source.view(torch.uint8)
            target.copy_(source)
        return data


class DeferredAllocations(TorchFunctionMode):
    """Makes `torch.empty`, by which layers allocate their weights, give deferred tensors.

    Not at dispatch, where it would also catch the buffers that torch's own kernels write to.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain_empty = func is torch.empty and kwargs.keys() <= {"device", "dtype"}
        if is_plain_empty and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            place = torch.empty(*args, dtype=kwargs.get("dtype"), device="meta")
            if place.numel():
                return Deferred(place, _Storage())
        return func(*args, **kwargs)


def undeferred(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that makes no weights, out of the sight of `DeferredAllocations`."""
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values, computed if it is deferred or encoded, and read if it is a file's."""
    if isinstance(tensor, Deferred):
        return tensor.compute()
    if isinstance(tensor, Encoded):
        return Encoded(plain(tensor.payload), tensor.shape, tensor.encoding).decode()
    read: Callable[[], Tensor] | None = vars(tensor).get(READER)
    return read() if read else tensor


def whole_source(tensor: Deferred) -> Tensor | None:
    """The tensor whose bytes are those of all of this one's storage, if there is one."""
    match tensor.notes.writes:
        case [write] if _covers_all(write.place) and write.source.dtype == write.place.dtype:
            return write.source
    return None


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def gguf_formats(tensors: Iterable[Tensor]) -> set[str]:
    """Those that computing the tensors would decode."""
    formats = set()
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            formats |= gguf_formats(write.source for write in tensor.notes.writes)
        elif isinstance(tensor, Encoded) and tensor.encoding.format:
            formats.add(tensor.encoding.format)
    return formats


def _computed(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation on real values. What it writes to becomes a note again."""
    replayed: dict[int, Tensor] = {}
    stands_for: dict[int, Deferred] = {}

    def real(tensor: Deferred) -> Tensor:
        notes = tensor.notes
        if id(notes) not in replayed:
            replayed[id(notes)] = tensor._replay() if notes.memory is None else notes.memory
        values = _at(replayed[id(notes)], tensor.place)
        stands_for[id(values)] = tensor
        return values

    real_args, real_kwargs = tree_map_only(Deferred, real, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    for tensor in tree_leaves(written_by(func, args, kwargs)):
        if isinstance(tensor, Deferred) and tensor.notes.memory is None:
            data = replayed[id(tensor.notes)]
            tensor._write(_Write(torch.empty_like(data, device="meta"), data))
    return tree_map_only(Tensor, lambda values: stands_for.get(id(values), values), result)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that one of torch's operations writes to."""
    given = {**dict(zip((a.name for a in func._schema.arguments), args, strict=False)), **kwargs}
    return [given.get(a.name) for a in func._schema.arguments if a.is_write]


def _snapshot(tensor: Tensor) -> Tensor:
    """The tensor's present values, safe from later writes."""
    if not isinstance(tensor, Deferred):
        return tensor.detach().clone()
    origin = tensor.origin()
    return origin if origin.dtype == tensor.dtype else tensor.frozen()


def _sharing(tensor: Tensor) -> Deferred:
    """A deferred tensor on another one's memory, which may be a GPU's."""
    if hasattr(tensor, "__tensor_flatten__"):
        return Deferred.of(_snapshot(tensor))
    memory = bytes_of(tensor.untyped_storage())
    place = _at(torch.empty_like(memory, device="meta"), tensor)
    return Deferred(place, _Storage(memory=memory))


def _covers_all(place: Tensor) -> bool:
    return place.is_contiguous() and place.nbytes == place.untyped_storage().nbytes()


def _layout(place: Tensor) -> tuple[Any, ...]:
    return place.dtype, place.shape, place.stride(), place.storage_offset()


def _at(data: Tensor, place: Tensor) -> Tensor:
    if place.numel() == 0:
        return torch.empty(place.shape, dtype=place.dtype, device=data.device)
    return data.view(place.dtype).as_strided(place.shape, place.stride(), place.storage_offset())

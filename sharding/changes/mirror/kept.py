"""The large tensors that a patch has made on the workers, which stay there until they are used in
ComfyUI's process. So a cache's residual travels once at most."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...errors import PatchError
from ...protocol.messages import Serialized
from ...split.tensor import whole
from .. import serialize

_METADATA_CALLS = {"dim", "size", "numel", "nelement", "element_size", "is_inference", "__len__"}
_METADATA = {"shape", "dtype", "device", "ndim", "nbytes", "is_cuda", "is_nested", "is_meta"}
_ALIGNMENT = 64


class KeptTensor(Tensor):
    """Stands in ComfyUI's process for a worker's tensor. At its first use this same object turns
    into an ordinary tensor, so that all of its holders get the values."""

    fetch: Callable[[], None] | None
    """Fetches the values and calls `become`. It is None once they are lost."""

    @staticmethod
    def __new__(
        cls: type[KeptTensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> KeptTensor:
        self = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        self.fetch = None
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        read = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
        if name in _METADATA_CALLS or read in _METADATA or name == "__hash__":
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, (), args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is cls:
                if leaf.fetch is None:
                    raise PatchError(
                        "A patch uses a tensor that it had kept on the workers, which was lost "
                        "when they stopped. Free ComfyUI's node cache, and run again."
                    )
                leaf.fetch()
        return func(*args, **kwargs or {})

    def become(self, tensor: Tensor) -> None:
        """As `torch.utils.swap_tensors` does, which refuses a tensor that has weak references."""
        del self.fetch
        torch._C._swap_tensor_impl(self, tensor)
        vars(self).update(vars(tensor))
        self.__class__ = type(tensor)  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.fetch is None:  # the patch may well replace it unread
            return KeptTensor, (tuple(self.shape), self.dtype, self.device)
        self.fetch()
        if isinstance(self, torch.nn.Parameter):
            return self.__reduce_ex__(protocol)
        return Tensor.detach, (self.detach(),)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"KeptTensor({tuple(self.shape)}, {self.dtype})"


class _View(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_parameter: bool


class Piece(NamedTuple):
    """Some memory, and by their numbers the kept tensors in it. Views travel together, so that a
    write to one still shows in the others."""

    data: Tensor
    views: Mapping[int, _View | None]
    """None is `data` itself."""


class SentPiece(NamedTuple):
    numbers: list[int]
    piece: Serialized[Piece]


def pieces_of(tensors: Mapping[int, Tensor]) -> Iterator[Piece]:
    """`tensors` are a worker's, by their numbers."""
    by_storage = defaultdict[int, dict[int, Tensor]](dict)
    for number, kept in tensors.items():
        tensor = whole(kept, "")
        if type(tensor) in (Tensor, torch.nn.Parameter):
            by_storage[tensor.untyped_storage()._cdata][number] = tensor
        else:
            yield Piece(tensor, {number: None})
    yield from map(_piece, by_storage.values())


def _piece(tensors: dict[int, Tensor]) -> Piece:
    [(number, first), *others] = tensors.items()
    start = min(int(each.storage_offset()) * each.itemsize for each in tensors.values())
    end = max(map(_end, tensors.values()))
    if not others and first.nbytes < end - start:  # it has gaps, which need not travel
        return Piece(first, {number: None})
    start -= start % _ALIGNMENT
    data = first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())[start:end]
    views = {
        number: _View(
            dtype=each.dtype,
            offset=int(each.storage_offset()) - start // each.itemsize,
            shape=tuple(each.shape),
            strides=each.stride(),
            is_parameter=isinstance(each, torch.nn.Parameter),
        )
        for number, each in tensors.items()
    }
    return Piece(data, views)


def _end(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return int(last + 1) * tensor.itemsize


def frozen(piece: Piece) -> Piece:
    """A copy that no later write reaches. torch puts off the copying until there is one, so a cache
    that is only read or replaced costs nothing."""
    data = piece.data
    if type(data) is Tensor:
        storage = data.untyped_storage()
        # numpy marks the memory that it has taken by address, and writes there unseen by torch.
        # And a small part of a storage may be of a buffer that is filled again at every step.
        if storage.resizable() and 4 * data.nbytes > storage.nbytes():
            with contextlib.suppress(RuntimeError):  # not every allocator's memory can be shared
                return piece._replace(data=torch._lazy_clone(data))
    return piece._replace(data=data.clone())


def arrive(sent: SentPiece, device: torch.device, tensors: Mapping[int, KeptTensor]) -> None:
    """Turns those of the `tensors` that are in the piece into ordinary ones."""
    with torch.inference_mode(False), torch.no_grad():
        data, views = serialize.loads(sent.piece, device)
        for number, view in views.items():
            if (tensor := tensors.get(number)) is not None:
                tensor.become(_viewed(data, view) if view else data)


def _viewed(data: Tensor, view: _View) -> Tensor:
    tensor = data.new_empty(0, dtype=view.dtype)
    tensor.set_(data.untyped_storage(), view.offset, view.shape, view.strides)
    return torch.nn.Parameter(tensor, requires_grad=False) if view.is_parameter else tensor

"""Lets ComfyUI's own loader run without reading the weights.

The loader detects the model, renames keys, picks dtypes and wraps quantized formats, and along the
way copies or casts every tensor of the file. We need all of those decisions and none of the copies.
So each copy of a mapped tensor is noted, not made. Its target stays untouched virtual memory, and
the note later tells a worker where in the file its range is.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..checkpoint.dtypes import is_narrow
from ..parallel.encoded import Encoded
from ..parallel.views import as_bytes, from_bytes
from ..parallel.weights import Part

_aten = torch.ops.aten

_SMALL = 256
"""Scales and format descriptions are copied for real: the loader reads them outside of torch."""


class DeferredCopies(TorchDispatchMode):
    """If anything computes with a deferred copy, it is made first: the result is always stock's.

    Use it outside inference mode, where `to` and its kin reach us as plain copies.
    """

    def __init__(self, mapped: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mapped = {_address(tensor) for tensor in mapped}
        # Address to (target, source). Holding the target keeps its address from being reused.
        self._owed: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, tensor: Tensor) -> Part:
        """Where the contents of a tensor that the loader made are to be read from."""
        _, source = self._owed.get(_address(tensor), (tensor, tensor))
        return Part(source, tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Tensor, torch.nn.Parameter, Encoded) for kind in types):
            return NotImplemented  # a QuantizedTensor comes back to us with its plain tensors
        if func is _aten.detach.default:
            return func(*args, **kwargs)
        if func is _aten.empty.memory_format:
            # A weight that the file lacks is then zero on every worker, not each one's garbage.
            target = func(*args, **kwargs)
            if _deferrable(target):
                zero = torch.zeros(target.element_size(), dtype=torch.uint8)
                self._owe(target, from_bytes(zero, target.dtype, ()).expand(target.shape))
            return target
        if func is _aten.copy_.default:
            target, source = args[0], self._source(args[1])
            if source is not None and _deferrable(target) and target.shape == source.shape:
                return self._owe(target, source)
        if func in (_aten._to_copy.default, _aten.clone.default):
            source = self._source(args[0])
            if source is not None and kwargs.get("device") in (None, source.device):
                dtype = kwargs.get("dtype") or source.dtype
                return self._owe(torch.empty(source.shape, dtype=dtype), source)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and (owed := self._owed.pop(_address(leaf), None)):
                target, source = owed
                source = source.decode() if isinstance(source, Encoded) else source
                Part(source, target.dtype).read(0, as_bytes(target))
        return func(*args, **kwargs)

    def _source(self, tensor: Any) -> Tensor | None:
        """The mapped tensor that `tensor` is, or is an unmade copy of."""
        if isinstance(tensor, Encoded):
            return tensor
        if not isinstance(tensor, Tensor) or not _deferrable(tensor):
            return None
        source = self.part(tensor).source
        unchanged = source.dtype == tensor.dtype and _address(source) in self._mapped
        return source if unchanged else None

    def _owe(self, target: Tensor, source: Tensor) -> Tensor:
        self._owed[_address(target)] = (target.detach(), source)
        return target


def _address(tensor: Tensor) -> int:
    return (tensor.payload if isinstance(tensor, Encoded) else tensor).untyped_storage().data_ptr()


def _deferrable(tensor: Tensor) -> bool:
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    smallest = 0 if is_narrow(tensor.dtype) else _SMALL
    return whole and tensor.device.type == "cpu" and tensor.numel() > smallest

"""A large tensor that a patch has made on the workers, as ComfyUI's process sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...errors import PatchError
from ...protocol.messages import Serialized
from .. import serialize

_FROM_ITS_FORM = {"dim", "size", "numel", "nelement", "element_size", "is_inference", "__len__"}
_OF_ITS_FORM = {"shape", "dtype", "device", "ndim", "nbytes", "is_cuda", "is_nested", "is_meta"}


class KeptTensor(Tensor):
    """Its values stay on the workers during the run, unless code here reads them. When the run ends
    they come here, and it behaves as any tensor. So a cache's residual travels once at most."""

    fetch: Callable[[], Serialized[Tensor]] | None
    """Gives the values, for as long as the workers have them."""
    arrived: Serialized[Tensor] | None
    opened: Tensor | None

    @staticmethod
    def __new__(
        cls: type[KeptTensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> KeptTensor:
        self = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        vars(self).update(fetch=None, arrived=None, opened=None)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        read = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
        if name in _FROM_ITS_FORM or read in _OF_ITS_FORM:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and type(args[0]) is cls and args[0].fetch:
            raise PatchError(
                f"A node calls {name} in ComfyUI's process on a tensor that its patch keeps on the "
                "workers, which would not see that. Use the stock loader with that node."
            )
        return cls.__torch_dispatch__(func, (), args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._open, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _open(self) -> Tensor:
        if self.fetch:  # anew, since the workers may have written to it
            return serialize.loads(self.fetch(), self.device)
        if self.opened is None:
            if self.arrived is None:
                raise PatchError(
                    "A patch uses a tensor from an earlier run, which was lost when the workers "
                    "stopped. Free ComfyUI's node cache, and run again."
                )
            self.opened = serialize.loads(self.arrived, self.device)
            self.arrived = None
        return self.opened

    def __reduce_ex__(self, _: Any) -> Any:
        if self.opened is not None:
            return Tensor.detach, (self.opened,)
        if self.arrived is None and self.fetch is None:  # the patch may well replace it unread
            return KeptTensor, (tuple(self.shape), self.dtype, self.device)
        return serialize.loads, (self.fetch() if self.fetch else self.arrived, self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"KeptTensor({tuple(self.shape)}, {self.dtype})"

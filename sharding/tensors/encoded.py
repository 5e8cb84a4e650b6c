"""A weight that stays as the file has it, and is decoded for each use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import PatchError
from . import ggml


@dataclass(frozen=True)
class Encoding:
    dtype: torch.dtype
    """The one that the model sees."""
    format: str = ""
    """One of GGUF's. Without it, the payload is a plain tensor of a narrower dtype."""
    finish: Callable[[Tensor], Tensor] | None = None
    """Applied after each decoding, for a LoRA whose result the payload could not hold."""


class Encoded(Tensor):
    """Has the shape and dtype that the model expects, so ComfyUI's layers need no code for it."""

    payload: Tensor
    encoding: Encoding

    @staticmethod
    def __new__(cls: type[Encoded], payload: Tensor, shape: Any, encoding: Encoding) -> Encoded:
        self = Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=encoding.dtype, device=payload.device
        )
        self.payload = payload
        self.encoding = encoding
        return self

    def but(self, **changes: Any) -> Encoded:
        with torch.inference_mode(self.is_inference()):
            return Encoded(self.payload, self.shape, replace(self.encoding, **changes))

    def decode(self) -> Tensor:
        if self.encoding.format:
            values = ggml.decode(self.payload, self.encoding.format, self.dtype).view(self.shape)
        else:
            values = self.payload.to(self.dtype)
        return self.encoding.finish(values) if self.encoding.finish else values

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return ["payload"], self.encoding

    @staticmethod
    def __tensor_unflatten__(inner: Any, encoding: Encoding, shape: Any, _: Any) -> Encoded:
        return Encoded(inner["payload"], shape, encoding)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return args[0].but()
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise PatchError(
                f"A patch writes to a weight in place ({func}), but that weight is decoded anew "
                "for each use. Use the stock loader with that node."
            )
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Encoded({tuple(self.shape)}, {self.encoding})"

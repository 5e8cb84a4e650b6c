"""How attention and a linear layer appear in Dynamo's graph: as one node each.

Dynamo runs a node on fake tensors, to learn its result's shape. Our back end runs it on real ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .forms import OPTIONS, OVERRIDE, in_form_of, name_arguments, split_heads, taken

_CONSTANTS = (Tensor, int, float, str, torch.dtype, type(None))
_PREFERRED = "preferred_attention"


@dataclass
class Targets:
    attend: Callable[[int, tuple[Any, ...], dict[str, Any]], Any]
    linear: Callable[[Any, Tensor], Any]


running: list[Targets] = []
"""Those of the model whose call is traced. A graph can hold no object of ours."""


def can_attend(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """An override is a patch, and so runs outside the graph."""
    if len(args) < 3 or OVERRIDE in (kwargs.get(OPTIONS) or {}):
        return False
    if getattr(kwargs.get(_PREFERRED), "function", None) is not None:
        return False
    return all([isinstance(value, _CONSTANTS) for value in (*args[3:], *_rest(kwargs).values())])


def attend(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _attention(number, *[taken(held) for held in args[:3]], *args[3:], **_rest(kwargs))


def _rest(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in (OPTIONS, _PREFERRED)}


@torch.compiler.allow_in_graph
def _attention(number: int, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(args[0], FakeTensor):
        return running[-1].attend(number, args, kwargs)
    heads, options = name_arguments(args[3:], kwargs)
    q, _, v = split_heads(args[:3], heads, options)
    by_token = q.new_empty((q.shape[0], q.shape[2], heads, v.shape[3]))
    return in_form_of(by_token.transpose(1, 2), options)


@torch.compiler.allow_in_graph
def linear(tokens: Tensor, handle: Tensor) -> Any:
    """The layer comes as a tensor, its handle, so that all blocks of a kind share one graph."""
    if isinstance(tokens, FakeTensor):
        return tokens.new_empty((*tokens.shape[:-1], handle.shape[1]))
    return running[-1].linear(handle, tokens)

"""Values as JSON, for a sender who is not trusted. Unlike a pickle, it can name no function.

Anything but a JSON scalar is a list that begins with its kind. A record is filled without calling
its constructor, and its class must be imported already.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import sys
from collections import OrderedDict
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import FormatError
from ..tensors.views import as_bytes, from_bytes

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes, torch.Size)}
_TABLES = {kind.__name__: kind for kind in (dict, OrderedDict)}


def dumps(value: object) -> bytes:
    return json.dumps(_encoded(value)).encode()


def loads(message: bytes) -> Any:
    try:
        return _decoded(json.loads(message))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"Another worker's message is not plain data, so it was not opened ({error!s:.200})"
        raise FormatError(f"{cause}.") from error


def _encoded(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(_encoded, value)]
    if kind in _TABLES.values():
        return [kind.__name__, *map(_encoded, value.items())]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, str(value).removeprefix("torch.")]
    if kind in (Tensor, torch.nn.Parameter):
        data = as_bytes(value.detach()).cpu().numpy().tobytes()
        return ["tensor", data.hex(), *map(_encoded, (value.dtype, value.shape, value.device))]
    if isinstance(value, type) and _may_be_named(value):
        return ["class", value.__module__, value.__qualname__]
    if isinstance(value, Enum):
        return ["member", _encoded(kind), value.name]
    if _is_named_tuple(kind):
        return ["named tuple", _encoded(kind), *map(_encoded, value)]
    if _is_record(kind):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        state = {field.name: getattr(value, field.name) for field in fields}
        return ["record", _encoded(kind), _encoded(state | getattr(value, "__dict__", {}))]
    raise FormatError(
        f"{value!r:.80} is not plain data, and only processes that share a secret send pickles. "
        "Remove it from the tensor, or call descriptions.use_secret on every worker."
    )


def _decoded(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    match [*map(_decoded, data)]:
        case [name, *items] if name in _SEQUENCES:
            return _SEQUENCES[name](items)
        case [name, *pairs] if name in _TABLES:
            return _TABLES[name](pairs)
        case ["dtype", name] if isinstance(vars(torch)[name], torch.dtype):
            return vars(torch)[name]
        case ["device", name]:
            return torch.device(name)
        case ["tensor", text, dtype, shape, device]:
            values = torch.tensor([*bytes.fromhex(text)], dtype=torch.uint8, device=device)
            return from_bytes(values, dtype, shape)
        case ["class", module, name]:
            return _class(module, name)
        case ["member", type() as kind, name] if issubclass(kind, Enum):
            return kind[name]
        case ["named tuple", type() as kind, *items] if _is_named_tuple(kind):
            return tuple.__new__(kind, items)
        case ["record", type() as kind, dict() as state] if _is_record(kind):
            record: Any = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            for name, value in state.items():
                object.__setattr__(record, name, value)
            return record
    raise ValueError(f"{data!r:.80} is of no known kind")


def _class(module: str, name: str) -> type:
    if module.startswith("comfy_kitchen."):  # a worker that only receives has no need to import it
        __import__("comfy_kitchen.tensor")
    if module not in sys.modules:
        raise ValueError(f"it names {module}, which this worker has not imported")
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = inspect.getattr_static(found, part)
    if not (isinstance(found, type) and _may_be_named(found)):
        raise ValueError(f"it names {module}.{name}, which is no class of data")
    return found


def _may_be_named(kind: type) -> bool:
    return issubclass(kind, Tensor | Enum) or _is_named_tuple(kind) or _is_record(kind)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_record(kind: type) -> bool:
    """One that acts when it is called or dropped is more than data."""
    acts = not {"__call__", "__del__"}.isdisjoint(dir(kind))
    return kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and not acts)

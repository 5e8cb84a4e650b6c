"""Pickles the tensors and the code that cross between ComfyUI's process and a worker.

Tensors cross as their own bytes: torch would pickle a slice's whole storage. What both sides
have, such as the model's modules and the compute device, crosses as a name for the other's own.
"""

from __future__ import annotations

import dis
import enum
import functools
import importlib
import io
import numbers
import os
import pickle
import sys
import uuid
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

import cloudpickle
import torch
from torch import Tensor

from ..errors import PatchError
from ..protocol.messages import Serialized
from ..split.running_patch import PICKLED_CODE
from ..tensors.views import as_bytes, empty_bytes, from_bytes
from ..tensors.weights import Absent, take_apart
from ..weights import dynamic_vram
from .bulk import BulkWatch

T = TypeVar("T")

NO_DEVICE = torch.device("meta")
"""This stands for the compute device where all tensors are to arrive in RAM."""

VALUES = (
    type(None), numbers.Number, str, bytes, range, slice, enum.Enum, uuid.UUID,
    torch.dtype, torch.device,
)  # fmt: skip
"""What holds no code and never changes."""
_NEVER_NAMED = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN = _NEVER_NAMED | {uuid.UUID, Tensor}
"""The commonest types that hold no code. Testing for `numbers.Number` runs Python."""

_IMPORTS = BulkWatch[None]()
_IMPORTS.add(None, sys.modules)
_imports_seen = 0

with warnings.catch_warnings():  # torch warns once in a process, and `tensor_from` never writes
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    torch.frombuffer(b"\0", dtype=torch.uint8)


class Reference(NamedTuple):
    """Stands in a pickle for what the reader has under that name."""

    name: Hashable


class Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """`names` maps the `id` of each shared object to its name."""

    def __init__(
        self, file: IO[bytes], device: torch.device, names: Mapping[int, Hashable]
    ) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._device = device
        self._names = names
        self._cells: dict[int, tuple[CellType, CellType]] = {}
        """By a cell's `id`: that cell, kept alive, and the empty one that is written for it."""

    def persistent_id(self, obj: Any) -> Hashable | None:
        kind = type(obj)
        if kind is Reference:
            return obj.name  # type: ignore[no-any-return]
        if kind is torch.device and obj == self._device:
            return "device"
        return None if kind in _NEVER_NAMED else self._names.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor:
            return self.reduce_tensor(obj)
        if isinstance(obj, Absent):
            return _itself, (obj.fetched(),)
        if isinstance(obj, Tensor):
            return self.reduce_tensor(obj)
        if type(obj) is CodeType:  # as cloudpickle itself does only from 3.1.2 on
            return self.dispatch_table[CodeType](obj.replace(co_filename=PICKLED_CODE))
        if _is_special_module(obj):
            return importlib.import_module, (obj.__name__,)
        if type(obj).__module__.startswith("triton.runtime."):  # the patch may never launch it
            return _TritonKernel, (describe(obj),)
        if (inner := uncompiled(obj)) is not obj:  # torch's wrappers cannot be pickled
            is_hidden = getattr(obj, "_torchdynamo_disable", False)
            return (torch.compiler.disable if is_hidden else _itself), (inner,)
        if (ordinary := dynamic_vram.reduce(obj)) is not NotImplemented:
            return ordinary
        is_namesake = type(obj) is FunctionType and _bears_anothers_name(obj)
        reduced = (self._dynamic_function_reduce if is_namesake else super().reducer_override)(obj)
        if type(obj) is FunctionType and obj.__closure__ and reduced is not NotImplemented:
            return self._sharing_cells(obj.__closure__, reduced)
        return reduced

    def _sharing_cells(self, cells: tuple[CellType, ...], reduced: Any) -> Any:
        """cloudpickle gives each closure its own copy of a variable, so two patches that talk
        through a `nonlocal`, as TomePatchModel's do, would not. Only the first one fills it."""
        make, (*arguments, _), (attributes, slots), *rest = reduced
        contents = tuple(CellType() if id(cell) in self._cells else cell for cell in cells)
        shared = tuple(self._cells.setdefault(id(cell), (cell, CellType()))[1] for cell in cells)
        return make, (*arguments, shared), (attributes, {**slots, "__closure__": contents}), *rest

    def reduce_tensor(self, tensor: Tensor) -> Any:
        if hasattr(tensor, "__tensor_flatten__"):
            recipe, inner = take_apart(tensor)
            return recipe.build, (inner,)
        if type(tensor) is not Tensor:
            return NotImplemented  # a Parameter comes back to us with its plain tensor
        data = self.carry(as_bytes(tensor.detach()).cpu().numpy().tobytes())
        device = self._device if tensor.device == self._device else "cpu"
        return tensor_from, (data, tensor.dtype, tuple(tensor.shape), device)

    def carry(self, data: bytes) -> object:
        """What to write in place of a tensor's bytes."""
        return data


class _TritonKernel:
    """Stands for one that a node defines. Triton compiles from source files, and cannot pickle."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, _: Any) -> NoReturn:
        raise PatchError(
            f"A patch launches its own Triton kernel {self._name}, which cannot be sent to the "
            "workers."
        )


class Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], device: torch.device, shared: Mapping[Any, Any]) -> None:
        super().__init__(file)
        self._device = device
        self._shared = shared

    def persistent_load(self, name: Any) -> Any:
        return self._device if name == "device" else self._shared[name]


def dumps(
    value: T, device: torch.device, names: Mapping[int, Hashable] | None = None
) -> Serialized[T]:
    file = io.BytesIO()
    Writer(file, device, names or {}).dump(value)
    return Serialized(file.getvalue())


def loads(
    serialized: Serialized[T], device: torch.device, shared: Mapping[Any, Any] | None = None
) -> T:
    value: T = Reader(io.BytesIO(serialized.data), device, shared or {}).load()
    return value


def opaque_objects(value: Any, label: str) -> Iterator[tuple[str, Any]]:
    """Yields all in `value` that may hold code or state, each with the path that leads to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if type(inner) not in _PLAIN:
                yield from opaque_objects(inner, f"{label}[{key!r}]")
    elif isinstance(value, list | tuple | set | frozenset):
        for inner in value:
            if type(inner) not in _PLAIN:
                yield from opaque_objects(inner, label)
    elif type(value) not in _PLAIN and not isinstance(value, (Tensor, *VALUES)):
        yield label, value


def uncompiled(obj: Any) -> Any:
    """What `torch.compile` or `torch.compiler.disable` has wrapped, or else the object itself."""
    if type(obj) is FunctionType and obj.__globals__.get("__name__") == "torch._dynamo.eval_frame":
        return getattr(obj, "_torchdynamo_orig_callable", obj)
    return vars(obj)["_modules"].get("_orig_mod", obj) if isinstance(obj, torch.nn.Module) else obj


def is_copied_code(obj: Any, reduced: Any) -> bool:
    """Whether a `Writer` that has `reduced` an object writes its code, and not just its name."""
    if isinstance(obj, ModuleType):
        return obj.__name__ in cloudpickle.list_registry_pickle_by_value()
    has_state = reduced is not NotImplemented and len(reduced) > 2
    return has_state and isinstance(obj, FunctionType | type)


def modules_named(written: Iterable[Any]) -> list[str]:
    """The modules from which the written objects take code, when they are read or when they run."""
    names = set()
    for obj in written:
        if isinstance(obj, ModuleType):
            names.add(obj.__name__)
        elif isinstance(obj, FunctionType | BuiltinFunctionType | type):
            names.add(obj.__module__)
        elif isinstance(obj, CodeType):
            names.update(i.argval for i in dis.get_instructions(obj) if i.opname == "IMPORT_NAME")
    return sorted(name for name in names if name and not is_node_code(name))


def describe(code: Any) -> str:
    """A name by which a user can find the node that made a function or an object."""
    while isinstance(code, functools.partial):
        code = code.func
    name: str = getattr(code, "__qualname__", type(code).__qualname__)
    return name.replace(".<locals>", "")


@contextmanager
def node_code_by_value() -> Iterator[None]:
    """Workers cannot import ComfyUI's node modules, which it loads by path. So inside this, the
    code of their functions and classes is pickled along."""
    # The public functions take one module a call, and there are hundreds, at every step.
    registry = cloudpickle.cloudpickle._PICKLE_BY_VALUE_MODULES
    added = _node_modules(_imports_stamp(), _node_folders()) - registry
    registry |= added
    try:
        yield
    finally:
        registry -= added


def is_node_code(module: str) -> bool:
    """Whether the module of that name is a node's. Only ComfyUI's process can tell."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return _is_node_code(module, file, _node_folders())


def _imports_stamp() -> int:
    """A number that grows whenever `sys.modules` has changed."""
    global _imports_seen
    _imports_seen += len(_IMPORTS.changed())
    return _imports_seen


@functools.lru_cache(maxsize=1)
def _node_modules(stamp: int, folders: tuple[str, ...]) -> frozenset[str]:
    """`stamp` is the cache's key. A LoRA needs this for each block, and a patch in each step."""
    return frozenset(
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name
        if _is_node_code(name, vars(module).get("__file__") or "", folders)
    )


def _node_folders() -> tuple[str, ...]:
    import folder_paths  # it makes folders when it is imported, which no worker should do

    return tuple(folder_paths.folder_names_and_paths["custom_nodes"][0])


def _bears_anothers_name(function: FunctionType) -> bool:
    """Whether its name may lead to another function on a worker: that which a node has replaced
    with it, under `functools.wraps` or by `exec` in one of ComfyUI's files."""
    home = str(function.__globals__.get("__name__"))
    is_from_text = function.__code__.co_filename == "<string>" and home.startswith("comfy.")
    return is_from_text or home in cloudpickle.list_registry_pickle_by_value()


def _itself(value: T) -> T:
    return value


def _is_special_module(obj: Any) -> bool:
    """Whether it is a module of a class of its own, as `torch.ops` is. cloudpickle cannot pickle
    those, yet takes that one along with any function that names both `torch` and `comfy.ops`."""
    is_subclass = isinstance(obj, ModuleType) and type(obj) is not ModuleType
    return is_subclass and sys.modules.get(obj.__name__) is obj


@functools.lru_cache(maxsize=1024)
def _is_node_code(name: str, file: str, folders: tuple[str, ...]) -> bool:
    package = name.partition(".")[0]
    is_in_a_pack = file.startswith(tuple(os.path.join(folder, "") for folder in folders))
    return package != "shardweave" and (not package.isidentifier() or is_in_a_pack)


def tensor_from(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: Any) -> Tensor:
    # Always a copy in torch's own aligned memory: the model may write to it, and BLAS rounds
    # differently on other alignments.
    own = empty_bytes(len(data), device)
    if data:
        own.copy_(torch.frombuffer(data, dtype=torch.uint8))
    return from_bytes(own, dtype, shape)

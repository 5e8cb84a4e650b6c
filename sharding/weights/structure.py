"""What a model's modules tell: its blocks, its heads, and how its layers multiply."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import comfy.ops
import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential

_LISTS = (ModuleList, ModuleDict, Sequential)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_MOST_CONVOLVING = 0.1
"""The part of a transformer's weights that may be in blocks with a convolution."""
_NETWORKS = ("comfy.ldm.", "comfy.text_encoders.", "comfy.clip_model", "comfy.sd1_clip")
_HEADS = ("num_heads", "n_heads", "heads", "num_attention_heads", "n_local_heads")


def entry_of(network: Module) -> str:
    """The method that the workers compute. ComfyUI's wrappers run in a `forward` around it."""
    forwards = (vars(kind).get("forward") for kind in type(network).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f)
    return "_forward" if any(code and "_forward" in code.co_names for code in codes) else "forward"


def code_owners(network: Module) -> dict[str, Any]:
    """ComfyUI's classes and files that hold the network's code, as `pkgutil` resolves them."""
    kinds = {kind for module in network.modules() for kind in type(module).__mro__}
    classes = [kind for kind in kinds if kind.__module__.startswith(_NETWORKS)]
    classes = [kind for kind in classes if "<locals>" not in kind.__qualname__]
    files = {kind.__module__ for kind in classes}
    functions = (v for file in files for v in vars(sys.modules[file]).values() if callable(v))
    imported = {str(getattr(function, "__module__", "")) for function in functions}
    files.update(file for file in imported if file.startswith(_NETWORKS) and file in sys.modules)
    return {
        **{f"{kind.__module__}:{kind.__qualname__}": kind for kind in classes},
        **{file: sys.modules[file] for file in files},
    }


def late_bound(module: Module, name: str) -> Callable[..., Any]:
    """The module's method, as it is at each call: a patch may change its class."""
    own: Callable[..., Any] | None = vars(module).get(name)
    return own or functools.partial(_call_method, module, name)


def _call_method(module: Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(module), name)(module, *args, **kwargs)


def find_blocks(module: Module, path: str = "", listed: bool = False) -> Iterator[str]:
    """The entries of lists of modules, unless they are single layers, or mostly such a list."""
    children = dict(module.named_children())
    lists = (c for c in children.values() if isinstance(c, ModuleList) and len(c) > 1)
    if listed and not isinstance(module, _LISTS) and 2 * sum(map(_size, lists)) <= _size(module):
        if any(map(_size, children.values())):
            yield path
        return
    for name, child in children.items():
        yield from find_blocks(child, f"{path}.{name}".lstrip("."), isinstance(module, _LISTS))


def find_stages(network: Module) -> list[str]:
    """What a pipeline places, in order: the blocks, and each linear layer outside them that is as
    large as a block, such as a language model's head."""
    blocks = set(find_blocks(network))
    smallest = min((_size(network.get_submodule(path)) for path in blocks), default=0)
    stages: list[str] = []
    for path, module in network.named_modules():
        is_large = hasattr(module, "in_features") and _size(module) >= smallest
        if path in blocks or (is_large and not (stages and path.startswith(f"{stages[-1]}."))):
            stages.append(path)
    return stages


def other_methods(module: Module) -> list[str]:
    """The public methods that a module's class has beside `forward` and torch's own."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))
    names = {name for kind in kinds for name, f in vars(kind).items() if inspect.isfunction(f)}
    return sorted(name for name in names if not name.startswith("_") and not hasattr(Module, name))


def is_transformer(blocks: Sequence[Module]) -> bool:
    """Whether a split of the tokens can pay. A convolution would gather them at every block."""

    def convolves(layer: Module) -> bool:
        return isinstance(layer, _CONVOLUTIONS) and max(layer.kernel_size) > 1

    convolving = [block for block in blocks if any(map(convolves, block.modules()))]
    return sum(map(_size, convolving)) < _MOST_CONVOLVING * sum(map(_size, blocks))


def find_heads(blocks: Sequence[Module]) -> int | None:
    """The number of attention heads that most of the blocks' weights go with."""
    sizes = Counter[int]()
    for block in blocks:
        counts = (getattr(part, name, None) for part in block.modules() for name in _HEADS)
        if heads := next((count for count in counts if isinstance(count, int)), None):
            sizes[heads] += _size(block)
    return max(sizes, key=sizes.__getitem__, default=None)


def linear_classes(network: Module) -> set[Any]:
    """ComfyUI's classes that have a `forward` for the network's linear layers."""
    kinds = {kind for layer in network.modules() for kind in type(layer).__mro__}
    ours = (kind for kind in kinds if kind.__module__ == "comfy.ops" and kind.__name__ == "Linear")
    return {kind for kind in ours if "forward" in vars(kind)}


def quantizes_input(layer: Any) -> bool:
    """Whether a layer multiplies in a narrow format, by the conditions in ComfyUI's forwards.
    Where those hand an integer format its input as it is, its kernel rounds that."""
    if is_plain_fp8_matmul(layer):
        return True
    return bool(
        hasattr(layer, "in_features")
        and getattr(layer, "layout_type", None)
        and not layer._full_precision_mm
    )


def is_plain_fp8_matmul(layer: Module) -> bool:
    """Whether a layer multiplies in FP8 without scales, as `fp8_e4m3fn_fast` has it do."""
    return isinstance(layer, comfy.ops.fp8_ops.Linear) and layer.weight.dtype == torch.float8_e4m3fn


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

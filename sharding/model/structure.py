"""What a model's modules tell: its blocks, whether a plan fits, and how its layers multiply."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QUANT_ALGOS
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from ..plans.vocabulary import Plan, Stage, reach

_LISTS = (ModuleList, ModuleDict, Sequential)


def entry_of(network: Module) -> str:
    """The method that the workers compute. ComfyUI's wrappers run in a `forward` around it."""
    forwards = (vars(kind).get("forward") for kind in type(network).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f)
    return "_forward" if any(code and "_forward" in code.co_names for code in codes) else "forward"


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


def plan_mismatch(plan: Plan, network: Module) -> str:
    """How the model differs from the plan, as far as that shows before it runs."""
    try:
        int(reach(network, plan.heads))
        stages: dict[str, Stage] = dict(plan.block_order(network))
        if plan.final:
            stages[plan.final.path] = plan.final
        stages.update({path: Stage(path) for path in plan.embedders})
        for path, stage in stages.items():
            module = network.get_submodule(path)
            for part in (stage.attention or "", *stage.split_keys, *stage.full_length):
                module.get_submodule(part)
    except (AttributeError, LookupError, TypeError) as error:
        return str(error)
    return ""


def quantizes_input(layer: Any) -> bool:
    """Whether a layer multiplies in a narrow format, by the conditions in ComfyUI's forwards."""
    if is_plain_fp8_matmul(layer):
        return True
    return bool(
        hasattr(layer, "in_features")
        and getattr(layer, "layout_type", None)
        and not layer._full_precision_mm
        and QUANT_ALGOS[layer.quant_format].get("quantize_input", True)
    )


def is_plain_fp8_matmul(layer: Module) -> bool:
    """Whether a layer multiplies in FP8 without scales, as `fp8_e4m3fn_fast` has it do."""
    return isinstance(layer, comfy.ops.fp8_ops.Linear) and layer.weight.dtype == torch.float8_e4m3fn


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

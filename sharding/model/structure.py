"""Finds a model's blocks by its structure, where there is no plan, and sees whether a plan fits."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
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


def misfit(plan: Plan, network: Module) -> str:
    """How the model differs from the plan, as far as that shows before it runs."""
    try:
        int(reach(network, plan.heads))
        stages: dict[str, Stage] = dict(plan.schedule(network))
        stages.update({plan.final.path: plan.final} if plan.final else {})
        stages.update({path: Stage(path) for path in plan.embedders})
        for path, stage in stages.items():
            module = network.get_submodule(path)
            for part in (stage.attention or "", *stage.split_keys, *stage.full_length):
                module.get_submodule(part)
    except (AttributeError, LookupError, TypeError) as error:
        return str(error)
    return ""


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

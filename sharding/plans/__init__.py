"""The shard registry: for each model family, a plan that says how its tokens are split.

Other packs may use all that this module exports. See docs/adding-a-model.md.
"""

from __future__ import annotations

import sys

from . import chroma, cosmos, ernie, flux, hunyuan, kandinsky, ltx, lumina, qwen, wan
from .vocabulary import Band, Blocks, Custom, Frames, Mask, Plan, Positions, Stage, Tokens

__all__ = [
    "PLANS",
    "Band",
    "Blocks",
    "Custom",
    "Frames",
    "Mask",
    "Plan",
    "Positions",
    "Stage",
    "Tokens",
    "plan_for",
    "register",
]

_FILES = (flux, wan, qwen, ltx, lumina, hunyuan, chroma, kandinsky, ernie, cosmos)
PLANS: tuple[Plan, ...] = tuple(plan for file in _FILES for plan in file.PLANS)

_HOOK = "shardweave_plans"
_registered = {name: plan for plan in PLANS for name in plan.classes}


def register(*plans: Plan) -> None:
    """Applies to models loaded from now on. The latest plan for a class wins, also over ours."""
    for plan in plans:
        if not isinstance(plan, Plan):
            raise TypeError(f"A plan must be a shardweave Plan, not a {type(plan).__name__}.")
        _registered.update(dict.fromkeys(plan.classes, plan))


def plan_for(model_class: type) -> Plan | None:
    # A pack that ComfyUI loads before ours cannot import `register`, so it is asked instead.
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and (hook := vars(module).get(_HOOK)):
            register(*hook())
    return _registered.get(f"{model_class.__module__}.{model_class.__qualname__}")

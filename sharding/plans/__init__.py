"""The shard registry: for each model family, a plan that says how it is sharded and split."""

from __future__ import annotations

from . import flux, wan
from .vocabulary import Plan

PLANS: tuple[Plan, ...] = (*flux.PLANS, *wan.PLANS)


def plan_for(model_class: type) -> Plan | None:
    name = f"{model_class.__module__}.{model_class.__qualname__}"
    return next((plan for plan in PLANS if name in plan.classes), None)

"""One call of the diffusion model, with everything that must be in place while it runs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from .skeleton import Skeleton


@dataclass
class Call:
    arguments: dict[str, Any]
    """Those of the model's entry, by name and in its order."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Object patches, by their path from ComfyUI's `BaseModel`."""
    injections: dict[str, list[Any]] = field(default_factory=dict)
    weight_functions: dict[str, list[Any]] = field(default_factory=dict)
    force_cast: bool = False
    compile: dict[str, Any] | None = None
    """Arguments of `torch.compile`, for the blocks."""
    generators: dict[str, bytes] | None = None
    """The random state, where a patch might draw from it."""


def shared_objects(skeleton: Skeleton, patcher: Any) -> dict[Hashable, Any]:
    """What a patch may hold on to that means each process's own, by a name common to all."""
    shared: dict[Hashable, Any] = {("module", k): m for k, m in skeleton.modules.items()}
    return {**shared, "patcher": patcher, "forward": getattr(skeleton.network, skeleton.entry)}

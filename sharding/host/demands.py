"""Works out what a call's patches allow. An unknown patch is assumed to look at all that it can."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..costs import TokenSplit
from ..errors import PatchError
from ..model.call import Call
from ..model.skeleton import PREFIX, Skeleton
from ..protocol import Reach
from .objects import opaque_objects

_BEFORE_BLOCKS = {"post_input"}
_BETWEEN_BLOCKS = {"double_block", "noise_refiner"}

_TOKEN_BY_TOKEN = {("nodes_nag", "nag_attention_output_patch")}
"""Stock patches inside blocks that treat each token by itself, as (module, function)."""
_ROW_BY_ROW = {("bypass", "inject_all")}
"""Stock injections that treat each token of each row by itself."""
_REPORTING_BACK = {("nodes_sag", "attn_and_record"): "Self-Attention Guidance"}
"""Stock patches that leave something for their node to read in ComfyUI's process."""


@dataclass
class Demands:
    """Each reason is the name of the first patch that gave it, or empty."""

    rows_together: str = ""
    whole_sequence: str = ""
    """The attention kernel must see every token."""
    between_blocks: str = ""
    inside_blocks: str = ""
    whole: set[str] = field(default_factory=set)
    """Blocks that must see every token, where that is not all of them."""

    @property
    def tokens(self) -> TokenSplit:
        if self.inside_blocks:
            return TokenSplit.NONE
        return TokenSplit.ULYSSES if self.whole_sequence else TokenSplit.ANY

    @property
    def reach(self) -> Reach:
        return Reach(bool(self.between_blocks), frozenset(self.whole), bool(self.rows_together))

    def add(self, name: str, reason: str | None = None) -> None:
        """Any code on the workers may mix rows, as NAG mixes prompt and negative prompt."""
        self.rows_together = self.rows_together or name
        if reason and not getattr(self, reason):
            setattr(self, reason, name)


def demands_of(call: Call, skeleton: Skeleton) -> Demands:
    demands = Demands()
    options = call.arguments.get("transformer_options", {})
    for kind, patch in _patches(options.get("patches", {})):
        name = f"the {kind} patch {describe(patch)}"
        if kind in _BEFORE_BLOCKS or _origin(patch) in _TOKEN_BY_TOKEN:
            demands.add(name)
        else:
            demands.add(name, "between_blocks" if kind in _BETWEEN_BLOCKS else "inside_blocks")
    for _, patch in _patches(options.get("patches_replace", {})):
        if node := _REPORTING_BACK.get(_origin(patch)):
            raise PatchError(
                f"{node} reads attention maps in ComfyUI's process, but they are on the workers. "
                "Use the stock loader with that node."
            )
        demands.add(f"the block replacement {describe(patch)}", "between_blocks")
    if override := options.get("optimized_attention_override"):
        demands.add(f"the attention override {describe(override)}", "whole_sequence")
    for key, injections in call.injections.items():
        if any(_origin(injection.inject) not in _ROW_BY_ROW for injection in injections):
            demands.add(f"the injection {key!r}", "inside_blocks")
    for path, value in call.objects.items():
        if path.startswith(PREFIX):
            _add_object_patch(demands, path, value, skeleton)
    return demands


def _add_object_patch(demands: Demands, path: str, value: Any, skeleton: Skeleton) -> None:
    name, key = f"the object patch on {path}", path.removeprefix(PREFIX)
    unit = skeleton.unit_of(key)
    if unit and key in skeleton.slots:
        raise PatchError(
            f"Shardweave cannot honour {name}: that weight is sharded. Change it with a weight "
            "patch, as a LoRA does, or use the stock loader."
        )
    if not any(opaque_objects(value, path)):
        return
    demands.add(name, "between_blocks")
    if unit:
        demands.whole.add(unit)
    final = skeleton.plan and skeleton.plan.final
    if final and f"{key}.".startswith(f"{final.path}."):
        demands.whole.add(final.path)
    if demands.whole.issuperset(path for path, kind in skeleton.blocks.items() if kind.arguments):
        demands.add(name, "inside_blocks")


def describe(patch: Any) -> str:
    """A name by which a user can find the node that made the patch."""
    patch = _unwrapped(patch)
    name = getattr(patch, "__qualname__", type(patch).__qualname__)
    return name.replace(".<locals>", "")


def _origin(patch: Any) -> tuple[str, str]:
    # ComfyUI names its node modules by their paths.
    module = str(getattr(patch, "__module__", "")).replace("\\", "/").replace(".", "/")
    return module.rpartition("/")[2], getattr(patch, "__name__", "")


def _unwrapped(patch: Any) -> Any:
    return _unwrapped(patch.func) if isinstance(patch, functools.partial) else patch


def _patches(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for kind, patches in table.items():
        for patch in patches.values() if isinstance(patches, dict) else patches:
            yield kind, patch

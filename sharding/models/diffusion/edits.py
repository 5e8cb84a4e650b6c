"""Finds what patches have set on a worker's model during a call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...changes.applier import UNSET, restore
from ...changes.mirror.watch import Edit, holds_the_same, is_equal_value
from ...changes.snapshot import is_own_method
from ...weights.structure import code_owners
from .messages import NETWORK


class ModelEdits:
    def __init__(self, network: torch.nn.Module) -> None:
        classes = {k: v for k, v in code_owners(network).items() if isinstance(v, type)}
        self._editable: dict[str, Any] = {**dict(network.named_modules(prefix=NETWORK)), **classes}

    @contextmanager
    def taking_edits(self, edits: dict[Hashable, Edit]) -> Iterator[None]:
        """Moves into `edits` what is set inside on the modules and their classes. ComfyUI's model
        then holds it, where the patch's node may look for it, and sends it with the next call."""
        before = [dict(vars(owner)) for owner in self._editable.values()]
        try:
            yield
        finally:
            for (key, owner), attributes in zip(self._editable.items(), before, strict=True):
                if not holds_the_same(vars(owner), attributes):
                    edit = _take_edit(owner, attributes)
                    if edit.values or edit.removed:
                        edits[key] = edit


def _take_edit(owner: Any, before: dict[str, Any]) -> Edit:
    now = dict(vars(owner))
    values = {
        name: value
        for name, value in now.items()
        if not name.startswith("__") and not is_equal_value(before.get(name, UNSET), value)
        if not is_own_method(owner, name, value)
    }
    removed = [name for name in before if name not in now]
    for name in (*values, *removed):
        restore(owner, name, before.get(name, UNSET))
    return Edit(values, removed)

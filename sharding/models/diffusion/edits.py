"""Finds what patches have set on a worker's model during a call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...changes.applier import UNSET, restore
from ...changes.bulk import BulkWatch
from ...changes.mirror.watch import Edit, edit_between
from ...changes.snapshot import is_own_method
from ...weights.structure import code_owners
from .messages import NETWORK


class ModelEdits:
    def __init__(self, network: torch.nn.Module) -> None:
        classes = {k: v for k, v in code_owners(network).items() if isinstance(v, type)}
        self._editable: dict[str, Any] = {**dict(network.named_modules(prefix=NETWORK)), **classes}
        self._watch = BulkWatch[str]()
        for key, owner in self._editable.items():
            self._watch.add(key, vars(owner))
        self._before: dict[str, dict[str, Any]] = {}
        """Each owner's attributes when the latest call began."""

    def end_run(self) -> None:
        self._watch.forget()
        self._before = {}

    @contextmanager
    def taking_edits(self, edits: dict[Hashable, Edit]) -> Iterator[None]:
        """Moves into `edits` what is set inside on the modules and their classes. ComfyUI's model
        then holds it, where the patch's node may look for it, and sends it with the next call."""
        for key in self._watch.changed():
            self._before[key] = dict(vars(self._editable[key]))
        try:
            yield
        finally:
            for key in sorted(self._watch.changed()):
                owner = self._editable[key]
                edit = _take_edit(owner, self._before[key])
                self._before[key] = dict(vars(owner))
                if edit.values or edit.removed:
                    edits[key] = edit


def _take_edit(owner: Any, before: dict[str, Any]) -> Edit:
    changed, removed = edit_between(before, vars(owner))
    values = {
        name: value
        for name, value in changed.items()
        if not name.startswith("__") and not is_own_method(owner, name, value)
    }
    for name in (*values, *removed):
        restore(owner, name, before.get(name, UNSET))
    return Edit(values, removed)

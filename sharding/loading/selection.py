"""Follows stock's nodes that select a device, such as Select CLIP Device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from comfy_execution.utils import get_executing_context

from ..host.job_devices import selected_devices
from ..host.queue import running_job
from ..layout import Layout, workflow
from ..monkeypatch import on_instance

_ATTACHMENT = "shardweave_selected_devices"


def note(clone: Any) -> None:
    """Such a node begins with a clone, which cannot show that ComfyUI's own card was chosen."""
    context = get_executing_context()
    job = running_job()
    option = workflow.selection_of(job.graph, context.node_id) if context and job else None
    if option == "default" or (option and selected_devices(option)):
        clone.set_attachments(_ATTACHMENT, selected_devices(option))


def applied(layout: Layout, patcher: Any) -> Layout:
    """The layout on which that patcher's model runs. A selection comes later, and so it wins."""
    if devices := _devices(patcher):
        return Layout(devices, offload=layout.offload, attention=layout.attention)
    return layout


def handed_on(patcher: Any, to: Any) -> AbstractContextManager[None]:
    """Encloses a run that one patcher makes in another's place."""
    return on_instance(to, attachments=to.attachments | {_ATTACHMENT: _devices(patcher)})


def _devices(patcher: Any) -> tuple[str, ...]:
    device = patcher.load_device
    loaders = getattr(patcher.model, "_select_base_load_device", device)
    if device != loaders and device.type != "cpu":
        return (str(device),)
    return tuple(patcher.attachments.get(_ATTACHMENT, ()))

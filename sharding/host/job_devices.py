"""The devices on which a job needs workers: all that any of its models will run on."""

from __future__ import annotations

import contextlib

import comfy.model_management

from ..cluster.pool import Pool
from ..errors import LayoutError
from ..layout import workflow
from ..layout.seats import includes, union
from . import machine
from .default_devices import default_devices


def job_devices(
    graph: workflow.Graph, pool: Pool, takes_all: bool, needed: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """They are read from its graph, so that no worker ends which a later node would start again.
    With `takes_all`, every loader's models count. Only the kind of device that is `needed` does,
    since the CPU's workers and a GPU's cannot be in one pool."""
    layouts = [needed] if needed else []
    texts = workflow.devices_in(graph)
    for text in texts:
        with contextlib.suppress(LayoutError):  # its node says so
            layouts.append(machine.devices(text, pool))
    if not workflow.shared_devices(graph) and (takes_all or workflow.lacks_a_layout(graph)):
        with contextlib.suppress(LayoutError):
            layouts.append(default_devices(pool, lambda _: None))
    layouts += filter(None, map(selected_devices, workflow.selections_in(graph, takes_all)))
    if not graph or workflow.hides_devices(graph, takes_all):
        layouts.append(pool.devices)
    layouts = [each for each in layouts if each]
    devices = union(each for each in layouts if kind_of(each) == kind_of(layouts[0]))
    is_same = len(devices) == len(pool.devices) and includes(pool.devices, devices)
    return pool.devices if is_same else devices


def selected_devices(option: str) -> tuple[str, ...]:
    """The GPU, if any, that the `device` of a node such as Select Model Device names."""
    device = comfy.model_management.resolve_gpu_device_option(option)
    return (str(device),) if device and device.type != "cpu" else ()


def kind_of(devices: tuple[str, ...]) -> str:
    return devices[0].partition(":")[0]

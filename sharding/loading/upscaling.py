"""The seam to stock's Upscale Image (using Model), which runs as ever on its own model.

Only the function that it hands to stock's tiling is ours. That gives each tile from the workers
where they gain, and otherwise from stock's own function. So stock cuts, blends, shows the progress,
and tries smaller tiles when its own card runs out of memory.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Generator
from typing import Any

import comfy.model_management
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from torch import Tensor

from .. import settings
from ..changes import ambient
from ..changes.verdict import NeedsStock
from ..errors import ShardweaveError
from ..host import machine
from ..host.default_devices import default_devices
from ..host.queue import running_job
from ..host.runtime import Runtime
from ..layout import workflow
from ..models import dealing
from ..models.upscale.component import OUT_OF_MEMORY, Upscale, UpscaleModel
from ..models.upscale.remote import RemoteUpscaler
from ..protocol.rejections import RejectedResult
from .loan import say_left

_MORE_ROOM = "Close other programs that use the GPUs, or leave out the card with the least memory."
_REMOTES = weakref.WeakKeyDictionary[Any, RemoteUpscaler]()
"""By spandrel's descriptor, which is what the loader gives."""


def tiled_scale(
    runtime: Runtime,
    stock: Callable[..., Any],
    samples: Any,
    function: Any,
    *args: Any,
    **more: Any,
) -> Any:
    model = _model_in(function)
    if model is None or not (devices := _devices(runtime)):
        return stock(samples, function, *args, **more)

    def all_tiles() -> list[Tensor]:
        tiles: list[Tensor] = []
        unseen = {"output_device": dealing.META, "pbar": None}
        stock(samples, dealing.noting(tiles), *args, **more | unseen)
        return tiles

    answers = _answers(runtime, devices, model, function, samples.nbytes, all_tiles)
    with contextlib.closing(answers):
        next(answers)
        return stock(samples, answers.send, *args, **more)


def _answers(
    runtime: Runtime,
    devices: tuple[str, ...],
    model: Any,
    upscale: Upscale,
    bytes_left: int,
    all_tiles: Callable[[], list[Tensor]],
) -> Generator[Any, Tensor, None]:
    """It is sent each tile, and yields it upscaled."""
    if model not in _REMOTES:
        model_bytes = comfy.model_management.module_size(model.model)
        _REMOTES[model] = RemoteUpscaler(runtime, model.scale, model_bytes)
    remote = _REMOTES[model]
    done = 0
    tile = yield None
    while not remote.gains(devices, tile.nbytes, bytes_left):
        done += 1
        bytes_left -= tile.nbytes
        tile = yield remote.time_on_stock(upscale, tile)

    name = _file_name(runtime.job.graph) or f"The {model.architecture.name} model"
    code = runtime.code.fingerprint()
    if remote.refusal and remote.refusal[0] == code:
        runtime.job.notify(remote.refusal[1])
    else:
        try:
            ambient.require_plain()
            component = UpscaleModel.of(name, model.model, upscale)
            if _has_workers(runtime, devices):
                outputs = remote.compute(component, devices, all_tiles()[done:])
                with contextlib.closing(outputs):
                    for output in outputs:
                        tile = yield output
        except ShardweaveError as error:
            output = upscale(tile)  # first, since an error that stock has too needs no notice
            is_short = str(error) == OUT_OF_MEMORY
            is_refusal = isinstance(error.__cause__, RejectedResult) and not is_short
            if is_short:
                error = NeedsStock(OUT_OF_MEMORY, cause=name, remedy=_MORE_ROOM)
            elif is_refusal and isinstance(error, NeedsStock) and error.source is None:
                error.cause = name
            notice = say_left(runtime, name, UpscaleModel.kind, None, error)
            remote.refusal = (code, notice) if is_refusal else None
            tile = yield output
    while True:
        tile = yield upscale(tile)


def _model_in(function: Any) -> Any:
    """Gives spandrel's descriptor if the function is that of stock's node, and otherwise None."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if os.path.basename(file) != "nodes_upscale_model.py":
        return None
    held = (cell.cell_contents for cell in function.__closure__ or ())
    return next((each for each in held if hasattr(each, "architecture")), None)


def _devices(runtime: Runtime) -> tuple[str, ...]:
    """Gives those of the running job, or none if it is stock's alone."""
    if not settings.current().side_by_side:
        return ()
    if layout := runtime.switch.layout():
        return layout.devices
    if not (job := running_job()) or not workflow.uses_workers(job.graph):
        return ()
    if devices := runtime.job.devices:
        return devices
    if named := workflow.shared_devices(job.graph):
        return machine.devices(named[0], runtime.pool)
    return default_devices(runtime.pool, runtime.job.notify)


def _has_workers(runtime: Runtime, devices: tuple[str, ...]) -> bool:
    """The switch remembers a start that has failed, and tells of it."""
    if runtime.switch.layout():
        runtime.switch.start_workers(devices, runtime.start_workers)
        return runtime.switch.is_in_effect
    return True


def _file_name(graph: workflow.Graph) -> str:
    """Follows the running node's `upscale_model` back to a loader. The name is only shown."""
    context = get_executing_context()
    inputs = graph.get(context and context.node_id, {}).get("inputs", {})
    while is_link(link := inputs.get("upscale_model")):
        inputs = graph[link[0]]["inputs"]
    name = inputs.get("model_name")
    return os.path.basename(name) if isinstance(name, str) else ""

"""What all clones of one loader's `MODEL`, `CLIP` or `VAE` share."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic

import comfy.model_management
import torch

from ..changes.serialize import describe, opaque_objects
from ..errors import PatchError, ShardweaveError
from ..layout import Layout
from ..planner.inputs import Workload
from ..planner.schedule import Schedule
from ..weights.skeleton import Skeleton
from ..worker.component import Component, Inputs, Outputs
from .job import Notice
from .runtime import Runtime
from .weight_manager import WeightManager

log = logging.getLogger("shardweave")


class Remote(Generic[Inputs, Outputs]):
    """A subclass stands in for the network's methods, and has the workers compute them."""

    def __init__(
        self,
        runtime: Runtime,
        component: Component[Inputs, Outputs],
        skeleton: Skeleton,
        layout: Layout,
        device: torch.device,
        is_transient: bool = False,
    ) -> None:
        self.skeleton = skeleton
        self.layout = layout
        self.device = device
        self.weights = WeightManager(runtime, component, skeleton, layout, device, is_transient)
        self.loaded_patcher: Callable[[], Any] = lambda: None
        """A weak reference to the patcher that ComfyUI loaded last."""
        self._runtime = runtime
        self._said: set[str] = set()

    def open(self) -> None:
        self.weights.open()

    def end_run(self) -> None:
        self.weights.end_run()

    def compute_dtype(self) -> torch.dtype:
        return self.skeleton.dtypes.compute

    def load_stock(self) -> Any:
        """The patcher that the stock loader gives, with weights of its own."""
        raise NotImplementedError

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("Shardweave: %s", message)

    def notify(self, slowdown: str, remedy: str, cause: str = "") -> None:
        """Tells the user what has slowed this model. With no `cause`, it is the model itself."""
        file = self.skeleton.mapped.name
        self._runtime.job.notify(Notice(cause or file, slowdown, remedy, file))

    @contextlib.contextmanager
    def running(self, work: Workload) -> Iterator[Schedule]:
        """Encloses a run of a kind that is loaded when it is called, and whose code no patch may
        change on the workers."""
        patcher = self.loaded_patcher()
        if patcher:
            _refuse_code(patcher, self.skeleton.mapped.name)
        self._runtime.start_workers(self.layout.devices)
        self._evict_stock_models(work)
        with self.weights.running(work, store=patcher and patcher.sync_weights) as schedule:
            yield schedule

    def _evict_stock_models(self, work: Workload) -> None:
        """ComfyUI's own models make room as they would for stock. Ours are the planner's."""
        if str(self.device) not in self.layout.devices or self.device.type == "cpu":
            return
        memory = comfy.model_management
        activations = work.row_bytes + memory.extra_reserved_memory()
        needed = self.weights.missing_bytes() + max(activations, memory.minimum_inference_memory())
        memory.free_memory(needed, self.device, keep_loaded=our_loaded_models())


def our_loaded_models() -> list[Any]:
    """Their entries in ComfyUI's memory manager."""
    loaded = comfy.model_management.current_loaded_models
    return [each for each in loaded if hasattr(each.model, "remote")]


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """For an attribute of the model. A cycle through it would delay the model's unloading."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (bound := reference()) is None:
            raise ShardweaveError("The loader's output that this network belonged to is gone.")
        return bound(*args, **kwargs)

    return call


def _refuse_code(patcher: Any, file: str) -> None:
    for table in ("object_patches", "injections", "weight_wrapper_patches"):
        for label, code in opaque_objects(getattr(patcher, table), table):
            raise PatchError(
                f"A node put {describe(code)} into the {label} of {file}, as a bypass LoRA does. "
                "The workers cannot run that. Use Load LoRA, or the stock loader for that file."
            )

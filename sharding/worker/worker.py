"""One worker: the components that it holds, and the requests that it answers."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.sd  # with it come all the models' files, whose code ComfyUI's process compares
import torch

from ..changes import serialize, sweep
from ..changes.applier import assignments, in_process_state
from ..checkpoint.header import digest
from ..monkeypatch.comfyui import format_checks, multiplying_only_in, reporting_progress_to
from ..parallel.mesh import Mesh
from ..planner.placement import BlockPlacement
from ..protocol import rejections
from ..protocol.cancel import CancelBarrier
from ..protocol.in_step import StoppedInStep
from ..protocol.messages import (
    PINNED_MEMORY,
    CallResult,
    ComponentCall,
    ComponentId,
    DeviceProfile,
    Dtypes,
    MemoryReport,
    MergeGroup,
    ProcessState,
    Serialized,
    Steps,
    StoreResult,
    Timings,
)
from ..protocol.request import Request, Result
from ..split import xfuser
from ..split.attention_calls import try_kernels
from ..tensors import heap
from ..tensors.pinned import PinnedRam
from ..weights.merge import WeightPatches
from ..weights.read_ahead import Reader
from . import profiling, vram
from .component import Component, Runner
from .interface import WorkerApi
from .sharded import ShardedModel


class Worker(WorkerApi):
    def __init__(self, mesh: Mesh, barrier: CancelBarrier) -> None:
        self.mesh = mesh
        self.device = mesh.device
        self.models: dict[ComponentId, ShardedModel] = {}
        self._runners: dict[ComponentId, Runner[Any, Any]] = {}
        self.steps: Steps | None = None
        """The progress of the running call. Any thread may read it."""
        self.new_ranks: Mapping[int, int] = {}
        """See `leave`."""
        self._known: Timings | None = None
        self._barrier = barrier
        self._stopped: StoppedInStep | None = None
        """Its traceback keeps the buffers of transfers in flight alive, until `recover`."""
        self._ram = PinnedRam(self.device)
        self.reader = Reader()
        try_kernels(self.device)
        gc.freeze()  # or each unloading would walk all that torch and ComfyUI have imported
        gc.enable()

    def handle(self, request: Request[WorkerApi, Result]) -> Result | rejections.Rejections:
        if self.device.type != "cpu":  # both this and inference mode belong to the thread
            torch.get_device_module(self.device).set_device(self.device)
        if request.name != WorkerApi.call.__name__:
            assignments.cache_clear()
        rejections.take()  # those of a request that was cancelled
        try:
            with torch.inference_mode():
                result = request.run(self)
        except StoppedInStep as stopped:
            self._stopped = stopped
            raise
        noted = rejections.take()
        return rejections.Rejections(noted) if noted else result

    def call(self, call: ComponentCall[Any]) -> CallResult[Any]:
        model = self.models[call.component]
        runner = self._runners[call.component]
        assignment = runner.assign(call, model.mesh)
        meter = profiling.CallMeter(self.mesh)
        with (
            meter.stopwatch,
            self.reader.reading(call.ahead),
            self._noting_steps(),
            in_process_state(call.process_state, self.device),
            model.running(call, assignment.replica),
        ):
            outputs = runner.run(call.inputs, assignment)
        return CallResult(outputs, model.unexpected_order(call.block_order), meter.cost())

    def recover(self, ranks: Sequence[int]) -> None:
        self.mesh.prove_in_step(ranks)
        torch.get_device_module(self.device).synchronize(self.device)  # a crashed GPU raises here
        self._stopped = None
        gc.collect()
        self._return_free_memory()  # stock is about to repeat the call, perhaps on this card

    def backend_to_try(self, may_pin: bool, known: Timings | None) -> str:
        self._known = known
        mesh = self.mesh
        can_pin = self.device.type == "cuda" and comfy.model_management.MAX_PINNED_MEMORY > 0
        mesh.may_pin = may_pin and can_pin and mesh.is_on_one_machine and mesh.workers > 1
        return profiling.backend_to_try(mesh, known) or (PINNED_MEMORY if mesh.may_pin else "")

    def profile(self) -> DeviceProfile:
        speed = profiling.speed(self.device)  # first, since an idle card slows its PCIe link too
        known = self._known
        pin_limit = comfy.model_management.MAX_PINNED_MEMORY
        ram_speed = known.ram_speed if known else profiling.ram_speed(self.device, pin_limit)
        python = profiling.python_cost(self.device)
        links = profiling.choose_links(self.mesh, known)
        name = "CPU"
        if self.device.type != "cpu":
            name = torch.get_device_module(self.device).get_device_name(self.device)
        self._return_free_memory()
        return DeviceProfile(
            name=name,
            total_bytes=int(comfy.model_management.get_total_memory(self.device)) // self._sharing,
            free_bytes=self.free_bytes(),
            speed=speed,
            links=links,
            ram_speed=ram_speed,
            python=python,
        )

    def fast_formats(self) -> list[str]:
        return [
            name
            for name, function in format_checks().items()
            if getattr(comfy.model_management, function)(self.device)
        ]

    def file_digest(self, path: str) -> str:
        return digest(path)

    def try_attention_kernel(self, name: str, dtype: torch.dtype) -> str:
        return xfuser.why_not(name, self.device, dtype)

    def differing_code(
        self, checksums: Mapping[rejections.Place, int]
    ) -> dict[rejections.Place, bool]:
        return sweep.differing(checksums)

    def open(
        self,
        component: ComponentId,
        ranks: Sequence[int],
        description: Serialized[Component[Any, Any]],
        fast_formats: Sequence[str],
        process_state: ProcessState,
    ) -> Dtypes:
        described = serialize.loads(description, self.device)
        with in_process_state(process_state, self.device), multiplying_only_in(fast_formats):
            skeleton = described.build()
        self.models[component] = described.model_class(
            skeleton, self.mesh.view(ranks), self._barrier, self._ram
        )
        self._runners[component] = described.runner(self.models[component])
        return skeleton.dtypes

    def store(
        self,
        component: ComponentId,
        unit: str,
        patches: Serialized[WeightPatches],
        placement: BlockPlacement,
        merge_group: MergeGroup,
        is_last: bool,
        process_state: ProcessState,
    ) -> StoreResult:
        model = self.models[component]
        opened = serialize.loads(patches, self.device)
        with in_process_state(process_state, self.device):
            shapes = model.store(unit, opened, placement, merge_group)
        if is_last:
            self._return_free_memory()
        return StoreResult(self._memory_report(), changed_shapes=shapes)

    def place(self, component: ComponentId, blocks: Mapping[str, BlockPlacement]) -> MemoryReport:
        self.models[component].place(blocks)
        self._return_free_memory()
        return self._memory_report()

    def limit_pinning(self, limits: Sequence[float]) -> None:
        self._ram.limit = limits[self.mesh.rank]

    def room(self, component: ComponentId) -> int:
        return self.free_bytes() + self.models[component].device_bytes

    def kept(self, component: ComponentId, rank: int, question: Any) -> list[Any]:
        is_asked = rank == self.models[component].mesh.rank
        return self._runners[component].kept(question) if is_asked else []

    def end_run(self, component: ComponentId) -> MemoryReport:
        self.models[component].release_buffers()
        self._runners[component].end_run()
        self._return_free_memory()
        return self._memory_report()

    def unload(self, components: Sequence[ComponentId]) -> MemoryReport:
        for component in components:
            self.models.pop(component, None)
            self._runners.pop(component, None)
        gc.collect()  # a model and its hooks refer to each other
        self._return_free_memory()
        return self._memory_report()

    def leave(self, new_ranks: Mapping[int, int]) -> None:
        self.new_ranks = new_ranks
        members = {component: set(model.mesh.members) for component, model in self.models.items()}
        self.unload([component for component in members if members[component] - new_ranks.keys()])
        for model in self.models.values():
            model.release_buffers()
        self.mesh.close()

    def resume(self) -> MemoryReport:
        for model in self.models.values():
            model.move_to(self.mesh.view([self.new_ranks[rank] for rank in model.mesh.members]))
        return self.unload(())  # which frees the old lanes

    def run_function(self, pickled: bytes) -> Any:
        return pickle.loads(pickled)(self)

    def free_bytes(self) -> int:
        free, in_torch = comfy.model_management.get_free_memory(self.device, torch_free_too=True)
        return int(vram.corrected(self.device, free, in_torch)) // self._sharing

    @property
    def _sharing(self) -> int:
        """How many workers share this one's memory."""
        return self.mesh.workers if self.device.type == "cpu" else 1

    @contextmanager
    def _noting_steps(self) -> Iterator[None]:
        def note(done: int, total: int, *_: object, **__: object) -> None:
            self.steps = Steps(done, total)

        try:
            with reporting_progress_to(note):
                yield
        finally:
            self.steps = None

    def _return_free_memory(self) -> None:
        comfy.model_management.soft_empty_cache()
        heap.trim()

    def _memory_report(self) -> MemoryReport:
        held = [tensor for runner in self._runners.values() for tensor in runner.held()]
        return MemoryReport(
            rank=self.mesh.rank,
            weight_bytes=sum(model.weight_bytes for model in self.models.values())
            + sum(tensor.nbytes for tensor in held),
            offloaded_bytes=sum(model.offloaded_bytes for model in self.models.values())
            + sum(tensor.nbytes for tensor in held if tensor.device != self.device),
            pinned_bytes=self._ram.pinned,
            free_bytes=self.free_bytes(),
        )

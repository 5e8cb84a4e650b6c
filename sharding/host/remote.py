"""One of stock's models, its copy on the workers, and a run for which they borrow it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ..changes.detector import Detector, Findings, require_no_code
from ..changes.verdict import Changes, NeedsStock, StockIsFaster
from ..errors import PatchError, WorkerInStepError, WorkerRaisedError
from ..layout import Layout
from ..monkeypatch import StandIn, on_instance
from ..planner.decision import BaseSchedule
from ..planner.inputs import Workload
from ..protocol.messages import OUTSIDE
from ..weights.mapped import MappedFile
from ..weights.merge import WeightPatches, stock_merges
from ..worker.component import Component, Inputs, Outputs
from . import mistakes
from .file_weights import FileWeights
from .layers import HostLayers
from .origins import likely_nodes
from .resident import Resident, resident_entries
from .run import Run
from .runtime import Runtime
from .weight_manager import WeightManager

log = logging.getLogger("shardweave")

T = TypeVar("T")

COMPILES_IN_VAIN = "Its way of compiling has no effect on several GPUs, so it gains no speed."

CAUSES_TO_LEAVE = (PatchError, WorkerRaisedError)
"""After one of these, stock computes. A worker's exception may be our fault. If the workers have
outlived it, `mistakes` finds that out first."""


@dataclass(frozen=True)
class AsLoaded:
    """A model as stock's loader has left it, before any node has seen it."""

    detector: Detector
    file_weights: FileWeights

    @classmethod
    def of(cls, model: Module, network_path: str, paged_from: Sequence[MappedFile]) -> AsLoaded:
        weights = FileWeights(model.get_submodule(network_path), paged_from)
        return cls(Detector(model, network_path), weights)


class Remote(Generic[Inputs, Outputs]):
    """What is kept of one model from run to run. A kind's subclass adds what it learns there."""

    def __init__(
        self,
        runtime: Runtime,
        component: Component[Inputs, Outputs],
        as_loaded: AsLoaded,
        layout: Layout,
        is_transient: bool = False,
    ) -> None:
        self.device = comfy.model_management.get_torch_device()
        self.detector = as_loaded.detector
        self.file_weights = as_loaded.file_weights
        self.skeleton = component.build()
        self.layout = layout
        """Its loader's, or the switch's."""
        self.weights = WeightManager(
            runtime, component, self.skeleton, self.layout_for(layout), self.device, is_transient
        )
        self.resident = Resident(self.weights, self.device)
        self.layers = HostLayers(self.skeleton, as_loaded.file_weights.slots)
        self.said: set[str] = set()

    def layout_for(self, layout: Layout) -> Layout:
        """Gives the part of the user's layout that applies to this kind of model."""
        return layout

    def prefers_stock(self, patcher: Any, method: str, args: Any) -> StockIsFaster | None:
        """It is asked before each call of a method of stock's `CLIP` or `VAE`."""
        return None

    def begin(self, patcher: Any, owner: Any) -> BorrowedRun[Inputs, Outputs]:
        """`owner` is stock's `CLIP` or `VAE`, or a sampler's `model_options`."""
        raise NotImplementedError


class BorrowedRun(Run[Inputs, Outputs]):
    """While it `is_active`, stock's code runs as ever on stock's objects, but the methods that
    would compute or touch a weight are ours. A kind's subclass stands in for its network's."""

    takes_code: ClassVar[bool] = False
    """Whether the workers run nodes' code in this kind of model."""

    def __init__(self, remote: Remote[Inputs, Outputs], patcher: Any) -> None:
        super().__init__(remote.weights)
        self.remote = remote
        self.patcher = patcher
        self.network = remote.detector.network
        self.device = remote.device
        self.is_active = False
        self.has_left = False
        """Whether stock has taken over in mid-run."""
        self.leave: Callable[[Exception], None]
        """Gives the model back to stock in mid-run, and returns. The loan sets it."""
        self.causes_to_leave: tuple[type[Exception], ...] = CAUSES_TO_LEAVE
        self.undo = contextlib.ExitStack()
        self._edited: dict[str, Tensor] = {}
        self._code: object = None
        self._has_set_layers = False

    def start(self, take_back: Callable[[], dict[str, Tensor]]) -> None:
        """Raises `NeedsStock` if the workers cannot follow what nodes have done. `take_back` frees
        the weights, which is slow where stock has loaded them, and so comes last."""
        patcher = self.patcher
        remote = self.remote
        if remote.file_weights.slots.keys() != self.skeleton.slots.keys():
            raise self.own_fault("Its loader has built it in a way that Shardweave cannot repeat.")
        self.undo.callback(self.end)
        self.undo.enter_context(
            on_instance(
                patcher,
                load_device=self.device,
                inject_model=StandIn(lambda: None),  # the workers inject
                patch_hooks=StandIn(self._patch_hooks),
                get_free_memory=StandIn(self._free_memory),
            )
        )
        with remote.detector.snapshot.in_use():
            patcher.patch_model(load_weights=False)
            self._judge(remote.detector.find(patcher, {}, {}))
        self._edited = take_back()
        self._require_sendable(self._edited, before_the_run=True)
        self._code = self.runtime.code.fingerprint()
        self.weights.begin_use(patcher.patches)
        if not self.weights.is_transient:
            self.runtime.keeper.keep(self.weights, remote.resident)
            self.runtime.keeper.trim(self.job.graph, self.runtime.switch.is_on)
        self.undo.enter_context(remote.detector.snapshot.in_use())
        remote.detector.snapshot.differences()
        self.undo.enter_context(remote.layers.lending(self, self._edited))
        self.stand_in()
        remote.detector.snapshot.accept_own_changes()
        self.is_active = True

    def stand_in(self) -> None:
        """Puts the kind's own methods in place, with their undoing in `undo`."""

    def close(self) -> dict[str, Tensor]:
        """Leaves stock's objects as stock's. Returns the weights that nodes have changed in the
        run, which are not in their slots unless the nodes have put them there."""
        changed = self.remote.layers.changed() if self.is_active else {}
        self.is_active = False
        self.undo.close()
        return changed

    def or_stock(
        self, ours: Callable[[], T], stock: Callable[[], T], but: tuple[type[Exception], ...] = ()
    ) -> T:
        """Calls `ours`, or falls back to `stock` if the workers cannot give stock's result. The
        errors in `but` are left to the caller."""
        if self.is_active and not self.remote.layers.are_for_stock:
            try:
                return ours()
            except but:
                raise
            except WorkerInStepError as failure:
                return mistakes.ask_stock(self, failure, stock)
            except self.causes_to_leave as error:
                self.leave(error)
        return stock()

    def stocks(self, method: str) -> Any:
        """Gives a method of the network, past our stand-in for it."""
        network = self.network
        if isinstance(vars(network).get(method), StandIn):
            return functools.partial(getattr(type(network), method), network)
        return getattr(network, method)

    def load(self) -> None:
        """What stock's load does beside moving weights. They are loaded at the first call, whose
        size the planner then knows."""
        patcher = self.patcher
        patcher.model_patches_to(self.device)
        patcher.model_patches_to(patcher.model_dtype())
        self.undo.enter_context(on_instance(patcher.model, device=self.device))
        patcher.apply_hooks(patcher.forced_hooks, force_apply=True)

    def after_load(self) -> None:
        for callback in self.patcher.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self.patcher, self.device, 0, False, True)

    def open(self) -> None:
        self.weights.open()

    def compute_dtype(self) -> torch.dtype:
        return self.skeleton.dtypes.compute

    def free_memory(self) -> float:
        """What stock is told is free, by which it sizes its batches."""
        return sum(worker.free_bytes for worker in self.weights.pool.workers)

    def find(self, with_code: bool = True) -> Findings:
        """All that nodes have done to the model by now. `with_code`, the workers must be open."""
        remote = self.remote
        if key := remote.file_weights.written_behind(remote.layers.lent):
            raise NeedsStock(f"A node has changed the weight {key}.")
        changed = remote.layers.changed()
        self._require_sendable(changed, before_the_run=False)
        replaced = self.runtime.code.differing_now() if self.takes_code and with_code else {}
        return self._judge(remote.detector.find(self.patcher, self._edited | changed, replaced))

    def changes(self) -> Changes:
        findings = self.find()
        if findings.compiled:
            cause = likely_nodes(self.weights.component.kind, None)
            self.notify(COMPILES_IN_VAIN, "Remove the node that compiles it.", cause)
        return findings.changes

    def sync_weights(self, show_progress: bool = False) -> None:
        """Brings the workers' weights in line with the patcher's patches and active hooks."""
        self.open()
        version = self.weights_version(self.patcher)
        is_stale = self.weights.patches_version != version
        if is_stale or not self._has_set_layers:
            patches = self.weight_patches(self.patcher)
            if is_stale:
                self.weights.store(patches, version, show_progress)
            self.remote.layers.reset(patches, self.weights.outside_shapes)
            self._has_set_layers = True

    def weights_version(self, patcher: Any) -> Hashable:
        """Patchers with equal versions have equal weights."""
        hooks = patcher.current_hooks.hooks if patcher.current_hooks else ()
        strengths = tuple((hook.hook_ref, hook.strength) for hook in hooks)
        return patcher.patches_uuid, strengths, self._dynamic_dtype(), self._code

    @contextlib.contextmanager
    def running(self, work: Workload) -> Iterator[BaseSchedule]:
        """Loads and schedules one call, for a kind of model that stock loads at each use."""
        if not self.is_active:  # a node's code has made it leave, between two of our steps
            raise NeedsStock("It has been given back.")
        self.runtime.start_workers(self.layout.devices)
        self._evict_stock_models(work)
        self.open()
        self.weights.latest_work = work
        self.sync_weights()
        try:
            yield self.reserve(work).schedule
        finally:
            self.weights.holders.discard(id(self))

    def require_whole_file(self, outputs: Any) -> None:
        """Raises if a result has depended on a weight that the file lacks, and so holds NaN."""
        if missing := self.skeleton.missing:
            tensors = (leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
            if any(tensor.isnan().any() for tensor in tensors):
                raise self.own_fault(f"It lacks {len(missing)} weights, such as {missing[0]}.")

    def own_fault(self, reason: str, remedy: str = "") -> NeedsStock:
        """Makes a cause to leave whose notice names the model's file, since no node is at fault."""
        return NeedsStock(reason, cause=self.skeleton.mapped.name, remedy=remedy)

    def say_once(self, message: str) -> None:
        if message not in self.remote.said:
            self.remote.said.add(message)
            log.warning("Shardweave: %s", message)

    def _judge(self, findings: Findings) -> Findings:
        if not self.takes_code:
            require_no_code(findings.changes)
        return findings

    def _require_sendable(self, weights: dict[str, Tensor], before_the_run: bool) -> None:
        """An edited weight travels with each call, as it is. So it must be small, and where the
        edit comes first, it must be one that stock would neither merge a LoRA into nor cast."""
        patcher = self.patcher
        for key, weight in weights.items():
            recipe = self.skeleton.weights[key].recipe
            name = self.skeleton.prefix + key
            is_merged = name in patcher.patches or any(
                name in t for t in patcher.hook_patches.values()
            )
            if (
                not self.takes_code
                or self.skeleton.unit_of(key) != OUTSIDE
                or weight.dtype != recipe.dtype
                or (before_the_run and (is_merged or weight.device != self.device))
            ):
                raise NeedsStock(f"A node has changed the weight {key}.", weight)

    def _free_memory(self, device: torch.device) -> float:
        patcher = self.patcher
        return self.or_stock(
            self.free_memory, lambda: type(patcher).get_free_memory(patcher, device)
        )

    def _patch_hooks(self, hooks: Any) -> None:
        if hooks and self.patcher.get_combined_hook_patches(hooks):
            slowdown = "A hook's LoRA is merged again whenever the hooks change, which takes time."
            self.notify(slowdown, "Load LoRA merges it once, for all prompts and steps.")
        self.patcher.current_hooks = hooks

    def _dynamic_dtype(self) -> torch.dtype | None:
        return self.compute_dtype() if self.skeleton.follows_dynamic_vram else None

    def weight_patches(self, patcher: Any) -> WeightPatches:
        """The patches that stock would merge. The user is told where that is not all of them."""
        fixed = {
            key: patches[:]
            for key, patches in patcher.patches.items()
            if stock_merges(self.skeleton, key, self.skeleton.follows_dynamic_vram)
        }
        if unused := sorted(patcher.patches.keys() - fixed.keys()):
            self.say_once(
                f"the patches on {len(unused)} weight(s), such as {unused[0]}, have no effect, "
                "since the stock loader does not apply them either."
            )
        hooked = patcher.get_combined_hook_patches(patcher.current_hooks)
        return WeightPatches(fixed=fixed, hooked=hooked, dynamic_dtype=self._dynamic_dtype())

    def _evict_stock_models(self, work: Workload) -> None:
        """ComfyUI's own models make room as they would for stock. Ours are the planner's."""
        if str(self.device) not in self.layout.devices or self.device.type == "cpu":
            return
        memory = comfy.model_management
        activations = work.piece_bytes + memory.extra_reserved_memory()
        needed = self.weights.missing_bytes() + max(activations, memory.minimum_inference_memory())
        memory.free_memory(needed, self.device, keep_loaded=resident_entries())

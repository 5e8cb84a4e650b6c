"""Decides, run by run, whether the workers or ComfyUI itself compute one of stock's models.

Each model that they may take has one `Loan`. The workers *borrow* the model for a run, such as one
sampling or one decode. If they cannot give stock's result, the run *leaves* them, even halfway:
stock then loads the weights, and goes on with the same objects.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import comfy.model_management
from comfy.patcher_extension import CallbacksMP
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..changes.verdict import NeedsStock, StockIsFaster
from ..errors import (
    CheckpointError,
    ShardweaveError,
    WorkerError,
    WorkerLinkError,
    WorkerMemoryError,
)
from ..host.job import ON_ONE_DEVICE, Notice
from ..host.origins import Origins, likely_nodes, note_clones, running_node
from ..host.queue import AHEAD_OF_TURN
from ..host.remote import CAUSES_TO_LEAVE, BorrowedRun, Remote
from ..host.runtime import Runtime
from ..layout.seats import includes
from ..monkeypatch import StandIn, on_each, on_instance
from ..scheduler.judge import Obstacle
from ..scheduler.tasks import RUNNING
from . import selection
from .node_end import at_nodes_end

log = logging.getLogger("shardweave")

_READ_BY_A_LOAD = (
    "__class__", "load_device", "patches", "object_patches", "weight_wrapper_patches",
    "force_cast_weights", "injections", "callbacks", "forced_hooks",
)  # fmt: skip


class _Backups(dict[str, Any]):
    """A patcher's `backup`, which keeps its model's loan alive. It is the one thing that stock
    shares among exactly the clones of one patcher, so the loan lives as long as they do."""

    loan: Loan | None = None
    say: Callable[[Exception], None] | None = None
    """Gives the notice for a deep copy, which has no loan."""

    def __deepcopy__(self, memo: Any) -> _Backups:
        copied = _Backups(copy.deepcopy(dict(self), memo))
        copied.say = self.say
        return copied

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


_BY_MODEL: weakref.WeakValueDictionary[int, _Backups] = weakref.WeakValueDictionary()


def loan_of(patcher: Any) -> Loan | None:
    backups = _BY_MODEL.get(id(getattr(patcher, "model", None)))
    return None if backups is None else backups.loan


def keep_loan(patcher: Any, clone: Any) -> None:
    """For another device, stock loads a second copy with our loader. It drops that copy's patcher,
    and gives the clone a new `backup`, so nothing would keep the second loan alive."""
    if clone.model is not patcher.model:
        clone.backup = _BY_MODEL.get(id(clone.model), clone.backup)


def loans_of_the_switch() -> list[Loan]:
    loans = (backups.loan for backups in list(_BY_MODEL.values()))
    return [loan for loan in loans if loan and loan.follows_switch]


def unload_from_stock(patcher: Any) -> None:
    for entry in _stocks_entries(patcher.model):
        comfy.model_management.current_loaded_models.remove(entry)
        entry.model_unload()
    patcher.unpatch_model(patcher.offload_device, unpatch_weights=True)


def _stocks_entries(model: Any) -> list[Any]:
    loaded = comfy.model_management.current_loaded_models
    return [each for each in loaded if getattr(each.model, "model", None) is model]


class _LoadsFirst(StandIn):
    """Loads the model when a node calls one of its layers after a run. Under stock it would still
    be loaded by then, with its LoRAs."""

    def __reduce__(self) -> Any:
        _, module = self.args
        return functools.partial, (type(module)._call_impl, module)


def _load_and_call(patcher: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    comfy.model_management.load_models_gpu([patcher])
    return module._call_impl(*args, **kwargs)


class Loan:
    def __init__(self, remote: Remote[Any, Any], patcher: Any, follows_switch: bool) -> None:
        """Another loader's model `follows_switch`: the settings say where it runs, and whatever
        fault of ours it meets leaves it to stock."""
        self.remote = remote
        self.follows_switch = follows_switch
        self.model = patcher.model
        self.run: BorrowedRun[Any, Any] | None = None
        """The present run, also after it has left for stock."""
        self._runtime = remote.weights.runtime
        self._file = remote.skeleton.mapped.name
        self._kind = remote.weights.component.kind
        self._device = patcher.load_device
        self._previous: Callable[[], Any] = lambda: None
        """A weak reference to the patcher of the latest run."""
        self._reload: Callable[[], None] | None = None
        """Makes the load of stock's that the present run has skipped."""
        self._edited: str | None = None
        """The key of a weight in a block that a node had changed before the latest run."""
        self._causes: weakref.WeakKeyDictionary[Any, tuple[Hashable, Notice]]
        self._causes = weakref.WeakKeyDictionary()
        """For each patcher that has left in mid-run, the circumstances and the notice. In the same
        circumstances its next run goes straight to stock."""
        self._left_for: Notice | None = None
        self._nodes_run = contextlib.ExitStack()
        """Ends the run of a node that has loaded the model itself, with no sampler."""
        self._loading_on_call = contextlib.ExitStack()
        """Removes each `_LoadsFirst`."""
        patcher.backup = _BY_MODEL[id(self.model)] = _Backups()
        patcher.backup.loan = self
        if not follows_switch:
            patcher.backup.say = functools.partial(
                say_left, self._runtime, self._file, self._kind, None
            )
        note_clones(patcher)

    @contextlib.contextmanager
    def borrowed(
        self, patcher: Any, owner: Any, obstacle: NeedsStock | None = None
    ) -> Iterator[None]:
        """Encloses one run. Inside, `run` is active unless stock has to compute."""
        self.end_nodes_use()
        if self.run and self.run.patcher is not patcher:
            self.leave(NeedsStock("A node uses two versions of it at once."))
        if self.run or not self._take_devices(patcher):  # a run within a run, or one of stock's
            yield
            return
        with self._running(patcher, owner, obstacle) as circumstances:
            yield
            was_with_workers = self.is_with_workers(patcher)
            if self._left_for:  # stock has succeeded, so only this job need pay for trying
                self._causes[patcher] = (circumstances, self._left_for)
        if was_with_workers and at_nodes_end(self.end_nodes_use):
            modules = (self.remote.detector.network, *self.remote.layers.modules)
            calls = {module: _LoadsFirst(_load_and_call, patcher, module) for module in modules}
            self._loading_on_call.enter_context(on_each("_call_impl", calls))

    @contextlib.contextmanager
    def _running(self, patcher: Any, owner: Any, obstacle: NeedsStock | None) -> Iterator[Hashable]:
        """Encloses a run, and yields the circumstances in which it has begun."""
        self.run = run = self.remote.begin(patcher, owner)
        run.leave = self.leave
        if self.follows_switch:
            run.causes_to_leave = (ShardweaveError,)
        self._left_for = None
        circumstances = self._circumstances()
        try:
            known, notice = self._causes.get(patcher, (None, None))
            if notice and known == circumstances:
                self._runtime.job.notify(notice)
            else:
                self._start(run, obstacle)
            yield circumstances
        finally:
            self.run = None
            self._reload = None
            patches = patcher.patches
            prefix = run.skeleton.prefix
            self._set({k: w for k, w in run.close().items() if prefix + k not in patches})

    def choose_devices(self, patcher: Any) -> None:
        """Moves the model to the devices of that patcher's run. Call it between runs."""
        runtime = self._runtime
        remote = self.remote
        if self.follows_switch:
            remote.layout = runtime.switch.layout() or remote.layout
        layout = selection.applied(remote.layout, patcher)
        if AHEAD_OF_TURN.get() and not includes(runtime.pool.devices, layout.devices):
            raise RuntimeError("The running job would have to wait for other workers to start.")
        remote.weights.move_to(remote.layout_for(layout))
        is_narrowed = layout.workers < remote.layout.workers
        if is_narrowed and self._kind == "diffusion" and not self.is_switched_off:
            slowdown = f"It keeps {self._file} on {layout.devices[0]}, at the speed of one GPU."
            remedy = f"Set its device to default to use {remote.layout.workers} GPUs."
            runtime.job.notify(Notice("Select Model Device", slowdown, remedy, self._file))

    def _take_devices(self, patcher: Any) -> bool:
        """Returns whether the model may be borrowed."""
        runtime = self._runtime
        self.choose_devices(patcher)
        if self.follows_switch and (layout := runtime.switch.layout()):
            runtime.switch.start_workers(layout.devices, runtime.start_workers)
        return not self.is_switched_off

    @property
    def is_switched_off(self) -> bool:
        """Whether stock is to run it, because the user wants that."""
        if self._runtime.compares_on_stock:
            return True
        return self.follows_switch and not self._runtime.switch.is_in_effect

    def has_lost_its_file(self) -> bool:
        try:
            with self.remote.skeleton.reading():
                return False
        except CheckpointError:
            return True

    def begin_nodes_run(self, patcher: Any) -> None:
        """Begins a run for a node that loads a diffusion model itself, to call it or only to read
        its sigmas. The run lasts until the node returns."""
        if not self.run or self.run.patcher is not patcher:
            self.end_nodes_use()
        if not self.run and self._take_devices(patcher) and at_nodes_end(self.end_nodes_use):
            self._nodes_run.enter_context(self._running(patcher, None, None))
            patcher.model_size()  # which stock takes from a state dict, once
            network = self.remote.detector.network
            hook = network.register_state_dict_pre_hook(self.leave_for_the_weights)
            self._nodes_run.enter_context(hook)

    def leave_for_the_weights(self, *_: Any) -> None:
        """A state dict of stand-ins would lack the scales of quantized layers."""
        self.leave(NeedsStock("It uses the weights itself.", cause=running_node()))

    def end_nodes_use(self) -> None:
        """Ends all that was to last until the executing node returns."""
        self._loading_on_call.close()
        self._nodes_run.pop_all().close()  # ending a run may lead here again

    def is_with_workers(self, patcher: Any) -> bool:
        return bool(self.run and self.run.is_active and self.run.patcher is patcher)

    def to_load_for(self, patcher: Any) -> Any:
        """A wrapper may load a clone of the run's patcher. If nothing tells the two apart, the
        run's own is loaded in its place."""
        own = self.run.patcher if self.run and self.run.is_active else patcher
        return own if own is patcher or _loaded_state(own) == _loaded_state(patcher) else patcher

    def load_on_workers(self, reload: Callable[[], None]) -> None:
        """Takes the place of stock's load. `reload` makes that load, should the run leave."""
        run = self.run
        assert run
        if self._reload:
            return
        self._reload = reload
        run.or_stock(run.load, lambda: None)
        run.after_load()

    def leave(self, error: Exception) -> None:
        """Hands the present run to stock, which goes on with the same objects."""
        run = self.run
        if RUNNING.get():  # a sampler that runs early waits for its turn instead
            raise Obstacle
        if not run or not run.is_active:
            return
        notice = self._say(error, run.patcher)
        self._left_for = notice if _may_recur(error) else None
        run.has_left = True
        changed = run.close()
        slots = self.remote.file_weights.slots
        for key in changed:  # a node's change comes after the merge, as it did in time
            slots[key].set(self.remote.layers.lent[key])
        if self._reload:
            self._load_in_mid_run(run.patcher, self._reload)
        self._set(changed)

    def give_back(self, patcher: Any) -> None:
        """Frees the model on the workers, and makes its weights ready for a load of stock's."""
        self._loading_on_call.close()
        if self.run:
            self.leave(NeedsStock("A node loads it by itself.", cause=running_node()))
        elif not (self.is_switched_off or patcher.is_multigpu_base_clone):  # the first has said it
            self._say(NeedsStock("It uses the weights itself.", cause=running_node()), patcher)
        self.remote.weights.unload()
        self.remote.file_weights.give_back()

    def _start(self, run: BorrowedRun[Any, Any], obstacle: NeedsStock | None) -> None:
        patcher = run.patcher
        causes = (Exception,) if self.follows_switch else CAUSES_TO_LEAVE
        try:
            if obstacle:
                raise copy.copy(obstacle)  # or its traceback would hold the frames that hold it
            if patcher.load_device.type == "cpu" != self._device.type:
                raise NeedsStock("A node such as Select Model Device has put it on the CPU.")
            if patcher.backup is not _BY_MODEL.get(id(self.model)):
                raise NeedsStock("A node has wrapped it anew, and may load it in its own way.")
            self._undo_latest_load(patcher)
            run.start(functools.partial(self._take_back, patcher))
        except causes as error:
            run.close()
            if not isinstance(error, StockIsFaster):
                self._say(error, patcher)

    def _undo_latest_load(self, patcher: Any) -> None:
        """Removes the previous clone's object patches and injections, as stock does before it loads
        another clone. The weights stay as they are."""
        for entry in _stocks_entries(self.model):
            entry.model.eject_model()
        if previous := self._previous():
            previous.detach(unpatch_all=False)
        self._previous = weakref.ref(patcher)
        patcher.unpatch_model(unpatch_weights=False)

    def _take_back(self, patcher: Any) -> dict[str, Tensor]:
        weights = self.remote.file_weights
        prefix = self.remote.skeleton.prefix
        entries = _stocks_entries(self.model)
        key = self._edited
        if entries and key and prefix + key not in patcher.backup and weights.is_edited(key):
            raise NeedsStock(f"A node has changed the weight {key}.")  # stock keeps it loaded
        if entries or patcher.backup or self.model.model_loaded_weight_memory:
            unload_from_stock(patcher)
            patcher.patch_model(load_weights=False)
        edited = weights.take_back()
        self._edited = next((key for key in edited if self.remote.skeleton.unit_of(key)), None)
        return edited

    def _load_in_mid_run(self, patcher: Any, reload: Callable[[], None]) -> None:
        """Loads only the weights. The object patches are in place already, and nodes may have
        changed them since. The callbacks for a load have been called too."""
        hooks = patcher.current_hooks
        patcher.current_hooks = None
        callbacks = {k: v for k, v in patcher.callbacks.items() if k != CallbacksMP.ON_LOAD}
        with on_instance(patcher, object_patches={}, object_patches_backup={}, callbacks=callbacks):
            reload()
        if hooks:
            patcher.patch_hooks(hooks)

    def _set(self, weights: dict[str, Tensor]) -> None:
        for key, weight in weights.items():
            self.remote.file_weights.slots[key].set(weight)

    def _circumstances(self) -> Hashable:
        """All that a reason to leave may depend on, besides the patcher."""
        kinds = frozenset(node["class_type"] for node in self._runtime.job.graph.values())
        return kinds, self.remote.weights.layout, self._runtime.code.fingerprint()

    def _say(self, error: Exception, patcher: Any) -> Notice:
        return say_left(self._runtime, self._file, self._kind, patcher, error)


def _loaded_state(patcher: Any) -> object:
    leaves, shape = tree_flatten([getattr(patcher, name) for name in _READ_BY_A_LOAD])
    return shape, list(map(id, leaves))


def _may_recur(error: Exception) -> bool:
    """The next job need not meet a worker's death, or a link that has failed."""
    return isinstance(error, CAUSES_TO_LEAVE) and not isinstance(error, WorkerLinkError)


def say_left(runtime: Runtime, file: str, kind: str, patcher: Any, error: Exception) -> Notice:
    reason = str(error)
    details = ""
    if isinstance(error, WorkerError):
        log.warning("Shardweave: %s", error)
        details = reason.partition("\n")[0]
        reason = "It failed on the GPUs."
        if isinstance(error, WorkerMemoryError):
            reason = "A GPU ran out of memory."
    elif error.__cause__ and isinstance(error, NeedsStock):  # it has another error's words
        details = reason
        reason = "Several GPUs could not give exactly the same result here."
    source = getattr(error, "source", None)
    cause = getattr(error, "cause", "")
    if _may_recur(error):
        origin = source is not None and Origins(patcher).known(source)
        cause = cause or origin or likely_nodes(kind, source) or running_node()
        has_node = cause not in ("", file)
        remedy = (
            "Without that node, it uses all devices." if has_node else "The result is the same."
        )
    else:
        remedy = "The next job tries all GPUs again."
    remedy = getattr(error, "remedy", "") or remedy
    cost = f"So {file} {ON_ONE_DEVICE}"
    notice = Notice(
        cause or file, f"{reason} {cost}", remedy, file, left_to_stock=True, details=details
    )
    runtime.job.notify(notice)
    return notice

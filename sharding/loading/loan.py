"""One of stock's models that the workers may borrow, and the way by which stock gets it back."""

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

from ..changes.verdict import NeedsStock
from ..errors import WorkerRaisedError
from ..host.authors import Authors, note_clones, running_node, suspects
from ..host.job import Notice
from ..host.remote import CAUSES_TO_LEAVE, BorrowedRun, Remote
from ..host.runtime import Runtime
from ..monkeypatch import StandIn, on_instance
from .node_end import at_nodes_end

log = logging.getLogger("shardweave")

_READ_BY_A_LOAD = (
    "__class__", "load_device", "patches", "object_patches", "weight_wrapper_patches",
    "force_cast_weights", "injections", "callbacks", "forced_hooks",
)  # fmt: skip


class _Backups(dict[str, Any]):
    """A patcher's `backup`, with its model's loan. It is the one thing that stock shares among
    exactly the patchers of one model, so the loan lives as long as they do."""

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


def keep_loan(clone: Any) -> None:
    """Stock gives its copy for another device a new `backup`, though `_Again` has loaded it."""
    clone.backup = _BY_MODEL.get(id(clone.model), clone.backup)


def loan_of(patcher: Any) -> Loan | None:
    loan: Loan | None = getattr(getattr(patcher, "backup", None), "loan", None)
    return loan if loan and loan.model is patcher.model else None


def say_if_a_copy(patcher: Any) -> None:
    if not loan_of(patcher) and (say := getattr(getattr(patcher, "backup", None), "say", None)):
        say(NeedsStock("A node has made a copy of it."))


class _LoadsFirst(StandIn):
    """After a run stock's model is still loaded, with its LoRAs, and its node may call it."""

    def __reduce__(self) -> Any:
        _, module = self.args
        return functools.partial, (type(module)._call_impl, module)


def _load_and_call(patcher: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    comfy.model_management.load_models_gpu([patcher])
    return module._call_impl(*args, **kwargs)


class Loan:
    def __init__(self, remote: Remote[Any, Any], patcher: Any) -> None:
        self.remote = remote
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
        """How stock would have loaded the model for the present run."""
        self._edited: str | None = None
        self._causes: weakref.WeakKeyDictionary[Any, tuple[Hashable, Notice]]
        self._causes = weakref.WeakKeyDictionary()
        """For each patcher that has left in mid-run, the circumstances and the notice."""
        self._left_for: Notice | None = None
        self._for_the_node: contextlib.ExitStack | None = None
        """What lasts until the executing node returns: a run of its own, or `_LoadsFirst`."""
        patcher.backup = _BY_MODEL[id(self.model)] = _Backups()
        patcher.backup.loan = self
        patcher.backup.say = functools.partial(_say, self._runtime, self._file, self._kind, None)
        note_clones(patcher)

    @contextlib.contextmanager
    def borrowed(
        self, patcher: Any, owner: Any, obstacle: NeedsStock | None = None
    ) -> Iterator[None]:
        """Inside, `run` is active unless it is stock's turn."""
        self.end_nodes_use()
        if self.run:  # a run within a run
            if self.run.patcher is not patcher:
                self.leave(NeedsStock("A node uses two versions of it at once."))
            yield
            return
        with self._running(patcher, owner, obstacle):
            yield
            was_with_workers = self.is_with_workers(patcher)
        if was_with_workers and at_nodes_end(self.end_nodes_use):
            self._for_the_node = contextlib.ExitStack()
            for module in (self.remote.detector.network, *self.remote.layers.modules):
                first = _LoadsFirst(_load_and_call, patcher, module)
                self._for_the_node.enter_context(on_instance(module, _call_impl=first))

    @contextlib.contextmanager
    def _running(self, patcher: Any, owner: Any, obstacle: NeedsStock | None) -> Iterator[None]:
        """A cause that has come up in mid-run is remembered if stock then succeeds, so that only
        the first job pays for trying."""
        self.run = run = self.remote.begin(patcher, owner)
        run.leave = self.leave
        self._left_for = None
        circumstances = self._circumstances()
        try:
            known, notice = self._causes.get(patcher, (None, None))
            if notice and known == circumstances:
                self._runtime.job.notify(notice)
            else:
                self._start(run, obstacle)
            yield
            if self._left_for:
                self._causes[patcher] = (circumstances, self._left_for)
        finally:
            self.run = None
            self._reload = None
            patches = patcher.patches
            prefix = run.skeleton.prefix
            self._set({k: w for k, w in run.close().items() if prefix + k not in patches})

    def begin_nodes_run(self, patcher: Any) -> None:
        """For a node that loads a diffusion model itself, to call it or only to read its sigmas."""
        if not self.run or self.run.patcher is not patcher:
            self.end_nodes_use()
        if not self.run and at_nodes_end(self.end_nodes_use):
            run = contextlib.ExitStack()
            run.enter_context(self._running(patcher, None, None))
            patcher.model_size()  # which stock takes from a state dict, once
            network = self.remote.detector.network
            run.enter_context(network.register_state_dict_pre_hook(self.leave_for_the_weights))
            self._for_the_node = run

    def leave_for_the_weights(self, *_: Any) -> None:
        """A state dict of stand-ins would lack the scales of quantized layers."""
        self.leave(NeedsStock("It uses the weights itself.", cause=running_node()))

    def end_nodes_use(self) -> None:
        if use := self._for_the_node:
            self._for_the_node = None
            self._left_for = None  # what that node has needed is no cause for a sampler
            use.close()

    def is_with_workers(self, patcher: Any) -> bool:
        return bool(self.run and self.run.is_active and self.run.patcher is patcher)

    def to_load_for(self, patcher: Any) -> Any:
        """A wrapper may load a clone of the run's patcher. If nothing tells the two apart, the
        run's own is loaded in its place."""
        own = self.run.patcher if self.run and self.run.is_active else patcher
        return own if own is patcher or _loaded_state(own) == _loaded_state(patcher) else patcher

    def load_on_workers(self, reload: Callable[[], None]) -> None:
        """In place of stock's load, which `reload` would do."""
        run = self.run
        assert run
        if self._reload:
            return
        self._reload = reload
        run.or_stock(run.load, lambda: None)
        run.after_load()

    def leave(self, error: Exception) -> None:
        """Stock goes on with the run, on the same objects."""
        run = self.run
        if not run or not run.is_active:
            return
        self._left_for = self._say(error, run.patcher)
        run.has_left = True
        changed = run.close()
        slots = self.remote.file_weights.slots
        for key in changed:  # a node's change comes after the merge, as it did in time
            slots[key].set(self.remote.layers.lent[key])
        if self._reload:
            self._load_in_mid_run(run.patcher, self._reload)
        self._set(changed)

    def give_back(self, patcher: Any) -> None:
        """Call it before any load of stock's."""
        if not self.run:
            self.end_nodes_use()
        if self.run:
            self.leave(NeedsStock("A node loads it in ComfyUI's process.", cause=running_node()))
        elif not patcher.is_multigpu_base_clone:  # the first copy has had its notice
            self._say(NeedsStock("It uses the weights itself.", cause=running_node()), patcher)
        self.remote.weights.unload()
        self.remote.file_weights.give_back()

    def _start(self, run: BorrowedRun[Any, Any], obstacle: NeedsStock | None) -> None:
        patcher = run.patcher
        try:
            if obstacle:
                raise copy.copy(obstacle)  # or its traceback would hold the frames that hold it
            if patcher.load_device.type == "cpu" != self._device.type:
                raise NeedsStock("A node such as Select Model Device has put it on the CPU.")
            self._undo_latest_load(patcher)
            run.start(functools.partial(self._take_back, patcher))
        except CAUSES_TO_LEAVE as error:
            run.close()
            self._say(error, patcher)

    def _undo_latest_load(self, patcher: Any) -> None:
        """As stock does before it loads another clone. The weights stay as they are."""
        for entry in self._stocks_entries():
            entry.model.eject_model()
        if previous := self._previous():
            previous.detach(unpatch_all=False)
        self._previous = weakref.ref(patcher)
        patcher.unpatch_model(unpatch_weights=False)

    def _take_back(self, patcher: Any) -> dict[str, Tensor]:
        weights = self.remote.file_weights
        prefix = self.remote.skeleton.prefix
        entries = self._stocks_entries()
        key = self._edited
        if entries and key and prefix + key not in patcher.backup and weights.is_edited(key):
            raise NeedsStock(f"A node has changed the weight {key}.")  # stock keeps it loaded
        if entries or patcher.backup or self.model.model_loaded_weight_memory:
            for entry in entries:
                comfy.model_management.current_loaded_models.remove(entry)
                entry.model_unload()
            patcher.unpatch_model(patcher.offload_device, unpatch_weights=True)
            patcher.patch_model(load_weights=False)
        edited = weights.take_back()
        self._edited = next((key for key in edited if self.remote.skeleton.unit_of(key)), None)
        return edited

    def _load_in_mid_run(self, patcher: Any, reload: Callable[[], None]) -> None:
        """Its object patches are in place, where nodes may have changed them since. Its callbacks
        for a load have been called."""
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

    def _stocks_entries(self) -> list[Any]:
        loaded = comfy.model_management.current_loaded_models
        return [each for each in loaded if getattr(each.model, "model", None) is self.model]

    def _circumstances(self) -> Hashable:
        """What a cause may depend on, beside the patcher."""
        kinds = frozenset(node["class_type"] for node in self._runtime.job.graph.values())
        return kinds, self._runtime.code.fingerprint()

    def _say(self, error: Exception, patcher: Any) -> Notice:
        return _say(self._runtime, self._file, self._kind, patcher, error)


def _loaded_state(patcher: Any) -> object:
    leaves, shape = tree_flatten([getattr(patcher, name) for name in _READ_BY_A_LOAD])
    return shape, list(map(id, leaves))


def _say(runtime: Runtime, file: str, kind: str, patcher: Any, error: Exception) -> Notice:
    reason = str(error)
    if isinstance(error, WorkerRaisedError):
        log.warning("Shardweave: %s", error)
        reason = f"{reason.splitlines()[0].rstrip('.')}."
    culprit = getattr(error, "culprit", None)
    cause = (
        getattr(error, "cause", "")
        or (culprit is not None and Authors(patcher).known(culprit))
        or suspects(kind, culprit)
        or running_node()
        or file
    )
    cost = f"So {file} runs in ComfyUI itself, at the speed and in the memory of one device."
    remedy = getattr(error, "remedy", "") or (
        "The result is the same." if cause == file else "Without that node, it uses all devices."
    )
    notice = Notice(cause, f"{reason} {cost}", remedy, file, left_to_stock=True)
    runtime.job.notify(notice)
    return notice

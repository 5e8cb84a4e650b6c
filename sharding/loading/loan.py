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

from ..changes.verdict import NeedsStock
from ..errors import WorkerRaisedError
from ..host.authors import Authors, note_clones, running_node, suspects
from ..host.job import Notice
from ..host.remote import CAUSES_TO_LEAVE, BorrowedRun, Remote
from ..host.runtime import Runtime
from ..monkeypatch import on_instance

log = logging.getLogger("shardweave")

_SOCKETS = {"diffusion": "MODEL", "text_encoder": "CLIP", "vae": "VAE"}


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


def loan_of(patcher: Any) -> Loan | None:
    loan: Loan | None = getattr(getattr(patcher, "backup", None), "loan", None)
    return loan if loan and loan.model is patcher.model else None


def say_if_a_copy(patcher: Any) -> None:
    if not loan_of(patcher) and (say := getattr(getattr(patcher, "backup", None), "say", None)):
        say(NeedsStock("A node has made a copy of it."))


class Loan:
    def __init__(self, remote: Remote[Any, Any], patcher: Any) -> None:
        self.remote = remote
        self.model = patcher.model
        self.run: BorrowedRun[Any, Any] | None = None
        """The present run, also after it has left for stock."""
        self._runtime = remote.weights.runtime
        self._file = remote.skeleton.mapped.name
        self._socket = _SOCKETS[remote.weights.component.kind]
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
        patcher.backup = _Backups()
        patcher.backup.loan = self
        patcher.backup.say = functools.partial(_say, self._runtime, self._file, self._socket, None)
        note_clones(patcher)

    @contextlib.contextmanager
    def borrowed(self, patcher: Any, owner: Any, obstacle: str = "") -> Iterator[None]:
        """Inside, `run` is active unless it is stock's turn. A cause that has come up in mid-run is
        remembered if stock then succeeds, so that only the first job pays for trying."""
        if self.run:  # a run within a run
            if self.run.patcher is not patcher:
                self.leave(NeedsStock("A node uses two versions of it at once."))
            yield
            return
        self.run = run = self.remote.begin(patcher, owner)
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

    def is_with_workers(self, patcher: Any) -> bool:
        return bool(self.run and self.run.is_active and self.run.patcher is patcher)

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
        if self._reload and run.takes_code:
            self._load_in_mid_run(run.patcher, self._reload)
        self._set(changed)

    def give_back(self, patcher: Any) -> None:
        """Call it before any load of stock's."""
        if self.run:
            self.leave(NeedsStock("A node loads it in ComfyUI's process.", cause=running_node()))
        else:
            self._say(NeedsStock("It uses the weights itself.", cause=running_node()), patcher)
        self.remote.weights.unload()
        skeleton = self.remote.skeleton
        self.remote.file_weights.give_back(skeleton.files if patcher.is_dynamic() else ())

    def _start(self, run: BorrowedRun[Any, Any], obstacle: str) -> None:
        patcher = run.patcher
        try:
            if obstacle:
                raise NeedsStock(obstacle)
            if patcher.load_device.type == "cpu" != self._device.type:
                raise NeedsStock("A node such as Select Model Device has put it on the CPU.")
            self._undo_latest_load(patcher)
            run.start(functools.partial(self._take_back, patcher))
            if run.takes_code:
                run.leave = self.leave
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
        return _say(self._runtime, self._file, self._socket, patcher, error)


def _say(runtime: Runtime, file: str, socket: str, patcher: Any, error: Exception) -> Notice:
    reason = str(error)
    if isinstance(error, WorkerRaisedError):
        log.warning("Shardweave: %s", error)
        reason = f"{reason.splitlines()[0].rstrip('.')}."
    culprit = getattr(error, "culprit", None)
    cause = (
        getattr(error, "cause", "")
        or (culprit is not None and Authors(patcher).known(culprit))
        or suspects(socket, culprit)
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

"""The seam to all loaders: the few functions of ComfyUI's in which each of them ends.

There stock builds its own objects, with their weights left in the files, and the call is noted for
the workers. Our loaders run stock's nodes on deferred tensors, so which file a name means, and
which options an input sets, is never written here. Any other loader reads its files as ever, and
its tensors are traced back to them.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, TypeVar

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils
from comfy_execution.utils import get_executing_context

from ..changes.detector import Detector
from ..changes.serialize import is_node_code, opaque_objects
from ..changes.sweep import is_comfyuis, is_from_a_node
from ..changes.verdict import NeedsStock
from ..errors import ShardweaveError
from ..host.file_weights import FileWeights
from ..host.packed_weights import PackedWeights
from ..host.remote import AsLoaded, Remote
from ..host.runtime import Runtime
from ..layout import Layout
from ..models.diffusion.component import DiffusionModel, as_gguf_needs
from ..models.diffusion.forward import RemoteModel
from ..models.diffusion.messages import NETWORK
from ..models.text_encoder.component import TextEncoder
from ..models.text_encoder.remote import RemoteEncoder
from ..models.vae.component import Autoencoder
from ..models.vae.remote import RemoteVAE
from ..monkeypatch import comfyui
from ..tensors import packed
from ..tensors.deferred import undeferred
from ..weights import loader_call, provenance
from ..weights.gguf_encoder import EncoderFile, fitting_vocabularies
from ..weights.loader_call import CHECKPOINT, MODEL, TEXT_ENCODER, VAE
from ..weights.mapped import MappedFile, ModelFile
from ..weights.skeleton import LOADER_ERRORS, deferring_weights
from ..worker.component import Component
from . import entry_points, strangers
from .loan import Loan

log = logging.getLogger("shardweave")

T = TypeVar("T")

_RECORDING: ContextVar[_Recording | None] = ContextVar("shardweave_recording", default=None)
_REMOTES: dict[type, type[Remote[Any, Any]]] = {
    DiffusionModel: RemoteModel,
    TextEncoder: RemoteEncoder,
    Autoencoder: RemoteVAE,
}


def install(runtime: Runtime) -> None:
    """Each of our loaders calls it, and each job while the switch is on, since a pack may have put
    its own function in the place of ours."""
    entry_points.install(runtime)
    for name in (MODEL, CHECKPOINT, TEXT_ENCODER):
        comfyui.wrap_model_builder(name, functools.partial(_build, runtime, name), is_node_code)
    comfyui.wrap_vae_builder(functools.partial(_build_vae, runtime))
    comfyui.wrap_file_reader(functools.partial(_read, runtime))
    comfyui.wrap_file_finder(_find)


def load(
    runtime: Runtime, loader: Callable[[], T], layout: Layout, is_transient: bool = False
) -> T:
    """Returns what `loader` returns. It reads the files' headers and tokenizers, and starts no
    worker. A model that `is_transient` is unloaded after each run."""
    install(runtime)
    recording = _Recording()
    outputs = recording.run(loader)
    for patcher in recording.lend(runtime, layout, is_transient):
        if again := getattr(patcher, "cached_patcher_init", None):
            patcher.cached_patcher_init = (_Reloader(runtime, again[0], layout), *again[1:])
    return outputs


def _find(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    path = stock(*args, **kwargs)
    if get_executing_context():  # some packs' routes ask for every file that there is
        provenance.note_path(path)
    return path


def _read(runtime: Runtime, stock: Callable[..., Any], ckpt: Any, *args: Any, **more: Any) -> Any:
    if recording := _RECORDING.get():
        return recording.open(ckpt, **more)
    read = stock(ckpt, *args, **more)
    if runtime.switch.is_on:
        state = read[0] if isinstance(read, tuple) else read
        caller = sys._getframe(2)  # the one between is that of `wrap`
        provenance.note_reading(ckpt, state, _hands_on(caller))
    return read


def _hands_on(caller: FrameType) -> bool:
    """Whether that is a function of stock's that builds a model of what it reads, and calls no
    pack's code. Stock never writes to such tensors, since dynamic VRAM's are read-only."""
    names = set(caller.f_code.co_names)
    used = (vars(module).get(name) for module in (comfy.sd, comfy.utils) for name in names)
    return (
        caller.f_globals is vars(comfy.sd)
        and not names.isdisjoint((MODEL, CHECKPOINT, TEXT_ENCODER))
        and all(is_comfyuis(each) for each in used if callable(each) and type(each) is not type)
    )


def _build_vae(
    runtime: Runtime, stock: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any
) -> None:
    def make(*args: Any, **kwargs: Any) -> Any:
        stock(vae, *args, **kwargs)
        return vae

    make.__signature__ = inspect.signature(functools.partial(stock, vae))  # type: ignore[attr-defined]
    _build(runtime, VAE, make, *args, **kwargs)


def _build(runtime: Runtime, name: str, stock: Callable[..., Any], *args: Any, **more: Any) -> Any:
    if recording := _RECORDING.get():
        return recording.call(name, stock, *_bound(stock, args, more))
    if not runtime.switch.is_on or loader_call.is_replaying() or not runtime.switch.layout():
        return stock(*args, **more)
    tracer = provenance.Tracer()
    try:
        return _build_for_the_switch(runtime, tracer, name, stock, *_bound(stock, args, more))
    except ShardweaveError as error:
        reason = str(error)
    except Exception as error:  # stock's own error comes below, if it has one
        log.warning("Shardweave could not prepare a model for the workers.", exc_info=True)
        reason = f"It could not be prepared for all GPUs ({error!r:.200})."
    made = stock(*args, **more)
    file = tracer.likely_file()
    remedy = "With one of ComfyUI's own loaders at its defaults, it may use all devices."
    for patcher in filter(None, _patchers(name, made).values()):
        strangers.leave_for_good(patcher, reason, remedy, file)
    return made


def _build_for_the_switch(
    runtime: Runtime,
    tracer: provenance.Tracer,
    name: str,
    stock: Callable[..., Any],
    weights: Any,
    arguments: dict[str, Any],
) -> Any:
    """If this raises, the loader's state dicts are as they were."""
    states = weights if name == TEXT_ENCODER else [weights]
    layout = runtime.switch.layout()
    assert layout
    options = dict(arguments.get("model_options", {}))
    operations = options.get("custom_operations")
    kind = operations if isinstance(operations, type) else type(operations)
    is_packed = kind.__name__ == packed.OPERATIONS and name != CHECKPOINT
    plain = dict(arguments)
    if options:
        dropped = ("initial_device", "custom_operations" if is_packed else "")
        plain["model_options"] = {key: options[key] for key in options if key not in dropped}
    _require_plain(plain)

    traced = [tracer.deferred(state) for state in states]
    deferred = traced if name == TEXT_ENCODER else traced[0]
    recording = _Recording(tracer.files)
    if is_packed:
        copies = list(map(dict, states))
        with comfyui.keeping_models_in_ram():
            made = stock(copies if name == TEXT_ENCODER else copies[0], **arguments)
        recording.add_packed(name, made, deferred, plain)
    else:
        copies = traced[:]
        made = recording.run(functools.partial(recording.call, name, stock, deferred, plain))
    recording.lend(runtime, layout, follows_switch=True)
    for state, left in zip(states, copies, strict=True):  # a loader may look at what is left over
        for key in state.keys() - left.keys():
            del state[key]
    return made


def _require_plain(arguments: dict[str, Any]) -> None:
    if any(is_from_a_node(value) for _, value in opaque_objects(arguments, "")):
        raise NeedsStock("Its loader builds it with layers of its own.")
    own_kind = comfy.model_management.get_torch_device().type
    if str(arguments.get("device")) == "cpu" != own_kind:
        raise NeedsStock("Its loader has device=cpu.")


def _bound(stock: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Gives a call's weights, and its other arguments by name."""
    (_, weights), *rest = inspect.signature(stock).bind(*args, **kwargs).arguments.items()
    return weights, dict(rest)


@dataclass(frozen=True)
class _Reloader:
    """Loads the second copy that stock wants for hooks, for compiling and for another device."""

    runtime: Runtime
    loader: Callable[..., Any]
    layout: Layout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return load(self.runtime, functools.partial(self.loader, *args, **kwargs), self.layout)

    def __reduce__(self) -> Any:
        """A copy of the patcher, here or on a worker, is stock's own."""
        return functools.partial, (self.loader,)


@dataclass
class _Recording:
    """Notes each call by which a loader builds a model, so that the workers can repeat it."""

    opened: list[MappedFile] = field(default_factory=list)
    _models: list[tuple[Any, Component[Any, Any] | None, AsLoaded]] = field(default_factory=list)
    _others: list[FileWeights] = field(default_factory=list)
    """Those of the image encoders that some checkpoints hold."""
    _failed: list[Component[Any, Any]] = field(default_factory=list)
    """The components whose calls have raised, or have built nothing."""

    def run(self, loader: Callable[[], T]) -> T:
        try:
            with self._in_place():
                outputs = loader()
        except ShardweaveError:
            raise
        except LOADER_ERRORS:
            self._explain_failure()
            raise
        self._explain_failure()
        return outputs

    def lend(
        self,
        runtime: Runtime,
        layout: Layout,
        is_transient: bool = False,
        follows_switch: bool = False,
    ) -> list[Any]:
        """Gives the patchers that have got a loan."""
        lent = []
        for weights in self._others:
            weights.give_back()
        for patcher, component, as_loaded in self._models:
            # Stock loads one of these for its previews, in the middle of each sampler.
            is_preview = type(patcher.model).__module__.startswith("comfy.taesd")
            if component and not (follows_switch and is_preview):
                kind = _REMOTES[type(component)]
                remote = kind(runtime, component, as_loaded, layout, is_transient)
                Loan(remote, patcher, follows_switch)
                lent.append(patcher)
            else:
                as_loaded.file_weights.give_back()
                strangers.leave_for_good(patcher)
        return lent

    def open(self, path: str, return_metadata: bool = False, **_: Any) -> Any:
        mapped = EncoderFile(ModelFile.as_it_is_now(os.path.abspath(path)), has_tokenizer=True)
        self.opened.append(mapped)
        state = mapped.state_dict()
        return (state, dict(mapped.metadata) or None) if return_metadata else state

    def add_packed(self, name: str, made: Any, deferred: Any, arguments: dict[str, Any]) -> None:
        """Notes a model of ComfyUI-GGUF's layers. The workers build theirs of stock's."""
        [(kind, patcher)] = _patchers(name, made).items()
        path = NETWORK if kind is DiffusionModel else ""
        if path:
            options = {**arguments["model_options"], "dtype": patcher.model.get_dtype()}
            arguments = {**arguments, "model_options": options}
        component = _components(*loader_call.note(name, deferred, arguments, self.opened))[kind]
        weights = PackedWeights(patcher.model.get_submodule(path))
        as_loaded = AsLoaded(Detector(patcher.model, path, packed.PATCHER), weights)
        self._models.append((patcher, component, as_loaded))

    def call(self, name: str, stock: Callable[..., Any], weights: Any, rest: dict[str, Any]) -> Any:
        call, files = loader_call.note(name, weights, rest, self.opened)
        wanted = _components(call, files)
        is_gguf = any(mapped.container == "gguf" for mapped in files)
        self._failed += wanted.values()
        with ExitStack() as stack:
            arguments = rest
            if is_gguf:
                stack.enter_context(comfyui.without_dynamic_vram())
                if name in (MODEL, CHECKPOINT):
                    arguments = stack.enter_context(as_gguf_needs(arguments))
                    if arguments["model_options"] != rest.get("model_options", {}):
                        log.warning("Shardweave: weight_dtype has no effect on a GGUF file.")
            made = stock(weights, **arguments)
            has_lazy_layers = comfy.memory_management.aimdo_enabled

        for kind, patcher in _patchers(name, made).items():
            component = wanted.get(kind)
            if patcher is None and (name != CHECKPOINT or made is None):
                continue
            self._failed = [each for each in self._failed if each is not component]
            if patcher is None or any(patcher is known for known, *_ in self._models):
                continue
            is_dynamic = patcher.is_dynamic()
            paged_from = files if is_dynamic else ()
            path = NETWORK if kind is DiffusionModel else ""
            self._models.append(
                (
                    patcher,
                    component
                    and replace(
                        component,
                        dynamic_vram=is_dynamic,
                        lazy_layers=has_lazy_layers and not is_dynamic,
                    ),
                    undeferred(AsLoaded.of, patcher.model, path, paged_from),
                )
            )
        if name == CHECKPOINT and made and (vision := made[3]):
            paged_from = files if vision.patcher.is_dynamic() else ()
            self._others.append(undeferred(FileWeights, vision.model, paged_from))
        return made

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(_RECORDING.reset, _RECORDING.set(self))
            undo.enter_context(deferring_weights(self.opened))
            undo.enter_context(fitting_vocabularies())
            yield

    def _explain_failure(self) -> None:
        """Builds each failed component again, which raises an error that names its file and says
        what is wrong with it."""
        for component in self._failed:
            component.build()


def _components(
    call: loader_call.LoaderCall, files: list[MappedFile]
) -> dict[type, Component[Any, Any]]:
    """What the call may build for the workers. A checkpoint's VAE comes by a call of its own."""
    # The TAESDs cost less than sending a picture.
    is_tiny = any(key.startswith("taesd_") for state in call.states or () for key in state)
    kinds: dict[str, list[type[Component[Any, Any]]]] = {
        MODEL: [DiffusionModel],
        CHECKPOINT: [DiffusionModel, TextEncoder],
        TEXT_ENCODER: [TextEncoder],
        VAE: [] if is_tiny else [Autoencoder],
    }
    found = tuple(mapped.file for mapped in files)
    return {kind: kind(found[0], found[1:], call) for kind in kinds[call.function] if found}


def _patchers(name: str, made: Any) -> dict[type, Any]:
    if name == CHECKPOINT:
        model, clip, *_ = made or (None, None)
        return {DiffusionModel: model, TextEncoder: clip and clip.patcher}
    if name == MODEL:
        return {DiffusionModel: made}
    return {Autoencoder if name == VAE else TextEncoder: getattr(made, "patcher", None)}
